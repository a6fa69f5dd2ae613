"""Look up columns and sheets by name, in files and in data frames alike."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property

from gpu_ppls.errors import InputError

_NUMERAL = re.compile(r"(-?)0*(\d+)(?:[.,](\d*?)0*)?")
_SCIENTIFIC = re.compile(r"-?\d(\.\d+)?e[-+]\d\d")
_R_NAME = re.compile(r"[^\W\d_][\w.]*")
_IGNORED = re.compile(r"[\s_:]+")


def normalize_name(name: str) -> str:
    """Remove differences of case, spacing and number formatting from a name."""
    text = _IGNORED.sub("", unicodedata.normalize("NFKC", name).casefold())
    if _SCIENTIFIC.fullmatch(text):
        text = repr(float(text))
    numeral = _NUMERAL.fullmatch(text)
    return f"{numeral[1]}{numeral[2]}.{numeral[3] or ''}" if numeral else text


def _normalize_r_name(name: str) -> str:
    """Normalize a name and its rewriting by R's make.names alike: '1000 nm' and 'X1000.nm'."""
    return normalize_name(re.sub(r"^X(?=[\d._])", "", re.sub(r"\W", ".", name)))


def format_names(names: Sequence[str], max_count: int = 6) -> str:
    """Quote and join the names, eliding the middle of a list longer than `max_count`."""
    if len(names) <= max_count:
        return ", ".join(repr(name[:60]) for name in names)
    return f"{format_names(names[: max_count // 2])} ... {format_names(names[-(max_count // 2) :])}"


def generate_names(stem: str, count: int) -> list[str]:
    """Generate `count` names for unnamed columns."""
    return [stem] if count == 1 else [f"{stem}{number}" for number in range(1, count + 1)]


def deduplicate_names(names: Sequence[str]) -> list[str]:
    """Append '(2)' to the second occurrence of a name, and so on."""
    if len(set(names)) == len(names):
        return list(names)
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return distinct


class NameIndex:
    """Looks up a name by exact match, then by normalized match."""

    def __init__(
        self,
        names: Sequence[str],
        title: str,
        noun: str = "column",
        suggest: Callable[[Sequence[str]], str] = lambda _: "",
    ) -> None:
        """`suggest` returns the end of the error for names that are not found."""
        self.names, self.title, self._noun, self._suggest = names, title, noun, suggest

    @cached_property
    def _exact(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    @cached_property
    def _normalized(self) -> dict[str, list[int]]:
        return self._group_by(normalize_name)

    def _group_by(self, normalize: Callable[[str], str]) -> dict[str, list[int]]:
        groups: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            groups.setdefault(normalize(name), []).append(index)
        return groups

    def has_exact(self, name: str) -> bool:
        return name in self._exact

    def find(self, name: str) -> int | None:
        if name in self._exact:
            return self._exact[name]
        found = self._normalized.get(normalize_name(name), [])
        if len(found) > 1:
            matches = format_names([self.names[index] for index in found])
            raise InputError(f"{self.title}: {name!r} could be the {self._noun} {matches}")
        return found[0] if found else None

    @cached_property
    def _by_r_name(self) -> dict[str, list[int]]:
        return self._group_by(_normalize_r_name)

    def _find_renamed(self, name: str) -> int | None:
        """As `find`, also where R has rewritten one of the two names."""
        if (index := self.find(name)) is not None:
            return index
        found = self._by_r_name.get(_normalize_r_name(name), [])
        found = [i for i in found if _R_NAME.fullmatch(name) or _R_NAME.fullmatch(self.names[i])]
        return found[0] if len(found) == 1 else None

    def is_repeated(self, index: int) -> bool:
        return f"{self.names[index]} (2)" in self._exact

    def create_missing_error(self, name: str, option: str) -> InputError:
        """Create the error for an unknown name, with suggestions."""
        from difflib import get_close_matches

        close = get_close_matches(normalize_name(name), self._normalized, n=3)
        similar = format_names([self.names[self._normalized[key][0]] for key in close])
        hint = f"did you mean {similar}?" if similar else f"it has {format_names(self.names)}"
        hint += self._suggest([name])
        return InputError(f"{self.title} has no {self._noun} {name!r} for {option}: {hint}")

    def require(self, name: str, option: str) -> int:
        index = self.find(name)
        if index is None:
            raise self.create_missing_error(name, option)
        return index

    def require_all(self, names: Sequence[str], owner: str | None = None) -> list[int]:
        """Return the indices of `owner`'s `names`, or raise an error that lists missing ones."""
        found = [self._find_renamed(name) for name in names]
        if missing := [name for name, index in zip(names, found, strict=True) if index is None]:
            subject = f"{len(missing):,} column(s) of {owner}:" if owner else "the columns"
            raise InputError(
                f"{self.title} lacks {subject} {format_names(missing)}{self._suggest(missing)}"
            )
        required = set(names)
        for name, index in zip(names, found, strict=True):
            if index is not None and self.is_repeated(index) and f"{name} (2)" not in required:
                raise InputError(f"{self.title} has several columns named {name!r}: rename them")
        if len(set(found)) < len(found):
            [(column, _)] = Counter(found).most_common(1)
            shared = [name for name, index in zip(names, found, strict=True) if index == column]
            raise InputError(f"{self.title} has only one column for {format_names(shared)}")
        return [index for index in found if index is not None]
