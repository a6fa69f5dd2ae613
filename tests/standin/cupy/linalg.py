from numpy.linalg import LinAlgError  # noqa: F401

from cupy._routines import KEYWORDS as _KEYWORDS
from cupy._routines import function as _function

globals().update(
    {name.split(".")[1]: _function(name) for name in _KEYWORDS if name.startswith("linalg.")}
)
