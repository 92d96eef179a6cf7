"""The manual's examples are short, learn, and resume bit for bit."""

import ast
import io
import runpy
import signal

import jax
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from PIL import Image
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from sklearn.linear_model import LogisticRegression
from support import ROOT, Crash, assert_same, assert_same_run, events, example, until_done

from trainalgo.algos.engine.loop import training
from trainalgo.data import Dataset

SEED = 11  # the examples' settings were chosen on other seeds


def trains(test):
    return pytest.mark.slow(pytest.mark.optimised(test))


def trained(name, logdir=None, **attributes):
    algo = example(name)(logdir, seed=SEED)
    for attribute, value in attributes.items():
        setattr(algo, attribute, value)
    algo.run()
    assert algo.skipped_steps == 0
    return algo


def flat(images):
    return images.reshape(len(images), -1).astype(np.float64)


def transport_cost(a, b):
    """The exact Wasserstein distance between two samples of one size."""
    costs = cdist(a, b)
    return costs[linear_sum_assignment(costs)].mean()


def gaussian_like(rows, count):
    return np.random.default_rng(0).multivariate_normal(rows.mean(0), np.cov(rows.T), count)


@pytest.mark.parametrize("path", sorted(ROOT.glob("docs/examples/*.py")), ids=lambda p: p.stem)
def test_examples_are_short_and_use_the_public_interface(path):
    source = path.read_text()
    assert len(source.splitlines()) < 60
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("trainalgo"):
            assert node.module.count(".") == 1
        if isinstance(node, ast.Attribute):
            assert node.attr in ("_loss", "__init__") or not node.attr.startswith("_")


@trains
def test_the_vae_beats_independent_pixels_and_anneals():
    algo = example("vae")(None)
    algo.run()
    mean = algo.dataset["train"]["features"].mean(0).clip(1e-6)
    x = algo.dataset["test"]["features"]
    independent = -(x * np.log(mean) + (1 - x) * np.log(1 - mean)).sum((1, 2, 3)).mean()
    found = algo.evaluate("test")
    assert found["loss"] < independent - 0.3
    assert found["kl"] > 1
    assert algo.history["train/beta"][0] == pytest.approx(np.arange(21).mean() / 300)
    assert algo.history["train/beta"].iloc[-1] == 1


@trains
def test_the_mean_teacher_learns_from_few_labels():
    algo = example("mean_teacher")(None)
    assert algo.evaluate("test")["teacher_accuracy"] < 0.3
    algo.run()
    assert algo.evaluate("test")["teacher_accuracy"] > 0.88


@trains
def test_the_student_learns_from_a_teacher_that_stays_frozen():
    algo = example("distillation")(None)
    teacher = np.array(algo.teacher_params["head"]["kernel"])
    algo.run()
    assert algo.evaluate("test")["accuracy"] > 0.93
    assert_same(np.array(algo.teacher_params["head"]["kernel"]), teacher)


@trains
def test_the_gan_covers_the_ring():
    algo = example("gan")(None)
    algo.run()
    fake = algo.infer(algo.dataset["train"]["features"][:128])[0]
    assert np.abs(np.linalg.norm(fake, axis=1) - 2).mean() < 0.25
    assert np.histogram(np.arctan2(*fake.T), 8, (-np.pi, np.pi))[0].min() >= 3


@trains
def test_the_flow_draws_digits_better_than_a_gaussian_and_shows_them(tmp_path):
    algo = trained("flow_matching", tmp_path)
    train, test = (flat(algo.dataset[split]["features"]) for split in ("train", "test"))
    # The least loss of any velocity that is affine in x, along each axis of the covariance.
    variances, t = np.linalg.eigvalsh(np.cov(2 * train.T)), (np.arange(1000)[:, None] + 0.5) / 1000
    affine = (variances / (t**2 * variances + (1 - t) ** 2)).mean()
    loss = algo.evaluate("test")["loss"]
    samples = flat(algo.sample(500))
    drawn, gaussian = (
        cdist(rows, test).min(1).mean() for rows in (samples, gaussian_like(train, 500).clip(0, 1))
    )
    judge = LogisticRegression(max_iter=500).fit(train, algo.dataset["train"]["target"])
    counts = np.bincount(judge.predict(samples), minlength=10)
    assert loss < affine
    assert drawn < 0.95 * gaussian
    assert counts.min() >= 15

    sheets = events(tmp_path).Tensors("samples")
    assert [sheet.step for sheet in sheets] == algo.history["step"].tolist()
    last = Image.open(io.BytesIO(sheets[-1].tensor_proto.string_val[2])).convert("L")
    tiles = np.array(last).reshape(8, 8, 8, 8).swapaxes(1, 2).reshape(64, 64)
    np.testing.assert_allclose(tiles / 255, samples[:64], atol=0.01)


@trains
def test_the_language_model_beats_counts_of_pairs_and_triples():
    algo = trained("language_model")
    assert algo.history["step"].tolist() == list(range(100, algo.steps + 1, 100))
    assert algo.history["validation/bits_per_character"].notna().all()
    train, test = (algo.dataset[split]["features"] for split in ("train", "test"))

    def counted_bits(order):
        seen, new = (
            tuple(np.lib.stride_tricks.sliding_window_view(rows, order, 1).reshape(-1, order).T)
            for rows in (train, test)
        )
        counts = np.full((128,) * order, 0.01)
        np.add.at(counts, seen, 1)
        return -np.log2(counts[new] / counts.sum(-1)[new[:-1]]).mean()

    bits, pairs, triples = algo.evaluate("test")["bits_per_character"], *map(counted_bits, (2, 3))
    assert bits < triples < pairs
    changed = np.hstack([test[:4, :16], test[4:8, 16:]])
    assert_same(algo.infer(changed)[:, :16], algo.infer(test[:4])[:, :16])  # it cannot look ahead
    text = algo.complete("The value of ", 20)
    assert text.startswith("The value of ") and len(text) == 33


@trains
def test_the_wgan_is_nearer_the_ring_than_a_gaussian_and_updates_five_to_one():
    algo = trained("wgan_gp")
    ring = algo.dataset["train"]["features"]
    fake = algo.infer(ring[:1024])[0]
    drawn, gaussian = (transport_cost(x, ring[-1024:]) for x in (fake, gaussian_like(ring, 1024)))
    assert drawn < 0.5 * gaussian
    assert len(np.unique(fake, axis=0)) == 1024
    is_adam = lambda node: isinstance(node, optax.ScaleByAdamState)  # noqa: E731
    adams = filter(is_adam, jax.tree.leaves(algo.optimizer_state, is_adam))
    assert sorted(int(adam.count) for adam in adams) == [algo.step, 5 * algo.step]


@trains
def test_fixmatch_beats_the_same_run_without_its_unlabelled_rows():
    algo = trained("fixmatch")
    assert algo.dataset.rows("train") == 40
    assert algo.side_batches == {"unlabelled": 7 * algo.batch_size}
    alone = trained("fixmatch", threshold=2.0)  # no guess is so sure
    assert not alone.history["train/confident"].any()
    with_rows, without = (run.evaluate("test")["accuracy"] for run in (algo, alone))
    assert with_rows > without + 0.03


def row_gradients(params, x, y):
    """By row, the cross-entropy's gradient for an MLP of one hidden layer: `[rows, weights]`."""
    first, head = params["dense_0"], params["head"]
    hidden = np.maximum(x @ first["kernel"] + first["bias"], 0)
    odds = np.exp(hidden @ head["kernel"] + head["bias"])
    at_head = odds / odds.sum(1, keepdims=True) - np.eye(10)[y]
    at_first = at_head @ head["kernel"].T * (hidden > 0)
    kernels = x[:, :, None] * at_first[:, None], hidden[:, :, None] * at_head[:, None]
    return np.hstack([at_first, flat(kernels[0]), at_head, flat(kernels[1])])


def on_one_batch(name):
    """The example on a single batch at a constant rate, with that batch's flat rows and labels."""
    algo = example(name)(None, seed=SEED)
    x, y = (algo.dataset["train"][key][: algo.batch_size] for key in ("features", "target"))
    algo.dataset, algo.schedule = Dataset((x, y)), None
    return algo, flat(x), y


def next_gradient(algo):
    """Takes a step of plain SGD. Returns the weights before it, and the gradient that it used."""
    before = jax.tree.map(np.array, algo.params)
    algo.train_steps(1)
    moved = ravel_pytree(before)[0] - ravel_pytree(algo.params)[0]
    return before, np.array(moved) / algo.learning_rate


def test_sam_descends_along_the_gradient_at_the_worst_weights_nearby():
    algo, x, y = on_one_batch("sam")
    params, used = next_gradient(algo)
    weights, unravel = ravel_pytree(params)
    plain = row_gradients(params, x, y).mean(0)
    worst = unravel(weights + algo.radius * plain / np.linalg.norm(plain))
    expected = row_gradients(jax.tree.map(np.array, worst), x, y).mean(0)
    np.testing.assert_allclose(used, expected, atol=2e-6)
    assert np.linalg.norm(expected - plain) > 0.1 * np.linalg.norm(plain)


@trains
def test_sam_learns_and_ends_in_a_flatter_place_than_sgd():
    def sharpness(algo):
        """The trace of the Fisher matrix, which stands in for the Hessian's."""
        rows, params = algo.dataset["train"], jax.tree.map(np.array, algo.params)
        x = flat(rows["features"])[:300]
        odds = np.array(jax.nn.softmax(algo.infer(rows["features"][:300])))
        squares = [(row_gradients(params, x, [y] * 300) ** 2).sum(1) for y in range(10)]
        return (odds.T * squares).sum(0).mean()

    sam, sgd = trained("sam"), trained("sam", radius=0.0)
    accuracy = sam.evaluate("test")["accuracy"]
    assert accuracy > 0.94
    assert sharpness(sam) < 0.8 * sharpness(sgd)


def clipped_sum(gradients, max_norm):
    return sum(row * min(1, max_norm / np.linalg.norm(row)) for row in gradients)


def test_dp_sgd_clips_each_rows_gradient():
    algo, x, y = on_one_batch("dp_sgd")
    gradients = row_gradients(jax.tree.map(np.array, algo.params), x, y)
    median = float(np.median(np.linalg.norm(gradients, axis=1)))  # half of the rows stay whole
    algo.max_norm, algo.noise_multiplier = median, 0.0
    expected = clipped_sum(gradients, median) / len(x)
    np.testing.assert_allclose(next_gradient(algo)[1], expected, atol=2e-6)
    assert abs(expected - gradients.mean(0)).max() > 1e-3


def test_dp_sgd_adds_fresh_gaussian_noise_of_the_stated_scale():
    algo, x, y = on_one_batch("dp_sgd")
    algo.max_norm, algo.noise_multiplier = 0.3, 1.7
    draws = []
    for _ in range(4):
        params, used = next_gradient(algo)
        draws.append(len(x) * used - clipped_sum(row_gradients(params, x, y), 0.3))
    z = np.array(draws) / (0.3 * 1.7)
    # Each bound is about five standard errors, for four draws of 2,410 weights.
    assert abs(z.mean()) < 0.05
    assert z.std() == pytest.approx(1, abs=0.04)
    assert (z**4).mean() == pytest.approx(3, abs=0.5)
    assert abs(np.corrcoef(z) - np.eye(4)).max() < 0.1


@trains
def test_dp_sgd_learns_through_its_noise():
    accuracy = trained("dp_sgd").evaluate("test")["accuracy"]
    assert accuracy > 0.85  # chance is 0.1


@trains
def test_the_pinn_finds_the_exact_solution_and_lbfgs_improves_on_adam():
    t = np.random.default_rng(0).uniform(size=(100, 1))
    root = np.roots([1, 2, 65])[0]
    exact = np.exp(root * t).real  # which starts at 1, with a slope of -1
    both, adam = trained("pinn"), trained("pinn", adam_epochs=None)
    error = abs(both.infer(t) - exact).max()
    at_switch = both.history["error"][both.adam_epochs - 1]
    assert error < 1e-3
    assert error < at_switch / 3
    # Adam's error swings from step to step, so as many steps of it are judged by their mean loss.
    assert both.history["train/loss"].iloc[-1] < adam.history["train/loss"].iloc[-1] / 10


@trains
def test_the_policy_balances_the_pole_far_longer_than_chance():
    play = runpy.run_path(str(ROOT / "docs/examples/policy_gradient.py"))["play"]
    algo = trained("policy_gradient")
    learned, chance = (
        play(policy, np.random.default_rng(1), games=128)["alive"].sum(1).mean()
        for policy in (algo.infer, lambda carts: 0)
    )
    assert 18 < chance < 27  # about 22 in the usual cart-pole
    assert learned > 85


@pytest.fixture
def interruptions(at_steps, monkeypatch):
    """As `at_steps`, and also after steps on the caller's own batches."""
    step = training.Trainer.step

    def interrupted(self, batch):
        metrics = step(self, batch)
        event = at_steps.pop(self._run.step, None)
        if event is Crash:
            raise Crash
        if event:
            signal.raise_signal(event)
        return metrics

    monkeypatch.setattr(training.Trainer, "step", interrupted)
    return at_steps


SHORT = {"steps": 30, "steps_per_epoch": 10}
RESUMED = {
    **dict.fromkeys(["vae", "mean_teacher", "distillation", "gan"], ({"epochs": 2}, [37])),
    "flow_matching": (SHORT, [4, 17]),
    "language_model": ({"steps": 130}, [4, 117]),
    "wgan_gp": ({"epochs": 2}, [4, 57]),
    "fixmatch": (SHORT | {"steps": 90}, [4, 77]),
    "sam": ({"epochs": 2}, [4, 37]),
    "dp_sgd": ({"epochs": 2}, [4, 17]),
    # Under Adam, in the epoch that switches to L-BFGS, and in a later one.
    "pinn": ({"steps": 32, "steps_per_epoch": 4}, [6, 22, 27]),
    "policy_gradient": ({"steps": 10}, [2, 8]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RESUMED)
def test_an_example_resumes_bit_for_bit_from_the_middle_of_epochs(name, tmp_path, interruptions):
    build, (options, steps) = example(name), RESUMED[name]
    whole = build(None, **options)
    whole.run()
    assert not set(steps) & set(whole.history["step"])
    # Built beforehand, since distillation's build trains a teacher, which would be interrupted.
    attempts = [build(tmp_path, **options) for _ in range(len(steps) + 1)]
    interruptions |= dict(zip(steps, [signal.SIGTERM, Crash, signal.SIGINT], strict=False))
    resumed, stops = until_done(attempts.pop)
    assert len(stops) == len(steps) and not interruptions
    assert_same_run(resumed, whole)
    if name == "fixmatch":
        assert whole.history["train/confident"].any()
