"""One vector register of float64 as a Numba value, for loops that the compiler vectorises badly.

Vectors have +, - and *, and a product next to a sum fuses. Offsets count elements from the start
of a contiguous array, and are not checked.
"""

import ctypes
import operator
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from gpu_ppls.backends.fused.cache import KernelCache
from gpu_ppls.backends.threads import defer_interrupts
from gpu_ppls.rows import Array

F = TypeVar("F", bound=Callable[..., object])

_FEATURES = (numba.config.CPU_FEATURES or binding.get_host_cpu_features().flatten()).split(",")
LANES = 8 if "+avx512f" in _FEATURES else 4 if "+avx" in _FEATURES else 2
HAS_WIDE_FMA = "+fma" in _FEATURES

_OPTIONS = {"nogil": True, "fastmath": {"reassoc", "contract"}, "error_model": "numpy"}
_REGISTER = ir.VectorType(ir.DoubleType(), LANES)
_INT = ir.IntType(32)


def kernel[F: Callable[..., object]](function: F) -> F:
    """Compile on first use, and keep the result on disk."""
    dispatcher = numba.njit(**_OPTIONS)(function)
    with suppress(RuntimeError, OSError):  # there is nowhere to write the cache
        dispatcher._cache = KernelCache(function)
    # Numba imports and registers much of itself during the first compilation.
    dispatcher.compile = defer_interrupts()(dispatcher.compile)
    return cast(F, dispatcher)


def inline[F: Callable[..., object]](function: F) -> F:
    """A part of a kernel."""
    return cast(F, numba.njit(forceinline=True, **_OPTIONS)(function))


@inline
def dot(a: Array, b: Array) -> float:
    total = 0.0
    for j in range(len(a)):
        total += a[j] * b[j]
    return total


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("Vector")


_VECTOR = _VectorType()
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _REGISTER))


def _instruction(result: Any, count: int) -> Callable[[Callable[..., Any]], Any]:
    """Make a Numba function from one that emits its code. Arrays arrive as plain pointers."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            operands = [
                context.make_array(kind)(context, builder, value).data
                if isinstance(kind, types.Array)
                else value
                for kind, value in zip(signature.args, values, strict=True)
            ]
            made = emit(builder, *operands)
            return context.get_dummy_value() if result is types.void else made

        by_count = {
            0: lambda _: (result(), generate),
            1: lambda _, a: (result(a), generate),
            2: lambda _, a, b: (result(a, b), generate),
            3: lambda _, a, b, c: (result(a, b, c), generate),
        }
        return intrinsic(by_count[count])

    return decorate


def _address(builder: Any, array: Any, offset: Any) -> Any:
    vector = ir.VectorType(array.type.pointee, LANES)
    return builder.bitcast(builder.gep(array, [offset]), vector.as_pointer())


def _widen(builder: Any, value: Any) -> Any:
    return value if value.type == _REGISTER else builder.fpext(value, _REGISTER)


def _broadcast_scalar(builder: Any, number: Any) -> Any:
    first = builder.insert_element(ir.VectorType(number.type, LANES)(None), number, _INT(0))
    value = builder.shuffle_vector(first, first, ir.VectorType(_INT, LANES)(None))
    return _widen(builder, value)


splat = _instruction(_VECTOR, 1)(_broadcast_scalar)


@_instruction(_VECTOR, 2)
def splat_from(builder: Any, array: Any, offset: Any) -> Any:
    """One number of an array in every lane."""
    return _broadcast_scalar(builder, builder.load(builder.gep(array, [offset])))


@_instruction(_VECTOR, 2)
def load(builder: Any, array: Any, offset: Any) -> Any:
    """LANES numbers of a float32 or float64 array."""
    return _widen(builder, builder.load(_address(builder, array, offset), align=1))


@_instruction(types.void, 3)
def store(builder: Any, array: Any, offset: Any, value: Any) -> None:
    """Into a float64 array."""
    builder.store(value, _address(builder, array, offset), align=1)


@_instruction(_VECTOR, 1)
def complete(builder: Any, value: Any) -> Any:
    """The same vector, computed before any later load. x86 only.

    LLVM otherwise hoists loads until a tile's sums no longer fit in AVX2's 16 registers.
    """
    signature = ir.FunctionType(_REGISTER, [_REGISTER])
    return builder.asm(signature, "", "=v,0,~{memory}", [value], side_effect=True)


@_instruction(types.float64, 1)
def sum_lanes(builder: Any, value: Any) -> Any:
    """The sum of the lanes."""
    parts = [builder.extract_element(value, _INT(lane)) for lane in range(LANES)]
    while len(parts) > 1:
        half = len(parts) // 2
        parts = [builder.fadd(a, b) for a, b in zip(parts[:half], parts[half:], strict=True)]
    return parts[0]


@_instruction(types.int64, 2)
def atomic_load(builder: Any, array: Any, offset: Any) -> Any:
    """One number of an int64 array, with all that its writer stored before it."""
    return builder.load_atomic(builder.gep(array, [offset]), "acquire", 8)


@_instruction(types.int64, 3)
def atomic_max(builder: Any, array: Any, offset: Any, value: Any) -> Any:
    """Raise one number of an int64 array to `value`, and return the number before that."""
    return builder.atomic_rmw("max", builder.gep(array, [offset]), value, "acq_rel")


if sys.platform == "win32":
    _yield_function = ctypes.windll.kernel32.SwitchToThread
else:
    _yield_function = ctypes.CDLL(None).sched_yield
binding.add_symbol("gpu_ppls_yield", ctypes.cast(_yield_function, ctypes.c_void_p).value)


@_instruction(types.void, 0)
def yield_processor(builder: Any) -> None:
    """Let another thread run on this core, if one is ready."""
    signature = ir.FunctionType(_INT, [])
    builder.call(cgutils.get_or_insert_function(builder.module, signature, "gpu_ppls_yield"), [])


def _prefetcher(locality: int) -> Any:
    """Start bringing a cache line near. The offset may lie outside the array."""

    def emit(builder: Any, array: Any, offset: Any) -> None:
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        address = builder.bitcast(builder.gep(array, [offset]), cgutils.voidptr_t)
        builder.call(function, [address, _INT(0), _INT(locality), _INT(1)])

    return _instruction(types.void, 2)(emit)


prefetch = _prefetcher(3)

# For X. Cores with AVX-512 keep more reads in flight to the second cache than to the first.
prefetch_stream = _prefetcher(2) if LANES == 8 else prefetch
AHEAD_BYTES = 2048 if LANES == 8 else 512
LINE = 8  # float64 numbers in a cache line


def _define(symbol: Callable[[Any, Any], Any], name: str) -> None:
    apply = _instruction(_VECTOR, 2)(
        lambda builder, a, b: getattr(builder, name)(a, b, flags=("contract",))
    )
    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == _VECTOR else None)


_define(operator.add, "fadd")
_define(operator.iadd, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
