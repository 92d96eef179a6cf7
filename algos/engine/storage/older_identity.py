"""Comparing a run with the identity that release 0.1 recorded."""

from typing import Any

from ..algorithm.interface import Algorithm
from ..algorithm.reach import own_attributes
from ..run_state import RunState
from ..tracing.digests import array_digest, weights_signature
from .identity import TRACING, Identity, Question, data_digests, described, first_weights

FORMAT_2_HASHED_BYTES = 1 << 30
RELEASE_0_1 = "322de0cbee8e94b4"  # the digest of its source
OLDER_RELEASE = (
    " Release 0.1 saved it, and fixes since then have changed how some data is read and split, and "
    "what some steps compute. It still loads and predicts. To go on from its weights, warm-start "
    "a run in another folder from it (--warm-start {})."
)


def is_of_format_2(saved: dict[str, Any]) -> bool:
    """Whether release 0.1 wrote the checkpoint, in format 2 or format 1."""
    return "passes" not in saved["identity"]


def comparable(
    algo: Algorithm, run: RunState, question: Question, saved: dict[str, Any], now: Identity
) -> tuple[Identity, Identity]:
    """The saved identity and the present one, both in the terms that the saved record allows."""
    before = saved["identity"]
    if not is_of_format_2(saved):
        return before, now

    def sampled(array: Any) -> str:
        return array_digest(array, getattr(array, "nbytes", 0) // FORMAT_2_HASHED_BYTES + 1)

    numbers = {
        name: repr(value)
        for name, value in now["code"].items()
        if name in before["numbers"] | before["traced_numbers"]
    }
    traced = {name: v for name, v in own_attributes(algo).items() if name in before["settings"]}
    attributes = described(question.attributes | traced)
    now = now | {
        "settings": numbers | attributes | now["settings"],
        "data": data_digests(algo.as_dataset(), sampled),
        "initial": weights_signature(first_weights(run), sampled=True),
    }
    settings = before["numbers"] | before["traced_numbers"] | before["others"] | before["settings"]
    classes = saved["description"]["classes"]
    before = before | {"settings": settings, "code": None, "passes": {}, "given": {}}
    tracing = "1" if before["versions"]["trainalgo"] == RELEASE_0_1 else "0"
    versions = before["versions"] | {TRACING: tracing}
    return before | {"classes": classes and list(classes), "versions": versions}, now
