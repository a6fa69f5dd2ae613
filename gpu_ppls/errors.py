"""The failures that users are expected to meet. Each carries one line that says what to fix."""


class PplsError(Exception):
    """Base of the expected failures."""


class InputError(PplsError, ValueError):
    """The data or the options cannot be used as given."""


class AccuracyError(InputError):
    """The method that was asked for cannot give an exact model for this data."""

    model: object = None  # from `fit_batches`: the `Model` of the factors that are exact


class CapacityError(PplsError, MemoryError):
    """The job needs more memory than there is."""


class SetupError(PplsError, RuntimeError):
    """The GPU, the MPI library or the launcher is missing or unusable."""


def install_hint(extra: str) -> str:
    """How to add an extra. The project installs from a clone: the name on PyPI is not ours."""
    return f"run pip install '.[{extra}]' in the gpu-ppls clone"
