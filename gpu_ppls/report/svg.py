"""Convert a Matplotlib figure to a compact inline SVG element with tooltips."""

import io
import re
import zlib
from collections.abc import Iterator, Sequence
from itertools import groupby
from xml.etree.ElementTree import Element, SubElement, fromstring, tostring

from markupsafe import Markup
from matplotlib.figure import Figure

from gpu_ppls.report.text import replace_unprintable

_HREF = "{http://www.w3.org/1999/xlink}href"
_DECIMAL = re.compile(r"-?\d+\.\d+")
_FONT = re.compile(r"font[^;]*;? ?")  # the page's style sheet sets it
CLASS_PREFIX = "class-"


def convert_figure(figure: Figure, tooltips: Sequence[str], description: str) -> Markup:
    """Render `figure`, with no clip paths and with coordinates rounded to 0.1 pixel.

    Matplotlib has links but no tooltips, so an artist whose URL is i gets `tooltips[i]`.
    An artist whose gid is `CLASS_PREFIX` and a name gets that CSS class.
    """
    stream = io.BytesIO()
    figure.savefig(stream, format="svg", metadata={"Date": None})
    source = fromstring(stream.getvalue())
    label = replace_unprintable(description)
    svg = Element("svg", {"viewBox": source.attrib["viewBox"], "role": "img", "aria-label": label})

    # All charts of a page share one namespace of ids.
    id_prefix = f"m{zlib.crc32(label.encode() + stream.getvalue()) >> 8:x}"
    definitions = SubElement(svg, "defs")
    marker_urls: dict[str, str] = {}
    for index, marker in enumerate(source.iterfind(".//{*}defs/{*}path")):
        marker_id = f"{id_prefix}{index}"
        marker_urls[f"#{marker.get('id')}"] = f"#{marker_id}"
        SubElement(definitions, "path", id=marker_id, d=_compact_geometry(marker.get("d", ""), 2))

    shapes = _iterate_shapes(source, "", None)
    for (css_class, style), members in groupby(shapes, lambda s: (s[1], s[0].get("style", ""))):
        group = SubElement(svg, "g", style=_FONT.sub("", style).replace(": ", ":"))
        if css_class:
            group.set("class", css_class)
        for shape, _, tooltip_index in members:
            element = SubElement(group, _get_tag(shape))
            element.text = shape.text
            if _HREF in shape.attrib:
                element.set("href", marker_urls[shape.attrib[_HREF]])
            for name in ("d", "x", "y", "transform"):
                if (value := shape.get(name)) and not value.startswith("rotate(-0 "):
                    element.set(name, _compact_geometry(value, 1))
            if tooltip_index is not None:
                SubElement(element, "title").text = replace_unprintable(tooltips[tooltip_index])
    return Markup(tostring(svg, "unicode"))


def _iterate_shapes(
    parent: Element, css_class: str, tooltip_index: int | None
) -> Iterator[tuple[Element, str, int | None]]:
    """The visible elements in drawing order, with the class and tooltip that each inherits."""
    for child in parent:
        tag = _get_tag(child)
        if tag in ("path", "use", "text"):
            yield child, css_class, tooltip_index
        elif tag == "a":
            yield from _iterate_shapes(child, css_class, int(child.attrib[_HREF]))
        elif tag == "g":
            own_class = child.get("id", "").partition(CLASS_PREFIX)[2]
            yield from _iterate_shapes(child, own_class or css_class, tooltip_index)


def _get_tag(element: Element) -> str:
    return element.tag.rpartition("}")[2]


def _compact_geometry(text: str, digit_count: int) -> str:
    rounded = _DECIMAL.sub(lambda match: f"{round(float(match[0]), digit_count):g}", text)
    return re.sub(r"\s*([MLCQz])\s*", r"\1", rounded).strip()
