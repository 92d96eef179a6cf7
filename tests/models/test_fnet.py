"""The fractional Fourier transform against NumPy's FFT, and FNet's variants."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from trainalgo.models import FNet, Transformer
from trainalgo.models._fourier import fourier_matrix, mix_by_fft, mix_by_matrix

TOKENS = np.random.default_rng(0).integers(1, 9, (3, 7))
LENGTHS = np.array([5, 2, 4])
SMALL = {"vocabulary": 9, "width": 6, "depth": 1, "heads": 2}


def power(size, order):
    real, imaginary = fourier_matrix(size, order)
    return (np.asarray(real) + 1j * np.asarray(imaginary)) / np.sqrt(size)


def started(model):
    variables = jax.jit(model.init)(jax.random.key(0), TOKENS)
    return jax.tree.map(lambda a: a * 10 if a.ndim > 1 else a, variables)  # or outputs are tiny


@pytest.mark.parametrize("size", [1, 2, 3, 4, 7, 8, 12, 64, 65])
def test_order_one_is_the_dft_zero_the_identity_and_orders_add(size):
    dft = np.fft.fft(np.eye(size), norm="ortho")
    for order in (1.0, 5.0):  # the second goes through the eigenvectors
        np.testing.assert_allclose(power(size, order), dft, atol=1e-9)
    np.testing.assert_allclose(power(size, 0.0), np.eye(size), atol=1e-9)
    a, b = power(size, 0.3), power(size, 0.9)
    np.testing.assert_allclose(a @ b, power(size, 1.2), atol=1e-9)
    np.testing.assert_allclose(a @ a.conj().T, np.eye(size), atol=1e-9)


def test_fft_matrices_and_a_traced_order_all_mix_as_numpy_does():
    x = np.random.default_rng(0).standard_normal((2, 7, 6)).astype(np.float32)
    results = [mix_by_fft(jnp.asarray(x))]
    for order in (1.0, jnp.float32(1)):
        results.append(mix_by_matrix(x, fourier_matrix(7, order), fourier_matrix(6, order)))
    for result in results:
        np.testing.assert_allclose(result, np.fft.fft2(x).real, atol=1e-4)


def test_the_network_is_the_papers():
    model, segments = FNet(3, **SMALL), (np.arange(7) > 3) * np.ones((3, 1), int)
    variables = started(model)
    p = jax.tree.map(lambda a: np.asarray(a, np.float64), variables["params"])

    def dense(q, x):
        return x @ q["kernel"] + q["bias"]

    def norm(x):
        return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)

    x = p["embed"]["embedding"][TOKENS] + p["position_embedding"] + p["segment_embedding"][segments]
    x = dense(p["project"], norm(x))
    x, block = norm(x + np.fft.fft2(x).real), p["block_0"]
    x = norm(x + dense(block["dense_1"], np.asarray(jax.nn.gelu(dense(block["dense_0"], x)))))
    expected = dense(p["head"], np.tanh(dense(p["pooler"], x[:, 0])))
    for transform in ("fft", "matrix"):
        apply = jax.jit(model.clone(transform=transform).apply)
        np.testing.assert_allclose(apply(variables, TOKENS, segments=segments), expected, atol=1e-5)


def test_a_learned_order_has_the_gradient_of_finite_differences():
    model = FNet(1, **SMALL, order=0.5, learn_order=True)
    params = started(model)["params"]
    value = jax.jit(
        jax.value_and_grad(lambda a: model.apply({"params": params | {"order": a}}, TOKENS).sum())
    )
    slope = float(value(0.502)[0] - value(0.498)[0]) / 0.004
    assert abs(slope) > 0.01
    assert value(0.5)[1] == pytest.approx(slope, rel=0.02)
    fixed = jax.jit(model.clone(learn_order=False).apply)({"params": params}, TOKENS).sum().item()
    assert value(0.5)[0] == pytest.approx(fixed, abs=1e-5)


@pytest.mark.parametrize(
    "model",
    [
        FNet(2, **SMALL | {"depth": 2}, attention_layers=1),
        FNet(2, **SMALL, mixing="linear", pool="mean"),
        FNet(2, **SMALL, mixing="random"),
        Transformer(2, **SMALL, pool="mean"),
    ],
    ids=lambda model: model.mixing,
)
def test_neither_the_amount_nor_the_content_of_padding_matters(model):
    variables, apply = started(model), jax.jit(model.apply)
    found = apply(variables, TOKENS, lengths=LENGTHS)
    other = np.where(np.arange(7) < LENGTHS[:, None], TOKENS, 8)[:, :5]
    np.testing.assert_allclose(apply(variables, other, lengths=LENGTHS), found, atol=1e-5)
    other[:, 1] = other[:, 1] % 8 + 1
    assert (abs(apply(variables, other, lengths=LENGTHS) - found).max(1) > 1e-4).all()
    assert ("constants" in variables) == (model.mixing == "random")


@pytest.mark.parametrize(
    ("layout", "blocks"),
    [("top", [4, 5]), ("bottom", [0, 1]), ("middle", [2, 3]), ("interleaved", [0, 3])],
)
def test_where_the_attention_layers_are(layout, blocks):
    model = FNet(2, **SMALL | {"depth": 6}, attention_layers=2, attention_layout=layout)
    params = jax.eval_shape(model.init, jax.random.key(0), TOKENS)["params"]
    assert [i for i in range(6) if "attention" in params[f"block_{i}"]] == blocks


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"order": 0, "learn_order": True}, "order=0.5"),
        ({"order": 0.5, "transform": "fft"}, "transform='matrix'"),
        ({"order": 0.5, "mixing": "attention"}, "leave the order out"),
        ({"attention_layers": 2}, "at most as many"),
        ({"attention_layers": 1, "heads": 4}, "width=8"),
        ({"length": 5}, "positions for 5 steps"),
    ],
)
def test_mistakes_name_their_remedy(fields, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(FNet(2, **SMALL | fields).init, jax.random.key(0), TOKENS)
