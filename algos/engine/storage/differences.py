"""How a saved run differs from the one about to start, and where that cannot be told."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..algorithm.interface import Algorithm
from ..devices.feed_cache import drawn_splits
from ..devices.stream_feeds import gives_seen_rows
from ..tracing.digests import UNCOMPARED
from .identity import ARGUMENTS, Identity, streams_of
from .older_formats import is_of_format_2

OTHER_TRACE = "the step computes something else"


@dataclass
class Differences:
    """The findings of `compare`, as sentences for the user, listed by severity."""

    weights_fit: bool  # whether the saved weights suit this model and this encoding of the features
    certain: list[str] = field(default_factory=list)  # the saved run is another run
    code: list[str] = field(default_factory=list)  # the user's code or a value it reads has changed
    unknown: list[str] = field(default_factory=list)  # training may go on, but no old result serves
    upgraded: list[str] = field(default_factory=list)  # libraries; traces are then not compared


def compare(
    algo: Algorithm, saved: dict[str, Any], before: Identity, now: Identity, before_run: bool
) -> Differences:
    """Compares the identity `before`, of the checkpoint `saved`, with the one `algo` has `now`.

    Causes come first. A symptom, such as another trace, is listed only if no cause is certain.
    """
    if before_run:
        before, now = _known_before_run(before, now)
    is_recoded = before["preprocessing"] != now["preprocessing"]
    if is_of_format_2(saved):  # format 2 spells encodings differently, so the data must differ too
        is_recoded &= before["data"] != now["data"]
    found = Differences(weights_fit=not is_recoded and before["shapes"] == now["shapes"])

    found.upgraded += _changed(before["versions"], now["versions"])
    # A checkpoint that records no revision of a model has its first.
    revisions = {n: 1 for n, value in now["settings"].items() if n.endswith(".revision") and value}
    found.certain += _changed(revisions | before["settings"], now["settings"])
    found.certain += _changed_splits(before["data"], now["data"])
    if before["classes"] != now["classes"]:
        found.certain.append(_change("the list of classes", before["classes"], now["classes"]))
    if is_recoded and not found.certain:
        found.certain.append("the data's columns have other names, categories or scales")
    if not found.certain:
        _compare_streams(algo, saved, before, now, found)
    if before["shapes"] != now["shapes"]:
        found.certain.append("the model's parameters have other names or shapes")
    # An upgraded library may draw other initial weights from the same seed.
    can_compare_start = now["initial_given"] or not found.upgraded
    if can_compare_start and not found.certain and not has_same_start(before, now):
        found.certain.append(
            "the initial weights, perhaps a warm start's, or the random keys are different"
        )
    _compare_code(saved, before, now, found)
    for name in _differing(before.get("surroundings", {}), now["surroundings"]):
        found.unknown.append(f"{name} is different")
    for name in _differing(before.get("files", {}), now["files"]):
        found.code.append(f"the file {name}, which run() reads, is different")
    found.code = [change for change in found.code if change not in found.certain]
    if not (found.upgraded or found.certain):
        found.certain += _changed_trace(before, now)
    return found


def has_same_start(before: Identity, now: Identity) -> bool:
    a, b = before["initial"], now["initial"]
    return len(a) == len(b) and np.allclose(a, b, rtol=1e-4, atol=1e-4)


def _known_before_run(before: Identity, now: Identity) -> tuple[Identity, Identity]:
    """The identities, made to agree on what only `run` can show: its loop, and what it sets."""
    before = before | {"settings": before["settings"] | before["given"]}
    now = now | {"initial": before["initial"]}
    if (code := before["code"]) is not None:
        now["code"] = {name: now["code"].get(name, mark) for name, mark in code.items()}
    return before, now


def _differing(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Compares shared names only, so that an option from a later release refuses no resume."""
    return [name for name in new if name in old and old[name] != new[name]]


def _change(name: str, old: Any, new: Any) -> str:
    return f"{name} was {old!r:.70} and is now {new!r:.70}"


def _changed(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [_change(name, old[name], new[name]) for name in _differing(old, new)]


def _changed_splits(old: dict[str, str], new: dict[str, str]) -> Iterator[str]:
    for name in sorted(old | new):
        if name not in old or name not in new:
            yield f"the {name} was {'added' if name in new else 'removed'}"
        elif old[name] != new[name]:
            yield f"the {name} is different"


def _changed_trace(before: Identity, now: Identity) -> list[str]:
    if not (before["trace"] and now["trace"]) or before["trace"] == now["trace"]:
        return []
    if before.get("traced", now["traced"]) == now["traced"]:
        return [OTHER_TRACE]
    change = _change("traced_settings", tuple(before["traced"]), tuple(now["traced"]))
    return [f"{change} (a sweep adds those that it varies)"]


def _compare_streams(
    algo: Algorithm, saved: dict[str, Any], before: Identity, now: Identity, found: Differences
) -> None:
    """Compares a whole pass of each stream or, if none was recorded, the rows trained on so far."""
    for name, stream in streams_of(algo.as_dataset()).items():
        is_random = UNCOMPARED in now["data"][f"data {name!r}"]
        same = None  # cannot be told
        if old := before["passes"].get(name):
            new = now["passes"][name] or stream.pass_digest()
            # Another digest shows other data only if the stream repeats itself.
            if new == old or new == stream.pass_digest(again=True):
                same = new == old
        elif not is_random and (drawn := drawn_splits(algo).get(name)):
            position = saved if name == "train" else saved.get("sides", {}).get(name, {})
            same = gives_seen_rows(stream, drawn.seed, position)
        if same is None:
            why = "differs at each reading" if is_random or old else "was not recorded in full"
            found.unknown.append(f"the data {name!r}, a stream, {why}")
        elif not same:
            found.certain.append(f"the data {name!r} is different")


def _is_function(name: str) -> bool:
    """Whether a fact's name is a function's, such as "run()" or "run() (2)"."""
    return name.partition(" (")[0].endswith("()")


def _compare_code(
    saved: dict[str, Any], before: Identity, now: Identity, found: Differences
) -> None:
    """Compares the facts of `UserCode`. Added or removed names are listed only if no edit is."""
    old, new, python = before["code"] or {}, now["code"], before["versions"]["python"]
    is_foreign = before["code"] is None or python != now["versions"]["python"]
    if is_foreign and any(map(_is_function, old | new)):  # bytecode differs between Pythons
        by = "release 0.1" if before["code"] is None else f"Python {python}"
        found.unknown.append(f"your code cannot be compared with the record that {by} made")
        found.code += _changed({n: mark for n, mark in old.items() if type(mark) is not str}, new)
        return
    edits = []
    for name in _differing(old, new):
        if new[name] == saved["left"].get(name, old[name]):
            continue  # within one process, a variable may still be as the saved run left it
        if name == ARGUMENTS:
            edits.append("run() got other arguments")
        elif _is_function(name) or name.startswith("the "):
            edits.append(f"{name} {'were' if name.endswith('s') else 'was'} edited")
        elif name.startswith("_") and type(new[name]) is str and not new[name].endswith(")"):
            # A private text, array or object may be a cache or a handle, and no setting.
            found.unknown.append(_change(name, old[name], new[name]))
        else:
            edits.append(_change(name, old[name], new[name]))
    unmatched = [name for name in new | old if name not in old or name not in new]
    found.code += edits or [f"only one of them has {name}" for name in unmatched]
