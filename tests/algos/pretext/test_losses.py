"""Each method's loss and gradient against NumPy, and against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import trapezoid
from scipy.special import logsumexp, softmax
from support import TABLE_METHODS, assert_close, assert_same

from trainalgo import algos
from trainalgo.algos.pretext import METHODS
from trainalgo.data import Dataset
from trainalgo.models import MLP

ROWS, WIDTHS = 12, (1, 3, 1, 1)
X = np.random.default_rng(0).normal(size=(ROWS, sum(WIDTHS))).astype(np.float32)
X[:, -1] = 0.3  # a constant column
SMALL = {"head_width": 7, "projection_width": 5, "queue_size": 9, "prototypes": 6}


def build(name, kind=None, **settings):
    kind = kind or getattr(algos, METHODS[name])
    small = {key: value for key, value in SMALL.items() if hasattr(kind, key)}
    encoder = MLP(None, (8,), norm="batch", activation="tanh")
    return kind(None, Dataset(X), ROWS, encoder, column_widths=WIDTHS, **small | settings)


def standardized(x):
    return (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5)


def gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def mlp(p, x, activation=lambda x: np.maximum(x, 0)):
    for i in range(sum(name.startswith("dense") for name in p)):
        x = x @ p[f"dense_{i}"]["kernel"] + p[f"dense_{i}"].get("bias", 0)
        if norm := p.get(f"norm_{i}"):
            x = standardized(x) * norm["scale"] + norm["bias"]
        x = activation(x)
    return x @ p["head"]["kernel"] + p["head"]["bias"] if "head" in p else x


def encode(p, x):
    return mlp(p["encoder"], np.asarray(x, float), np.tanh)


def project(p, x, head="projector"):
    return mlp(p[head], encode(p, x))


def unit(v):
    return v / np.linalg.norm(v, axis=-1, keepdims=True)


def entropy(truth, logits):
    return np.mean([-q @ (row - logsumexp(row)) for q, row in zip(truth, logits, strict=True)])


def views(a, ctx, count=2):
    return [a.columns.swap(ctx.rng(f"view_{i}"), X, a.corruption)[0] for i in range(count)]


# Each takes the weights that are trained, and the same weights where no gradient may flow.


def q_match(a, ctx, p, still):
    queue = np.asarray(a.algo_state["queue"], float)
    noisy = a.columns.swap(ctx.rng("student"), X, a.corruption)[0]
    teacher, student = project(as_numpy(a.algo_state["teacher"]), X), project(p, noisy)
    teacher, student = unit(teacher - teacher.mean(0)), unit(student - student.mean(0))
    return entropy(softmax(teacher @ queue.T / 0.04, 1), student @ queue.T / a.temperature)


def vime(a, ctx, p, still):
    noisy, mask = a.columns.swap(ctx.rng("swap"), X, a.corruption)
    guess = 1 / (1 + np.exp(-project(p, noisy, "detector")))
    detection = -np.log(np.where(mask, guess, 1 - guess)).sum() / ROWS
    return detection + a.reconstruction_weight * np.mean((project(p, noisy, "decoder") - X) ** 2)


def tabnet(a, ctx, p, still):
    mask = np.repeat(a.columns.hide(ctx.rng("hide"), X, a.corruption)[1], WIDTHS, axis=1)
    errors = (project(p, X * ~mask, "decoder") - X) / [*X[:, :-1].std(0), 1]
    return np.mean(errors[mask] ** 2)


def scarf(a, ctx, p, still):
    noisy = a.columns.redraw(ctx.rng("redraw"), X, a.corruption, jnp.asarray(X))[0]
    return entropy(np.eye(ROWS), unit(project(p, X)) @ unit(project(p, noisy)).T / a.temperature)


def simclr(a, ctx, p, still):
    z = unit(np.concatenate([project(p, view) for view in views(a, ctx)]))
    s = z @ z.T / a.temperature
    each = [logsumexp(np.delete(s[i], i)) - s[i, (i + ROWS) % len(z)] for i in range(len(z))]
    return np.mean(each)


def simsiam(a, ctx, p, still):
    def z(weights, x):
        return standardized(mlp(weights["projector"]["mlp"], encode(weights, x)))

    def cosine(x, other):
        return (unit(mlp(p["projector"]["predictor"], z(p, x))) * unit(z(still, other))).sum(1)

    first, second = views(a, ctx)
    return -np.mean(cosine(first, second) + cosine(second, first)) / 2


def dino_logits(p, x):
    head = p["projector"]
    return unit(mlp(head["mlp"], encode(p, x), gelu)) @ unit(head["prototypes"]).T


def dino(a, ctx, p, still):
    teacher, center = as_numpy(a.algo_state["teacher"]), np.asarray(a.algo_state["center"])
    q1, q2 = (softmax((dino_logits(teacher, v) - center) / 0.04, 1) for v in views(a, ctx))
    s1, s2 = (dino_logits(p, v) / 0.1 for v in views(a, ctx))
    return (entropy(q1, s2) + entropy(q2, s1)) / 2


def i_mix(a, ctx, p, still):
    share, partner = map(np.asarray, a._draw(ctx, ROWS))
    assert share.min() >= 0.5 and sorted(partner) == list(range(ROWS))
    mixed = np.array([s * X[i] + (1 - s) * X[partner[i]] for i, s in enumerate(share)])
    logits = unit(project(p, mixed)) @ unit(project(p, X)).T / a.temperature
    logs, rows = logits - logsumexp(logits, 1, keepdims=True), np.arange(ROWS)
    return -np.mean(share * logs[rows, rows] + (1 - share) * logs[rows, partner])


def vicreg(a, ctx, p, still):
    first, second = (project(p, view) for view in views(a, ctx))
    loss = 25 * np.mean((first - second) ** 2)
    for z in (first, second):
        loss += 25 * np.maximum(0, 1 - np.sqrt(z.var(0) + 1e-4)).mean()
        loss += 2 * np.sum(np.triu(np.cov(z.T), 1) ** 2) / z.shape[1]
    return loss


def byol(a, ctx, p, still):
    def z(weights, x):
        return mlp(weights["projector"]["mlp"], encode(weights, x))

    def distance(x, other):
        guess, teacher = (
            mlp(p["projector"]["predictor"], z(p, x)),
            as_numpy(a.algo_state["teacher"]),
        )
        return ((unit(guess) - unit(z(teacher, other))) ** 2).sum(1)

    first, second = views(a, ctx)
    return np.mean(distance(first, second) + distance(second, first)) / 2


def lejepa(a, ctx, p, still):
    z, t = np.stack([project(p, view) for view in views(a, ctx, 4)]), np.linspace(-3, 3, 33)
    directions = unit(np.asarray(jax.random.normal(ctx.rng("directions"), (256, 5)), float))
    gaussian = np.exp(-(t**2) / 2)
    empirical = np.exp(1j * np.einsum("vnw,dw,t->vndt", z, directions, t)).mean(1)
    statistic = ROWS * trapezoid(abs(empirical - gaussian) ** 2 * gaussian, t).mean()
    return 0.98 * np.mean((z - z.mean(0)) ** 2) + 0.02 * statistic


def as_numpy(params):
    return jax.tree.map(lambda leaf: np.asarray(leaf, float), params["pretext"])


def shaken(tree, seed):
    random = np.random.default_rng(seed)
    return jax.tree.map(lambda x: x + 0.2 * random.normal(size=x.shape).astype(x.dtype), tree)


@pytest.mark.parametrize("name", TABLE_METHODS)
def test_the_loss_and_its_gradient_match_numpy(name):
    algo = build(name)
    own = dict(algo.algo_state or {})
    algo.params = shaken(jax.device_get(algo.params), 1)  # and so unlike the teacher
    if name == "dino":
        algo.algo_state = own | {"center": jnp.linspace(-0.1, 0.1, 6), "started": jnp.array(True)}
    ctx, batch = algo.context(), {"features": jnp.asarray(X)}

    @jax.jit
    def loss_and_gradient(params):
        return jax.value_and_grad(lambda p: algo._loss(p, algo.state, batch, ctx)[0])(params)

    loss, gradient = loss_and_gradient(algo.params)
    weights, statement = as_numpy(algo.params), globals()[name]
    assert loss == pytest.approx(statement(algo, ctx, weights, weights), rel=2e-4, abs=1e-5)

    way = shaken(jax.tree.map(np.zeros_like, weights), 2)
    ends = [jax.tree.map(lambda w, d, h=h: w + h * d, weights, way) for h in (1e-7, -1e-7)]
    slope = np.subtract(*(statement(algo, ctx, end, weights) for end in ends)) / 2e-7
    found = sum(jax.tree.leaves(jax.tree.map(np.vdot, as_numpy(gradient), way)))
    assert found == pytest.approx(slope, rel=5e-3)


def loss_given(name, *outputs, x=X, algo_state=None, **settings):
    """The loss if the model's successive calls return `outputs`."""
    algo, queue = build(name, **settings), list(outputs)
    if algo_state:
        algo.algo_state = algo.algo_state | algo_state
    algo.apply = lambda params, state, ctx, x: (queue.pop(0), state)
    return float(algo._loss(algo.params, algo.state, {"features": x}, algo.context())[0])


SAME = {"projector": jnp.ones((ROWS, 5))}
VARIED = np.random.default_rng(3).normal(size=(2, ROWS, 5)).astype(np.float32)


def test_closed_forms():
    assert loss_given("simclr", SAME, SAME) == pytest.approx(np.log(2 * ROWS - 1))
    assert loss_given("scarf", SAME, SAME) == pytest.approx(np.log(ROWS))
    assert loss_given("vicreg", SAME, SAME) == pytest.approx(49.5)
    aligned = {"projector": (VARIED[0], 3 * VARIED[0])}
    assert loss_given("simsiam", aligned, aligned) == pytest.approx(-1)
    perfect = {"decoder": X, "detector": jnp.zeros((ROWS, len(WIDTHS)))}
    assert loss_given("vime", perfect) == pytest.approx(len(WIDTHS) * np.log(2))
    assert loss_given("tabnet", {"decoder": X + np.nan}, corruption=0.0) == 0
    teacher, uniform = ({"projector": (None, x)} for x in (VARIED[0][:, :4], np.zeros((ROWS, 4))))
    found = loss_given("dino", teacher, teacher, uniform, uniform, prototypes=4)
    assert found == pytest.approx(np.log(4))


def test_q_match_is_at_least_the_teachers_entropy():
    first, second = ({"projector": z} for z in VARIED)
    queue = unit(np.random.default_rng(4).normal(size=(9, 5)))
    logits = unit(VARIED[0]) @ queue.T / 0.04
    least = entropy(softmax(logits, 1), logits)
    settings = {"algo_state": {"queue": queue}, "centered": False, "temperature": 0.04}
    assert loss_given("q_match", first, first, **settings) == pytest.approx(least, rel=1e-4)
    assert loss_given("q_match", first, second, **settings) > least + 1


def test_i_mix_puts_the_mixed_rows_first(monkeypatch):
    partner = np.array([1, 2, 0])
    monkeypatch.setattr(algos.IMix, "_draw", lambda *_: (jnp.zeros(3), partner))
    mixed, clean = {"projector": np.eye(3)[partner]}, {"projector": np.eye(3)}
    assert loss_given("i_mix", mixed, clean, x=X[:3]) < 1e-3


@pytest.mark.parametrize("queue_size", [9, 20])
def test_q_match_moves_its_teacher_and_its_queue(queue_size):
    algo = build("q_match", momentum=0.9, queue_size=queue_size)
    before, batch = algo.train_state, {"features": X}
    after, _ = algo.get_step_fn()(before, batch)
    blend = jax.tree.map(lambda a, b: 0.9 * a + 0.1 * b, before.params, after.params)
    assert_close(after.algo_state["teacher"], blend)
    z = project(as_numpy(before.params), X)
    newest_first = np.concatenate([unit(z - z.mean(0)), before.algo_state["queue"]])
    assert_close(after.algo_state["queue"], newest_first[:queue_size], 1e-4)
    # Only the student's pass, over corrupted rows, reaches the batch statistics.
    noisy = algo.columns.swap(algo.context().rng("student"), X, algo.corruption)[0]
    first_layer = noisy @ before.params["pretext"]["encoder"]["dense_0"]["kernel"]
    mean = after.state["batch_stats"]["pretext"]["encoder"]["norm_0"]["mean"]
    assert_close(mean, 0.1 * first_layer.mean(0))
    algo.evaluate("train")
    assert_same(algo.train_state, before)


def test_dino_starts_its_center_on_a_batch_and_keeps_the_teachers_statistics_apart():
    algo = build("dino", momentum=1.0, center_momentum=0.75, corruption=0.0, learning_rate=0.1)
    step, teacher = algo.get_step_fn(), as_numpy(algo.params)
    first, _ = step(algo.train_state, {"features": X})
    second, _ = step(first, {"features": -X})
    means = [dino_logits(teacher, x).mean(0) for x in (X, -X)]
    assert_close(first.algo_state["center"], means[0], 1e-4)
    assert_close(second.algo_state["center"], 0.75 * means[0] + 0.25 * means[1], 1e-4)
    batch_mean = (X @ teacher["encoder"]["dense_0"]["kernel"]).mean(0)
    own = second.algo_state["state"]["batch_stats"]["pretext"]["encoder"]["norm_0"]["mean"]
    assert_close(own, (0.81 * 0.19 - 0.19) * batch_mean)  # two views a step, at momentum 0.9


def test_byols_momentum_rises_on_a_cosine_over_the_budget():
    algo = build("byol", momentum=0.6, steps=4, steps_per_epoch=1, learning_rate=0.1)
    teacher = jax.device_get(algo.params)
    for step in range(3):
        algo.train_epoch()
        kept = 1 - 0.4 * (1 + np.cos(np.pi * step / 4)) / 2
        teacher = jax.tree.map(lambda a, b, m=kept: m * a + (1 - m) * b, teacher, algo.params)
    assert_close(algo.algo_state["teacher"], teacher)
