"""A disk cache of compiled loops, in which any fault is a cache miss.

Numba's own has a shared index that concurrent processes corrupt, raises on I/O errors, and misses
edits to other modules. Here each signature has one file, verified against all of the sources.
"""

import hashlib
import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, serialize

from gpu_ppls.output import open_atomic_writer

_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))


def _compute_checksum(payload: bytes) -> bytes:
    return hashlib.sha256(_SOURCES + payload).digest()


class KernelCache(caching.FunctionCache):  # type: ignore[misc]
    def _get_path(self, signature: Any, codegen: Any) -> Path:
        key = repr((signature, codegen.magic_tuple(), numba.__version__))
        digest = hashlib.sha256(key.encode()).hexdigest()[:32]
        return Path(self.cache_path, f"{self._impl.filename_base}.{digest}.nbc")

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        with suppress(Exception):
            content = self._get_path(signature, context.codegen()).read_bytes()
            checksum, payload = content[:32], content[32:]
            if checksum == _compute_checksum(payload):
                return self._impl.rebuild(context, pickle.loads(payload))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(Exception):
            if self._impl.check_cachable(result):
                payload = serialize.dumps(self._impl.reduce(result))
                with open_atomic_writer(self._get_path(signature, result.codegen)) as stream:
                    stream.write(_compute_checksum(payload) + payload)
