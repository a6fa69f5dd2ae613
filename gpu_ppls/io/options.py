"""The options for reading input files."""

from dataclasses import dataclass
from pathlib import Path

from gpu_ppls.errors import InputError

MISSING_METHODS = ("error", "nipals")


@dataclass(frozen=True)
class ReadOptions:
    """Each field is the option of that name, except `responses`, `predictors` and `y_files`."""

    responses: tuple[str, ...] = ()
    y_files: tuple[Path, ...] = ()
    window: int | None = None
    rows: int | None = None
    id: str | None = None
    drop: tuple[str, ...] = ()
    sheet: str | None = None
    transpose: bool = False
    groups: str | None = None
    weights: str | None = None
    drop_missing: bool = False
    header: bool | None = None
    decimal: str | None = None
    separator: str | None = None
    encoding: str | None = None
    y_sheet: str | None = None
    by_position: bool = False
    y_id: str | None = None
    validate: Path | None = None
    validate_y: Path | None = None
    validate_sheet: str | None = None
    validate_y_sheet: str | None = None
    keep: tuple[str, ...] = ()
    model_id: str | None = None  # the id column of a model's training data, used if it is there
    predictors: tuple[str, ...] = ()  # -x: names, or inclusive ranges FIRST:LAST
    exclude: tuple[str, ...] = ()  # row ids, or 1-based row numbers if there are no ids
    na_values: tuple[str, ...] = ()
    max_missing: float | None = None
    missing: str = "error"
    classify: bool = False
    lags: int | None = None
    test: Path | None = None
    test_y: Path | None = None
    test_sheet: str | None = None
    test_y_sheet: str | None = None

    def __post_init__(self) -> None:
        for option, count in (("--window", self.window), ("--rows", self.rows)):
            if count is not None and count < 1:
                raise InputError(f"{option} must be at least 1, not {count}")
        if self.validate_y_sheet and (self.window or not self.validate):
            raise InputError("--validate-y-sheet needs --validate, and does not apply to --window")
        if self.lags is not None and self.lags < 0:
            raise InputError(f"--lags must be at least 0, not {self.lags}")
        if self.window and self.lags is not None:
            raise InputError("--window uses one series and --lags all predictors: give only one")
        if self.window and (self.classify or self.predictors):
            raise InputError("--classify and -x do not apply to --window: use --lags")
        if not self.test and (self.test_y or self.test_sheet or self.test_y_sheet):
            raise InputError("--test-y, --test-sheet and --test-y-sheet need --test")
        if self.window and (self.test_y or self.test_y_sheet):
            raise InputError("--test-y and --test-y-sheet do not apply to --window")
        if self.max_missing is not None and not 0 <= self.max_missing <= 1:
            raise InputError(f"--max-missing must be from 0 to 1, not {self.max_missing}")
        if self.missing not in MISSING_METHODS:
            raise InputError(f"--missing must be 'error' or 'nipals', not {self.missing!r}")
        try:
            b"0".decode("ascii" if self.encoding is None else self.encoding, "replace")
        except (LookupError, UnicodeError):
            raise InputError(
                f"--encoding must be a text encoding, such as cp1251, not {self.encoding!r}"
            ) from None
        if self.decimal not in (None, ".", ","):
            raise InputError(f"--decimal must be '.' or ',', not {self.decimal!r}")
        if self.separator not in (None, ",", ";", "|", "tab", "space"):
            raise InputError(
                f"--separator must be ',', ';', '|', tab or space, not {self.separator!r}"
            )

    @property
    def is_series(self) -> bool:
        return bool(self.window) or self.lags is not None

    @property
    def history_length(self) -> int:
        """The number of earlier rows that each window or lagged row uses."""
        return self.window or self.lags or 0

    @property
    def named_columns(self) -> tuple[str, ...]:
        """Every column that an option names."""
        names = (
            *self.responses,
            self.id,
            self.groups,
            self.weights,
            self.y_id,
            *self.drop,
            *self.keep,
        )
        return tuple(name for name in names if name)
