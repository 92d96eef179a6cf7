"""The package's one exception, and helpers that word its messages."""

import difflib
from collections.abc import Callable, Iterable
from typing import Any


class DataError(ValueError):
    """Input that cannot be used. The message names the cause and the fix."""


def listed(names: Iterable[Any], most: int = 8, spell: Callable[[Any], str] = str) -> str:
    """The first `most` of `names`, as `a, b and 3 more`."""
    names = list(names)
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(spell, names[:most])) + rest


def listing(items: Iterable[object], limit: int = 8) -> str:
    """`listed` for values from a user's file, which are quoted and cut short."""
    return listed(items, limit, lambda item: shorten(repr(item)))


def shorten(text: str, limit: int = 60) -> str:
    """`text`, cut so that one huge cell cannot drown a message."""
    return text if len(text) <= limit else text[: limit - 3] + "..."


def suggestion(name: str, known: Iterable[str]) -> str:
    """` Did you mean 'x'?` for the nearest known name, or nothing if none is near."""
    spellings = {candidate.casefold(): candidate for candidate in known}
    near = difflib.get_close_matches(name.casefold(), spellings, n=1)
    return f" Did you mean {spellings[near[0]]!r}?" if near else ""


def counted(count: int, noun: str) -> str:
    """`1 row`, `1,200 rows`."""
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def lines(numbers: Iterable[object], noun: str = "line") -> str:
    """`line 4`, `lines 4, 9`."""
    numbers = list(numbers)
    return f"{noun}{'' if len(numbers) == 1 else 's'} {listing(numbers)}"
