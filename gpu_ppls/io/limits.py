"""Size limits, far above real use, that reject a file before it exhausts memory."""

from gpu_ppls.errors import InputError
from gpu_ppls.memory import format_bytes

MAX_COLUMNS = 2_000_000
MAX_LINE_BYTES = 64_000_000
MAX_IN_MEMORY_BYTES = 1_000_000_000  # for sheets, UTF-16 and transposed text
MAX_SHEET_CELLS = 100_000_000
# Compressed data is rejected only if it exceeds both of these.
MAX_DECOMPRESSED_BYTES = 250_000_000
MAX_COMPRESSION_RATIO = 300


def check_column_count(title: str, count: int) -> None:
    if count > MAX_COLUMNS:
        raise InputError(f"{title} has {count:,} columns, and the limit is {MAX_COLUMNS:,}")


def check_decompressed_size(title: str, compressed: int, decompressed: int) -> None:
    if decompressed > max(MAX_DECOMPRESSED_BYTES, MAX_COMPRESSION_RATIO * compressed):
        raise InputError(
            f"{title} unpacks to over {MAX_COMPRESSION_RATIO} times its size, which is past the "
            "limit: if it really is data, save it uncompressed"
        )


def check_in_memory_size(title: str, size: int, format_name: str) -> None:
    if size > MAX_IN_MEMORY_BYTES:
        raise InputError(
            f"{title} is past the limit of {format_bytes(MAX_IN_MEMORY_BYTES)} for {format_name}: "
            "save it as .npy, or as UTF-8 text with one sample per line"
        )
