"""Read spreadsheets."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from gpu_ppls.errors import InputError
from gpu_ppls.io import limits, xlsx
from gpu_ppls.io.cells import UNCALCULATED, detect_number_format, format_cell, is_number
from gpu_ppls.io.errors import import_optional, translate_read_errors
from gpu_ppls.io.grid import GridTable, build_grid, build_transposed_grid
from gpu_ppls.io.header import has_expected_name
from gpu_ppls.io.table import OpenRequest, Table
from gpu_ppls.names import NameIndex, format_names

_PREVIEW_ROWS = 40


def _choose_sheet(book: Any, path: Path, request: OpenRequest) -> str:
    """Return the requested sheet, the only numeric one, or the only one with the expected names."""
    names: list[str] = book.sheet_names
    option = request.sheet_option
    if request.options.sheet is not None:
        return names[NameIndex(names, str(path), "sheet").require(request.options.sheet, option)]
    names = [name for name in names if (path.resolve(), name) not in request.reserved] or names
    if len(names) == 1:
        return names[0]
    tables, matching = [], []
    for name in names:
        rows = book.get_sheet_by_name(name, load_merged_cells=False).to_python(nrows=_PREVIEW_ROWS)
        preview = [list(map(format_cell, row)) for row in rows]
        if any(is_number(cell) for row in preview for cell in row):
            tables.append(name)
            if any(has_expected_name(row, request.expected_names) for row in preview):
                matching.append(name)
    for found in (tables, matching):
        if len(found) == 1:
            return found[0]
    raise InputError(
        f"{path} has the sheets {format_names(tables or names)}: choose one with {option}"
    )


def _is_blank(row: list[Any]) -> bool:
    return not any(format_cell(value).strip() for value in row)


def _mark_uncalculated(
    values: list[list[Any]], top: int, left: int, cells: list[tuple[int, int]]
) -> list[list[Any]]:
    """Return the sheet from cell A1, with the UNCALCULATED error in `cells`."""
    height = max(top + len(values), *(row + 1 for row, _ in cells))
    width = max(left + max(map(len, values), default=0), *(column + 1 for _, column in cells))
    if height * width > limits.MAX_SHEET_CELLS:
        raise ValueError(f"its formulas reach past the limit of {limits.MAX_SHEET_CELLS:,} cells")
    marked: list[list[Any]] = [[""] * width for _ in range(height)]
    for target, row in zip(marked[top:], values, strict=False):
        target[left : left + len(row)] = row
    for row_index, column in cells:
        marked[row_index][column] = UNCALCULATED
    return marked


def open_sheet(path: Path, request: OpenRequest) -> Table:
    calamine = import_optional("python_calamine", "excel", str(path))
    with translate_read_errors(str(path), "a workbook"):
        xlsx.check_size(path)
        with path.open("rb") as file, calamine.CalamineWorkbook.from_filelike(file) as book:
            name = _choose_sheet(book, path, request)
            origin = (path.resolve(), name) if len(book.sheet_names) > 1 else None
            title = f"{path}, sheet {name!r}" if origin else str(path)
            # Both decompress the sheet, outside the GIL.
            with ThreadPoolExecutor(1) as pool:
                scan = pool.submit(xlsx.find_uncalculated, path, name)
                sheet = book.get_sheet_by_name(name, load_merged_cells=False)
                values = sheet.to_python(preserve_errors=True)
        top, left = sheet.start or (0, 0)
        if uncalculated := scan.result():
            values = _mark_uncalculated(values, top, left, uncalculated)
            top = left = 0
    # Numbers kept as text may have decimal commas; the true numbers are then spelled alike.
    texts = [[value if isinstance(value, str) else "" for value in row] for row in values[-20:]]
    decimal = detect_number_format(title, texts, request.options.decimal, ".").decimal
    rows = [(number, row) for number, row in enumerate(values, top + 1) if not _is_blank(row)]
    if not rows:
        raise InputError(f"{title} is empty")
    if request.options.transpose:
        lines = ((number, [format_cell(value, decimal) for value in row]) for number, row in rows)
        table = GridTable(build_transposed_grid(title, "row", lines, left + 1), request)
    else:
        table = GridTable(build_grid(title, rows, left + 1, decimal), request)
    table.origin = origin
    return table
