"""Read this rank's rows from paths and options. The public functions are collective."""

from collections.abc import Sequence, Set
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from gpu_ppls.errors import InputError
from gpu_ppls.io.assembly import DatasetBuilder
from gpu_ppls.io.cells import NumberFormat
from gpu_ppls.io.classes import detect_classes
from gpu_ppls.io.columns import EMPTY, TEXT, classify_cells
from gpu_ppls.io.dataset import Dataset
from gpu_ppls.io.files import CONTAINER_SUFFIXES, FileSet, open_table
from gpu_ppls.io.missing_values import SPARSE_SUFFIX
from gpu_ppls.io.options import ReadOptions
from gpu_ppls.io.partition import Communicator, RowPartition
from gpu_ppls.io.responses import RowFields, align_blank_rows
from gpu_ppls.io.roles import ColumnRoles, assign_matching, assign_series, assign_training
from gpu_ppls.io.table import ColumnSelection, OpenRequest, Origin
from gpu_ppls.io.timeline import Timeline, order_in_time
from gpu_ppls.io.windows import parse_series_name
from gpu_ppls.names import normalize_name

_VALIDATION_PREFIX, _TEST_PREFIX = "--validate-", "--test-"


def read_training(paths: Sequence[Path], options: ReadOptions, comm: Communicator) -> Dataset:
    """Read the data to fit a model to."""
    options = _resolve_y_sheet(paths, options)
    if options.window and (options.y_files or len(options.responses) > 1):
        raise InputError("--window predicts one series from itself: give one -y and no --y-file")
    files, timeline = open_data(paths, options, (), RowPartition(comm), "--", options.responses)
    sparse: dict[int, str] = {}
    while True:  # again whenever all rows show that a column has another role
        if options.window:
            roles, uncertain = [assign_series(files[0], None, options, strict=True)], []
        else:
            roles = assign_training(files, options, sparse)
            roles[-1].has_classes = detect_classes(roles[-1], options)
            uncertain = roles[0].find_uncertain()
        if not options.is_series:
            align_blank_rows(roles, options)
        builder = DatasetBuilder(roles, options, uncertain)
        if _confirm_labels(builder.fields, uncertain, options):
            builder.read_responses(timeline, None)
            if not (found := builder.find_sparse_columns()):
                return builder.build_dataset(timeline, is_training=True)
            if len(found) == len(roles[0].predictors):
                raise InputError(
                    f"--max-missing {options.max_missing:g} leaves no predictor in "
                    f"{files[0].title}: raise it, or use --missing nipals"
                )
            sparse |= found
        del builder  # and its copy of the table


def read_matching(
    paths: Sequence[Path],
    x_names: Sequence[str],
    named: bool,
    y_names: Sequence[str] | None,
    options: ReadOptions,
    comm: Communicator,
    training_origins: Set[Origin] = frozenset(),
    *,
    classes: Sequence[str] | None = None,
    option_prefix: str = "--",
) -> Dataset:
    """Read data with a model's predictors and, given `y_names`, its responses or `classes`.

    Without `y_names`, only windows and lags that span a gap in time are dropped. `options` must
    have the model's `window` or `lags`. `option_prefix` starts the options that errors suggest.
    """
    unused = (options.groups, options.weights if y_names is None else None)
    options = replace(options, groups=None, drop=(*options.drop, *filter(None, unused)))
    options = replace(options, classify=y_names is not None and classes is not None)
    if y_names is None:
        options = replace(options, y_files=(), weights=None)
    column_names = x_names
    if options.is_series:
        width = 1 if options.window else len(x_names) // (options.history_length + 1)
        column_names = list(map(parse_series_name, x_names[:width]))
    # `evaluate -y` overrides the model's names. With --validate and --test, -y is the training's.
    model_keys = set(map(normalize_name, y_names or ()))
    has_other_responses = not model_keys.issuperset(map(normalize_name, options.responses))
    overrides_responses = has_other_responses and bool(y_names) and option_prefix == "--"
    if options.window and overrides_responses:
        column_names = options.responses[:1]
    expected_names = [*(column_names[:3] if named or options.window else ()), *(y_names or ())]
    series_names = column_names if options.window else y_names or ()
    partition = RowPartition(comm)
    files, timeline = open_data(
        paths, options, expected_names, partition, option_prefix, series_names
    )
    if options.window:
        roles = [assign_series(files[0], column_names[0], options, strict=False)]
    else:
        y_option = "--y-file" if option_prefix == "--" else f"{option_prefix}y"
        y_hint = f"{y_option} or {option_prefix}y-sheet"
        roles = assign_matching(
            files, column_names, named, y_names, options, y_hint, overrides_responses
        )
        _check_not_training(roles, training_origins, options, option_prefix)
    if not options.is_series:
        align_blank_rows(roles, options)
        if y_names is None and roles[0].id is None:
            files[0].keep_blank_rows()  # only its position relates a prediction to its row
    builder = DatasetBuilder(roles, options)
    if y_names is not None:
        builder.read_responses(timeline, classes)
    data = builder.build_dataset(timeline, is_training=False)
    data.x_names, data.y_names = x_names, y_names or ()
    return data


def read_evaluation(
    paths: Sequence[Path],
    x_names: Sequence[str],
    named: bool,
    y_names: Sequence[str],
    classes: Sequence[str] | None,
    options: ReadOptions,
    comm: Communicator,
) -> Dataset:
    """Read a saved model's predictors, and its responses from `paths` or `options.y_files`."""
    options = _resolve_y_sheet(paths, options)
    if options.window and options.y_files:
        raise InputError("the model predicts a series from itself: give no --y-file or --y-sheet")
    return read_matching(paths, x_names, named, y_names, options, comm, classes=classes)


def read_validation(training: Dataset, options: ReadOptions, comm: Communicator) -> Dataset:
    """Read the set that the --validate options name, with the columns of `training`."""
    return _read_held_out(training, options, comm, _VALIDATION_PREFIX)


def read_test(training: Dataset, options: ReadOptions, comm: Communicator) -> Dataset:
    """Read the set that the --test options name, with the columns of `training`."""
    options = replace(
        options,
        validate=options.test,
        validate_y=options.test_y,
        validate_sheet=options.test_sheet,
        validate_y_sheet=options.test_y_sheet,
    )
    return _read_held_out(training, options, comm, _TEST_PREFIX)


def _read_held_out(
    training: Dataset, options: ReadOptions, comm: Communicator, prefix: str
) -> Dataset:
    path = options.validate
    assert path
    origins = training.origins
    if origins and _holds_both_sets(path, options, comm):  # as a copy of the training file does
        origins = origins | {(path.resolve(), name) for _, name in origins}
    inherits_sheet = options.y_sheet and not options.y_files
    has_y_sheet = options.validate_y_sheet or (
        inherits_sheet and path.suffix.lower() in CONTAINER_SUFFIXES
    )
    y_path = options.validate_y or (path if has_y_sheet else None)
    sparse = [name for name, reason in training.set_aside.items() if reason.endswith(SPARSE_SUFFIX)]
    options = replace(
        options,
        rows=None,
        exclude=(),
        drop=(*options.drop, *sparse),
        predictors=() if training.named else options.predictors,
        sheet=options.validate_sheet or options.sheet,
        y_files=(y_path,) if y_path else (),
        y_sheet=options.validate_y_sheet or options.y_sheet,
    )
    columns = training.x_names, training.named, training.y_names
    data = read_matching(
        [path], *columns, options, comm, origins, classes=training.classes, option_prefix=prefix
    )
    data.segment_starts = training.segment_starts
    return data


def _resolve_y_sheet(paths: Sequence[Path], options: ReadOptions) -> ReadOptions:
    """Without --y-file, --y-sheet names a sheet or array of the data files."""
    if not options.y_sheet or options.y_files:
        return options
    for path in paths:
        if path.suffix.lower() not in CONTAINER_SUFFIXES:
            raise InputError(f"{path} has no sheets or arrays, so --y-sheet needs --y-file")
    return replace(options, y_files=tuple(paths))


def _holds_both_sets(path: Path, options: ReadOptions, comm: Communicator) -> bool:
    """Whether the training options select another sheet or array of `path` than its own option."""
    if options.validate_sheet and path.suffix.lower() in CONTAINER_SUFFIXES:
        with suppress(InputError):  # the file has no such sheet or array
            request = OpenRequest(options, options.named_columns)
            if origin := open_table(path, request, RowPartition(comm).context).origin:
                return normalize_name(origin[1]) != normalize_name(
                    options.validate_sheet.lstrip("/")
                )
    return False


def _check_not_training(
    all_roles: Sequence[ColumnRoles],
    training_origins: Set[Origin],
    options: ReadOptions,
    prefix: str,
) -> None:
    """Reject responses and weights that inherited options take from the training set."""
    noun = "test" if prefix == _TEST_PREFIX else "validation"
    for roles in all_roles:
        for column in roles.sample_numbers():
            is_weights = column == roles.weights
            if options.validate_y_sheet and not is_weights:
                continue
            for path, name in roles.files.get_origins([column]) & training_origins:
                hint = f"name the {noun} responses with {prefix}y-sheet"
                if (path, name) in all_roles[0].files.get_origins([0]):
                    hint = f"name the {noun} set with {prefix}sheet"
                elif is_weights:
                    hint = f"save the {noun} set and its weights in a separate file"
                raise InputError(f"{name!r} of {path.name} belongs to the training set: {hint}")


def open_data(
    paths: Sequence[Path],
    options: ReadOptions,
    expected: Sequence[str],
    partition: RowPartition,
    option_prefix: str,
    series_names: Sequence[str],
) -> tuple[list[FileSet], Timeline | None]:
    """Open the data and response files. For windows and lags, put their rows in time order."""
    files = _open_files(paths, options, expected, partition, option_prefix)
    if not options.is_series:
        return files, None
    if len(files) == 2:
        ids = (next(iter(each.columns.ids), None) for each in files)
        align_blank_rows([ColumnRoles(f, id=c) for f, c in zip(files, ids, strict=True)], options)
    # A blank row is a missing sample of a series, unless only one of two files has it.
    if np.array_equal(files[0].find_blank_rows(True), files[-1].find_blank_rows(True)):
        for each in files:
            each.keep_blank_rows(leading=False)
    return order_in_time(files, options, series_names)


def _lacks_header(files: FileSet) -> bool:
    """Whether the name of a lone text column is itself one of its class labels."""
    columns = files.columns
    if len(columns.names) > 1 or not columns.named or not columns.labels:
        return False
    [cells] = files.read(slice(0, files.n_rows), ColumnSelection(labels=[0])).labels
    return bool((cells == columns.names[0]).any())


def _open_files(
    paths: Sequence[Path],
    options: ReadOptions,
    expected: Sequence[str],
    partition: RowPartition,
    option_prefix: str,
) -> list[FileSet]:
    """Open the data files and, if there are any, the response files."""
    names = (*options.named_columns, *options.predictors)
    expected_names = [*expected, *(name for name in names if not name.isdecimal())]
    request = OpenRequest(options, expected_names, sheet_option=f"{option_prefix}sheet")
    if not options.y_files:
        return [FileSet(paths, request, partition)]

    def open_responses(header: bool | None) -> FileSet:
        # A table of responses is seldom laid out as the instrument's file is.
        y_options = replace(options, transpose=False, header=header, separator=None)
        y_options = replace(y_options, sheet=options.y_sheet)
        y_request = OpenRequest(y_options, expected_names, True, f"{option_prefix}y-sheet")
        return FileSet(options.y_files, y_request, partition)

    y_files = open_responses(None)
    if _lacks_header(y_files):
        y_files = open_responses(False)
    request = replace(request, reserved=y_files.get_origins([0]) if options.y_sheet else set())
    # A blank row may be a sample, and then the row count is unknown.
    if len(paths) == 1 and not len(y_files.find_blank_rows(with_cells=True)):
        request = replace(request, expected_row_count=y_files.n_rows)
    x_files = FileSet(paths, request, partition)
    if x_files.columns.has_default_names() and y_files.n_rows == x_files.n_rows + 1:
        with_header = open_responses(True)
        y_files = with_header if with_header.columns.has_default_names() else y_files
    return [x_files, y_files]


def _confirm_labels(fields: RowFields, uncertain: Sequence[int], options: ReadOptions) -> bool:
    """Reclassify the `uncertain` columns from all rows. Return False if any is numeric."""
    labels, partition = fields.roles.files.columns.labels, fields.roles.files.partition
    number_format = NumberFormat(na_values=options.na_values)
    local = [
        np.unique(cells[cells != ""])[:100].tolist() for cells in map(fields.labels.pop, uncertain)
    ]
    for column, *seen in zip(uncertain, *partition.gather_values(local), strict=True):
        kind = classify_cells([cell for cells in seen for cell in cells], number_format)
        if kind is None:
            del labels[column]
        elif kind != EMPTY:
            labels[column] = TEXT
    return all(column in labels for column in uncertain)
