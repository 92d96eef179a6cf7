"""The discrete Fourier transform of any order, and FNet's mixing with it."""

import functools
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

Matrix = tuple[jax.Array | np.ndarray, jax.Array | np.ndarray]  # the real and imaginary parts


@functools.cache
def _eigenvectors(size: int) -> tuple[np.ndarray, np.ndarray]:
    """The DFT's Hermite-like eigenvectors, as columns `[size, size]`, and their orders `[size]`.

    They come from a matrix that commutes with the DFT (Candan, Kutay and Ozaktas, 2000).
    Even and odd vectors are found apart, because an even and an odd one can share an eigenvalue.
    """
    n, eye = np.arange(size), np.eye(size)
    commuting = np.diag(2 * np.cos(2 * np.pi * n / size)) + eye[n - 1] + eye[n - 1].T
    vectors, orders = [], []
    for parity, columns in enumerate((slice(size // 2 + 1), slice(1, (size + 1) // 2))):
        basis = (eye + (-1) ** parity * eye[-n])[:, columns]
        basis /= np.linalg.norm(basis, axis=0)
        vectors.append(basis @ np.linalg.eigh(basis.T @ commuting @ basis)[1][:, ::-1])
        orders.append(parity + 2 * np.arange(basis.shape[1]))
    return np.concatenate(vectors, 1), np.concatenate(orders)


def fourier_matrix(size: int, order: float | jax.Array = 1.0) -> Matrix:
    """The real and imaginary parts `[size, size]` of the unnormalised DFT to the power `order`.

    A Python number gives NumPy arrays in float64; a JAX scalar can be differentiated.
    """
    if not isinstance(order, jax.Array) and order == 1:
        angles = -2 * np.pi / size * (np.outer(np.arange(size), np.arange(size)) % size)
        return np.cos(angles), np.sin(angles)
    xp: ModuleType = jnp if isinstance(order, jax.Array) else np
    vectors, orders = _eigenvectors(size)
    phases = -np.pi / 2 * (order * orders % 4)
    real, imaginary = ((vectors * part(phases)) @ vectors.T for part in (xp.cos, xp.sin))
    return size**0.5 * real, size**0.5 * imaginary


def mix_by_matrix(x: jax.Array, over_time: Matrix, over_width: Matrix) -> jax.Array:
    """Re(F x G) for `x` `[batch, time, width]` and the matrices' real and imaginary parts."""
    real, imaginary = (
        jnp.einsum("st,btw->bsw", jnp.asarray(f, x.dtype), x @ jnp.asarray(g, x.dtype))
        for f, g in zip(over_time, over_width, strict=True)
    )
    return real - imaginary


def mix_by_fft(x: jax.Array) -> jax.Array:
    """The real part of the two-dimensional DFT of `x` `[batch, time, width]`."""
    return jnp.fft.fft2(x.astype(jnp.promote_types(x.dtype, jnp.float32))).real.astype(x.dtype)
