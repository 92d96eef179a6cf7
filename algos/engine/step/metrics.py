"""Metrics as sums and counts, so that they do not depend on how the rows were batched."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import ConfigError, require


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mean:
    """The weighted mean of `values` over the whole split.

    `weights`, such as a mask of real tokens, broadcasts to `values`. A value of weight zero is
    left out, even if it is NaN. `finish`, such as `math.sqrt`, is applied to the result.
    """

    values: Any
    weights: Any = 1.0
    finish: Callable[[float], Any] = field(default=float, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Variance:
    """The population variance of `values` over the whole split."""

    values: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Total:
    """An array of fixed shape, such as a confusion matrix, summed over the batches."""

    value: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Collected:
    """A metric that needs every row at once, such as AUC. It is computed in evaluation only.

    `arrays` is a tuple of `[batch, ...]` arrays. `compute` gets each as one NumPy array over
    the whole split. If it returns a dict, each entry becomes the metric "<name>_<key>".
    """

    compute: Callable[..., Any] = field(metadata={"static": True})
    arrays: tuple[Any, ...]


def computed(name: str, value: Any) -> dict[str, Any]:
    """What the `compute` of the `Collected` called `name` returned, as metrics."""
    if hasattr(value, "_asdict"):  # as SciPy's tests return
        value = value._asdict()
    if isinstance(value, Mapping):
        parts = (computed(f"{name}_{key}", part) for key, part in value.items())
        return {name: metric for part in parts for name, metric in part.items()}
    array = np.asarray(value)
    require(
        np.can_cast(array.dtype, float),
        f"The metric {name!r} came out as {value!r:.80}. The function of a Collected must return "
        "a number, an array or a dict of them.",
    )
    return {name: array if array.ndim else float(array)}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tally:
    """What one batch adds to a metric: `[total, count]` for a mean, else any array.

    For a variance, the sum of the squared deviations from the batch's mean comes third. Plain
    squares would lose a small spread beside a large mean.
    """

    sums: jax.Array
    finish: Callable[[float], Any] | None = field(metadata={"static": True})

    def read(self, sums: np.ndarray) -> Any:
        if self.finish is None:
            return sums if sums.ndim else float(sums)
        return self.finish(float(self.average(sums)) if sums[1] else float("nan"))

    @staticmethod
    def average(sums: Any) -> Any:
        return sums[0] / sums[1] if len(sums) == 2 else (sums[2] / sums[1]).clip(0)

    @property
    def is_variance(self) -> bool:
        return self.finish is not None and self.sums.shape[-1] == 3

    def summed(self) -> "Tally":
        """The sum of tallies that are stacked along a first axis."""
        sums = self.sums.sum(0)
        if self.is_variance:
            totals, counts, _ = self.sums.T
            between = counts * jnp.square(totals / counts.clip(1) - sums[0] / sums[1].clip(1))
            sums = sums.at[2].add(between.sum())
        return Tally(sums, self.finish)


def _between(a: Any, b: Any) -> Any:
    """The squared deviations that two groups add by being pooled. Each is `[total, count, ...]`."""
    gap = a[0] / a[1].clip(1) - b[0] / b[1].clip(1)
    return gap**2 * (a[1] * b[1] / (a[1] + b[1]).clip(1))


def tally(name: str, metric: Any, weight: Any) -> Tally:
    """`weight` is the batch's; it applies to a plain scalar, which is taken to be a mean."""
    if isinstance(metric, Total):
        return Tally(jnp.asarray(metric.value, jnp.result_type(float)), None)
    if isinstance(metric, Variance):
        values = jnp.asarray(metric.values, jnp.result_type(float))
        deviations = jnp.square(values - values.mean()).sum()
        return Tally(jnp.stack([values.sum(), values.size, deviations]), float)
    if not isinstance(metric, Mean):
        require(
            isinstance(metric, jax.Array | np.ndarray | np.generic | int | float),
            f"The metric {name!r} is a {type(metric).__name__}. Metrics are arrays, or Mean, "
            "Variance, Total or Collected; anything else belongs in Aux.extras.",
        )
        metric = Mean(metric, weight if jnp.ndim(metric) == 0 else 1.0)
    values = jnp.asarray(metric.values, jnp.result_type(float))
    if isinstance(metric.weights, int | float) and metric.weights:
        total, count = (
            values.sum() * metric.weights,
            jnp.asarray(values.size * metric.weights, values.dtype),
        )
    else:
        try:
            weights = jnp.broadcast_to(
                jnp.asarray(metric.weights, jnp.result_type(float)), values.shape
            )
        except ValueError as error:
            raise ConfigError(
                f"The metric {name!r} has values of shape {values.shape}, to which its weights of "
                f"shape {jnp.shape(metric.weights)} do not broadcast."
            ) from error
        total, count = jnp.where(weights != 0, values * weights, 0).sum(), weights.sum()
    return Tally(jnp.stack([total, count]), metric.finish)


def tally_all(metrics: Mapping[str, Any], weight: Any) -> dict[str, Tally]:
    return {
        name: tally(name, metric, weight)
        for name, metric in metrics.items()
        if not isinstance(metric, Collected)
    }


def add_tallies(totals: jax.Array, tallies: Mapping[str, Tally]) -> jax.Array:
    """Adds one batch to `totals`, `[2, size]`: the sums, and their rounding errors.

    Plain float32 sums stop counting at 2**24, which a long epoch reaches.
    """
    parts: list[jax.Array] = []
    for name in sorted(tallies):
        sums, start = tallies[name].sums.ravel(), sum(map(len, parts))
        if tallies[name].is_variance:
            sums = sums.at[2].add(_between(totals[:, start : start + 2].sum(0), sums))
        parts.append(sums)
    addend = jnp.concatenate(parts)
    high = totals[0] + addend
    seen = high - totals[0]
    error = (totals[0] - (high - seen)) + (addend - seen)
    return jnp.stack([high, totals[1] + jnp.where(jnp.isfinite(error), error, 0)])


class MetricLayout:
    """Where each metric lies in the totals. Built from the tallies' shapes alone."""

    def __init__(self, tallies: Mapping[str, Tally]) -> None:
        self.names = sorted(tallies)
        self._tallies = tallies
        self._places: dict[str, slice] = {}
        self.size = 0
        for name in self.names:
            self._places[name] = slice(self.size, self.size + tallies[name].sums.size)
            self.size = self._places[name].stop
        self.zeros = jax.device_put(np.zeros((2, self.size)))

    def read(self, totals: Any, since: Any = None) -> dict[str, Any]:
        """The value of each metric, the loss first; with `since`, over the batches after it."""
        sums = np.asarray(totals, np.float64).sum(0)
        if since is not None:
            with np.errstate(invalid="ignore"):
                earlier = np.asarray(since, np.float64).sum(0)
                sums = sums - earlier
                for name, place in self._places.items():
                    if self._tallies[name].is_variance:
                        sums[place][2] -= _between(earlier[place], sums[place])
        return {
            name: self._tallies[name].read(
                sums[self._places[name]].reshape(self._tallies[name].sums.shape)
            )
            for name in sorted(self.names, key=lambda name: name != "loss")
        }


def scalars(prefix: str, values: Mapping[str, Any]) -> dict[str, float]:
    """The single numbers among `values`, named "prefix/name"."""
    return {
        f"{prefix}/{name}": float(value)
        for name, value in values.items()
        if isinstance(value, float) or np.ndim(value) == 0
    }
