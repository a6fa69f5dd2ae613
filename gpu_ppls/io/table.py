"""The interface of every file format: named columns, read by row range."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from pathlib import Path

from gpu_ppls.io.blank_rows import BlankRows
from gpu_ppls.io.cells import NumberFormat, NumberParseError
from gpu_ppls.io.columns import TableSchema
from gpu_ppls.io.options import ReadOptions
from gpu_ppls.rows import Array, RowSource

type Origin = tuple[Path, str]  # a resolved path, and a sheet or array in that file
type RowFormatter = Callable[[int], str]  # formats the location of a row, given its index


@dataclass(frozen=True)
class OpenRequest:
    """The parameters for opening a table."""

    options: ReadOptions
    expected_names: Sequence[str] = ()  # names that the header may hold
    for_responses: bool = False
    sheet_option: str = "--sheet"  # the option that gave options.sheet, for messages
    expected_row_count: int | None = None  # that of the responses, which may settle the header
    reserved: Set[Origin] = frozenset()  # the sheets or arrays that hold the responses

    def format_transpose_hint(self) -> str:
        """Return the end of an error that the table's other orientation would avoid."""
        if self.for_responses:
            return ". Its samples seem to be in columns: save it with one sample per row"
        if self.options.transpose:
            return ". Its samples seem to be in rows: remove --transpose"
        return ". Its samples seem to be in columns: add --transpose"


@dataclass(frozen=True)
class ColumnSelection:
    """Columns to read, by index."""

    predictors: Sequence[int] = ()
    numbers: Sequence[int] = ()
    labels: Sequence[int] = ()


@dataclass
class TableSlice:
    """The selected columns of a range of rows. `numbers` is float64, and NaN is missing."""

    predictors: RowSource
    numbers: Array
    labels: list[Array]


@dataclass(frozen=True)
class ReadContext:
    """The resources that a reader may use."""

    thread_count: int
    get_free_memory: Callable[[], int]  # bytes
    get_free_disk: Callable[[str], int]  # bytes, in a directory
    check_cancelled: Callable[[], None]  # raises if the read should stop
    in_memory: bool = True  # whether the predictors of all files fit in memory with a margin
    keep_files_open: bool = True


class Table(ABC):
    """An inspected file. It must be picklable, so it holds no open file."""

    title: str
    n_rows: int
    columns: TableSchema
    notes: Sequence[str] = ()
    hints: Sequence[str] = ()  # possible causes of a name that is not found
    is_parsed = False  # whether reading visits every value, so that validating them is cheap
    item_size = 8
    blank_rows = BlankRows()  # not counted in n_rows
    origin: Origin | None = None  # set if the file holds several sheets or arrays
    number_format = NumberFormat()

    @abstractmethod
    def read(self, rows: slice, selection: ColumnSelection, context: ReadContext) -> TableSlice: ...

    def get_origin(self, column: int) -> Origin | None:
        return self.origin

    def format_location(self, row: int, column: int | None) -> str:
        return f"{self.title}, row {row + 1}{self._format_column(column)}"

    def _parse_cells(self, cells: Sequence[str], first_row: int, columns: Sequence[int]) -> Array:
        """Parse the row-major `cells` of `columns`. An invalid one raises with its location."""
        try:
            return self.number_format.parse_numbers(cells)
        except NumberParseError as error:
            row, position = divmod(error.index, len(columns))
            location = self.format_location(first_row + row, columns[position])
            raise self.number_format.create_parse_error(location, cells[error.index]) from None

    def _format_column(self, column: int | None) -> str:
        if column is None:
            return ""
        name = f" ({self.columns.names[column]!r})" if self.columns.named else ""
        return f", column {column + 1}{name}"
