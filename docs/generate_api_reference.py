"""Write docs/api.md from the public docstrings. Run it with `make docs`.

griffe parses the source without importing it, so the text does not depend on the Python version.
"""

from collections.abc import Iterator
from pathlib import Path

import griffe

OUTPUT_PATH = Path(__file__).resolve().with_name("api.md")
HEADER = """# Python API reference

`make docs` generates this page from the docstrings. [Python](python.md) is the introduction.

Shapes use n rows, m predictors, l responses or classes, and k factors (components).
`...` stands for the leading axes of X."""


def format_table(heading: str, entries: list) -> str:
    lines = [f"| {heading} | type | description |", "|---|---|---|"]
    for entry in entries:
        cells = (f"`{entry.name}`", str(entry.annotation or ""), entry.description)
        cells = (" ".join(cell.split()).replace("|", r"\|") for cell in cells)
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def format_docstring(member: griffe.Alias) -> Iterator[str]:
    if not member.docstring:
        raise ValueError(f"{member.path} is public but has no docstring")
    # Without a parent, griffe keeps types as written and does not resolve them as expressions.
    for section in griffe.Docstring(member.docstring.value).parse("numpy", warnings=False):
        match kind := section.kind.value:
            case "text":
                yield section.value
            case "parameters" | "attributes":
                yield format_table(kind.removesuffix("s"), section.value)
            case "returns" | "raises":
                for entry in section.value:
                    parts = (getattr(entry, "name", ""), entry.annotation)
                    label = ": ".join(str(part) for part in parts if part)
                    yield f"**{kind.title()}** `{label}`. {entry.description}".strip()
            case "examples":
                yield from (f"```pycon\n{text}\n```" for _, text in section.value)
            case _:
                raise ValueError(f"{member.path} has the unsupported docstring section {kind!r}")


def format_signature(name: str, function: griffe.Alias) -> str:
    parts = []
    for parameter in function.parameters:
        if parameter.kind is griffe.ParameterKind.keyword_only and "*" not in parts:
            parts.append("*")
        if parameter.kind is griffe.ParameterKind.var_keyword:
            parts.append(f"**{parameter.name}")
        elif parameter.name != "self":
            default = "" if parameter.default is None else f"={parameter.default}"
            parts.append(parameter.name + default)
    return f"`{name}({', '.join(parts)})`"


def format_class(public_class: griffe.Alias) -> Iterator[str]:
    members = public_class.all_members
    # The other classes are results or exceptions, which users do not construct.
    if public_class.parent.name == "sklearn":
        yield format_signature(public_class.name, members["__init__"])
    yield from format_docstring(public_class)
    public_members = [members[name] for name in sorted(members) if not name.startswith("_")]
    properties = [
        f"| `{member.name}` | {' '.join(' '.join(format_docstring(member)).split())} |"
        for member in public_members
        if "property" in member.labels
    ]
    if properties:
        yield "\n".join(["| property | description |", "|---|---|", *properties])
    for member in public_members:
        if member.is_function:
            yield f"#### {public_class.name}.{member.name}"
            yield format_signature(member.name, member)
            yield from format_docstring(member)


def render_reference() -> str:
    package = griffe.load("gpu_ppls", search_paths=[OUTPUT_PATH.parents[1]], allow_inspection=False)
    paragraphs = [HEADER]
    for module in (package, package["sklearn"]):
        members = [module[str(name)] for name in module.exports]
        members.sort(key=lambda member: (member.is_class, member.name))
        paragraphs.append(f"## {module.path}")
        paragraphs.append(", ".join(f"[{item.name}](#{item.name.lower()})" for item in members))
        for member in members:
            paragraphs.append(f"### {member.name}")
            if member.is_class:
                paragraphs.extend(format_class(member))
            else:
                paragraphs.append(format_signature(member.name, member))
                paragraphs.extend(format_docstring(member))
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_reference(), encoding="utf-8")
