"""Where arrays live: batches are sharded by row, and the state is replicated or sharded."""

import functools
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..errors import require, warn
from ..options import Execution
from ..step.state import TrainState
from ..step.trees import Tree, is_key, to_host

AXIS = "data"
DIVISIBLE_FIELDS = ("params", "optimizer_state", "algo_state", "ema_params")
GPU_FILES = ("/dev/nvidia0", "/dev/kfd")


@dataclass(frozen=True)
class Placement:
    """The devices of a run. With only one there is no `mesh`, and nothing is sharded."""

    mesh: Mesh | None = None
    shard_parameters: bool = False

    @property
    def count(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    def __str__(self) -> str:
        devices = jax.devices()[:1] if self.mesh is None else list(self.mesh.devices.flat)
        kinds = Counter(device.device_kind for device in devices)
        hosts = f" on {jax.process_count()} hosts" * (jax.process_count() > 1)
        divided = ", with the parameters divided among them" * self.shard_parameters
        return ", ".join(f"{count} x {kind}" for kind, count in kinds.items()) + hosts + divided

    def check_batch(self, size: int) -> None:
        below = size - size % self.count
        nearest = f"{below} or " * (below > 0) + str(below + self.count)
        require(
            size == below,
            f"batch_size={size} cannot be split across {self.count} devices; use {nearest}, or "
            "fewer devices.",
        )

    def _along(self, shape: tuple[int, ...], axis: int | None) -> NamedSharding:
        """Sharded along `axis` if the devices divide it, and otherwise replicated."""
        assert self.mesh is not None
        if axis is None or not shape or shape[axis] % self.count:
            return NamedSharding(self.mesh, PartitionSpec())
        return NamedSharding(self.mesh, PartitionSpec(*[None] * axis, AXIS))

    def _of_weights(self, leaf: Any) -> NamedSharding:
        fitting = [axis for axis, size in enumerate(leaf.shape) if size and size % self.count == 0]
        longest = max(fitting, key=leaf.shape.__getitem__, default=None)
        return self._along(leaf.shape, longest if self.shard_parameters else None)

    def _put(self, leaf: Any, sharding: NamedSharding) -> Any:
        if isinstance(leaf, jax.core.Tracer):
            return jax.lax.with_sharding_constraint(leaf, sharding)
        if isinstance(leaf, jax.Array) and leaf.sharding.is_equivalent_to(sharding, leaf.ndim):
            return leaf
        if is_key(leaf):
            return _for_key(self.replicated, leaf)
        if sharding.is_fully_addressable:
            return jax.device_put(leaf, sharding)
        # Every host has the same values. device_put would make them compare those.
        values = to_host(leaf)
        return jax.make_array_from_callback(values.shape, sharding, lambda index: values[index])

    def replicated(self, tree: Tree) -> Tree:
        """Every array replicated. Like `weights`, it also works inside a trace."""
        if self.mesh is None:
            return tree
        return jax.tree.map(lambda leaf: self._put(leaf, self._along((), None)), tree)

    def rows(self, tree: Tree) -> Tree:
        """Arrays `[rows, ...]` sharded by row."""
        if self.mesh is None:
            return tree
        return jax.tree.map(lambda leaf: self._put(leaf, self._along(leaf.shape, 0)), tree)

    def weights(self, tree: Tree) -> Tree:
        """With `shard_parameters`, each array sharded along its longest axis that allows it."""
        if self.mesh is None:
            return jax.tree.map(_on_one_device, tree) if jax.device_count() > 1 else tree
        return jax.tree.map(lambda leaf: self._put(leaf, self._of_weights(leaf)), tree)

    def fields(self, values: dict[str, Tree]) -> dict[str, Tree]:
        """Places some fields of a `TrainState`, given by name."""
        unsharded = replace(self, shard_parameters=False)
        return {
            n: (self if n in DIVISIBLE_FIELDS else unsharded).weights(v) for n, v in values.items()
        }

    def state(self, train: TrainState) -> TrainState:
        return train if self.mesh is None else TrainState(**self.fields(vars(train)))

    def load(self, read: Callable[[np.ndarray], dict[str, np.ndarray]], rows: np.ndarray) -> Any:
        """The `rows` `[..., batch]` as arrays `[..., batch, ...]`, sharded along `batch`.

        `read` is asked only for those that go to this host's devices.
        """
        sharding = self._along(rows.shape, rows.ndim - 1)
        places = sharding.addressable_devices_indices_map(rows.shape)
        parts: dict[str, dict[str, np.ndarray]] = {}
        for index in places.values():
            if str(index) not in parts:
                own = rows[index]
                found = read(own.ravel()).items()
                parts[str(index)] = {k: a.reshape(*own.shape, *a.shape[1:]) for k, a in found}

        def join(name: str) -> jax.Array:
            pieces = [jax.device_put(parts[str(i)][name], device) for device, i in places.items()]
            shape = (*rows.shape, *pieces[0].shape[rows.ndim :])
            return jax.make_array_from_single_device_arrays(shape, sharding, pieces)

        return {name: join(name) for name in next(iter(parts.values()))}


def _on_one_device(leaf: Any) -> Any:
    if isinstance(leaf, jax.core.Tracer) or len(leaf.sharding.device_set) == 1:
        return leaf
    return _for_key(_on_one_device, leaf) if is_key(leaf) else jax.device_put(to_host(leaf))


def _for_key(place: Callable[[Any], Any], key: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(place(jax.random.key_data(key)), impl=jax.random.key_impl(key))


def unplaced(tree: Tree) -> Tree:
    """Shapes and types alone, so that a trace is the same whatever the devices."""

    def bare(leaf: Any) -> Any:
        spread = isinstance(leaf, jax.Array) and len(leaf.sharding.device_set) > 1
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if spread else leaf

    return jax.tree.map(bare, tree)


def placement_for(execution: Execution) -> Placement:
    return _placement(execution.devices, execution.shard_parameters, execution.debug)


@functools.cache
def _placement(wanted: int | None, shard_parameters: bool, debug: bool) -> Placement:
    devices = jax.devices()
    if jax.process_count() > 1:
        require(
            jax.distributed.is_initialized(),  # a TPU pod's hosts see each other without that
            f"This is one of {jax.process_count()} hosts, which have not joined, so each would "
            "write the run's files. Call Hosts().join() before anything else uses JAX. A command "
            "does so, unless it runs on one host only or has --num-processes 1; if it finds no "
            "pod, give --coordinator, --num-processes and --process-id.",
        )
        require(not debug, "debug runs on one device; start one process for it.")
        require(
            wanted in (None, len(devices)),
            f"Several hosts use all {len(devices)} of their devices; leave devices={wanted} out.",
        )
    simulate = f" To simulate more, set JAX_NUM_CPU_DEVICES={wanted}." * (
        devices[0].platform == "cpu"
    )
    require(
        wanted is None or wanted <= len(devices),
        f"devices={wanted}, but JAX sees only {len(devices)}.{simulate}",
    )
    devices = devices[: 1 if debug else wanted]
    return (
        Placement(Mesh(np.array(devices), (AXIS,)), shard_parameters)
        if devices[1:]
        else Placement()
    )


def _chose_the_cpu() -> bool:
    return bool(jax.config.values["jax_platforms"]) or os.environ.get("CUDA_VISIBLE_DEVICES") in (
        "",
        "-1",
    )


def warn_of_unseen_gpu() -> None:
    if (
        jax.default_backend() == "cpu"
        and not _chose_the_cpu()
        and any(map(os.path.exists, GPU_FILES))
    ):
        warn(
            "This machine has a GPU, but JAX cannot see it and trains on the CPU. Install a build "
            "for it, as with pip install 'jax[cuda13]', or set JAX_PLATFORMS=cpu."
        )
