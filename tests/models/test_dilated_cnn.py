import jax
import numpy as np
import pytest
from scipy.special import erf
from support import assert_close

from trainalgo.models import DilatedCNN

X = np.random.default_rng(0).normal(size=(3, 21, 2)).astype(np.float32)


def weights_of(model):
    random, shapes = np.random.default_rng(1), jax.eval_shape(model.init, jax.random.key(0), X)
    return jax.tree.map(lambda s: 0.3 * random.normal(size=s.shape).astype(np.float32), shapes)


def test_it_is_the_papers_stack_of_dilated_convolutions():
    def dense(p, x):
        return x @ p["kernel"] + p["bias"]

    def convolve(p, x, dilation):
        x, taps = x * (1 + erf(x / 2**0.5)) / 2, np.split(p["kernel"], 3)
        padded = np.pad(x, [(0, 0), (dilation, dilation), (0, 0)])
        return p["bias"] + sum(padded[:, i * dilation :][:, :21] @ k for i, k in enumerate(taps))

    model, hidden = DilatedCNN(None, 3, 5, 4), X[..., 0] > 0
    p = (weights := weights_of(model))["params"]
    x = dense(p["embed"], X.astype(float)) * ~hidden[..., None]
    for index in range(6):
        block = p[f"block_{index}"]
        y = convolve(block["conv_1"], convolve(block["conv_0"], x, 2**index), 2**index)
        x = y + (dense(block["shortcut"], x) if index == 5 else x)
    found = jax.jit(model.apply)(weights, X, hidden=hidden)
    assert_close(found, {"steps": x, "embedding": x.max(1)}, 1e-4)


@pytest.mark.parametrize("reads", ["values", "changes", "spectra"])
def test_padding_changes_nothing(reads):
    model = DilatedCNN(2, 3, 1, 4, patch_size=4, reads=reads, pool="both")
    apply, weights, padded = jax.jit(model.apply), weights_of(model), X.copy()
    padded[:, 10:] = np.nan
    assert_close(apply(weights, padded, lengths=np.full(3, 10)), apply(weights, X[:, :10]), 1e-4)
