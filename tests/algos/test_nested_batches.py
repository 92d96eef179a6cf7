"""Nested dicts, from the data to the loss, to predictions and to export."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same

from trainalgo.algos import Aux, ConfigError, SupervisedTraining, TrainingAlgo, load_run
from trainalgo.data import DataError, Dataset

RANDOM = np.random.default_rng(0)
A, B = RANDOM.normal(size=(24, 2, 2)).astype(np.float32), RANDOM.integers(0, 9, (24, 3))
FEATURES, Y = {"image": A, "more": {"state": B}}, A[:, 0, 0] + B[:, 0]
JOINED = np.hstack([A.reshape(24, 4), B])


class Joining(nn.Module):
    @nn.compact
    def __call__(self, x):
        parts = x["image"].reshape(len(x["image"]), -1), x["more"]["state"]
        return nn.Dense(1, name="out", use_bias=False)(jnp.hstack(parts))


class Own(TrainingAlgo):
    def _loss(self, params, state, batch, ctx):
        out, state = self.apply(params, state, ctx, batch["features"])
        return ((out[:, 0] - batch["target"]) ** 2).mean(), Aux(state)

    def run(self):
        return self.fit()


def loader(form):
    return lambda: (
        form(*jax.tree.map(lambda a, i=i: a[i : i + 8], (FEATURES, Y))) for i in (0, 8, 16)
    )


def test_a_split_is_nested_as_it_was_given():
    data = Dataset({"features": FEATURES, "target": Y, "a.b": Y})
    assert data["train"]["features"]["more"]["state"] is B and data["train"]["a.b"] is Y
    assert "a" not in data["train"] and data.rows("train") == 24
    held = Dataset.from_arrays(FEATURES, Y, validation_share=0.25)["validation"]
    parts = held["features"]
    assert len(held["target"]) == 6
    assert (parts["image"][:, 0, 0] + parts["more"]["state"][:, 0] == held["target"]).all()
    for bad, message in (
        ({"features": {"image": A, "state": B[:3]}}, r"'features\.state' has 3"),
        ({"features": {"image": A * np.nan}}, r"'features\.image'.* has nan"),
        ({"a": {"b": Y}, "a.b": Y}, r"Two arrays go by the name 'a\.b'"),
    ):
        with pytest.raises(DataError, match=message):
            Dataset(bad)


@pytest.mark.parametrize(
    "source",
    [
        (FEATURES, Y),
        loader(lambda x, y: {"features": x, "target": y}),
        loader(lambda x, y: (x, y)),
    ],
)
def test_the_loss_and_the_hooks_get_nested_batches(source):
    class Checking(Own):
        def differentiate(self, loss, params, batch, ctx):
            assert batch["side"]["features"]["more"]["state"].shape == (2, 3)
            return super().differentiate(loss, params, jax.tree.map(jnp.asarray, batch), ctx)

    data = Dataset(source, source, side=source)
    algo = Checking(
        None, data, 24, Joining(), learning_rate=0.01, optimizer="sgd", side_batches={"side": 2}
    )
    assert data["train"]["features"]["more"]["state"].shape[1:] == (3,)
    assert_same(next(algo.batches("validation"))["features"]["image"], A)
    for batch in (next(algo.first_batches(1)), next(algo.batches())):
        assert batch["features"]["more"]["state"].shape == (24, 3)
    kernel = np.array(algo.params["out"]["kernel"])[:, 0]
    algo.train_epoch()
    expected = kernel - 0.01 * 2 * JOINED.T @ (JOINED @ kernel - Y) / 24
    np.testing.assert_allclose(algo.infer(FEATURES)[:, 0], JOINED @ expected, atol=1e-4)


def test_a_loaders_nested_column_still_answers_to_its_flat_name():
    source = loader(lambda x, y: {"inputs": x, "meta": {"weight": y}})
    batch = next(Own(None, source, 8, None, params={"w": np.zeros(1)}).first_batches(1))
    assert batch["meta.weight"] is batch["meta"]["weight"] and "meta.weight" in batch
    named = Dataset(source, columns={"features": "inputs", "target": "meta.weight"})
    assert named["train"]["features"]["image"].shape == (None, 2, 2)


def test_a_supervised_run_predicts_and_exports_from_a_dict(tmp_path):
    def start(features=FEATURES, **settings):
        return SupervisedTraining(tmp_path, Dataset((features, Y)), 8, Joining(), **settings)

    algo = start(epochs=1)
    algo.run()
    expected = JOINED @ np.array(algo.params["out"]["kernel"])[:, 0]
    run = load_run(tmp_path, Joining())
    narrow = jax.tree.map(jnp.asarray, FEATURES)
    for found in (
        algo.predict(FEATURES),
        run.predict({"features": FEATURES, "target": Y}),
        run.infer(FEATURES)[:, 0],
        run.export().call(narrow),
        run.export(example=FEATURES).call(narrow),
    ):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    with pytest.raises(DataError, match=r"trained on .*features\.more\.state"):
        run.predict({"image": A})
    with pytest.raises(ConfigError, match="need one array"):
        start(mixup=0.2)
    with pytest.raises(Exception, match="data 'train'"):
        start({"image": A, "more": {"state": B + 1}}, epochs=2).run()
