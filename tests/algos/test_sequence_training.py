"""Sequence models under SupervisedTraining: named inputs, S5's groups, and masked tokens."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy.special import expit, log_softmax
from support import Crash, assert_same, assert_same_run, until_done

from trainalgo.algos import (
    ConfigError,
    FineTuning,
    MaskedTokens,
    Schedule,
    SupervisedTraining,
    load_run,
    s5_groups,
)
from trainalgo.algos.engine.step.optimizers import Updater
from trainalgo.algos.engine.step.trees import named_leaves
from trainalgo.data import DataError, Dataset
from trainalgo.models import S5, FNet

RANDOM = np.random.default_rng(0)
LENGTHS = RANDOM.integers(1, 7, 10)
SERIES = {
    "features": RANDOM.standard_normal((10, 6)),
    "target": np.arange(10) % 3,
    "lengths": LENGTHS,
}


class Counting(nn.Module):
    @nn.compact
    def __call__(self, x, lengths):
        self.sow("reported", "steps", lengths)
        return nn.Dense(3)(jnp.where(jnp.arange(6) < lengths[:, None], x, 0))


class NNXCounting(nnx.Module):
    def __init__(self):
        self.Dense_0 = nnx.Linear(6, 3, rngs=nnx.Rngs(0))

    def __call__(self, x, lengths=None):
        self.steps = nnx.variable_type_from_name("reported", allow_register=True)(lengths)
        return self.Dense_0(jnp.where(jnp.arange(6) < lengths[:, None], x, 0))


@pytest.mark.parametrize("kind", [Counting, NNXCounting])
def test_a_users_model_gets_lengths_reports_measures_and_may_use_a_sigmoid(kind, tmp_path):
    options = {"sigmoid": True, "label_smoothing": 0.1, "l2_penalty": 0.3, "epochs": 1}
    algo = SupervisedTraining(tmp_path, Dataset(SERIES, SERIES), 4, kind(), **options)
    algo.run()
    layer = algo.params["Dense_0"]
    kernel, real = np.asarray(layer["kernel"]), np.arange(6) < LENGTHS[:, None]
    shares = expit((SERIES["features"] * real) @ kernel + np.asarray(layer["bias"]))
    truth = 0.9 * np.eye(3)[SERIES["target"]] + 0.1 / 3
    entropy = -(truth * np.log(shares) + (1 - truth) * np.log(1 - shares)).sum(1).mean()
    found = algo.evaluate()
    assert found["loss"] == pytest.approx(entropy + 0.15 * (kernel**2).sum(), rel=1e-5)
    assert (found["steps"], found["steps_variance"]) == pytest.approx(
        (LENGTHS.mean(), LENGTHS.var())
    )
    assert "train/steps_variance" in algo.history
    for source in (algo, load_run(tmp_path, kind())):
        np.testing.assert_allclose(
            source.predict_proba(SERIES), shares / shares.sum(1)[:, None], atol=1e-6
        )


def test_what_would_mislead_is_refused_or_warned_of():
    tokens = SERIES | {"features": np.arange(60).reshape(10, 6)}
    model = FNet(3, vocabulary=60, width=4, depth=1)
    with pytest.raises(DataError, match="ids from 0 to 59, but the model's vocabulary is 59"):
        SupervisedTraining(None, Dataset(tokens), 4, model.clone(vocabulary=59))
    with pytest.raises(ConfigError, match="mixup cannot blend"):
        SupervisedTraining(None, Dataset(SERIES), 4, Counting(), mixup=0.2)
    with pytest.raises(ConfigError, match="trained with lengths"):
        SupervisedTraining(None, Dataset(tokens), 4, model).predict(tokens["features"])


CONFIGS = ("standard", "BandCdecay", "BfastandCdecay", "noBCdecay")
SLOW, SLOW_DECAYED, REGULAR = (0.002, 0), (0.002, 0.05), (0.008, 0.05)
GROUPS = {
    "B": (SLOW, SLOW_DECAYED, REGULAR, SLOW),
    **dict.fromkeys(("C", "C1", "C2", "D"), (REGULAR, REGULAR, REGULAR, SLOW)),
}


def with_groups(opt_config="standard", dt_global=False, **options):
    model = S5(3, width=2, depth=2, state_size=2, bidirectional=dt_global)
    shapes = jax.eval_shape(model.init, jax.random.key(0), SERIES["features"])
    variables = jax.tree.map(lambda leaf: np.ones(leaf.shape, np.float32), shapes)
    options |= {"params": variables.pop("params"), "state": variables, "weight_decay": 0.05}
    groups = s5_groups(0.002, opt_config, dt_global)
    return SupervisedTraining(
        None, Dataset(SERIES), 5, model, learning_rate=0.008, groups=groups, **options
    )


@pytest.mark.parametrize(("opt_config", "dt_global"), [*itertools.product(CONFIGS, (False, True))])
def test_every_s5_parameter_moves_at_its_groups_rate_and_decay(opt_config, dt_global):
    """Adam's first step on weights and gradients of 1 is the rate, times 1 plus the decay."""
    algo = with_groups(opt_config, dt_global)
    updater = algo.optimizer
    updates = jax.jit(lambda p: updater.update(p, updater.init(p), p)[0])(algo.params)
    for path, update in named_leaves(updates).items():
        *_, layer, leaf = path.split("/")
        rate, decay = GROUPS[leaf][CONFIGS.index(opt_config)] if leaf in GROUPS else REGULAR
        if layer == "norm" or leaf.startswith("Lambda") or (leaf == "log_step" and not dt_global):
            rate, decay = SLOW
        np.testing.assert_allclose(
            update, -rate * (1 + decay * (leaf != "bias")), 1e-4, err_msg=path
        )


def test_both_rates_warm_up_fall_to_one_floor_and_share_plateaus():
    schedule = Schedule("cosine", warmup_steps=2, min_rate=0.001, plateau_patience=0)
    algo = with_groups(schedule=schedule, steps=10)

    def rates(count):
        spec, hyper = algo.describe_step()
        found = Updater(spec, spec.phases[0], algo.params).rates(hyper, {"count": count})
        return float(found["default"]), float(found["ssm"])

    assert rates(0) == pytest.approx((0.004, 0.001))
    assert rates(6) == pytest.approx((0.0045, 0.0015))
    assert min(rates(9)) > 0.00101
    assert rates(10) == pytest.approx((0.001, 0.001))
    algo._engine.run.progress.plateau_scale = 0.2
    assert rates(2) == pytest.approx((0.0016, 0.001))


def texts(rows=64, length=20):
    """After a start token, each text repeats one word."""
    random = np.random.default_rng(1)
    lengths, words = random.integers(1, length + 1, rows), random.integers(4, 10, rows)
    tokens = np.where(np.arange(length) < lengths[:, None], words[:, None], 9)
    tokens[:, 0] = 1
    return {"features": tokens, "lengths": lengths, "target": words % 2}


ENCODER = FNet(None, vocabulary=10, width=16, depth=1, dropout=0.05)


@pytest.mark.slow
def test_masking_follows_the_stated_shares_and_spares_padding():
    batch = texts(4000, 41)
    algo = MaskedTokens(None, Dataset(batch), 8, ENCODER)
    shown, positions, counted = jax.device_get(jax.jit(algo.corrupt)(jax.random.key(0), batch))
    ordinary = batch["lengths"] - 1
    wanted = np.minimum(np.round(np.float32(0.15) * ordinary.astype(np.float32)).clip(1), ordinary)
    np.testing.assert_array_equal(counted.sum(1), wanted)
    chosen = np.zeros(shown.shape, bool)
    np.put_along_axis(chosen, positions, counted, 1)
    assert not (chosen & (np.arange(41) >= batch["lengths"][:, None])).any()
    assert not chosen[:, 0].any()
    np.testing.assert_array_equal(shown[~chosen], batch["features"][~chosen])
    assert (shown[chosen] == 3).mean() == pytest.approx(0.8, abs=0.015)
    assert (shown == batch["features"])[chosen].mean() == pytest.approx(0.1 + 0.1 / 6, abs=0.015)
    assert shown[chosen].min() == 3


@pytest.mark.slow
def test_masked_tokens_learn_resume_and_hand_their_encoder_on(tmp_path, at_steps):
    data = Dataset(texts(512), texts(32))

    def build(logdir):
        return MaskedTokens(logdir, data, 16, ENCODER, learning_rate=0.01, epochs=25)

    algo = build(None)
    algo.run()
    assert algo.evaluate()["accuracy"] > 0.8
    at_steps[30] = Crash
    assert_same_run(algo, until_done(lambda: build(tmp_path))[0])

    batch, ctx = data["validation"], algo.context(False)
    shown, positions, counted = algo.corrupt(ctx.rng("mask"), jax.device_put(batch))
    logits = algo.infer(shown, positions=positions, lengths=batch["lengths"])["logits"]
    hidden = np.take_along_axis(batch["features"], np.asarray(positions), 1)
    losses = -np.take_along_axis(log_softmax(logits, -1), hidden[..., None], 2)[..., 0]
    loss = float(algo.loss(algo.params, algo.state, batch, ctx)[0])
    assert loss == pytest.approx(losses[np.asarray(counted)].mean(), rel=1e-4)

    np.testing.assert_allclose(load_run(tmp_path).embed(batch), algo.embed(batch), atol=1e-5)
    classifier = SupervisedTraining(None, data, 16, ENCODER.clone(outputs=2))
    assert {path.split("/")[0] for path in classifier.warm_start(tmp_path).kept} == {
        "head",
        "pooler",
    }
    assert_same(classifier.params["block_0"], algo.params["pretext"]["encoder"]["block_0"])
    tuned = FineTuning(None, data, 16, algo, learning_rate=0.01)
    tuned.run()
    assert (tuned.predict(batch) == batch["target"])[batch["lengths"] > 1].all()


@pytest.mark.parametrize(
    ("model", "message"),
    [(FNet(2, vocabulary=10), "needs an encoder"), (S5(None, vocabulary=10), "bidirectional=True")],
)
def test_masked_tokens_refuse_a_model_that_cannot_do_it(model, message):
    with pytest.raises(ConfigError, match=message):
        MaskedTokens(None, Dataset(texts()), 8, model)
