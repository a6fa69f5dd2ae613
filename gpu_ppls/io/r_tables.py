"""Choose the table among the objects of an R data file."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from gpu_ppls.errors import InputError
from gpu_ppls.io import limits
from gpu_ppls.io.arrays import ArrayTable, StoredArray
from gpu_ppls.io.grid import Grid, GridColumn, GridTable, build_transposed_grid
from gpu_ppls.io.r_objects import FORMAT_NAME, RArray, RList, read_r_file
from gpu_ppls.io.table import OpenRequest, ReadContext, Table
from gpu_ppls.names import NameIndex, format_names, normalize_name
from gpu_ppls.rows import Array


class RArrayTable(ArrayTable):
    """The arrays of a workspace or a list, or a data frame with a matrix column."""

    format_name = FORMAT_NAME

    def __init__(self, path: Path, request: OpenRequest, scope: str, source: RList) -> None:
        self._scope, self._row_names = scope, source.row_names
        self._arrays = {k: v for k, v in source.members.items() if isinstance(v, RArray)}
        super().__init__(path, request)
        used = {self._main.name, *(array.name for array, _ in self._auxiliary.values())}
        self._arrays = {name: self._arrays[name] for name in used}  # it is sent to every rank

    def _list_arrays(self) -> Iterator[StoredArray]:
        for name, array in self._arrays.items():
            yield StoredArray(name, array.values.shape, array.values.dtype)

    def _read_labels(self, array: StoredArray, axis: int) -> Sequence[str] | None:
        labels = self._arrays[array.name].labels[axis]
        return labels if axis else self._row_names or labels

    def _read_rows(self, array: StoredArray, rows: slice, context: ReadContext) -> Array:
        # A copy, because dropping rows compacts the predictors in place.
        return array.slice_rows(self._arrays[array.name].values, rows).copy()


def _has_matrix(member: RArray | RList) -> bool:
    if isinstance(member, RArray):
        return member.values.dtype.kind == "f" and min((*member.values.shape, 1)[:2]) > 1
    return any(map(_has_matrix, member.members.values()))


def _is_table(member: RArray | RList) -> bool:
    if isinstance(member, RArray):
        return _has_matrix(member)
    return member.is_data_frame or any(map(_is_table, member.members.values()))


def _open_data_frame(title: str, frame: RList, request: OpenRequest) -> Table:
    """Read a frame of vectors by the rules for a sheet, whose first row holds the names."""
    columns = {k: v.values.ravel() for k, v in frame.members.items() if isinstance(v, RArray)}
    row_count = len(next(iter(columns.values()), ()))
    if not row_count:
        raise InputError(f"{title} is empty")
    if any(len(values) != row_count for values in columns.values()):
        raise InputError(f"{title} has columns of different lengths")
    limits.check_column_count(title, len(columns))
    grid_columns = [
        GridColumn(name, values) if values.dtype.kind == "f" else _join_cells(name, values.tolist())
        for name, values in columns.items()
    ]
    if frame.row_names and len(frame.row_names) == row_count:
        grid_columns.insert(0, _join_cells("", frame.row_names))
    numbers = range(1, len(grid_columns) + 1)
    grid = Grid(title, grid_columns, ("row", range(row_count + 1)), ("column", numbers))
    if request.options.transpose:
        cells = (column.get_cells(slice(0, row_count + 1)) for column in grid_columns)
        grid = build_transposed_grid(title, "row", enumerate(zip(*cells, strict=True)))
    header = request.options.header if request.options.transpose else True
    options = replace(request.options, header=header, decimal=".")
    return GridTable(grid, replace(request, options=options))


def _join_cells(name: str, cells: Sequence[str]) -> GridColumn:
    return GridColumn("\0".join([name, *cells]))


def _choose_list(path: Path, scope: str, source: RList, request: OpenRequest) -> str | None:
    """Return the list or frame in `source` that holds the table, or None if its arrays do."""
    members = source.members
    names = [name for name, member in members.items() if _is_table(member)]
    names = [
        name for name in names if (path.resolve(), scope + name) not in request.reserved
    ] or names
    expected = set(map(normalize_name, request.expected_names))
    names = [name for name in names if normalize_name(name) not in expected] or names
    lists = {name: member for name in names if isinstance(member := members[name], RList)}
    if not lists or (source.is_data_frame and len(lists) < len(names)):
        return None
    matching = [k for k, v in lists.items() if expected & set(map(normalize_name, v.members))]
    for found in (names, matching):
        if len(found) == 1:
            return found[0]
    raise InputError(
        f"{path} holds several tables ({format_names([scope + name for name in names])}): "
        f"choose one with {request.sheet_option}"
    )


def open_r_file(path: Path, request: OpenRequest) -> Table:
    """The sheet option names an object, or a member of one as 'object/member'."""
    source, scope, sheet = read_r_file(path), "", request.options.sheet
    while True:
        names = list(source.members)
        head, _, tail = (sheet or "").replace("$", "/").partition("/")
        if sheet and (index := NameIndex(names, str(path), "object").find(head)) is not None:
            name: str | None = names[index]
            sheet = (tail or None) if isinstance(source.members[names[index]], RList) else sheet
        elif sheet and sum(map(_is_table, source.members.values())) > 1:
            raise NameIndex(names, str(path), "object").create_missing_error(
                sheet, request.sheet_option
            )
        else:
            name = _choose_list(path, scope, source, request)
        if name is None or not isinstance(member := source.members[name], RList):
            break
        source, scope = member, scope + f"{name}/" * bool(name)
    request = replace(request, options=replace(request.options, sheet=sheet))
    if not source.is_data_frame or _has_matrix(source) or sheet:
        return RArrayTable(path, request, scope, source)
    name = scope.removesuffix("/")
    table = _open_data_frame(f"{path}, object {name!r}" if name else str(path), source, request)
    table.origin = (path.resolve(), name) if name else None
    return table
