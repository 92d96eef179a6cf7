"""`compare` on identities written by hand: each fact, its severity, and what it hides."""

from types import SimpleNamespace

import pytest

from trainalgo.algos.engine.storage.differences import compare

IDENTITY = {
    "versions": {"python": "3.11", "jax": "1"},
    "settings": {"seed": 0},
    "given": {},
    "code": {"run()": "a", "RATE": 1, "_cache": "b"},
    "files": {"config.json": "c"},
    "surroundings": {"the environment's HOME": "d"},
    "data": {"data 'train'": "e"},
    "passes": {},
    "classes": None,
    "preprocessing": None,
    "shapes": {"kernel": [2]},
    "initial": [1.0],
    "initial_given": False,
    "trace": "f",
    "traced": [],
}
WITHOUT_STREAMS = SimpleNamespace(as_dataset=lambda: SimpleNamespace(splits={}))


def findings(before_run=False, **changes):
    saved = {"identity": IDENTITY, "left": {"RATE": 3}}
    found = compare(WITHOUT_STREAMS, saved, IDENTITY, IDENTITY | changes, before_run)
    return {
        level: texts for level, texts in vars(found).items() if texts and level != "weights_fit"
    }


@pytest.mark.parametrize(
    ("changes", "severity", "sentence"),
    [
        ({"settings": {"seed": 1, "newer": 2}}, "certain", "seed was 0 and is now 1"),
        ({"data": {}}, "certain", "the data 'train' was removed"),
        ({"trace": "g"}, "certain", "the step computes something else"),
        ({"code": {"run()": "g", "RATE": 1}}, "code", "run() was edited"),
        ({"code": {"run()": "a", "RATE": 3}}, "code", "only one of them has _cache"),
        (
            {"files": {"config.json": "g"}},
            "code",
            "the file config.json, which run() reads, is different",
        ),
        ({"code": IDENTITY["code"] | {"_cache": "g"}}, "unknown", "_cache was 'b' and is now 'g'"),
    ],
)
def test_each_fact_has_its_severity(changes, severity, sentence):
    assert findings(**changes) == {severity: [sentence]}


def test_a_cause_hides_its_symptoms():
    symptoms = {"initial": [2.0], "trace": "g"}
    assert findings(settings={"seed": 1}, **symptoms) == {"certain": ["seed was 0 and is now 1"]}
    upgraded = findings(versions={"python": "3.11", "jax": "2"}, **symptoms)
    assert upgraded == {"upgraded": ["jax was '1' and is now '2'"]}


def test_before_run_what_only_the_loop_shows_is_not_compared():
    assert findings(before_run=True, initial=[2.0], code={"RATE": 1}, trace=None) == {}
