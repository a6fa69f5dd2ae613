"""Write a prediction map."""

import io
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from gpu_ppls.cli.map_bands import MapBands
from gpu_ppls.cli.rank_output import write_in_rank_order
from gpu_ppls.distributed import Communicator
from gpu_ppls.errors import InputError
from gpu_ppls.io import csv_header, csv_rows
from gpu_ppls.io.envi import DATA_SUFFIXES, EnviCube, format_map_header
from gpu_ppls.output import check_output, open_atomic_writer, translate_write_errors
from gpu_ppls.rows import Array


class MapOutput:
    """The map as ENVI, .npy or CSV, by the suffix of -o. All three are in pixel order."""

    def __init__(self, path: Path | None, cube: EnviCube, bands: MapBands) -> None:
        self._class_names = bands.class_names
        self._cube, self._path = cube, path
        self._header_path: Path | None = None
        suffix = path.suffix.lower() if path else ""
        self._is_text = suffix not in (".hdr", ".img", ".npy")
        if self._is_text:
            if suffix not in ("", ".csv", ".txt"):
                raise InputError(f"-o must end in .hdr, .npy or .csv for a map, got {path}")
            self._header = csv_header(["line", "sample", *bands.names])
        elif suffix == ".npy":
            is_vector = bands.model.single_response and len(bands.names) == 1
            shape = cube.line_count, cube.sample_count, *[len(bands.names)] * (not is_vector)
            stream = io.BytesIO()
            npy.write_array_header_1_0(
                stream, {"descr": "<f8", "fortran_order": False, "shape": shape}
            )
            self._header = stream.getvalue()
        else:
            assert path
            self._header = format_map_header(
                cube, bands.names, bands.class_names, bands.header_fields
            )
            if suffix == ".img":
                self._header_path = path.with_suffix(".hdr")
            else:
                self._header_path, stem = path, path.with_suffix("")
                self._path = stem if stem.suffix.lower() == ".img" else Path(f"{stem}.img")

    def check_paths(self, inputs: list[Path]) -> None:
        for path in filter(None, (self._header_path, self._path)):
            check_output(path, inputs)
        for suffix in DATA_SUFFIXES if self._header_path else ():
            assert self._header_path
            other = Path(f"{self._header_path.with_suffix('')}{suffix}")
            if other != self._path and other.is_file():
                raise InputError(
                    f"{other} exists, and could be read as the data file of {self._header_path}: "
                    "give -o another name"
                )

    def encode_pixels(self, values: Array, first_pixel: int) -> bytes:
        if not self._is_text:
            return values.astype("<f8", copy=False).tobytes()
        width = self._cube.sample_count
        labels = [b""] * len(values)
        if self._class_names:
            cells = [*(b"," + csv_header([name])[:-1] for name in self._class_names), b","]
            labels = [cells[i] for i in np.nan_to_num(values[:, 0], nan=-1).astype(int).tolist()]
            values = values[:, 1:]
        rows = zip(labels, csv_rows(values, [""] * len(values)).splitlines(True), strict=True)
        return b"".join(
            b"%d,%d%s%s" % (*divmod(pixel, width), *row)
            for pixel, row in enumerate(rows, first_pixel)
        )

    def write(self, spools: list[IO[bytes]], comm: Communicator) -> None:
        """Collective. Neither ENVI file is replaced until both are written."""
        with translate_write_errors("a temporary file in TMPDIR"):
            for spool in spools[1:]:
                spool.seek(0)
                shutil.copyfileobj(spool, spools[0])
            spools[0].flush()
        with ExitStack() as stack:
            if self._header_path and comm.rank == 0:
                stream = stack.enter_context(open_atomic_writer(self._header_path))
                stream.write(self._header)
                stream.flush()
            header = b"" if self._header_path else self._header
            write_in_rank_order(spools[0], header, self._path, comm)
