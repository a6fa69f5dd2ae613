"""Build a `Dataset` from columns whose roles are assigned. The functions are collective."""

from collections.abc import Sequence

import numpy as np

from gpu_ppls.io.classes import expand_classes
from gpu_ppls.io.dataset import Dataset
from gpu_ppls.io.missing_values import DROP_MISSING_HINT, check_predictors, find_sparse_columns
from gpu_ppls.io.options import ReadOptions
from gpu_ppls.io.responses import RowFields, read_fields, read_responses
from gpu_ppls.io.roles import ColumnRoles
from gpu_ppls.io.row_selection import (
    EXCLUDED,
    MISSING_PREDICTOR,
    MISSING_RESPONSE,
    check_responses,
    drop_rows,
)
from gpu_ppls.io.sources import LazyRows, load_if_small
from gpu_ppls.io.timeline import Timeline
from gpu_ppls.io.windows import convert_to_windows, get_row_range
from gpu_ppls.names import format_names
from gpu_ppls.rows import Array, RowSource, shift_slice


def _skip_rows(source: RowSource, count: int) -> RowSource:
    if isinstance(source, np.ndarray) or not count:
        return source[count:] if count else source
    shape = source.shape[0] - count, source.shape[1]
    return LazyRows(shape, source.dtype, lambda rows: source[shift_slice(rows, count)])


class DatasetBuilder:
    """Reads this rank's rows. Call `read_responses` if they are needed, then `build_dataset`."""

    def __init__(
        self, roles: Sequence[ColumnRoles], options: ReadOptions, extra_labels: Sequence[int] = ()
    ) -> None:
        self._roles, self._options, self._files = roles, options, roles[0].files
        files, self._partition = self._files, self._files.partition
        row_count = files.get_row_count(options.rows)
        rows = get_row_range(row_count, options, files.title, self._partition)
        self._series, fields = read_fields(roles[0], rows, options, extra_labels)
        columns = roles[0].responses if options.window else roles[0].predictors
        if options.window:
            self._series = fields.numbers[:, :1]
        # Rows that overlap the previous rank's are checked and counted there.
        overlap = 0 if self._partition.is_first else options.history_length
        self._rows = slice(rows.start + overlap, rows.stop)
        self.fields = fields.take_rows(slice(overlap, None))
        self._field_sets = [self.fields]
        self._reasons: dict[str, Array] = {}
        self._data = Dataset(
            X=_skip_rows(self._series, overlap),
            Y=None,
            x_names=roles[0].get_response_names()
            if options.window
            else roles[0].get_names(columns),
            y_names=roles[-1].get_response_names() if roles[-1].responses else [],
            named=files.columns.named and not options.window,
            total_rows=row_count,
            location_formatter=lambda row, index: files.format_location(
                row, None if index is None else columns[index]
            ),
            first_row=self._rows.start,
            origins={x for item in roles for x in item.files.get_origins(item.sample_numbers())},
            notes=[note for item in roles for note in item.files.collect_notes()],
        )
        self._take_ids(self.fields)
        if off_axis := roles[0].get_names(roles[0].off_axis):
            self._data.notes.append(
                f"{files.title}: set aside {len(off_axis):,} column(s) off the predictors' axis "
                f"({format_names(off_axis)}): --keep NAME makes one a predictor"
            )

    def _take_ids(self, fields: RowFields) -> None:
        if fields.roles.id is not None and self._data.ids is None:
            self._data.ids = fields.labels[fields.roles.id]
            [self._data.id_name] = fields.roles.get_names([fields.roles.id])

    def read_responses(self, timeline: Timeline | None, classes: Sequence[str] | None) -> None:
        """Pair and check the responses, weights and groups. `classes` are those of a model."""
        data, roles, options = self._data, self._roles, self._options
        if len(roles) == 2:
            paired, notes = read_responses(self.fields, roles[1], self._rows, options)
            self._field_sets.append(paired)
            self._take_ids(paired)
            data.notes += notes
            if not options.responses:
                excluded, used = roles[1].describe_excluded(), set(data.x_names)
                data.set_aside = {name: excluded[name] for name in excluded if name not in used}
        data.classes = None if classes is None else tuple(classes)
        data.row_order = timeline.order if timeline else None
        self._reasons = check_responses(data, self._field_sets, options)

    def _get_used_rows(self) -> Array:
        """Return the mask of rows whose predictors are used. Lags need no response in their row."""
        masks = (
            [self._reasons[EXCLUDED]] if self._options.history_length else self._reasons.values()
        )
        return ~np.any(list(masks), axis=0)

    def find_sparse_columns(self) -> dict[int, str]:
        """Return the file columns that --max-missing sets aside, with the reason."""
        limit = self._options.max_missing
        if limit is None or self._options.window:
            return {}
        found = find_sparse_columns(self._data, self._get_used_rows(), limit, self._partition)
        return {self._roles[0].predictors[index]: reason for index, reason in found.items()}

    def _check_predictors(self, is_training: bool) -> None:
        data, options, used = self._data, self._options, self._get_used_rows()
        is_allowed = options.drop_missing or options.missing == "nipals"
        if options.window:
            missing = self._reasons[MISSING_PREDICTOR] = self._reasons[MISSING_RESPONSE]
            if not is_allowed:
                mask, columns = (missing & used)[:, None], self._roles[0].responses
                self.fields.reject_cells(mask, columns, "a value is missing", DROP_MISSING_HINT)
        elif self._files.is_parsed or is_allowed:
            missing = check_predictors(data, used, options, is_training, self._partition)
            self._reasons[MISSING_PREDICTOR] = missing

    def build_dataset(self, timeline: Timeline | None, is_training: bool) -> Dataset:
        """Check the predictors, form windows or lags, and drop the rows that cannot be used."""
        data, options, partition = self._data, self._options, self._partition
        data.set_aside |= self._roles[0].describe_excluded()
        if is_training:
            data.segment_starts = self._roles[0].find_segment_starts()
        if data.Y is not None:
            self._check_predictors(is_training)
        reasons = self._reasons
        if options.is_series:
            reasons = convert_to_windows(data, self._series, reasons, timeline, options, partition)
        if reasons:
            drop_rows(data, reasons, self._files, options.is_series)
        if data.classes is not None:
            expand_classes(data, self._roles[-1], is_training)
        count, width = data.X.shape
        dtypes = [dtype for rows, dtype in partition.gather_values((count, data.X.dtype)) if rows]
        data.X = (
            load_if_small(data.X, partition.context) if count else np.empty((0, width), dtypes[0])
        )
        return data
