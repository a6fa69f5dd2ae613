"""The column and row labels of pandas, Arrow, polars and xarray tables."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations
from typing import Any

import numpy as np

from gpu_ppls.errors import InputError
from gpu_ppls.names import NameIndex, deduplicate_names


def _get_arrow_indexes(table: Any) -> list[Any]:
    """The pandas index that an Arrow table stores: column names, or the bounds of a range."""
    if hasattr(table, "iloc") or not hasattr(table, "column_names"):
        return []
    metadata = getattr(getattr(table, "schema", None), "pandas_metadata", None) or {}
    levels = metadata.get("index_columns", [])
    return [level for level in levels if isinstance(level, dict) or level in table.column_names]


def drop_index_columns(table: Any) -> Any:
    """Remove the columns in which Arrow stores a pandas index, since they are not data."""
    names = [level for level in _get_arrow_indexes(table) if isinstance(level, str)]
    return table.drop_columns(names) if names else table


def _is_xarray(table: Any) -> bool:
    return hasattr(type(table), "isel") and hasattr(type(table), "ndim")


def _get_coordinate(array: Any, axis: int) -> Any:
    """The pandas index along an axis of an xarray.DataArray, or None if it has no coordinate."""
    return getattr(array, "indexes", {}).get(array.dims[axis]) if array.ndim else None


def _get_column_labels(table: Any) -> list[Any]:
    if _is_xarray(table):
        coordinate = _get_coordinate(table, -1) if table.ndim > 1 else None
        return [] if coordinate is None else coordinate.tolist()
    if hasattr(table, "iloc"):
        return table.columns.tolist() if table.ndim == 2 else []
    return list(getattr(table, "column_names", None) or getattr(table, "columns", ()))


def _format_labels(labels: Sequence[Any]) -> list[str]:
    """Convert labels to text, those of several levels as Arrow does."""
    return [str(tuple(map(str, item)) if type(item) is tuple else item) for item in labels]


# Formatting floats would be a quarter of the time of `predict` on a few rows.
_format_labels_cached = lru_cache(maxsize=1)(_format_labels)


def get_column_names(table: Any) -> list[str] | None:
    """Return the column labels as text, or None if they are absent or the default 0, 1, ..."""
    labels = _get_column_labels(table)
    return None if _is_default(labels) else _format_labels(labels)


def _is_default(labels: Sequence[Any]) -> bool:
    return all(type(label) is int and label == index for index, label in enumerate(labels))


def select_columns(
    table: Any, model_names: list[str] | None, title: str = "X"
) -> tuple[Any, list[str] | None]:
    """Return a model's columns of `table`, and their names unless matched by position."""
    labels = _get_column_labels(table := drop_index_columns(table))
    is_default = _is_default(labels)
    if not labels or not model_names:
        if not is_default and set(labels) == set(range(len(labels))):
            raise InputError(
                f"{title}'s columns are labelled 0 to {len(labels) - 1} in another order, but the "
                f"model has no column names: sort the columns, or pass {title}.to_numpy() to match "
                "by position"
            )
        return table, None
    if (names := _format_labels_cached(tuple(labels))) == model_names:
        return table, model_names
    index = NameIndex(deduplicate_names(names), title)
    if is_default and any(index.find(name) is None for name in model_names):
        return table, None
    columns = index.require_all(model_names)
    if _is_xarray(table):
        return table.isel({table.dims[-1]: columns}), model_names
    if hasattr(table, "iloc"):
        return table.iloc[:, columns], model_names
    if hasattr(table, "column_names"):
        return table.select(columns), model_names
    return table[[labels[column] for column in columns]], model_names


def _get_row_labels(table: Any) -> Any:
    if _is_xarray(table):
        return _get_coordinate(table, 0)
    if hasattr(table, "iloc"):
        return table.index
    match _get_arrow_indexes(table):
        case []:
            return None
        case [{"start": start, "stop": stop, "step": step}]:
            labels = range(start, stop, step)
            return labels if len(labels) == len(table) else None  # a slice keeps the metadata
        case names:
            levels = [table[name].to_pylist() for name in names]
            return levels[0] if len(levels) == 1 else list(zip(*levels, strict=True))


def _format_row_label(label: Any) -> str:
    return str(label).removesuffix(".0")


def _is_row_counter(labels: Any, other: Any) -> bool:
    """Whether `labels` only count the rows, and `other` is not those numbers in another order."""
    values = np.asarray(labels)
    if getattr(labels, "name", None) or values.dtype.kind != "i" or (np.diff(values) != 1).any():
        return False
    if not all(_format_row_label(label).isdecimal() for label in other):
        return True
    # A counter that starts above 0 may be one rank's part of a permuted index.
    return values[0] == 0 and set(map(_format_row_label, other)) != set(map(str, labels))


def check_row_labels(**tables: Any) -> None:
    """Reject arguments of equal length whose indexes contradict pairing their rows in order."""
    indexes = [(name, _get_row_labels(table)) for name, table in tables.items()]
    indexes = [(name, labels) for name, labels in indexes if labels is not None]
    for (name, labels), (other_name, other) in combinations(indexes, 2):
        if hasattr(labels, "equals") and labels.equals(other):
            continue
        pairs = zip(map(_format_row_label, labels), map(_format_row_label, other), strict=False)
        mismatch = next(((row, a, b) for row, (a, b) in enumerate(pairs) if a != b), None)
        if mismatch and not (_is_row_counter(labels, other) or _is_row_counter(other, labels)):
            row, label, other_label = mismatch
            raise InputError(
                f"the indexes of {name} and {other_name} differ, first at row {row} ({label:.60} "
                f"and {other_label:.60}): align them with {other_name}.loc[{name}.index], or pass "
                f"{other_name}.to_numpy() to pair the rows by position"
            )
