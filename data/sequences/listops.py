"""ListOps: nested operations on digits, such as `[MAX 2 9 [MIN 4 7 ] 0 ]`, and their values.

The trees follow the Long Range Arena's distribution. Many are grown at once, a level at a time.
"""

import re
from typing import NamedTuple

import numpy as np

from ..errors import DataError, listing
from ..tokens import PAD, SPECIAL_TOKENS, START

LENGTH = 128
LEAST_LENGTH = 5  # START [MAX 1 2 ]
EXAMPLES = 96_000
HELD_OUT = 2_000
RAGGED = True
CLASSES = tuple("0123456789")
SYMBOLS = (*CLASSES, "[MIN", "[MAX", "[MED", "[SM", "]")
IDS = {symbol: SPECIAL_TOKENS + index for index, symbol in enumerate(SYMBOLS)}
VOCABULARY = SPECIAL_TOKENS + len(SYMBOLS)
MOST_LENGTH = 8192  # trees of OPERATOR_LEVELS are too seldom much longer

OPERATOR_LEVELS = 9  # the tenth level holds only digits
MOST_ARGUMENTS = 10
NESTING_ODDS = 4  # one argument in four is an operation
TREES_PER_ROUND = 4096


class Level(NamedTuple):
    """The operations at one depth. Those of the next are the true cells of `nested`, in order."""

    tree: np.ndarray  # [operations]
    used: np.ndarray  # bool [operations, MOST_ARGUMENTS]
    nested: np.ndarray  # bool [operations, MOST_ARGUMENTS]


def generate(rows: int, length: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Expressions of more than `length // 4` and fewer than `length` symbols, after START.

    Returns int32 `features` `[rows, length]`, `lengths` `[rows]` and `target` `[rows]`.
    """
    if length > MOST_LENGTH:
        raise DataError(f"--length is {length:,}, but listops goes up to {MOST_LENGTH:,}.")
    features = np.zeros((rows, length), np.int32)
    target = np.empty(rows, np.int32)
    done = 0
    while done < rows:
        levels = _grow(length, rows - done, rng)
        end = done + len(levels[0].tree)
        target[done:end] = _write(levels, features[done:end], rng)
        done = end
    lengths = (features != PAD).sum(1, dtype=np.int32)
    return {"features": features, "lengths": lengths, "target": target}


def _grow(length: int, wanted: int, rng: np.random.Generator) -> list[Level]:
    """The shapes of up to `wanted` trees that fit `length`, numbered from 0."""
    tree = np.arange(TREES_PER_ROUND)
    sizes = np.full(TREES_PER_ROUND, 2.0)
    levels = []
    for depth in range(1, OPERATOR_LEVELS + 1):
        counts = rng.integers(2, MOST_ARGUMENTS + 1, len(tree))
        used = np.arange(MOST_ARGUMENTS) < counts[:, None]
        nested = used & (rng.integers(NESTING_ODDS, size=used.shape, dtype=np.uint8) == 0)
        nested &= depth < OPERATOR_LEVELS
        levels.append(Level(tree, used, nested))
        inner = nested.sum(1)
        sizes += np.bincount(tree, counts + inner, TREES_PER_ROUND)  # nesting adds a bracket
        tree = np.repeat(tree, inner * (sizes[tree] < length))
    fits = (sizes > length // 4) & (sizes < length)
    number = np.cumsum(fits) - 1
    fits &= number < wanted
    return [Level(number[t[fits[t]]], u[fits[t]], n[fits[t]]) for t, u, n in levels]


def _write(levels: list[Level], out: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draws operators and digits, writes them to `out` `[trees, length]`, and gives the values."""
    values = sizes = np.zeros(0, np.int32)
    drawn = []
    for _, used, nested in reversed(levels):
        operators = rng.integers(4, size=len(used))
        arguments = rng.integers(10, size=used.shape, dtype=np.int32)
        widths = used.astype(np.int32)
        arguments[nested], widths[nested] = values, sizes
        values, sizes = _apply(operators, arguments, used), widths.sum(1) + 2
        drawn.append((operators, arguments, widths, sizes))

    out[:, 0] = START
    starts = np.ones(len(out), int)
    for (tree, used, nested), parts in zip(levels, reversed(drawn), strict=True):
        operators, arguments, widths, sizes = parts
        out[tree, starts] = IDS["[MIN"] + operators
        out[tree, starts + sizes - 1] = IDS["]"]
        places = starts[:, None] + 1 + np.cumsum(widths, 1) - widths
        digits = used & ~nested
        out[np.repeat(tree, digits.sum(1)), places[digits]] = IDS["0"] + arguments[digits]
        starts = places[nested]
    return values


def _apply(operators: np.ndarray, arguments: np.ndarray, used: np.ndarray) -> np.ndarray:
    """MIN, MAX, MED (rounded down) or SM (the sum modulo 10) of each row's used arguments."""
    rows, counts = np.arange(len(used)), used.sum(1)
    ordered = np.sort(np.where(used, arguments, 10), axis=1)
    median = (ordered[rows, (counts - 1) // 2] + ordered[rows, counts // 2]) // 2
    results = ordered[:, 0], ordered[rows, counts - 1], median, (arguments * used).sum(1) % 10
    return np.choose(operators, results)


def parse(line: str) -> str:
    """The example on a line of a file: the expression as it is written."""
    return line


def tokenize(expression: str) -> np.ndarray:
    """The ids, int32 `[symbols]`. Parentheses, which the published files have, are left out."""
    symbols = re.findall(r"\]|\[?[^\s\[\]()]+|\[", expression.upper())
    if unknown := [symbol for symbol in symbols if symbol not in IDS]:
        raise DataError(
            f"{listing(unknown[:1])} is not a ListOps symbol. Write digits and "
            f"{listing(SYMBOLS[10:])}, as in '[MAX 2 9 [MIN 4 7 ] 0 ]'."
        )
    return np.array([IDS[symbol] for symbol in symbols], np.int32)
