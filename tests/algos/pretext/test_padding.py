"""Pre-training on padded sequences: what lies in the padding changes nothing."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import TABLE_METHODS, assert_close

from trainalgo import algos
from trainalgo.algos import VIME, Aux, ConfigError, LinearProbe, PretextTrainingAlgo, load_run
from trainalgo.algos.pretext import METHODS
from trainalgo.algos.pretext.corruption import Columns, real_features
from trainalgo.data import Dataset

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(8, 5, 2)).astype(np.float32)
LENGTHS = np.array([4, 1, 2, 3, 4, 2, 1, 3], np.int32)
REAL = np.arange(5) < LENGTHS[:, None]


def padded_with(value):
    return {"features": np.where(REAL[..., None], X, np.float32(value)), "lengths": LENGTHS}


class MeanOfSteps(nn.Module):
    @nn.compact
    def __call__(self, x, lengths=None):
        real = True if lengths is None else (jnp.arange(5) < lengths[:, None])[..., None]
        return nn.Dense(3, name="dense")(x.mean(1, where=real))


@pytest.mark.parametrize("name", [METHODS[name] for name in TABLE_METHODS])
def test_no_loss_or_gradient_depends_on_the_padding(name):
    batches = [padded_with(0), padded_with(99)]
    kind = getattr(algos, name)
    narrow = {"head_width": 4} if hasattr(kind, "head_width") else {}
    narrow |= {"corruption": 0.4} if name in ("SCARF", "QMatch") else {}  # the others draw views
    algo = kind(None, Dataset(batches[1]), 8, MeanOfSteps(), **narrow)
    ctx = algo.context()
    loss = jax.jit(jax.value_and_grad(lambda p, batch: algo._loss(p, algo.state, batch, ctx)[0]))
    found = [loss(algo.params, batch) for batch in batches]
    assert np.isfinite(found[0][0]) and all(np.isfinite(g).all() for g in jax.tree.leaves(found))
    assert_close(*found, 1e-6)


def test_corruption_neither_touches_nor_copies_padding():
    x, key = padded_with(99)["features"], jax.random.key(0)
    real = real_features(x.shape, {"lengths": LENGTHS})
    np.testing.assert_array_equal(real, real_features(x.shape, {"padding_mask": REAL}))
    columns = Columns((2,) * 5, real)
    for noisy, mask in jax.jit(
        lambda: [
            columns.swap(key, x, 1),
            columns.redraw(key, x, 1, x, real),
            columns.hide(key, x, 1),
        ]
    )():
        np.testing.assert_array_equal(noisy == 99, x == 99)
        assert mask.any() and not mask[~REAL].any() and (noisy != x).any()


def test_embed_gives_what_the_probe_sees(tmp_path):
    rows = padded_with(99)
    algo = VIME(tmp_path, Dataset(rows), 8, MeanOfSteps(), head_width=4, epochs=1)
    dense = algo.run()[0]["pretext"]["encoder"]["dense"]
    means = np.stack([row[:length].mean(0) for row, length in zip(X, LENGTHS, strict=True)])
    expected = means @ dense["kernel"] + dense["bias"]
    for source in algo, load_run(tmp_path, MeanOfSteps()):
        assert_close(source.embed(rows), expected)
        with pytest.raises(ConfigError, match="trained with lengths"):
            source.embed(X)
    probe = LinearProbe(None, Dataset(rows | {"target": np.arange(8) % 3}), 8, algo)
    probe.params = probe.params | {
        "head": {"kernel": np.eye(3, dtype="f"), "bias": np.zeros(3, "f")}
    }
    assert_close(probe.infer(rows["features"], lengths=LENGTHS), expected)


def test_a_method_of_ones_own_cannot_drop_the_lengths():
    class Forgetful(PretextTrainingAlgo):
        def _loss(self, params, state, batch, ctx):
            return self.apply(params, state, ctx, batch["features"])[0].mean(), Aux(state)

    with pytest.raises(ConfigError, match=r"has lengths.*\*\*self.sequence_inputs\(batch\)"):
        Forgetful(None, Dataset(padded_with(0)), 8, MeanOfSteps()).run()
