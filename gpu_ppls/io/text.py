"""Delimited text: index the file's blocks once, then parse those that a row range overlaps."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from gpu_ppls.errors import InputError
from gpu_ppls.io import limits
from gpu_ppls.io.blank_rows import BlankRows
from gpu_ppls.io.cells import to_labels
from gpu_ppls.io.grid import GridTable, build_transposed_grid
from gpu_ppls.io.header import count_cells
from gpu_ppls.io.layout import detect_layout, get_sample_size
from gpu_ppls.io.separators import SPACES, detect_separator, split_line
from gpu_ppls.io.sources import allocate_matrix, iterate_overlaps, to_index
from gpu_ppls.io.table import ColumnSelection, OpenRequest, ReadContext, Table, TableSlice
from gpu_ppls.io.text_blocks import TextBlock
from gpu_ppls.io.text_file import TextFile
from gpu_ppls.rows import Array, shift_slice

MIN_ARROW_BYTES = 3 << 20  # below this, parsing takes less time than importing Arrow
_HEAD_LINES = 400
_HEAD_BYTES = 1 << 20
MAX_THREADS = 8
_BYTES_PER_THREAD = 32 << 20  # of the result, so that the threads' own arrays stay small beside it


def _map_in_threads[T, R](work: Callable[[T], R], jobs: Iterable[T], threads: int) -> Iterator[R]:
    """Like `map`, with a bounded number of pending jobs."""
    if threads == 1:
        yield from map(work, jobs)
        return
    from concurrent.futures import Future, ThreadPoolExecutor

    with ThreadPoolExecutor(threads) as pool:
        running: deque[Future[R]] = deque()
        for job in jobs:
            running.append(pool.submit(work, job))
            if len(running) > 2 * threads:
                yield running.popleft().result()
        yield from (future.result() for future in running)


class TextTable(Table):
    is_parsed = True

    def __init__(self, path: Path, request: OpenRequest, context: ReadContext) -> None:
        self.title, self._file = str(path), TextFile(path, request.options.encoding)
        # For each block, and then for the end: the bytes, records and lines before it.
        self._offsets, self._records, self._lines = [0], [0], [0]
        head, last, blanks = self._scan_file(request, context)
        if not head:
            raise InputError(f"{path} is empty")
        self._separator = detect_separator(self.title, head, request.options)
        rows = [split_line(line, self._separator) for line in head[: self._get_head_size(head)]]
        unseen = min(self._records[-1] - len(rows), len(last), max(len(rows) // 4, 4))
        last_lines = last.get_lines(slice(len(last) - unseen, None))
        tail = [split_line(line, self._separator) for line in last_lines]
        decimal = None if self._separator == ";" else "."
        layout = detect_layout(
            self.title, rows, tail, self._records[-1], request, self._format_line, decimal
        )
        self.columns, self.number_format = layout.columns, layout.number_format
        self.hints = self._file.describe_encoding()
        self.notes = [*self.hints, *layout.notes]
        self._first_row = layout.leading_row_count
        self.n_rows = self._records[-1] - layout.leading_row_count - layout.trailing_row_count
        # A line of separators is at least this long, and so is an empty line of a single column.
        lengths = blanks[2] if self._separator == SPACES else blanks[2] - blanks[3]
        has_cells = lengths >= len(self.columns.names) - 1
        blank_rows = BlankRows(blanks[0], blanks[1], has_cells)
        self.blank_rows = blank_rows.crop(self._first_row, self.n_rows, self.columns.named)

    def _scan_file(
        self, request: OpenRequest, context: ReadContext
    ) -> tuple[list[str], TextBlock, Array]:
        """Index the file, and return its first lines, its last block and its blank lines."""
        head: list[str] = []
        last, blanks = TextBlock(b""), [np.empty((4, 0), np.int64)]
        row_limit = None if request.for_responses else request.options.rows
        for block in self._file.iterate_blocks():
            context.check_cancelled()
            if len(head) < 12 or self._offsets[-1] < _HEAD_BYTES:
                head += block.get_lines(slice(_HEAD_LINES - len(head)))
            offsets = np.array([[self._records[-1]], [self._lines[-1] + 1], [0], [0]])
            blanks.append(block.find_blank_lines() + offsets)
            self._offsets.append(self._offsets[-1] + block.size)
            self._records.append(self._records[-1] + len(block))
            self._lines.append(self._lines[-1] + block.line_count)
            last = block if len(block) else last
            if row_limit and self._records[-1] > row_limit + 2 * _HEAD_LINES:
                break
        return head, last, np.hstack(blanks)

    def _get_head_size(self, head: list[str]) -> int:
        """Count the title lines, which are far shorter than data rows, plus a sample of rows."""
        width = len(split_line(head[-1], self._separator))
        limits.check_column_count(self.title, width)
        long = (i for i, line in enumerate(head) if len(line.strip(self._separator)) >= width)
        return next(long, 0) + get_sample_size(width)

    def _read_raw_blocks(self, records: slice) -> Iterator[tuple[bytes, slice, int]]:
        """Yield each block, its requested records and the file index of the first of them."""
        with self._file.open_bytes() as stream:
            for index, within in iterate_overlaps(records, self._records):
                stream.seek(self._offsets[index])
                size = self._offsets[index + 1] - self._offsets[index]
                raw = stream.read(size)
                if len(raw) < size:
                    raise InputError(f"{self.title} changed while it was being read")
                yield raw, within, self._records[index] + within.start

    def _find_record(self, record: int) -> tuple[int, TextBlock, int]:
        """Return the index of a record's block, the block, and the record's index within it."""
        one = slice(record, record + 1)
        [(index, _)] = iterate_overlaps(one, self._records)
        [(raw, within, _)] = self._read_raw_blocks(one)
        return index, TextBlock(raw), within.start

    def _format_line(self, record: int) -> str:
        index, block, within = self._find_record(record)
        return f"{self.title}, line {self._lines[index] + block.count_lines_before(within) + 1}"

    def format_location(self, row: int, column: int | None) -> str:
        return self._format_line(row + self._first_row) + self._format_column(column)

    def read(self, rows: slice, selection: ColumnSelection, context: ReadContext) -> TableSlice:
        count, width = rows.stop - rows.start, len(self.columns.names)
        predictors = allocate_matrix(count, len(selection.predictors), context)
        numbers = np.empty((count, len(selection.numbers)))
        numeric = np.zeros(width, dtype=bool)
        numeric[[*selection.predictors, *selection.numbers]] = True
        x_index, y_index = to_index(selection.predictors), to_index(selection.numbers)
        codec = self._file.codec
        # In Shift-JIS and its like, the second byte of a character may be that of '|'.
        is_bytewise = self._separator != "|" or codec == "utf-8"
        use_arrow = self._offsets[-1] > MIN_ARROW_BYTES and is_bytewise
        if use_arrow:
            from gpu_ppls.io import arrow_parser

        def parse_job(job: tuple[bytes, slice, int]) -> list[Array]:
            raw, within, record = job
            block, row, parsed = TextBlock(raw, codec), record - self._first_row, None
            if use_arrow:
                lines = block.get_bytes(within), block.get_line_ends(within)
                marks = self._separator, self.number_format
                parsed = arrow_parser.parse_block(*lines, *marks, numeric, selection.labels, codec)
            parsed = parsed or self._parse_lines(block.get_lines(within), row, numeric, selection)
            values, cells = parsed
            for target, columns in (predictors, x_index), (numbers, y_index):
                target[row - rows.start :][: len(values)] = values[:, columns]
            return list(map(to_labels, cells))

        labels = [[to_labels([])] * len(selection.labels)]
        jobs = self._read_raw_blocks(shift_slice(rows, self._first_row))
        threads = min(context.thread_count, MAX_THREADS, 2 + predictors.nbytes // _BYTES_PER_THREAD)
        for block_labels in _map_in_threads(parse_job, jobs, threads if use_arrow else 1):
            context.check_cancelled()
            labels.append(block_labels)
        return TableSlice(predictors, numbers, list(map(np.concatenate, zip(*labels, strict=True))))

    def _parse_lines(
        self, lines: list[str], first_row: int, numeric: Array, selection: ColumnSelection
    ) -> tuple[Array, list[list[str]]]:
        """As `arrow_parser.parse_block`, but for any block, cell by cell."""
        width = len(self.columns.names)
        rows = [split_line(line, self._separator) for line in lines]
        for index, row in enumerate(rows):
            if len(row) != width and (len(row) < width or count_cells(row) > width):
                raise InputError(
                    f"{self.format_location(first_row + index, None)} has {len(row):,} cell(s) "
                    f"where the table has {width:,} columns: {lines[index][:30]!r}"
                )
        values = np.empty((len(rows), width))
        columns = np.flatnonzero(numeric).tolist()
        cells = [row[column] for row in rows for column in columns]
        values[:, numeric] = self._parse_cells(cells, first_row, columns).reshape(len(rows), -1)
        return values, [[row[column] for row in rows] for column in selection.labels]


def open_text(path: Path, request: OpenRequest, context: ReadContext) -> Table:
    if not request.options.transpose:
        return TextTable(path, request, context)
    lines: list[str] = []
    numbers: list[int] = []
    size, above = 0, 0
    file = TextFile(path, request.options.encoding)
    for block in file.iterate_blocks():
        size += block.size
        limits.check_in_memory_size(str(path), size, "--transpose")
        lines += block.get_lines()
        numbers += [above + block.count_lines_before(record) + 1 for record in range(len(block))]
        above += block.line_count
    if not lines:
        raise InputError(f"{path} is empty")
    separator = detect_separator(str(path), lines[:_HEAD_LINES], request.options)
    rows = (split_line(line, separator) for line in lines)
    grid = build_transposed_grid(str(path), "line", zip(numbers, rows, strict=True))
    table = GridTable(grid, request, None if separator == ";" else ".")
    table.hints = file.describe_encoding()
    table.notes = [*table.hints, *table.notes]
    return table
