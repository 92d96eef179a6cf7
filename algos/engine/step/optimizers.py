"""From gradients to updates: groups, rates, weight decay and clipping."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ..adapters.layers import STATISTICS, in_evaluation_mode
from ..errors import ConfigError, nearest, require
from ..options import Group, Rule, Schedule
from .masks import decay_mask, mask_by_path, matches, require_match
from .schedules import scheduled_rate
from .transformations import decayed, first_state, transform
from .trees import Tree, conform, fill, global_norm, keep, named_leaves, thaw

if TYPE_CHECKING:
    from ...base import TrainingAlgo

# None of these decays by itself: the engine adds decoupled decay under the mask.
OPTIMIZERS: dict[str, Callable[[Any], optax.GradientTransformation]] = {
    "adamw": optax.adam,
    "adam": optax.adam,
    "sgd": optax.sgd,
    "momentum": lambda rate: optax.sgd(rate, momentum=0.9),
    "rmsprop": optax.rmsprop,
    "lion": lambda rate: optax.lion(rate, weight_decay=0.0),
    # Scaled to Adam's step size, so that one rate suits the matrices and what Adam is left with.
    "muon": lambda rate: optax.contrib.muon(rate, consistent_rms=0.2),
}
DEFAULT_GROUP = "default"


@dataclass(frozen=True)
class Phase:
    """One part of an update. A step runs the phases in order, on the same batch.

    Attributes:
        name: labels its metrics and its entry in `optimizer_state`.
        loss: a function with the standard signature, `(params, state, batch, ctx)`.
        params: the parameters that it trains, as a `Group` pattern. Default: all.
        optimizer: as for `TrainingAlgo`. Default: the algorithm's.
        rate_factor: multiplies the algorithm's learning rate.
    """

    name: str
    loss: Callable[..., Any]
    params: Rule = "*"
    optimizer: Any = None
    rate_factor: float = 1.0


def is_opaque(optimizer: Any) -> bool:
    """Whether it is a finished Optax transformation, whose rate the engine cannot reach."""
    return hasattr(optimizer, "init") and hasattr(optimizer, "update")


def check_optimizer(optimizer: Any) -> None:
    if isinstance(optimizer, str):
        hint = nearest(optimizer, OPTIMIZERS)
        require(optimizer in OPTIMIZERS, f"There is no optimiser {optimizer!r}. {hint}")
        return
    require(
        optimizer is None or is_opaque(optimizer) or callable(optimizer),
        "optimizer must be a name such as 'adamw', a function of the rate such as optax.adafactor, "
        f"or an Optax transformation; got {optimizer!r}.",
    )


def group_name(group: Group) -> str:
    if group.name or isinstance(group.match, str):
        return group.name or str(group.match)
    return "+".join(group.match) if isinstance(group.match, tuple) else group.match.__name__


def group_of(groups: tuple[Group, ...], path: str) -> Group | None:
    return next((group for group in groups if matches(group.match, path)), None)


def check_groups(
    groups: tuple[Group, ...], params: Tree, state: Tree, aliases: dict[str, str]
) -> None:
    """`aliases` maps the other paths of tied parameters to the ones that they are known by."""
    # A layer without parameters can still have statistics to freeze.
    held = [path.partition("/")[2] for path in named_leaves(state)]
    names = [DEFAULT_GROUP]
    for group in groups:
        require(isinstance(group, Group), f"groups must hold Group objects; got {group!r}.")
        name, paths = group_name(group), [*named_leaves(params), *(held if group.frozen else ())]
        check_optimizer(group.optimizer)
        require_match(group.match, paths, f"Group {name!r}")
        require(
            any(group_of(groups, path) is group for path in paths),
            f"Group {name!r} gets no parameter: earlier groups take all that it matches. "
            "Put the narrower group first.",
        )
        require(name not in names, f"Two groups are called {name!r}; give one a name=.")
        names.append(name)
    for alias, path in aliases.items():
        require(
            group_of(groups, alias) in (None, group_of(groups, path)),
            f"{alias} and {path} are one tied parameter, but only the first is in its group. "
            f"Add {path!r} to the group's patterns.",
        )


def frozen_state(groups: tuple[Group, ...], params: Tree, state: Tree) -> Tree:
    """True for the leaves of the collections that belong to frozen layers."""

    def is_frozen(path: str) -> bool:
        return getattr(group_of(groups, path), "frozen", False)

    layers: dict[str, bool] = {}
    for path in named_leaves(params):
        layer = path.rpartition("/")[0]
        layers[layer] = layers.get(layer, True) and is_frozen(path)
    return mask_by_path(
        state, lambda p: is_frozen("/".join(p[1:])) or layers.get("/".join(p[1:-1]), False)
    )


def frozen_statistics(
    groups: tuple[Group, ...], params: Tree, state: Tree
) -> AbstractContextManager[None]:
    """Within it, a layer whose batch statistics are frozen normalises by them in training too."""
    held = frozen_state(groups, params, state).get(STATISTICS, {}) if groups else {}
    return in_evaluation_mode({p.rpartition("/")[0] for p, on in named_leaves(held).items() if on})


@dataclass(frozen=True)
class Part:
    """The leaves of one group within one phase, and how they are optimised."""

    name: str
    group: Group
    mask: Tree
    optimizer: Any
    rate_factor: float

    @property
    def decays(self) -> bool:
        return not is_opaque(self.optimizer) and self.optimizer != "adam"

    def make(self, rate: Any) -> optax.GradientTransformation:
        if is_opaque(self.optimizer):
            return self.optimizer
        named = isinstance(self.optimizer, str)
        return (OPTIMIZERS[self.optimizer] if named else self.optimizer)(rate)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Turns what Optax raises while it is traced into an error that names the optimiser."""
        try:
            yield
        except ConfigError:
            raise
        except (TypeError, ValueError, AttributeError) as error:
            raise ConfigError(
                f"The optimiser of group {self.name!r} cannot be used: {error}\nA function of the "
                "rate gets one argument, a traced scalar; bind any others with functools.partial. "
                "train_epoch() offers the loss as value and value_fn; update_model does not."
            ) from error


class Stepped(NamedTuple):
    params: Tree
    optimizer_state: Tree
    applied: jax.Array
    norm: jax.Array
    clipped_norm: jax.Array


class Updater:
    """One phase's optimiser, for the algorithm's settings as they are now.

    It is built anew in each trace, where the rate and the decay are tracers.
    """

    def __init__(self, algo: "TrainingAlgo", params: Tree, phase: Phase | None = None) -> None:
        phase = phase or Phase("main", algo._loss)
        self.phase = phase
        self._base_rate, self._weight_decay = algo.learning_rate, algo.weight_decay
        self._schedule: Schedule = algo.schedule or Schedule()
        self._horizon = algo._total_steps if self._schedule.follows_budget else 0
        self._plateau_scale = algo._plateau_scale
        self._clip_norm = algo.optimization.clip_norm
        self.decay_mask = decay_mask(params, algo.weight_decay_mask, algo.decay_scope)

        check_optimizer(phase.optimizer)
        leaves = named_leaves(params)
        require_match(phase.params, list(leaves), f"Phase {phase.name!r}")
        groups, default = algo.groups, Group("*", name=DEFAULT_GROUP)
        owners = {
            path: group_of(groups, path) or default
            for path, leaf in leaves.items()
            if matches(phase.params, path) and jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)
        }
        self.parts = [
            Part(
                group_name(group),
                group,
                mask_by_path(params, lambda p, g=group: owners.get("/".join(p)) is g),  # type: ignore[misc]
                group.optimizer or phase.optimizer or algo._optimizer_spec or "adamw",
                group.rate_factor * phase.rate_factor,
            )
            for group in (default, *groups)
            if not group.frozen and any(owner is group for owner in owners.values())
        ]
        require(
            self.parts,
            f"Nothing is left to train: every parameter of phase {phase.name!r} is frozen.",
        )
        self.trainable = jax.tree.map(lambda *on: any(on), *(part.mask for part in self.parts))
        # A user's own transformation keeps its own state, so `tx.init(params)` can be assigned.
        self._bare = len(self.parts) == 1 and is_opaque(self.parts[0].optimizer)

    def init(self, params: Tree) -> Tree:
        params, inner = thaw(params), {}
        for part in self.parts:
            is_function = callable(part.optimizer) and not is_opaque(part.optimizer)
            with part.blamed():
                inner[part.name] = first_state(part.make, keep(params, part.mask), is_function)
        if self._bare:
            return inner[self.parts[0].name]
        return {"count": jnp.zeros((), jnp.int32), "groups": inner}

    def rates(self, state: Tree) -> dict[str, jax.Array]:
        """The rate of the next update, by group. Opaque optimisers have none to show."""
        rates = {}
        for part in self.parts:
            if not is_opaque(part.optimizer):
                own = part.group.learning_rate
                base = self._base_rate if own is None else own
                base = base(state["count"]) if callable(base) else base
                rates[part.name] = part.rate_factor * scheduled_rate(
                    self._schedule, base, state["count"], self._horizon, self._plateau_scale
                )
        return rates

    def update(self, gradients: Tree, state: Tree, params: Tree, **extra: Any) -> tuple[Tree, Tree]:
        """Optax's `update`. Leaves that this phase does not train get zeros."""
        params, rates = thaw(params), self.rates(state)
        gradients = thaw(gradients)
        updates, inner = jax.tree.map(jnp.zeros_like, params), {}
        for part in self.parts:
            own_params, own_gradients = keep(params, part.mask), keep(gradients, part.mask)
            own_extra = extra | ({"grad": own_gradients} if "value_fn" in extra else {})
            if "grad_fn" in extra:
                own_extra["grad_fn"] = lambda *at, part=part: keep(extra["grad_fn"](*at), part.mask)
            own_state = state if self._bare else state["groups"][part.name]
            with part.blamed():
                own, inner[part.name] = transform(
                    part.make, rates.get(part.name), own_gradients, own_state, own_params, own_extra
                )
            if part.decays:
                decay = part.group.weight_decay
                shrink = rates[part.name] * (self._weight_decay if decay is None else decay)
                own, inner[part.name] = decayed(
                    own, own_state, inner[part.name], keep(params, self.decay_mask), shrink
                )
            updates = fill(updates, own)
        if self._bare:
            return updates, inner[self.parts[0].name]
        return updates, {"count": state["count"] + 1, "groups": inner}

    def _clipped(self, gradients: Tree) -> tuple[Tree, jax.Array, jax.Array]:
        """The direction of ascent, and its norm before and after clipping."""
        # JAX's gradient for a complex parameter is the conjugate of the direction of ascent.
        gradients = jax.tree.map(jnp.conj, keep(gradients, self.trainable))
        norm = clipped_norm = global_norm(gradients)
        if self._clip_norm is not None:
            clipped_norm = jnp.minimum(norm, self._clip_norm)
            scale = self._clip_norm / jnp.maximum(norm, self._clip_norm)
            gradients = jax.tree.map(lambda g: (g * scale).astype(g.dtype), gradients)
        return gradients, norm, clipped_norm

    def step(
        self,
        params: Tree,
        gradients: Tree,
        state: Tree,
        allowed: Any = True,
        guard: bool = True,
        **extra: Any,
    ) -> Stepped:
        """Updates, unless the gradient is not finite or `allowed` is false.

        Without `guard` it updates regardless, and the caller undoes what was not to be `applied`.
        """
        gradients, norm, clipped_norm = self._clipped(gradients)
        if grad_fn := extra.get("grad_fn"):
            extra["grad_fn"] = lambda *at: self._clipped(grad_fn(*at))[0]

        def move(free: Tree, state: Tree) -> tuple[Tree, Tree]:
            updates, new_state = self.update(gradients, state, fill(params, free), **extra)
            fix = "Assign `optimizer_state = None` to start the optimiser afresh."
            new_state = conform("The optimiser's state", new_state, state, fix)
            return optax.apply_updates(free, keep(updates, self.trainable)), new_state

        # Choosing between old and new values afterwards would cost a copy of Adam's moments.
        finite = allowed & jnp.isfinite(norm)
        old = (keep(params, self.trainable), state)
        free, state = jax.lax.cond(finite, move, lambda *old: old, *old) if guard else move(*old)
        return Stepped(fill(params, free), state, finite, norm, clipped_norm)


def make_updaters(algo: "TrainingAlgo", params: Tree) -> list[Updater]:
    phases = list(algo.phases())
    names = [phase.name for phase in phases]
    require(
        names and len(set(names)) == len(names),
        f"phases() must return one or more phases with different names; got {names}.",
    )
    return [Updater(algo, params, phase) for phase in phases]


def by_phase(updaters: list[Updater], optimizer_state: Tree) -> list[Tree]:
    if len(updaters) == 1:
        return [optimizer_state]
    return [optimizer_state[updater.phase.name] for updater in updaters]


def join_phases(updaters: list[Updater], states: list[Tree]) -> Tree:
    if len(updaters) == 1:
        return states[0]
    return {updater.phase.name: state for updater, state in zip(updaters, states, strict=True)}


def check_effective(algo: "TrainingAlgo", params: Tree, chosen: set[str]) -> None:
    """Raises if one of the `chosen` settings, or a group's own, would have no effect."""
    updaters = make_updaters(algo, params)
    parts = [part for updater in updaters for part in updater.parts]
    fix = (
        "a finished Optax transformation holds its own rate and decay. Set them there, or pass "
        "the optimiser as a name or a function of the rate, such as optimizer=optax.sgd."
    )
    for part in parts:
        own_rate = part.group.learning_rate is not None or part.rate_factor != 1
        require(
            not (own_rate and is_opaque(part.optimizer)),
            f"The rate of group {part.name!r} cannot take effect: {fix}",
        )
        require(
            part.decays or not part.group.weight_decay,
            f"The weight_decay of group {part.name!r} cannot take effect: 'adam' and finished "
            "Optax transformations get no decay from the engine. Use 'adamw'.",
        )
    reachable = [part for part in parts if not is_opaque(part.optimizer)]
    for name in sorted(chosen):
        value = getattr(algo, name)
        is_set = name == "learning_rate" or not (
            value is None or (name == "weight_decay" and not value)
        )
        require(reachable or not is_set, f"{name} cannot take effect: {fix}")
    if "learning_rate" in chosen:
        require(
            any(part.group.learning_rate is None for part in reachable),
            "learning_rate cannot take effect: every group has its own. Use rate_factor in the "
            "groups that should follow it.",
        )
        require(
            not algo.schedule or not algo.schedule.factors or "constant" in algo.schedule.factors,
            "learning_rate cannot take effect: it enters a factor string as 'constant'. "
            "Start the schedule with 'constant * '.",
        )
    if "weight_decay" in chosen and algo.weight_decay:
        reached = (keep(updaters[0].decay_mask, part.mask) for part in parts if part.decays)
        require(
            any(matches(algo.decay_scope, path) for path in named_leaves(params)),
            f"weight_decay={algo.weight_decay} applies to no parameter: {type(algo).__name__} "
            f"decays only those under {algo.decay_scope!r}, and none is. Put them under that name, "
            "change decay_scope, or set the decay to 0.",
        )
        require(
            any(any(jax.tree.leaves(mask)) for mask in reached),
            f"weight_decay={algo.weight_decay} applies to no parameter: biases, normalisation "
            "layers, frozen groups, 'adam' and all outside weight_decay_mask are exempt. "
            "Widen the mask or set the decay to 0.",
        )
