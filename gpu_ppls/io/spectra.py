"""Read files of spectra on one axis as the rows of a table, with the file stems as ids."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, cast

import numpy as np

from gpu_ppls.errors import InputError
from gpu_ppls.io import limits
from gpu_ppls.io.cells import format_cell, to_labels
from gpu_ppls.io.columns import ID, INDEX, TableSchema
from gpu_ppls.io.errors import check_regular_file
from gpu_ppls.io.partition import RowPartition
from gpu_ppls.io.sources import allocate_matrix, iterate_overlaps, to_index
from gpu_ppls.io.spectrum_formats import SPECTRUM_READERS, Spectrum
from gpu_ppls.io.table import ColumnSelection, OpenRequest, ReadContext, Table, TableSlice
from gpu_ppls.io.text_spectra import read_text_spectrum
from gpu_ppls.io.wavelengths import compute_tolerance, find_points, format_axis, parse_wavelengths
from gpu_ppls.names import NameIndex, format_names
from gpu_ppls.rows import Array, shift_slice

TEXT_SUFFIXES = {".csv", ".tsv", ".txt", ".dat", ".dpt", ".asc", ".prn", ".xy"}
MAX_CACHED_BYTES = 64 << 20  # of values kept from opening the files; others are parsed again


def get_stem(path: Path) -> str:
    return Path(path.name.removesuffix(".gz")).stem


def list_directory(directory: Path, request: OpenRequest) -> tuple[list[Path], list[str]]:
    """Return the spectrum files in natural order, and a note on any other files."""
    options = request.options
    named = (*options.y_files, options.validate, options.validate_y, options.test, options.test_y)
    excluded = {path.resolve() for path in named if path}
    files = [p for p in directory.iterdir() if not p.name.startswith(".") and not p.is_dir()]
    files = sorted((p for p in files if p.resolve() not in excluded), key=_get_natural_key)
    suffixes = [Path(path.name.lower().removesuffix(".gz")).suffix for path in files]
    accepted = SPECTRUM_READERS.keys() & suffixes or TEXT_SUFFIXES
    found = [path for path, suffix in zip(files, suffixes, strict=True) if suffix in accepted]
    if not found:
        raise InputError(f"{directory} is a directory without spectrum files: name the files in it")
    [(stem, count)] = Counter(map(get_stem, found)).most_common(1)
    if count > 1:
        names = format_names([path.name for path in found if get_stem(path) == stem])
        raise InputError(
            f"{directory} has several files for one id ({names}): name the files to use"
        )
    skipped = [p.name for p, suffix in zip(files, suffixes, strict=True) if suffix not in accepted]
    note = f"{directory}: skipped {len(skipped):,} file(s) of other types: {format_names(skipped)}"
    return found, [note] * bool(skipped)


def _get_natural_key(path: Path) -> tuple[list[Any], str]:
    """Sort s2 before s10."""
    parts = re.split(r"(\d+)", path.name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path.name


@dataclass(frozen=True)
class _FileSummary:
    """What every rank learns of a file from the rank that opened it."""

    labels: list[str]
    unit: str
    values: Array | None


class AxisIndex(NameIndex):
    """Also finds a model's predictor by its wavelength, as '900 nm' at 900."""

    def __init__(self, table: "SpectraTable", suggest: Callable[[Sequence[str]], str]) -> None:
        super().__init__(table.columns.names, table.title, suggest=suggest)
        self._axis = table.axis

    def require_all(self, names: Sequence[str], owner: str | None = None) -> list[int]:
        points = find_points(self._axis, parse_wavelengths(names)[0]).tolist()
        own_names = [
            name if point < 0 or name in self._exact else self.names[point + 1]
            for name, point in zip(names, points, strict=True)
        ]
        return super().require_all(own_names, owner)


class SpectraTable(Table):
    """An id column, then one column for each point of the first spectrum's axis."""

    is_parsed = True
    hints = ("it holds spectra alone: responses come from --y-file, and axes must agree",)

    def __init__(
        self, title: str, paths: Sequence[Path], request: OpenRequest, partition: RowPartition
    ) -> None:
        """Collective."""
        self.title, self._paths, self._request = title, paths, request
        self.axis = self._read_file(paths[0], partition.context)[0].axis
        limits.check_column_count(title, len(self.axis))
        self._tolerance = compute_tolerance(self.axis)

        def summarize_file(path: Path) -> _FileSummary:
            spectra = self._read_file(path, partition.context)
            values = self._stack_spectra(path, spectra)
            is_cached = values.nbytes * len(paths) <= MAX_CACHED_BYTES
            units = sorted({spectrum.unit for spectrum in spectra})
            return _FileSummary(
                [s.label for s in spectra], ", ".join(units), values if is_cached else None
            )

        self._files = cast(
            list[_FileSummary], partition.open_tables(paths, cast(Any, summarize_file))
        )
        self._starts = [0, *accumulate(len(file.labels) for file in self._files)]
        self.n_rows = self._starts[-1]
        self._check_units()
        self._ids = to_labels(
            name
            for path, file in zip(paths, self._files, strict=True)
            for name in _name_rows(path, file)
        )
        self.columns = TableSchema(["id", *format_axis(self.axis)], True, {0: ID}, [0])
        if len(paths) == 1 and self.n_rows > 1 and not _has_distinct_labels(self._files[0]):
            self.columns.labels, self.columns.ids = {0: INDEX}, []  # so rows pair by position

    def _check_units(self) -> None:
        """Absorbance and transmittance look alike as numbers, and must not be mixed."""
        units: dict[str, Path] = {}
        for path, file in zip(self._paths, self._files, strict=True):
            for unit in re.findall("absorbance|transmittance|reflectance", file.unit.lower()):
                units.setdefault(unit, path)
        if len(units) > 1:
            found = " and ".join(f"{unit} in {path}" for unit, path in units.items())
            raise InputError(f"the spectra have different units: {found}")

    def _read_file(self, path: Path, context: ReadContext) -> list[Spectrum]:
        check_regular_file(path)
        if read := SPECTRUM_READERS.get(path.suffix.lower()):
            spectra = read(path)
        else:
            spectra = [read_text_spectrum(path, self._request, context)]
        if not spectra or not all(len(spectrum.axis) for spectrum in spectra):
            raise InputError(f"{path} is empty")
        if not all(np.isfinite(spectrum.axis).all() for spectrum in spectra):
            raise InputError(f"{path} has a missing or infinite value on its axis")
        return spectra

    def _stack_spectra(self, path: Path, spectra: Sequence[Spectrum]) -> Array:
        rows = []
        for number, spectrum in enumerate(spectra, 1):
            axis, values = spectrum.axis, spectrum.values
            if (axis[-1] - axis[0]) * (self.axis[-1] - self.axis[0]) < 0:
                axis, values = axis[::-1], values[::-1]
            if len(axis) != len(self.axis):
                found, expected = (
                    f"{len(a):,} points from {a[0]:g} to {a[-1]:g}" for a in (axis, self.axis)
                )
            elif (is_different := abs(axis - self.axis) > self._tolerance).any():
                point = int(is_different.argmax())
                found, expected = (
                    f"point {point + 1} at {a[point]:.8g}" for a in (axis, self.axis)
                )
            else:
                rows.append(values)
                continue
            location = f"{path}, spectrum {number}" if len(spectra) > 1 else path
            raise InputError(
                f"{location} has {found}, but {self._paths[0]} has {expected}: spectra must have "
                "the same axis, so resample them to one"
            )
        return np.array(rows)

    def format_location(self, row: int, column: int | None) -> str:
        [(index, within)] = iterate_overlaps(slice(row, row + 1), self._starts)
        spectrum = f", spectrum {within.stop}" * (len(self._files[index].labels) > 1)
        point = f", at {self.columns.names[column]}" if column else ""
        return f"{self._paths[index]}{spectrum}{point}"

    def read(self, rows: slice, selection: ColumnSelection, context: ReadContext) -> TableSlice:
        numeric = [*selection.predictors, *selection.numbers]
        if 0 in numeric:
            raise InputError(f"{self.title}: 'id' holds the file names, not numbers")
        count, extra = rows.stop - rows.start, [*selection.numbers, *filter(None, selection.labels)]
        predictors = allocate_matrix(count, len(selection.predictors), context)
        others = np.empty((count, len(extra)))
        x_index, other_index = (
            to_index([c - 1 for c in cs]) for cs in (selection.predictors, extra)
        )
        for index, within in iterate_overlaps(rows, self._starts) if numeric or extra else ():
            context.check_cancelled()
            path, values = self._paths[index], self._files[index].values
            if values is None:
                values = self._stack_spectra(path, self._read_file(path, context))
            if len(values) != len(self._files[index].labels):
                raise InputError(f"{path} changed while it was being read")
            target = shift_slice(within, self._starts[index] - rows.start)
            predictors[target], others[target] = (
                values[within, x_index],
                values[within, other_index],
            )
        labels = [
            to_labels(map(format_cell, others[:, extra.index(c)].tolist()))
            if c
            else self._ids[rows]
            for c in selection.labels
        ]
        return TableSlice(predictors, others[:, : len(selection.numbers)], labels)


def _has_distinct_labels(file: _FileSummary) -> bool:
    return all(file.labels) and len(set(file.labels)) == len(file.labels)


def _name_rows(path: Path, file: _FileSummary) -> list[str]:
    stem, count = get_stem(path), len(file.labels)
    if count == 1:
        return [stem]
    return file.labels if _has_distinct_labels(file) else [f"{stem}_{i + 1}" for i in range(count)]
