"""A saved run's settings as one flat dict, for people to read. No resume depends on them."""

import ast
import re
from contextlib import suppress
from enum import Enum
from typing import Any

from ..tracing.digests import describe, digest
from ..tracing.user_code import SECRET_NAME

MOST_ENTRIES = 100  # of one attribute. A larger one, such as a vocabulary, is shown as a digest.
DIGEST = re.compile("[0-9a-f]{16}")


def own_settings(attributes: dict[str, Any]) -> dict[str, Any]:
    """What is stored and logged of a subclass's `attributes`: all but texts named as secrets."""
    found: dict[str, Any] = {}
    for name, value in attributes.items():
        entries = {
            key: shown.name if isinstance(shown, Enum) else shown
            for key, shown in describe(name, value).items()
            if not (isinstance(shown, str) and SECRET_NAME.search(key))
        }
        found |= entries if len(entries) <= MOST_ENTRIES else {name: digest([ascii(entries)])}
    return found


def _read_by_code(identity: dict[str, Any]) -> dict[str, Any]:
    """Before `own_settings` was stored: the plain values that the user's code read, by name."""
    numbers = identity.get("numbers", {}) | identity.get("traced_numbers", {})
    found = {name: _literal(text) for name, text in numbers.items()} | identity.get("others", {})
    for name, mark in (identity["code"] if "passes" in identity else {}).items():
        is_plain = not isinstance(mark, str) or (
            re.fullmatch(r"[\w./-]*", mark) and mark != name and not DIGEST.fullmatch(mark)
        )
        if name.isidentifier() and is_plain:
            found[name] = mark
    return found


def _literal(text: Any) -> Any:
    with suppress(ValueError, SyntaxError, TypeError):
        value = ast.literal_eval(text)
        return tuple(value) if isinstance(value, list) else value
    return text


def stored_settings(saved: dict[str, Any]) -> dict[str, Any]:
    """The settings as the caller gave them. `saved` need not be decoded."""
    identity = saved["identity"]
    found = saved["description"].get("settings", {}) | identity["settings"]
    own = identity["own"] if "own" in identity else _read_by_code(identity)
    found |= identity.get("given", {}) | {n: v for n, v in own.items() if n not in found}
    if "passes" not in identity:  # release 0.1 listed methods among the settings
        found = {n: v for n, v in found.items() if v != "function" or n == "learning_rate"}
    return {
        name: _literal(value) if isinstance(value, str) and value.startswith("[") else value
        for name, value in found.items()
        if not name.startswith("_")
    }
