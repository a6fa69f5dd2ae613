"""`gpu-ppls predict` for an ENVI image, whose result is a map."""

from argparse import Namespace
from contextlib import ExitStack
from dataclasses import fields, replace

import numpy as np

from gpu_ppls.api.display import ProgressDisplay, notice
from gpu_ppls.backends.selection import open_device
from gpu_ppls.backends.threads import get_thread_limit, run_in_threads
from gpu_ppls.cli.arguments import create_read_options
from gpu_ppls.cli.input_guard import guard_inputs
from gpu_ppls.cli.map_bands import MapBands
from gpu_ppls.cli.map_output import MapOutput
from gpu_ppls.cli.rank_output import open_spool
from gpu_ppls.distributed import Communicator
from gpu_ppls.errors import InputError
from gpu_ppls.io import ReadOptions
from gpu_ppls.io.bands import match_bands
from gpu_ppls.io.envi import EnviCube
from gpu_ppls.io.pixels import PixelReader
from gpu_ppls.model import Model
from gpu_ppls.model.loading import load_model
from gpu_ppls.output import translate_write_errors
from gpu_ppls.progress import ProgressCallback
from gpu_ppls.rows import Array, get_partition, shift_slice

CPU_TILE_ELEMENTS = 1 << 20  # fits the last-level cache, and repays the cost of a call
GPU_TILE_ELEMENTS = 1 << 23
MAX_THREADS = 8  # each holds a block of the file


def predict_image(args: Namespace, comm: Communicator) -> int:
    """Each rank predicts a range of pixels, and the coordinator writes them in order."""
    _check_options(args)
    cube, model = EnviCube(args.data[0]), load_model(args.model)
    model, divisor = _absorb_scale_factor(model, cube.scale_factor)
    map_bands = MapBands(model, args)
    if model.window or model.lags:
        raise InputError(f"{args.model} predicts a series, so it does not apply to an image")
    bands, notes = match_bands(cube, model.predictor_names, bool(model.x_names))
    inputs = [cube.header.path, cube.data_path]
    output = MapOutput(args.output, cube, map_bands)
    if comm.rank == 0:
        output.check_paths([args.model, *inputs])

    pixels = get_partition(cube.pixel_count, comm.rank, comm.size)
    is_cpu = args.device in ("auto", "cpu")  # as for a table, a GPU is used only on request
    worker_count = min(get_thread_limit(comm.cores), MAX_THREADS) if is_cpu else 1
    tile_elements = CPU_TILE_ELEMENTS if is_cpu else GPU_TILE_ELEMENTS
    tile_elements = tile_elements * cube.band_count // max(cube.band_count, len(map_bands.names))
    name = "cpu" if is_cpu else args.device
    devices = [open_device(name, comm.node_rank, 1) for _ in range(worker_count)]
    # Integers are finite, and too coarse to need centring first. They must be converted anyway,
    # and then one BLAS product takes less time than loading the fused kernels.
    is_direct = is_cpu and cube.dtype.kind != "f" and cube.dtype.itemsize <= 2
    linear_map = map_bands.create_linear_map() if is_direct else None
    element_count = 0 if linear_map else (pixels.stop - pixels.start) * len(bands)
    with ExitStack() as stack:
        for device in devices:  # it chooses its kernels for the whole image, not for one tile
            stack.enter_context(device.activate(element_count))
        spools = [stack.enter_context(open_spool()) for _ in range(worker_count)]

        def run_worker(worker: int, report_progress: ProgressCallback) -> int:
            own = get_partition(pixels.stop - pixels.start, worker, worker_count)
            own = shift_slice(own, pixels.start)
            position, no_data_count = own.start, 0
            reader = PixelReader(
                cube,
                bands,
                tile_elements,
                divisor,
                allow_missing=model.missing == "nipals",
                as_float64=bool(linear_map),
            )
            for X, no_data in reader.iterate_tiles(own):
                if linear_map:
                    values = _apply_linear_map(X, no_data, *linear_map)
                else:
                    values = map_bands.compute_tile(X, no_data, devices[worker])
                no_data_count += int(np.count_nonzero(np.isnan(values[:, 0])))
                with translate_write_errors("a temporary file in TMPDIR"):
                    spools[worker].write(output.encode_pixels(values, position))
                    spools[worker].flush()
                position += len(X)
                report_progress((position - own.start) / (own.stop - own.start))
            return no_data_count

        with (
            ProgressDisplay(visible=comm.rank == 0) as monitor,
            guard_inputs(inputs, comm) as check,
        ):

            def report_progress(fraction: float) -> None:
                comm.poll()
                monitor.advance(fraction)

            monitor.begin("predict")
            no_data_count = sum(run_in_threads(run_worker, worker_count, report_progress))
            check()
        output.write(spools, comm)

    if no_data_count := sum(comm.allgather(no_data_count)):
        cause = " or fail the preprocessing" if model.preprocessing else ""
        notes.append(f"{no_data_count:,} pixels have no data{cause}, and so no prediction")
    if comm.rank == 0:
        for note in notes:
            notice(f"note: {note}")
        if args.output:
            notice(f"wrote {cube.line_count:,} × {cube.sample_count:,} pixels to {args.output}")
    return 0


def _apply_linear_map(X: Array, no_data: Array | None, B: Array, intercept: Array) -> Array:
    values: Array = X.dot(B) + intercept
    if no_data is not None:
        values[no_data] = np.nan
    return values


def _absorb_scale_factor(model: Model, factor: float) -> tuple[Model, float]:
    """The model of the stored values, which saves a float64 pass; and the factor that is left."""
    if model.preprocessing or factor == 1:
        return model, factor
    s = model.solution
    solution = replace(s, x_mean=s.x_mean * factor, x_scale=s.x_scale * factor)
    return replace(model, solution=solution, scale="x"), 1


def _check_options(args: Namespace) -> None:
    if len(args.data) > 1:
        raise InputError(f"an ENVI image must be the only data file, got {len(args.data)} files")
    given, default = create_read_options(args), ReadOptions()
    names = [field.name for field in fields(ReadOptions) if field.name != "drop_missing"]
    unusable = [name for name in names if getattr(given, name) != getattr(default, name)]
    unusable += filter(vars(args).get, ("horizon", "contributions", "opls"))
    if unusable:
        option = "-x" if unusable[0] == "predictors" else f"--{unusable[0].replace('_', '-')}"
        raise InputError(f"{option} does not apply to an ENVI image")
