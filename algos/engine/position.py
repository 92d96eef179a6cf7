"""Everything that a run needs to carry on from one moment, and its form in a checkpoint."""

import warnings
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

import jax
from flax.traverse_util import unflatten_dict

from trainalgo.algos.engine import attributes
from trainalgo.algos.engine.attributes import Values
from trainalgo.algos.engine.encoding import Unencodable, encode
from trainalgo.algos.engine.errors import ConfigError, RunDirectoryError, listed
from trainalgo.algos.engine.progress import Progress
from trainalgo.algos.engine.state import TrainState
from trainalgo.algos.engine.store import UNSET, Weights
from trainalgo.algos.engine.trainer import Partial
from trainalgo.algos.engine.trees import Tree, path_parts, same_structure, with_leaves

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


def _unpack_like(name: str, packed: Packed, like: Tree) -> Tree:
    """By order and shape rather than by path: Optax may rename the fields of its states."""
    leaves = [entry["value"] for entry in packed]
    if [x.shape for x in leaves] != [x.shape for x in jax.tree.leaves(like)]:
        raise RunDirectoryError(
            f"The checkpoint's {name} does not fit this algorithm's. Construct the algorithm with "
            "the optimiser and state that the run had when it was saved, or use another logdir."
        )
    return with_leaves(like, leaves)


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


def _fits_as_leaves(value: Any, first: Any) -> bool:
    """A pytree such as an Optax state can be rebuilt on the structure that it started with."""
    try:
        return same_structure(value, first) and _encodable(jax.tree.leaves(value))
    except ValueError:  # JAX cannot flatten a dict whose keys do not sort
        return False


def _pack_attributes(values: Values, entry: Values) -> dict[str, Any]:
    """Those that changed since `entry`, the moment at which the first loop began."""
    packed: dict[str, Any] = {"values": {}, "leaves": {}, "lost": []}
    check_memory(values["memory"])
    for name, value in (attributes.changes(values, entry) | {"memory": values["memory"]}).items():
        if _encodable(value):
            packed["values"][name] = value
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
    return current | packed["values"] | rebuilt


def pack(engine: "Engine", entry: Values) -> dict[str, Any]:
    epochs, trainer, train = engine.epochs, engine.trainer, engine.store.share()
    progress = {name: getattr(v, "__dict__", v) for name, v in vars(epochs.progress).items()}
    del progress["history"]  # it has a file of its own
    best = epochs.best if engine.algo.early_stopping else None
    return {
        "train": {field.name: pack_tree(getattr(train, field.name)) for field in fields(train)},
        "best": best and {"params": pack_tree(best[0]), "state": pack_tree(best[1])},
        "progress": progress,
        "partial": trainer.partial and vars(trainer.partial),
        "plan": trainer.plan,
        "attributes": _pack_attributes(attributes.capture(engine.algo), entry),
        "opening": epochs.progress.open and _pack_attributes(epochs.replay.opening, entry),
    }


def unpack(engine: "Engine", saved: dict[str, Any]) -> None:
    algo, store, epochs, trainer = engine.algo, engine.store, engine.epochs, engine.trainer
    current = attributes.capture(algo)
    if saved["opening"]:
        epochs.replay.start()
        epochs.replay.opening = _unpack_attributes(saved["opening"], current)
    attributes.restore(algo, _unpack_attributes(saved["attributes"], current))
    if lost := saved["attributes"]["lost"]:
        warnings.warn(
            f"The run changed {listed(name.strip('_') for name in lost)} to something that a "
            "checkpoint cannot hold. Unless run() sets it again, the resumed run will differ.",
            RuntimeWarning,
            stacklevel=2,
        )

    def weights(packed: dict[str, Packed]) -> Weights:
        params, state = (_unpack_weights(packed[n], store.peek(n)) for n in ("params", "state"))
        return params, state

    packed = saved["train"]
    params, state = weights(packed)
    store.result = None
    store.write(params=params, state=state, optimizer_state=UNSET, ema_params=None)
    fresh = store.complete()  # of the right structure for the restored settings
    train = replace(
        fresh,
        rngs=nest(packed["rngs"]),
        **{name: nest(packed[name]) for name in ("step", "skipped", "streak")},
        **{
            n: _unpack_like(n, packed[n], getattr(fresh, n))
            for n in ("optimizer_state", "algo_state")
        },
    )
    if packed["ema_params"]:
        train = replace(train, ema_params=_unpack_weights(packed["ema_params"], params))
    store.put(train, int(train.step), shared=True)
    epochs.progress = Progress.from_dict(saved["progress"] | {"history": saved["history"]})
    epochs.best = weights(saved["best"]) if saved["best"] else None
    trainer.partial = saved["partial"] and Partial(**saved["partial"])
    trainer.plan, trainer.skipped = saved["plan"], int(train.skipped)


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
        engine.store.put(self.train, engine.store.step, shared=True)
