"""Everything that a run needs to carry on from one moment, and its form in a checkpoint."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from ..devices.state_holder import UNSET
from ..devices.stream_feeds import pack_place, unpack_place
from ..errors import ConfigError, RunDirectoryError, listed, warn
from ..loop.training import Partial
from ..run_state import Progress
from ..step.state import TrainState
from ..step.trees import Tree, as_arrays, path_parts, same_leaves, with_leaves
from ..tracing.python_state import LOCAL, Values, changes
from .json_values import Unencodable, encode
from .saved_values import Packer, Unpacker

if TYPE_CHECKING:
    from ..wiring import Engine

ONLY_FOR_TRAINING = ("_optimizer_spec", "learning_rate", "groups", "weight_decay_mask", LOCAL)
ANYTHING = ("",)
Packed = list[dict[str, Any]]


def pack_tree(tree: Tree) -> Packed:
    return [{"path": path_parts(p), "value": leaf} for p, leaf in jax.tree.leaves_with_path(tree)]


def nest(packed: Packed) -> Tree:
    """Nested dicts, which is what Flax's parameters and collections are."""
    if len(packed) == 1 and not packed[0]["path"]:
        return packed[0]["value"]
    return unflatten_dict({tuple(entry["path"]): entry["value"] for entry in packed})


def _unpack_weights(packed: Packed, like: Tree) -> Tree:
    if [entry["path"] for entry in packed] != [entry["path"] for entry in pack_tree(like)]:
        return nest(packed)  # `run` changed the structure along the way
    return with_leaves(like, [entry["value"] for entry in packed])


def _shapes(packed: Packed) -> list[tuple[int, ...]]:
    return [entry["value"].shape for entry in packed]


def _unpack_like(name: str, packed: Packed, like: Tree) -> Tree:
    """By order and shape rather than by path: Optax may rename the fields of its states."""
    if _shapes(packed) != _shapes(pack_tree(like)):
        raise RunDirectoryError(
            f"The checkpoint's {name} does not fit this algorithm's. Construct the algorithm with "
            "the optimiser and state that the run had when it was saved, or use another logdir."
        )
    return with_leaves(like, [entry["value"] for entry in packed])


def check_memory(memory: Any) -> None:
    for key, value in memory.items():
        try:
            encode({key: value}, {})
        except Unencodable as kind:
            raise ConfigError(
                f"memory[{key!r}] cannot be saved: it holds a {kind}. A checkpoint takes numbers, "
                "strings, arrays, and lists, tuples, sets and dicts of them."
            ) from None


@dataclass
class Baseline:
    """What a checkpoint's variables are stored against, since the program sets them again.

    Attributes:
        first, start: the variables when the first loop began, and when the current one did.
        altered: the names of those that have ever differed from `first`.
    """

    first: Values
    start: Values
    altered: set[str]

    def packer(self, engine: "Engine", values: Values) -> Packer:
        self.altered |= {"memory", *changes(values, self.first)}
        stored = {name: value for name, value in values.items() if name in self.altered}
        return Packer(stored, self.first, self.start, engine.host.classes)


def _pack_fields(values: dict[str, Tree]) -> dict[str, Packed]:
    return {name: pack_tree(tree) for name, tree in values.items()}


def _unpack_fields(packed: dict[str, Packed], like: TrainState) -> dict[str, Tree]:
    def unpack_field(name: str) -> Tree:
        if name in ("optimizer_state", "algo_state"):
            return _unpack_like(name, packed[name], getattr(like, name))
        if name == "ema_params" and not packed[name]:
            return None
        return _unpack_weights(packed[name], getattr(like, name.removeprefix("ema_")))

    return {name: unpack_field(name) for name in packed}


def pack(engine: "Engine", baseline: Baseline, progress: Progress) -> dict[str, Any]:
    """Inside an epoch, the moment is that of the body's latest engine call."""
    epochs, trainer, replay = engine.epochs, engine.trainer, engine.epochs.replay
    check_memory(engine.algo.memory)
    counters = {name: getattr(v, "__dict__", v) for name, v in vars(progress).items()}
    del counters["history"]  # it has a file of its own
    best = epochs.best if engine.algo.early_stopping or engine.is_default else None
    epoch = progress.open
    values = replay.mark if epoch else engine.host.capture()
    baseline.altered |= changes(engine.host.capture(), baseline.first).keys() if epoch else set()
    return {
        "train": _pack_fields(vars(replay.marked_state(epoch) if epoch else engine.store.share())),
        "best": best and _pack_fields(best),
        "returned": None,
        "progress": counters,
        "partial": trainer.partial and vars(trainer.partial),
        "plan": trainer.plan,
        "opening": epoch and baseline.packer(engine, replay.opening).packed(),
        "attributes": baseline.packer(engine, values).packed(),
        "states": [_pack_fields(vars(state)) for state in replay.states],
        **pack_place(engine),
    }


def final_weights(saved: dict[str, Any]) -> dict[str, Packed]:
    """The "params" and "state" that the saved run returned, or would return if it ended there."""
    train = saved["train"]
    last = {"params": train["ema_params"] or train["params"], "state": train["state"]}
    return saved["returned"] or saved["best"] or last


def with_returned(saved: dict[str, Any], result: Any) -> dict[str, Any] | None:
    """`saved` with the result of `run`, if that is a pair of weights other than those it holds."""
    if not (type(result) is tuple and len(result) == 2 and jax.tree.leaves(result[0])):
        return None
    if not all(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(result)):
        return None
    returned = _pack_fields(as_arrays({"params": result[0], "state": result[1] or {}}))

    held = final_weights(saved)
    same = all(
        same_leaves(*([entry["value"] for entry in weights[name]] for weights in (returned, held)))
        for name in returned
    )
    return None if same else saved | {"returned": returned}


def restore_values(engine: "Engine", packed: dict[str, Any], needless: tuple[str, ...]) -> None:
    """What the program has not made again is an error, unless its name starts with a `needless`."""
    host = engine.host
    found = Unpacker(packed, host.capture(), host.classes)
    missing = [path for path in found.missing if not path.startswith(needless)]
    if missing and engine.algo.checkpoints.on_change != "continue":
        raise RunDirectoryError(
            f"The saved run had changed {shown(missing)} to something that only its own code can "
            "make, and that has not been made again. Nothing was lost. Call run() with the run's "
            "own budget, open it with load_run, or pass "
            "checkpoints=Checkpoints(on_change='continue') to go on with the present value."
        )
    host.restore(found.values)


def shown(paths: list[str]) -> str:
    names = {"_optimizer_spec": "optimizer", "_adapter": "model", "_converted": "dataset"}
    roots = (path.partition("[")[0] for path in paths)
    return listed(dict.fromkeys(names.get(root, root) for root in roots))


def restore_train(engine: "Engine", packed: dict[str, Packed], exact: bool) -> None:
    """Unless `exact`, an optimiser of another kind than the saved one starts afresh."""
    store = engine.store
    store.result = None
    weights = {n: _unpack_weights(packed[n], store.peek(n)) for n in ("params", "state")}
    store.write(**weights, optimizer_state=UNSET, ema_params=None)
    like = store.complete()  # with the structure that the restored settings call for
    fresh = pack_tree(like.optimizer_state)
    if not exact and _shapes(fresh) != _shapes(packed["optimizer_state"]):
        packed = packed | {"optimizer_state": fresh}
    store.restore(TrainState(**_unpack_fields(packed, like)))


def present_result(engine: "Engine", saved: dict[str, Any]) -> None:
    """Has evaluation use the weights that `load_run` gives."""
    like = engine.store.evaluated()
    engine.store.result = {"algo_state": like.algo_state} | _unpack_fields(
        final_weights(saved), like
    )


def unpack(engine: "Engine", saved: dict[str, Any], pinned: bool = False) -> None:
    """Of a body that has begun, the rest follows once `Replay` has gone over it again."""
    epochs, trainer = engine.epochs, engine.trainer
    progress = epochs.progress = Progress.from_dict(
        saved["progress"] | {"history": saved["history"]}
    )
    trainer.partial, trainer.plan = saved["partial"] and Partial(**saved["partial"]), saved["plan"]
    training = not epochs.only_evaluates
    if training and (lost := saved["attributes"].get("lost")):
        warn(f"Release 0.1 did not save {shown(lost)}. Unless run() sets it, the run will differ.")

    def settle(values: dict[str, Any], needless: tuple[str, ...]) -> None:
        restore_values(engine, values, needless)
        restore_train(engine, saved["train"], exact=not needless)
        epochs.best = saved["best"] and _unpack_fields(saved["best"], engine.store.complete())
        trainer.skipped = int(engine.store.peek("skipped"))

    def arrive() -> None:
        settle(saved["attributes"], ANYTHING if pinned else () if training else ONLY_FOR_TRAINING)
        if not pinned:
            unpack_place(engine, saved)

    if not (progress.open and progress.open.has_begun and training):
        return arrive()
    settle(saved["opening"], ANYTHING)  # a replay takes no step, and its end is checked
    states = [functools.partial(restore_train, engine, s, False) for s in saved["states"]]
    epochs.replay.expect(list(states), arrive)


@dataclass
class Bookmark:
    """The same for an object that runs again: it undoes what `run` does before its loop."""

    values: Values
    train: TrainState

    @classmethod
    def of(cls, engine: "Engine") -> "Bookmark":
        interrupted = engine.epochs.progress.open is not None
        values = engine.epochs.replay.resumable_values() if interrupted else engine.host.capture()
        return cls(values, engine.store.share())

    def restore(self, engine: "Engine") -> None:
        engine.host.restore(self.values)
        engine.store.restore(self.train)


def stored_records(saved: dict[str, Any]) -> dict[str, Any]:
    """The algorithm's `run_records`, from a checkpoint."""
    return saved["attributes"]["values"]["memory"]
