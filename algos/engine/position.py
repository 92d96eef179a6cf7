"""Everything that a run needs to carry on from one moment, and its form in a checkpoint."""

import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from trainalgo.algos.engine import attributes
from trainalgo.algos.engine.attributes import Values
from trainalgo.algos.engine.encoding import Unencodable, encode
from trainalgo.algos.engine.errors import ConfigError, RunDirectoryError, listed, warn
from trainalgo.algos.engine.progress import Progress
from trainalgo.algos.engine.state import TrainState
from trainalgo.algos.engine.store import UNSET
from trainalgo.algos.engine.stream_feeds import pack_place, unpack_place
from trainalgo.algos.engine.trainer import Partial
from trainalgo.algos.engine.trees import (
    Tree,
    as_arrays,
    path_parts,
    same_leaves,
    same_structure,
    with_leaves,
)

if TYPE_CHECKING:
    from trainalgo.algos.engine.core import Engine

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


def _encodable(value: Any) -> bool:
    try:
        encode(value, {})
    except Unencodable:
        return False
    return True


def _fits_as_fields(value: Any, first: Any) -> bool:
    same_kind = type(value) is type(first) and attributes.is_mutable_record(value)
    return same_kind and _encodable(vars(value))


def _fits_as_leaves(value: Any, first: Any) -> bool:
    """A pytree such as an Optax state can be rebuilt on the structure that it started with."""
    try:
        return same_structure(value, first) and _encodable(jax.tree.leaves(value))
    except ValueError:  # JAX cannot flatten a dict whose keys do not sort
        return False


def _pack_attributes(values: Values, entry: Values) -> dict[str, Any]:
    """Those that changed since `entry`, the moment at which the first loop began."""
    packed: dict[str, Any] = {"values": {}, "fields": {}, "leaves": {}, "lost": []}
    check_memory(values["memory"])
    for name, value in (attributes.changes(values, entry) | {"memory": values["memory"]}).items():
        if _encodable(value):
            packed["values"][name] = value
        elif _fits_as_fields(value, entry.get(name)):
            packed["fields"][name] = vars(value)
        elif _fits_as_leaves(value, entry.get(name)):
            packed["leaves"][name] = jax.tree.leaves(value)
        else:
            packed["lost"].append(name)
    return packed


def _unpack_attributes(packed: dict[str, Any], current: Values) -> Values:
    rebuilt = {
        name: with_leaves(current[name], leaves)
        for name, leaves in packed["leaves"].items()
        if name in current
    }
    for name in packed["fields"].keys() & current.keys():
        rebuilt[name] = copy.copy(current[name])
        vars(rebuilt[name]).update(packed["fields"][name])
    return current | packed["values"] | rebuilt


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


def pack(engine: "Engine", entry: Values) -> dict[str, Any]:
    epochs, trainer = engine.epochs, engine.trainer
    progress = {name: getattr(v, "__dict__", v) for name, v in vars(epochs.progress).items()}
    del progress["history"]  # it has a file of its own
    best = epochs.best if engine.algo.early_stopping or not engine.stopping_asked else None
    return {
        "train": _pack_fields(vars(engine.store.share())),
        "best": best and _pack_fields(best),
        "returned": None,
        "progress": progress,
        "partial": trainer.partial and vars(trainer.partial),
        "plan": trainer.plan,
        "attributes": _pack_attributes(attributes.capture(engine.algo), entry),
        "opening": epochs.progress.open and _pack_attributes(epochs.replay.opening, entry),
        "states": [_pack_fields(vars(state)) for state in epochs.replay.states],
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


def unpack(engine: "Engine", saved: dict[str, Any]) -> None:
    algo, store, epochs, trainer = engine.algo, engine.store, engine.epochs, engine.trainer
    current = attributes.capture(algo)
    epochs.replay.start()
    if saved["opening"]:
        epochs.replay.opening = _unpack_attributes(saved["opening"], current)
    attributes.restore(algo, _unpack_attributes(saved["attributes"], current))
    if lost := saved["attributes"]["lost"]:
        warn(
            f"The run changed {listed(name.strip('_') for name in lost)} to something that a "
            "checkpoint cannot hold. Unless run() sets it again, the resumed run will differ."
        )

    store.result = None
    weights = {n: _unpack_weights(saved["train"][n], store.peek(n)) for n in ("params", "state")}
    store.write(**weights, optimizer_state=UNSET, ema_params=None)
    # `complete` gives the structure that the restored settings call for.
    train = TrainState(**_unpack_fields(saved["train"], store.complete()))
    store.restore(train)
    for packed in saved["states"]:
        # The body may have changed the optimiser since. A replay takes no step, so any will do.
        if _shapes(packed["optimizer_state"]) != _shapes(saved["train"]["optimizer_state"]):
            packed["optimizer_state"] = saved["train"]["optimizer_state"]
        epochs.replay.states.append(TrainState(**_unpack_fields(packed, train)))
    epochs.progress = Progress.from_dict(saved["progress"] | {"history": saved["history"]})
    epochs.best = saved["best"] and _unpack_fields(saved["best"], train)
    trainer.partial = saved["partial"] and Partial(**saved["partial"])
    trainer.plan, trainer.skipped = saved["plan"], int(train.skipped)
    unpack_place(engine, saved)


@dataclass
class Bookmark:
    """The same for an object that runs again: it undoes what `run` does before its loop."""

    values: Values
    train: TrainState

    @classmethod
    def of(cls, engine: "Engine") -> "Bookmark":
        interrupted = engine.epochs.progress.open is not None
        replay = engine.epochs.replay
        values = replay.resumable_values() if interrupted else attributes.capture(engine.algo)
        return cls(values, engine.store.share())

    def restore(self, engine: "Engine") -> None:
        attributes.restore(engine.algo, self.values)
        engine.store.restore(self.train)
