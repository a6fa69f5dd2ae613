"""Stream the pixels of an image as small matrices, in bounded memory."""

from collections.abc import Iterator
from io import FileIO

import numpy as np

from gpu_ppls.io.envi import EnviCube
from gpu_ppls.io.errors import translate_read_errors
from gpu_ppls.io.sources import to_index
from gpu_ppls.rows import Array, get_storage_dtype, iterate_slices

# Per band of a BSQ block. Shorter reads are slow on a disk, and a power of 2 collides in the cache.
MIN_EXTENT_BYTES = 2065 * 64
MAX_BLOCK_BYTES = 1 << 25


class PixelReader:
    """Reads `bands` of `cube` in tiles of about `tile_elements`. Each thread needs its own.

    The values are divided by `divisor`, which is the part of the scale factor left to the reader.
    With `allow_missing`, the no-data value becomes NaN in its band, and masks no pixel.
    """

    def __init__(
        self,
        cube: EnviCube,
        bands: Array,
        tile_elements: int,
        divisor: float,
        *,
        allow_missing: bool,
        as_float64: bool,
    ) -> None:
        self._allow_missing = allow_missing
        self._cube, self._bands, self._band_count = cube, to_index(bands.tolist()), len(bands)
        self._tile_pixels = max(tile_elements // cube.band_count, 1)
        pixel_bytes = cube.band_count * cube.dtype.itemsize
        extent_pixels = min(cube.record_width, MIN_EXTENT_BYTES // cube.dtype.itemsize)
        self._block_pixels = max(
            self._tile_pixels, min(extent_pixels, MAX_BLOCK_BYTES // pixel_bytes)
        )
        self._stored = np.empty(self._block_pixels * pixel_bytes, np.uint8)
        dtype = np.float64 if as_float64 or divisor != 1 else get_storage_dtype(cube.dtype)
        self._values, self._divisor = np.empty(self._tile_pixels * len(bands), dtype), divisor

    def iterate_tiles(self, pixels: slice) -> Iterator[tuple[Array, Array | None]]:
        """Yield each (pixels, bands) tile and, if it has any, a mask of its no-data pixels.

        A tile is valid until the next is drawn. Non-finite values are not in the mask.
        """
        cube = self._cube
        blocks = cube.iterate_blocks(pixels, self._block_pixels)
        with translate_read_errors(str(cube.data_path), "ENVI"), FileIO(cube.data_path) as file:
            for block in blocks:
                stored = cube.read_block(file, block, self._stored)
                for columns in iterate_slices(0, block.shape[2], self._tile_pixels):
                    yield self._convert(stored[:, self._bands, columns])

    def _convert(self, stored: Array) -> tuple[Array, Array | None]:
        """Convert (records, bands, pixels) to a matrix, keeping the contiguous axis contiguous."""
        cube, is_bip = self._cube, self._cube.record_width == 1
        lines = stored[:, :, 0] if is_bip else stored.transpose(1, 0, 2)
        is_ignored, no_data = self._find_ignored(lines), None
        if self._divisor != 1 or cube.dtype != self._values.dtype:
            values = self._values[: lines.size].reshape(lines.shape)
            values[...] = lines
            if self._divisor != 1:
                values *= 1 / self._divisor
            lines = values
        if is_ignored is not None and self._allow_missing:
            lines[is_ignored] = np.nan
        elif is_ignored is not None:
            no_data = is_ignored.any(axis=1 if is_bip else 0).ravel()
        return (lines if is_bip else lines.reshape(self._band_count, -1).T), no_data

    def _find_ignored(self, stored: Array) -> Array | None:
        """Return the mask of the no-data value, or None if `stored` does not contain it."""
        if (marker := self._cube.ignore_value) is None:
            return None
        # The marker is usually below all data, and a minimum takes half the time of a mask.
        if stored.dtype.kind != "f" and marker <= 0 and stored.min() > marker:
            return None
        is_ignored: Array = stored == marker
        return is_ignored if is_ignored.any() else None
