"""Evaluating an algorithm that has not run yet, on a folder that holds its run."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from ..errors import DifferentRun
from ..step.trees import same_leaves
from ..tracing.reach import Reach
from . import run_state_format
from .admission import admit, numbered, policy_of
from .checkpoints import CheckpointFolder
from .differences import comparable, has_same_start
from .identity import Question, first_weights, take_identity

if TYPE_CHECKING:
    from ..wiring import Engine

_found: WeakKeyDictionary[Any, tuple[Any, Any, dict[str, Any] | None]] = WeakKeyDictionary()


def _own_run(engine: "Engine") -> dict[str, Any] | None:
    session = engine.session
    assert session.logdir is not None
    identity = take_identity(engine, session.question, traced=False)
    for logdir in itertools.chain([session.logdir], numbered(session.logdir)):
        if (saved := CheckpointFolder(logdir).load()) is None:
            break
        if engine.weights_given and not has_same_start(*comparable(engine, saved, identity)):
            break  # the user's own weights are the ones to look at
        try:
            admit(engine, logdir, saved, identity, before_run=True)
        except DifferentRun:
            if policy_of(engine) != "new":
                raise
        else:
            return saved
    return None


def _saved_run(engine: "Engine") -> dict[str, Any] | None:
    session = engine.session
    is_fresh = not (session.token or session.has_begun or engine.store.step or engine.hand.calls)
    if not (is_fresh and session.logdir and (held := CheckpointFolder(session.logdir).listing())):
        return None
    session.question = Question.of(engine, Reach(engine.algo, True, [], {}, hashing=True))
    key, weights = (held, session.question.settings, session.question.code), first_weights(engine)
    known = _found.get(engine)
    if not (known and known[0] == key and same_leaves(known[1], weights)):
        known = _found[engine] = key, weights, _own_run(engine)
    return known[2]


@contextmanager
def saved_weights(engine: "Engine") -> Iterator[None]:
    """Within the block the algorithm is as its saved run ended; `run` still finds it unchanged."""
    if (saved := _saved_run(engine)) is None:
        yield
        return
    engine.resumption.watch_variables(None, own_body=False)
    values = engine.host.capture()
    try:
        with engine.store.borrowed():
            run_state_format.restore_values(
                engine, saved["attributes"], run_state_format.ONLY_FOR_TRAINING
            )
            run_state_format.restore_train(engine, saved["train"], exact=False)
            run_state_format.present_result(engine, saved)
            yield
    finally:
        engine.host.restore(values)
        for name in engine.host.capture().keys() - values.keys():
            vars(engine.algo).pop(name, None)
