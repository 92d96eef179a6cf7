"""How a saved run differs from the one about to start, and where that cannot be told."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..algorithm.interface import Algorithm
from ..devices.stream_feeds import gives_seen_rows
from ..tracing.digests import UNCOMPARED
from .identity import ARGUMENTS, Identity, streams_of
from .older_identity import is_of_format_2


@dataclass
class Differences:
    """The findings of `compare`, as sentences for the user.

    Attributes:
        certain: the saved run is another run.
        code: the user's code, or a value that it reads, has changed.
        unknown: what could not be compared. Training may go on, but no old result is an answer.
        upgraded: libraries whose versions differ, so that the traces were not compared.
        weights_fit: whether the saved weights are for this model, and for features encoded alike.
    """

    certain: list[str] = field(default_factory=list)
    code: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    upgraded: list[str] = field(default_factory=list)
    weights_fit: bool = True


def _change(name: str, before: Any, now: Any) -> str:
    return f"{name} was {before!r:.70} and is now {now!r:.70}"


def _changed(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Compares shared names only, so that an option from a later release refuses no resume."""
    return [_change(n, saved[n], now[n]) for n in now if n in saved and saved[n] != now[n]]


def _compare_data(
    algo: Algorithm, saved: dict[str, Any], before: Identity, now: Identity, found: Differences
) -> None:
    for name in sorted(before["data"].keys() | now["data"].keys()):
        if name not in before["data"] or name not in now["data"]:
            found.certain.append(f"the {name} was {'added' if name in now['data'] else 'removed'}")
        elif before["data"][name] != now["data"][name]:
            found.certain.append(f"the {name} is different")
    if before["classes"] != now["classes"]:
        found.certain.append(_change("the list of classes", before["classes"], now["classes"]))
    is_recoded = before["preprocessing"] != now["preprocessing"]
    if is_of_format_2(saved):  # format 2 describes encodings in other terms: features decide
        is_recoded &= before["data"] != now["data"]
    found.weights_fit = not is_recoded and before["shapes"] == now["shapes"]
    if is_recoded and not found.certain:
        found.certain.append("the data's columns have other names, categories or scales")
    for name, stream in streams_of(algo.as_dataset()).items() if not found.certain else ():
        old, new = before["passes"].get(name), now["passes"][name]
        if old and (new or (new := stream.pass_digest())) == old:
            continue
        is_random = UNCOMPARED in now["data"][f"data {name!r}"]
        same = (
            None
            if is_random or old or name != "train"
            else gives_seen_rows(stream, algo.seed, saved)
        )
        if same is False or (old and new == stream.pass_digest(again=True)):
            found.certain.append(f"the data {name!r} is different")
        elif not same:
            why = "differs at each reading" if is_random or old else "was not recorded in full"
            found.unknown.append(f"the data {name!r}, a stream, {why}")


def _is_function(name: str) -> bool:
    return name.partition(" (")[0].endswith("()")


def _compare_code(
    saved: dict[str, Any], before: Identity, now: Identity, found: Differences
) -> None:
    old, new = before["code"], now["code"]
    is_foreign = old is None or before["versions"]["python"] != now["versions"]["python"]
    if is_foreign and any(map(_is_function, {**(old or {}), **new})):
        by = "release 0.1" if old is None else f"Python {before['versions']['python']}"
        found.unknown.append(f"your code cannot be compared with the record that {by} made")
        found.code += _changed({n: v for n, v in (old or {}).items() if type(v) is not str}, new)
        return
    old, edits, others = old or {}, [], []
    for name in dict.fromkeys([*new, *old]):
        if name not in old or name not in new:
            others.append(f"only one of them has {name}")
        elif new[name] == old[name] or new[name] == saved["left"].get(name, old[name]):
            continue  # in one process, a variable may still be as the saved run left it
        elif name == ARGUMENTS:
            edits.append("run() got other arguments")
        elif _is_function(name) or name.startswith("the "):
            edits.append(f"{name} {'were' if name.endswith('s') else 'was'} edited")
        elif name.startswith("_") and type(new[name]) is str and not new[name].endswith(")"):
            found.unknown.append(_change(name, old[name], new[name]))
        else:
            edits.append(_change(name, old[name], new[name]))
    found.code += edits or others


def has_same_start(before: Identity, now: Identity) -> bool:
    a, b = before["initial"], now["initial"]
    return len(a) == len(b) and np.allclose(a, b, rtol=1e-4, atol=1e-4)


def compare(
    algo: Algorithm, saved: dict[str, Any], before: Identity, now: Identity, before_run: bool
) -> Differences:
    """The identity `before`, of the checkpoint `saved`, against the one that `algo` has `now`.

    With `before_run`, neither the loop nor what `run` sets before it is known yet.
    """
    if before_run:
        before = before | {"settings": before["settings"] | before["given"]}
        now = now | {"initial": before["initial"]}
        if before["code"] is not None:
            now["code"] = before["code"] | {
                n: v for n, v in now["code"].items() if n in before["code"]
            }
    first = {n: 1 for n, v in now["settings"].items() if n.endswith(".revision") and v}
    found = Differences(_changed(first | before["settings"], now["settings"]))
    found.upgraded = _changed(before["versions"], now["versions"])
    _compare_data(algo, saved, before, now, found)
    if before["shapes"] != now["shapes"]:
        found.certain.append("the model's parameters have other names or shapes")
    can_tell = not found.certain and (not found.upgraded or now["initial_given"])
    if can_tell and not has_same_start(before, now):
        found.certain.append(
            "the initial weights, perhaps a warm start's, or the random keys are different"
        )
    _compare_code(saved, before, now, found)
    around = before.get("surroundings", {})
    moved = [name for name, new in now["surroundings"].items() if around.get(name, new) != new]
    found.unknown += [f"{name} is different" for name in moved]
    files = before.get("files", {})
    edited = [name for name, new in now["files"].items() if files.get(name, new) != new]
    found.code += [f"the file {name}, which run() reads, is different" for name in edited]
    found.code = [change for change in found.code if change not in found.certain]
    traces = (before["trace"], now["trace"])
    if all(traces) and traces[0] != traces[1] and not (found.upgraded or found.certain):
        if before.get("traced", now["traced"]) != now["traced"]:
            change = _change("traced_settings", tuple(before["traced"]), tuple(now["traced"]))
            found.certain.append(f"{change} (a sweep adds those that it varies)")
        else:
            found.certain.append("the step computes something else")
    return found
