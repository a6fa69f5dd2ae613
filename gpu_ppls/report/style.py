"""The charts' colors, sizes and Matplotlib settings."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import matplotlib.style
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

BLUE, ORANGE, GREEN, PURPLE = "#1f6fb5", "#e08a00", "#12866a", "#9157b8"
RED, GRAY, BLACK = "#cf3b2e", "#7b8794", "#1c2733"
SERIES_COLORS = (BLUE, ORANGE, GREEN, PURPLE, "#4fb3d9", "#8c5a3c", "#d96fb0", "#9aa325")

FONT_SIZE = 12
# Width and height in pixels, at the page's full width.
CHART_SIZES = {"third": (332, 300), "half": (522, 320), "most": (712, 300), "whole": (1092, 260)}

_SETTINGS = {
    "axes.edgecolor": "#97a3b1",
    "axes.facecolor": "none",
    "axes.formatter.limits": (-4, 6),
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.labelcolor": BLACK,
    "axes.linewidth": 1,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titley": 1,  # skips the measuring of all tick labels
    "font.size": FONT_SIZE,
    "grid.color": "#edf0f4",
    "grid.linewidth": 1,
    "legend.borderaxespad": 0,
    "legend.borderpad": 0,
    "legend.columnspacing": 0.8,
    "legend.frameon": False,
    "legend.handlelength": 1.5,
    "legend.handletextpad": 0.4,
    "legend.labelspacing": 0.3,
    "lines.dashed_pattern": (4, 4),
    "lines.scale_dashes": False,
    "lines.solid_capstyle": "round",
    "svg.fonttype": "none",
    "svg.hashsalt": "gpu-ppls",  # the same model gives the same bytes
    "text.color": "#566372",
    "text.parse_math": False,
    "xtick.color": "#97a3b1",
    "xtick.labelcolor": "#566372",
    "xtick.major.pad": 4.5,
    "ytick.color": "#97a3b1",
    "ytick.labelcolor": "#566372",
}
_SETTINGS_LOCK = threading.Lock()


@contextmanager
def use_chart_style() -> Iterator[None]:
    """Replace the user's Matplotlib settings, which are global, while charts are drawn."""
    with (
        _SETTINGS_LOCK,
        matplotlib.style.context(["default", _SETTINGS]),
        warnings.catch_warnings(),
    ):
        # Matplotlib only measures the text. The browser draws it, with its own fonts.
        warnings.filterwarnings(
            "ignore", "Glyph .* missing from font|Matplotlib currently does not"
        )
        yield


def measure_text_width(text: str) -> float:
    """The width in pixels in Matplotlib's font, which is wider than the page's."""
    font = FontProperties(size=FONT_SIZE)
    return float(text_to_path.get_text_width_height_descent(text, font, ismath=False)[0])
