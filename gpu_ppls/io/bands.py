"""Match the bands of an image to a model's predictors."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from gpu_ppls.errors import InputError
from gpu_ppls.io.envi import EnviCube
from gpu_ppls.io.wavelengths import compute_step, find_points, parse_wavelengths
from gpu_ppls.names import NameIndex, format_names
from gpu_ppls.rows import Array

_UNIT_FACTORS = (1, 1e3, 1e-3)  # one side may be in micrometres and the other in nanometres


def match_bands(cube: EnviCube, names: Sequence[str], named: bool) -> tuple[Array, list[str]]:
    """Return the band index of each predictor, and notes. `named` is False for generated names."""
    flags = cube.header.get_numbers("bbl", cube.band_count)
    is_good = np.full(cube.band_count, True) if flags is None else flags != 0
    bands, notes = _match_by_wavelength(cube, names) if named else None, []
    if bands is None and named:
        bands = _match_by_name(cube, names)
    if bands is None:
        bands = _match_by_position(cube, len(names), is_good)
        if named or "wavelength" in cube.header.fields:
            notes.append(f"{cube.title}: bands are matched to the predictors by position")
    if bad := list(compress(names, ~is_good[bands])):
        raise InputError(
            f"{cube.title}: 'bbl' marks {len(bad):,} band(s) that the model uses as bad "
            f"({format_names(bad)}): fit the model without them, with --drop"
        )
    return bands, notes


def _match_by_wavelength(cube: EnviCube, names: Sequence[str]) -> Array | None:
    """Return None unless both the header and all `names` give wavelengths."""
    values, errors = parse_wavelengths(names)
    if np.isnan(values).any():
        return None
    if (wavelengths := cube.header.get_numbers("wavelength", cube.band_count)) is None:
        return None
    # A name may be a rounded wavelength, if rounding cannot conceal a shift of the axis.
    bands = max(
        (
            find_points(axis, values, np.minimum(0.99 * errors, compute_step(axis) / 4))
            for axis in np.multiply.outer(_UNIT_FACTORS, wavelengths)
        ),
        key=lambda found: (found >= 0).sum(),
    )
    is_missing = np.full(len(names), True)
    is_missing[np.unique(bands, return_index=True)[1]] = False  # a band serves one predictor
    if missing := list(compress(names, is_missing | (bands < 0))):
        if _are_band_numbers(values, cube.band_count):
            return None
        raise InputError(
            f"{cube.title} has no band at {len(missing):,} wavelength(s) of the model: "
            f"{format_names(missing)}. Its {cube.band_count:,} bands run from "
            f"{wavelengths[0]:g} to {wavelengths[-1]:g}: resample it to the model's axis"
        )
    return bands


def _are_band_numbers(values: Array, band_count: int) -> bool:
    """Whether the names are counters, such as V1, V2, ..., perhaps with bad bands left out."""
    is_counter = (values % 1 == 0).all() and (np.diff(values) > 0).all() and 0 <= values[0] < 20
    return bool(is_counter and values[-1] <= band_count)


def _match_by_name(cube: EnviCube, names: Sequence[str]) -> Array | None:
    """Return None unless some of `names` are among the header's band names."""
    band_names = cube.header.get_items("band names")
    index = NameIndex(band_names, cube.title, "band")
    if len(band_names) == cube.band_count and any(index.find(n) is not None for n in names):
        return np.array(index.require_all(names, "the model"))
    return None


def _match_by_position(cube: EnviCube, predictor_count: int, is_good: Array) -> Array:
    for bands in (np.flatnonzero(is_good), np.arange(cube.band_count)):
        if len(bands) == predictor_count:
            return bands
    good = "" if is_good.all() else f", {is_good.sum():,} of them good"
    raise InputError(
        f"{cube.title} has {cube.band_count:,} bands{good}, but the model has {predictor_count:,} "
        "predictors, and without wavelengths on both sides they are matched by position"
    )
