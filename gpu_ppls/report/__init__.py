"""Reports: each is one HTML page with inline SVG, no script and no outside request."""

from gpu_ppls.report.evaluation_page import render_evaluation
from gpu_ppls.report.model_page import render

__all__ = ["render", "render_evaluation"]
