"""Parse a report, and check what must hold for every one."""

import itertools
import re
from functools import cache
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np

from gpu_ppls.report import render
from gpu_ppls.report.style import measure_text_width

ELEMENTS = re.compile(
    "html|head|meta|title|style|body|main|header|p|h[123]|dl|dt|dd|div|figure|figcaption"
    "|table|tr|th|td|svg|defs|g|path|use|text"
)

get_text_width = cache(measure_text_width)


class Page(HTMLParser):
    """Gives a page's text, and its charts and tables by heading."""

    def __init__(self, html):
        super().__init__()
        self.text, self.ids, self.references = "", [], set()
        self.feed(html)
        assert len(html.encode()) < 1_000_000
        assert not re.search(r"url\(|@import|\b(nan|inf)\b", html)
        assert len(set(self.ids)) == len(self.ids)
        assert self.references <= {f"#{name}" for name in self.ids}
        self.charts, self.tables = {}, {}
        for figure in map(ElementTree.fromstring, re.findall("<figure.*?</figure>", html, re.S)):
            heading = figure.find("h3").text
            if (svg := figure.find(".//svg")) is not None:
                self.charts[heading] = ParsedChart(svg)
            else:
                self.tables[heading] = [[cell.text for cell in row] for row in figure.iter("tr")]

    def handle_starttag(self, tag, attributes):
        assert ELEMENTS.fullmatch(tag)
        assert not [name for name, _ in attributes if re.match("on|src", name)]
        self.ids += [value for name, value in attributes if name == "id"]
        self.references |= {value for name, value in attributes if "href" in name}

    def handle_data(self, data):
        if data.strip():
            self.text += data + "\n"


class ParsedChart:
    def __init__(self, svg):
        self.svg = svg
        self.texts = [text.text for text in svg.iter("text")]
        self.tooltips = [title.text for title in svg.iter("title")]
        boxes = []
        for group in svg.findall("g"):
            for text in (text for text in group.iter("text") if not text.get("transform")):
                anchor = re.search(r"text-anchor:(\w+)", group.get("style"))[1]
                # The page's font is narrower than Matplotlib's.
                width = 0.95 * get_text_width(re.sub("[^ -˿]", "0", text.text))
                left = float(text.get("x")) - width * ["start", "middle", "end"].index(anchor) / 2
                boxes.append((left, float(text.get("y")), left + width, text.text))
        for a, b in itertools.combinations(boxes, 2):
            assert a[2] <= b[0] or b[2] <= a[0] or abs(a[1] - b[1]) >= 12, (a, b)

    def get_points(self, color=""):
        """The pixels of the markers of one fill color, by tooltip."""
        return {
            marker.find("title").text: (float(marker.get("x")), float(marker.get("y")))
            for group in self.svg.findall("g[@class='mark']")
            if f"fill:{color}" in group.get("style")
            for marker in group.iter("use")
        }

    def read_values(self, color=""):
        """The data coordinates of the markers by row label, according to the linear axes' ticks."""
        ticks = {"middle": [], "end": []}
        for mark, label in itertools.pairwise(self.svg.findall("g")):
            anchor = re.search(r"text-anchor:(\w+)", label.get("style"))
            if anchor and mark[0].tag == "use" and not mark.get("class") and anchor[1] in ticks:
                value = float(label[0].text.replace("−", "-").replace(",", ""))
                pixel = float(mark[0].get("x" if anchor[1] == "middle" else "y"))
                ticks[anchor[1]].append((pixel, value))
        lines = [np.polyfit(*np.transpose(pairs), 1) for pairs in ticks.values()]
        return {
            tooltip.split(":")[0]: list(map(np.polyval, lines, pixels))
            for tooltip, pixels in self.get_points(color).items()
        }


def parse_report(model):
    return Page(render(model, "model"))
