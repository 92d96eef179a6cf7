import flax.linen as nn
import jax
import numpy as np
import pytest

from trainalgo.models import _conv


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def assert_same_values_and_gradients(function, reference, *args):
    def evaluate(f, *args):
        y, pullback = jax.vjp(f, *args)
        return y, pullback(normal(*y.shape))

    with jax.default_matmul_precision("highest"):
        got, expected = jax.jit(lambda *a: (evaluate(function, *a), evaluate(reference, *a)))(*args)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), got, expected)


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (1, 2), (7, 2)])
@pytest.mark.parametrize("centered", [False, True])
def test_conv_matches_flax(size, stride, centered):
    x, kernel = normal(2, 6, 5, 3), normal(size, size, 3, 4)
    reference = nn.Conv(4, (size, size), stride, size // 2 if centered else "SAME", use_bias=False)
    variables = {"params": {"kernel": kernel}}
    conv = _conv.Conv(4, size, stride, centered)
    assert_same_values_and_gradients(conv.apply, reference.apply, variables, x)
    # Accelerators take this branch, which a CPU would otherwise never run.
    np.testing.assert_allclose(
        _conv._conv_native(x, kernel, stride, centered), reference.apply(variables, x), atol=1e-4
    )


def test_conv_initialises_like_flax():
    layers = _conv.Conv(4), nn.Conv(4, (3, 3), use_bias=False)
    # Equal programs draw equal kernels, and comparing them saves seconds of compilation.
    got, expected = (
        jax.jit(lambda key, layer=layer: layer.init(key, normal(1, 4, 4, 3)))
        .lower(jax.random.key(0))
        .as_text()
        for layer in layers
    )
    assert got == expected


@pytest.mark.parametrize(("platform", "native"), [("cpu", False), ("cuda", True), ("tpu", True)])
def test_platform_picks_the_formulation(platform, native):
    gradient = jax.jit(jax.grad(lambda v, x: _conv.Conv(4).apply(v, x).sum()))
    traced = gradient.trace({"params": {"kernel": normal(3, 3, 3, 4)}}, normal(1, 4, 4, 3))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("stablehlo.convolution" in text) == native
    assert ("stablehlo.dot_general" in text) != native


@pytest.mark.parametrize("window", [(2, 2), (1, 2)])
def test_max_pool_matches_flax(window):
    assert_same_values_and_gradients(
        lambda x: _conv.max_pool(x, window),
        lambda x: nn.max_pool(x, window, window, "SAME"),
        normal(2, 6, 7, 3),
    )


def test_sliding_max_pool_matches_flax():
    assert_same_values_and_gradients(
        lambda x: _conv.sliding_max_pool(x, 3, 2, False),
        lambda x: nn.max_pool(x, (3, 3), (2, 2), "SAME"),
        normal(2, 6, 7, 3),
    )


def test_average_to_grid_uses_every_row_once_and_leaves_short_sides():
    x = np.broadcast_to(np.arange(6.0)[:, None, None], (1, 6, 3, 1))
    y = _conv.average_to_grid(x, 4)
    assert y.shape == (1, 4, 3, 1)
    np.testing.assert_allclose(y[0, :, 0, 0], [0, 1.5, 3, 4.5])
