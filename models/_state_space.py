"""The S5 layer's core: a diagonal linear state-space model with HiPPO initialisation."""

import functools
import math
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from . import _scans
from ._scans import Pair
from ._sequences import blank

SLOWEST_DECAY = -1e-4


@functools.cache
def hippo(size: int, blocks: int, conjugate_symmetry: bool) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues `[states]` and eigenvectors `[size, states]` of block-diagonal HiPPO-N."""
    root = np.sqrt(np.arange(size // blocks) + 0.5)
    below = np.tril(np.outer(root, root), -1)
    frequencies, vectors = np.linalg.eigh(-1j * (below.T - below))
    # LAPACK leaves each vector's phase open, and a seed should give the same weights everywhere.
    vectors = vectors * np.exp(-1j * np.angle(vectors[0]))
    kept = len(root) // (2 if conjugate_symmetry else 1)
    eigenvalues = np.tile(-0.5 + 1j * frequencies[:kept], blocks)
    return eigenvalues, np.kron(np.eye(blocks), vectors[:, :kept])


def _as_pairs(z: jax.Array) -> jax.Array:
    return jnp.stack([jnp.real(z), jnp.imag(z)], -1).astype(jnp.float32)


class StateSpace(nn.Module):
    """One diagonal state-space model. `S5` documents the fields."""

    state_size: int
    blocks: int
    conjugate_symmetry: bool
    bidirectional: bool
    discretization: str
    readout_init: str
    clip_eigenvalues: bool
    min_step: float
    max_step: float
    scan: str

    def _param(self, name: str, init: Callable[[jax.Array], jax.Array]) -> jax.Array:
        # bfloat16 cannot tell a slow decay from 1, so the recurrence runs in float32 or wider.
        value = self.param(name, init)
        return value.astype(jnp.promote_types(value.dtype, jnp.float32))

    def _readouts(self, width: int, vectors: np.ndarray) -> list[jax.Array]:
        """The output matrix C of each direction, `[width, states, 2]`."""
        size, states = vectors.shape
        directions = 2 if self.bidirectional else 1
        if self.readout_init == "complex_normal":
            shape = (width, directions * states, 2)
            whole = self._param("C", lambda key: jax.random.normal(key, shape) * math.sqrt(0.5))
            return jnp.split(whole, directions, 1)
        share = 1 / width if self.readout_init == "lecun_normal" else 1.0
        draw = nn.initializers.variance_scaling(share, "fan_in", "truncated_normal")

        def init(key: jax.Array) -> jax.Array:
            real, imaginary = jnp.split(draw(key, (size, 2 * width)).T, 2)
            return _as_pairs(jax.lax.complex(real, imaginary) @ vectors)

        return [self._param(name, init) for name in (("C1", "C2") if directions == 2 else ("C",))]

    @nn.compact
    def __call__(
        self,
        u: jax.Array,
        gaps: float | jax.Array,
        real: jax.Array | None,
        before: Pair | None = None,
    ) -> tuple[jax.Array, Pair]:
        """The output, shaped like `u` `[time, batch, width]`, and the last state.

        `gaps` is a scalar or `[time, batch, 1]`, `real` is `[time, batch]`, and `before` is the
        state `[batch, states]` to go on from.
        """
        width = u.shape[-1]
        start, vectors = hippo(self.state_size, self.blocks, self.conjugate_symmetry)
        low, high = math.log(self.min_step), math.log(self.max_step)
        draw = nn.initializers.lecun_normal()

        rate = self._param("Lambda_re", lambda _: jnp.asarray(start.real, jnp.float32))
        eigenvalues = jax.lax.complex(
            jnp.minimum(rate, SLOWEST_DECAY) if self.clip_eigenvalues else rate,
            self._param("Lambda_im", lambda _: jnp.asarray(start.imag, jnp.float32)),
        )
        b = self._param("B", lambda k: _as_pairs(vectors.conj().T @ draw(k, (len(vectors), width))))
        readouts = self._readouts(width, vectors)
        skip = self._param("D", lambda key: jax.random.normal(key, (width,), jnp.float32))
        log_step = self._param(
            "log_step", lambda key: jax.random.uniform(key, start.shape, jnp.float32, low, high)
        )

        step = jnp.exp(log_step)[None, None] * gaps
        if self.discretization == "zoh":
            decay, gain = jnp.exp(eigenvalues * step), jnp.expm1(eigenvalues * step) / eigenvalues
        else:
            half = eigenvalues * step / 2
            decay, gain = (1 + half) / (1 - half), step / (1 - half)
        inputs, matrix = blank(u, real).astype(b.dtype), jax.lax.complex(b[..., 0], b[..., 1]).T
        if jnp.ndim(gaps):
            gains = gain.real, gain.imag
            drive = _scans.times(gains, (inputs @ b[..., 0].T, inputs @ b[..., 1].T))
        else:  # the gain is the same at every step, so it is cheaper to scale the matrix
            drive = inputs @ (gain[0] * matrix).real, inputs @ (gain[0] * matrix).imag
        if before is not None:
            carried = _scans.times((decay.real[0], decay.imag[0]), before)
            drive = drive[0].at[0].add(carried[0]), drive[1].at[0].add(carried[1])

        y, last = skip * u, []
        for reverse, c in enumerate(readouts):
            states = _scans.scan((decay.real, decay.imag), drive, self.scan, bool(reverse))
            c = 2 * c if self.conjugate_symmetry else c
            y += states[0] @ c[..., 0].T - states[1] @ c[..., 1].T
            last.append((states[0][-1], states[1][-1]))
        return y.astype(u.dtype), last[0]
