"""Assign each column its role. The result is deterministic, so all ranks agree."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gpu_ppls.errors import InputError
from gpu_ppls.io.axis import find_axis, find_segment_starts
from gpu_ppls.io.column_ranges import find_columns, find_range, require_columns
from gpu_ppls.io.columns import EMPTY, ID, INDEX, TEXT
from gpu_ppls.io.files import FileSet
from gpu_ppls.io.options import ReadOptions
from gpu_ppls.names import format_names, generate_names, normalize_name


class AbsentResponsesError(InputError):
    """The files have no column for one of a model's responses."""


@dataclass
class ColumnRoles:
    """The columns of the data files, or of the response files."""

    files: FileSet
    predictors: Sequence[int] = ()
    responses: Sequence[int] = ()
    weights: int | None = None
    groups: int | None = None
    id: int | None = None
    dropped: set[int] = field(default_factory=set)
    off_axis: Sequence[int] = ()
    omitted: dict[int, str] = field(default_factory=dict)  # by -x or --max-missing: the reason
    has_classes: bool = False  # whether the one response is read as text

    @property
    def numbers(self) -> list[int]:
        """The responses, then the weights if any."""
        return [*self.responses, *([] if self.weights is None else [self.weights])]

    def sample_numbers(self) -> list[int]:
        """Return one column of `numbers` for each array that holds some, and the weights."""
        array_names = {c: name for name, span in self.files.columns.arrays.items() for c in span}
        samples = {array_names.get(column): column for column in self.responses}
        return [*samples.values(), *self.numbers[len(self.responses) :]]

    def _get_assigned(self) -> set[int | None]:
        unused = (*self.dropped, *self.off_axis, *self.omitted)
        return {*self.responses, *unused, self.weights, self.groups, self.id}

    def find_segment_starts(self) -> tuple[int, ...]:
        """Return the indices of the predictors that follow a gap in the file's axis."""
        columns = self.files.columns
        omitted = {c for c in (*self.dropped, *self.omitted) if c not in columns.labels}
        omitted |= {c for c, kind in columns.labels.items() if kind == EMPTY} - columns.unnamed
        names = columns.names if columns.named else None
        return find_segment_starts(names, self.predictors, omitted)

    def find_unassigned(self) -> list[int]:
        """Return the measurement columns that have no role."""
        assigned = self._get_assigned() | self.files.columns.labels.keys()
        return [column for column in range(len(self.files.columns.names)) if column not in assigned]

    def find_uncertain(self) -> list[int]:
        """Return unused columns whose sample was empty or repeated text, but may be numeric."""
        columns, assigned = self.files.columns, self._get_assigned()
        kinds = (EMPTY, TEXT) if self.files.is_parsed else (EMPTY,)
        found = (c for c, kind in columns.labels.items() if kind in kinds and c not in assigned)
        return [c for c in found if c not in columns.ids and self.files.all_have_column(c)]

    def get_names(self, columns: Sequence[int]) -> list[str]:
        return [self.files.columns.names[column] for column in columns]

    def get_response_names(self) -> list[str]:
        columns = self.files.columns
        if columns.named or any(columns.arrays):
            return self.get_names(self.responses)
        return generate_names("y", len(self.responses))

    def describe_excluded(self) -> dict[str, str]:
        columns = self.files.columns
        reasons = self.omitted | columns.labels | dict.fromkeys(self.dropped, "dropped")
        reasons |= dict.fromkeys(self.off_axis, "off the axis")
        for column, role in ((self.id, ID), (self.groups, "groups"), (self.weights, "weights")):
            if column is not None:
                reasons[column] = role
        unused = reasons.keys() - {*self.predictors, *self.responses}
        array_names = {
            c: name for name, span in columns.arrays.items() if unused >= {*span} for c in span
        }
        return {
            array_names.get(column, columns.names[column]): reasons[column]
            for column in sorted(unused)
            if reasons[column] != EMPTY or column not in columns.unnamed
        }


def _get_searched(all_roles: Sequence[ColumnRoles], name: str) -> Sequence[ColumnRoles]:
    """A bare position, or a range of numbers, can only mean the data files."""
    return all_roles[:1] if re.fullmatch(r"\d+|[-\d.]+:[-\d.]+", name) else all_roles


def _select_predictors(roles: ColumnRoles, options: ReadOptions) -> None:
    """Omit the measurements that -x does not select. A label column that it names is kept."""
    files, selected = roles.files, set[int]()
    if not options.predictors:
        return
    other_roles = {*roles.responses, roles.weights, roles.groups, roles.id}
    for name in options.predictors:
        columns = require_columns(files, name, "-x", options)
        selected.update(columns)
        if find_range(files, name, options) is None:
            if not other_roles.isdisjoint(columns):
                raise InputError(f"-x {name!r} is also a response, the id, groups or weights")
            for column in columns:
                files.columns.labels.pop(column, None)
    selected.update(column for name in options.keep for column in files.find(name))
    unselected = set(range(len(files.columns.names))) - selected
    roles.omitted |= dict.fromkeys(unselected, "not selected")


def _assign_named(all_roles: Sequence[ColumnRoles], options: ReadOptions, strict: bool) -> None:
    """Assign the columns of --drop, --id, --groups and --weights, in whichever files have them."""
    for name in options.drop:
        found = [find_columns(r.files, name, options) for r in _get_searched(all_roles, name)]
        if strict and not any(found):
            require_columns(all_roles[0].files, name, "--drop", options)
        for roles, columns in zip(all_roles, found, strict=False):
            roles.dropped.update(columns)
    for role in ("id", "groups", "weights"):
        if (name := getattr(options, role)) is None:
            continue
        owners = [roles for roles in _get_searched(all_roles, name) if roles.files.find(name)]
        if strict and not owners:
            all_roles[0].files.require(name, f"--{role}")
        for roles in owners:
            columns = roles.files.find(name)
            if len(columns) > 1:
                raise InputError(f"--{role} needs one column, and {name!r} has {len(columns)}")
            setattr(roles, role, columns[0])
    if options.y_id and len(all_roles) == 2:
        all_roles[1].id = all_roles[1].files.require(options.y_id, "--y-id")[0]
    files = all_roles[0].files
    for name in options.keep:
        for column in files.require(name, "--keep") if strict else files.find(name):
            files.columns.labels.pop(column, None)


def _assign_ids(all_roles: Sequence[ColumnRoles]) -> None:
    """Choose the id columns, preferring one with the same name in both files."""
    choices = []
    for roles in all_roles:
        excluded = {*roles.responses, *roles.predictors, *roles.dropped, roles.weights}
        columns = roles.files.columns
        found = [c for c in columns.ids if c not in excluded and c in columns.labels]
        found = [c for c in found if columns.labels[c] != INDEX or roles.files.all_have_column(c)]
        choices.append(found if roles.id is None else [roles.id])
        roles.id = next(iter(choices[-1]), None)
    if len(all_roles) == 2 and all(roles.files.columns.named for roles in all_roles):
        x_roles, y_roles = all_roles
        y_ids = {normalize_name(y_roles.files.columns.names[c]): c for c in choices[1]}
        for column, name in zip(choices[0], x_roles.get_names(choices[0]), strict=True):
            # Two files' own row numbers share a name, but must not override better ids.
            other = y_ids.get(normalize_name(name))
            outranked = column != x_roles.id and other != y_roles.id
            if other is not None and not (outranked and column in x_roles.files.columns.unnamed):
                x_roles.id, y_roles.id = column, other
                return


def _find_class_column(roles: ColumnRoles) -> list[int]:
    """Return the one text column that may hold classes in a response file, if there is one."""
    columns, excluded = roles.files.columns, {*roles.dropped, roles.id, roles.groups}
    found = [c for c, kind in sorted(columns.labels.items()) if kind == TEXT and c not in excluded]
    if len(found) > 1 and roles.id is None and found[0] in columns.ids[:1]:
        del found[0]
    return found if len(found) == 1 else []


def _assign_responses(
    all_roles: Sequence[ColumnRoles], names: Sequence[str], classify: bool = False
) -> None:
    """Assign the responses in the last file set: `names`, or else all unassigned columns."""
    source = all_roles[-1]
    named = [column for name in names for column in source.files.require(name, "-y")]
    source.responses = list(dict.fromkeys(named)) or source.find_unassigned()
    if not named and len(all_roles) == 2:
        # Beside measurements, a leading text column holds ids rather than classes.
        text = _find_class_column(source)
        if not source.responses or (classify and text and text != source.files.columns.ids[:1]):
            source.responses = text
    if not source.responses:
        raise InputError(f"{source.files.title} has no column of numbers to use as a response")
    if source.weights in source.responses:
        raise InputError("one column cannot be both a response and the weights")
    are_named = all(roles.files.columns.named for roles in all_roles)
    if len(all_roles) == 2 and are_named and not source.files.columns.has_default_names():
        # A copy of a response among the predictors would explain it perfectly.
        copies = map(all_roles[0].files.index.find, source.get_names(source.responses))
        all_roles[0].dropped.update(column for column in copies if column is not None)


def assign_training(
    files: Sequence[FileSet], options: ReadOptions, sparse: Mapping[int, str]
) -> list[ColumnRoles]:
    """Assign the roles in the data and response files, less the columns in `sparse`."""
    all_roles = [ColumnRoles(each) for each in files]
    data = all_roles[0]
    if len(all_roles) == 1 and not options.responses:
        known = f" (it has {format_names(files[0].columns.names)})" * files[0].columns.named
        raise InputError(
            f"say what to predict: -y NAME for a column of {data.files.title}{known}, "
            "--y-file FILE, or --window W for a series"
        )
    _assign_named(all_roles, options, strict=True)
    _assign_responses(all_roles, options.responses, options.classify)
    _select_predictors(data, options)
    _assign_ids(all_roles)
    if data.files.columns.named and not options.predictors:
        kept = {column for name in options.keep for column in data.files.find(name)}
        kept |= data.files.columns.with_errors  # so that reading them reports the cell
        unassigned = data.find_unassigned()
        if axis := find_axis(data.files.columns.names, unassigned, data.dropped):
            data.off_axis = sorted(set(unassigned) - axis - kept)
    data.omitted |= sparse
    data.predictors = data.find_unassigned()
    if not data.predictors:
        raise InputError(f"{data.files.title} has no columns of numbers left to use as predictors")
    return all_roles


def assign_series(
    files: FileSet, name: str | None, options: ReadOptions, strict: bool
) -> ColumnRoles:
    """Assign the series as the one response: the column `name`, or the only numeric one."""
    roles = ColumnRoles(files)
    _assign_named([roles], options, strict)
    if name and name not in generate_names("y", 1) and files.columns.named:
        files.index.require_all([name], "the model")
    _assign_responses([roles], [name] if name and files.find(name) else options.responses)
    if len(roles.responses) > 1:
        raise InputError(
            f"--window needs one series, and {files.title} has {len(roles.responses):,} "
            f"({format_names(roles.get_names(roles.responses))}): "
            + ("choose one with -y" if strict else "leave the others out with --drop")
        )
    _assign_ids([roles])
    others = roles.find_unassigned()
    if strict and others:
        files.notes.append(
            f"{files.title}: --window uses only {roles.get_response_names()[0]!r}, and not the "
            f"{len(others):,} other column(s) ({format_names(roles.get_names(others))}): to "
            "predict from them, give --lags L instead"
        )
    roles.dropped.update(others)
    return roles


def assign_matching(
    files: Sequence[FileSet],
    x_names: Sequence[str],
    named: bool,
    y_names: Sequence[str] | None,
    options: ReadOptions,
    y_hint: str,
    overrides_responses: bool,
) -> list[ColumnRoles]:
    """Assign a model's predictors and, given `y_names`, its responses, which `y_hint` supplies.

    With `overrides_responses`, `options.responses` name them even where `y_names` are present.
    """
    all_roles = [ColumnRoles(each) for each in files]
    data, source = all_roles[0], all_roles[-1]
    _assign_named(all_roles, options, strict=False)
    if y_names is None and options.id:
        data.files.require(options.id, "--id")
    elif options.model_id and data.files.columns.named:
        data.id = data.files.index.find(options.model_id)
    if y_names is not None:
        names: Sequence[str] = options.responses
        if not overrides_responses:
            names = _match_responses(all_roles, y_names, options, y_hint)
        _assign_responses(all_roles, names, options.classify)
        source.has_classes = options.classify
        if len(source.responses) != len(y_names):
            raise InputError(
                f"{source.files.title} has {len(source.responses)} response(s), "
                f"but the model has {len(y_names)}"
            )
    if named and data.files.columns.named:
        data.predictors = data.files.index.require_all(x_names, "the model")
    else:
        if len(data.find_unassigned()) > len(x_names):
            _select_predictors(data, options)
        data.predictors = data.find_unassigned()
        if named or data.files.columns.named:
            lacking = "it has" if named else "the model has"
            data.files.notes.append(
                f"{data.files.title}: columns are matched by position, since {lacking} no names"
            )
        if len(data.predictors) != len(x_names):
            raise InputError(
                f"{data.files.title} has {len(data.predictors):,} columns of numbers, but the "
                f"model has {len(x_names):,} predictors, and without names on both sides they "
                "are matched by position" + _suggest_for_count(data, len(x_names))
            )
    _assign_ids(all_roles)
    return all_roles


def _match_responses(
    all_roles: Sequence[ColumnRoles], y_names: Sequence[str], options: ReadOptions, y_hint: str
) -> Sequence[str]:
    """Return the last file set's names for a model's responses. No names means all columns."""
    files, is_separate = all_roles[-1].files, len(all_roles) == 2

    def are_present(names: Sequence[str]) -> bool:
        if not all(map(files.find, names)):
            return False
        columns = (
            [c for name in names for c in files.find(name)] if options.validate_y_sheet else []
        )
        # A name that leads out of the requested array is that of the training responses.
        return not files.get_origins(columns) - files.get_origins([0])

    for names in filter(None, (y_names, options.responses)):
        if are_present(names):
            return names
    if is_separate and not (
        files.columns.named and [*y_names] != generate_names("y", len(y_names))
    ):
        return ()
    owner = f"the responses (give them with {y_hint})"
    try:
        return all_roles[-1].get_names(files.index.require_all(y_names, owner))
    except InputError as error:
        raise AbsentResponsesError(str(error)) from None


def _suggest_for_count(roles: ColumnRoles, expected_count: int) -> str:
    """Return the end of the error for a wrong number of positional predictors."""
    if roles.files.n_rows == expected_count:
        return roles.files.transpose_hint
    if len(roles.predictors) > expected_count:
        return ": leave columns out with --drop, or select them with -x"
    if roles.files.columns.labels.get(0) == INDEX and len(roles.predictors) == expected_count - 1:
        return ": if column 1 is a predictor and not a row index, add --keep 1"
    return ""
