"""The elements of a page, and the template that lays them out."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from gpu_ppls.report.style import use_chart_style
from gpu_ppls.report.text import replace_unprintable, shorten_text


@dataclass(frozen=True)
class Cell:
    """A table cell whose background shows a fraction."""

    text: str
    fraction: float
    is_error: bool
    tooltip: str


@dataclass(frozen=True)
class Table:
    """The first cell of each row is a name, which may be long."""

    header: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]


@dataclass(frozen=True)
class Card:
    """A chart or a table in the page's grid. `size` is a key of `CHART_SIZES`."""

    heading: str
    caption: str
    size: str
    svg: Markup | None = None
    table: Table | None = None


@dataclass(frozen=True)
class Section:
    """The heading of the blocks that follow."""

    title: str
    introduction: str = ""


@dataclass(frozen=True)
class Note:
    text: str


type Block = Card | Section | Note


def render_page(kind: str, title: str, facts: Mapping[str, str], blocks: Iterable[Block]) -> str:
    """Fill the template. `blocks` is a generator, which draws its charts in the report's style."""
    with use_chart_style():
        blocks = list(blocks)
    template = _create_environment().get_template("page.html")
    return template.render(kind=kind, title=shorten_text(title, 120), facts=facts, blocks=blocks)


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("gpu_ppls.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=lambda value: replace_unprintable(value) if type(value) is str else value,
    )
    environment.filters["shorten"] = shorten_text
    return environment
