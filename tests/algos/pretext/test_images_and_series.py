"""The losses of MAE and TS2Vec, and the neighbours' score, against loops in NumPy."""

import signal

import jax
import numpy as np
import pytest
from scipy.special import logsumexp
from sklearn.metrics import r2_score
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from support import Crash, assert_close, assert_same, assert_same_run, events, until_done

from trainalgo.algos import MAE, ConfigError, SimCLR, TS2Vec, load_run
from trainalgo.algos.pretext import neighbours
from trainalgo.algos.pretext.ts2vec import hierarchical_loss
from trainalgo.data import Dataset
from trainalgo.models import CNN, MLP, S5, DilatedCNN, ViT

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.random((16, 8, 12, 3), np.float32)
SERIES = {
    "features": RANDOM.normal(size=(16, 12, 2)).astype(np.float32),
    "lengths": np.arange(16, dtype=np.int32) % 11 + 1,
}
VIT = ViT(None, width=4, depth=1, heads=1)
DILATED = DilatedCNN(None, 4, 0, 4, patch_size=2, reads="changes", dropout=0.0)


def contrasted(rows):
    """The terms of the paper's equations 1 and 2, for series `[2, time, width]` of any lengths."""
    terms = []
    for i, row in enumerate(rows):
        for view, t in np.ndindex(2, row.shape[1]):
            anchor, positive = row[view, t], row[view, t] @ row[1 - view, t]
            steps = [row[v, s] for v, s in np.ndindex(row.shape[:2]) if s != t]
            others = [z for j, r in enumerate(rows) if j != i and t < r.shape[1] for z in r[:, t]]
            for negatives in steps, others:
                terms.append(logsumexp([positive, *(anchor @ z for z in negatives)]) - positive)
    return np.mean(terms)


@pytest.mark.parametrize("lengths", [(7, 7, 7), (5, 1, 3), (2, 2, 2)])
def test_ts2vecs_loss_is_the_mean_over_pooled_levels(lengths):
    z = RANDOM.normal(size=(2, 3, 7, 4)).astype(np.float32)
    rows, levels = [z[:, row, :length].astype(float) for row, length in enumerate(lengths)], []
    while any(row.size for row in rows):
        levels.append(contrasted(rows))
        rows = [r[:, : r.shape[1] // 2 * 2].reshape(2, -1, 2, 4).max(2) for r in rows]
    found = jax.jit(hierarchical_loss)(z, np.arange(7) < np.array(lengths)[:, None])
    assert found == pytest.approx(np.mean(levels), rel=1e-5)


def test_ts2vec_compares_the_same_steps_of_two_crops_that_stay_within_the_series(monkeypatch):
    algo = TS2Vec(None, Dataset(SERIES), 16, DILATED)
    seen, numbers = {}, np.broadcast_to(np.arange(6.0)[:, None], (32, 6, 1))
    algo.apply = lambda p, state, ctx, x, **named: (seen.update(named) or {"steps": numbers}, state)
    monkeypatch.setattr("trainalgo.algos.pretext.ts2vec.hierarchical_loss", lambda *given: given)
    (z, real), seen = jax.device_get(
        jax.jit(lambda batch: (algo._loss(None, None, batch, algo.context())[0], seen))(SERIES)
    )
    left, right = seen["padding_mask"].reshape(2, 16, 12)
    assert not ((left | right) & (np.arange(12) >= SERIES["lengths"][:, None])).any()
    for row in range(16):
        overlap = np.flatnonzero((left & right)[row, ::2])
        np.testing.assert_array_equal(z[:, row, real[row], 0], [overlap, overlap])
        assert len(overlap) >= min(2, SERIES["lengths"][row] / 2)
        assert left[row].argmax() <= right[row].argmax()
    assert (left != right).any() and 0.35 < seen["hidden"].mean() < 0.65


def test_mae_scores_the_hidden_patches_alone_and_never_shows_them():
    algo = MAE(
        None,
        Dataset(IMAGES),
        16,
        VIT,
        views=lambda key, batch: batch,
        decoder_width=4,
        decoder_depth=1,
        hidden_share=2 / 3,
    )
    ctx, apply, calls = algo.context(), algo.apply, []
    restore = jax.jit(lambda x, shown: apply(algo.params, algo.state, ctx, x, shown=shown)[0])
    algo.apply = lambda *args, shown: (calls.append(shown) or restore(args[-1], shown), {})
    loss = algo._loss(algo.params, algo.state, {"features": IMAGES}, ctx)[0]
    guesses, errors, blanked = np.asarray(restore(IMAGES, calls[0])["patches"]), [], IMAGES.copy()
    for row, shown in enumerate(np.asarray(calls[0])):
        assert len(set(shown)) == 2
        for number in set(range(6)) - set(shown):
            place = row, slice(top := number // 3 * 4, top + 4), slice(x := number % 3 * 4, x + 4)
            patch, blanked[place] = IMAGES[place].ravel(), 0
            errors.append((guesses[row, number] - (patch - patch.mean()) / patch.std()) ** 2)
    assert loss == pytest.approx(np.mean(errors), rel=1e-4)
    assert_close(restore(blanked, calls[0])["patches"], guesses)


def test_a_method_names_the_encoder_that_it_needs():
    with pytest.raises(ConfigError, match="MAE needs a vision transformer"):
        MAE(None, Dataset(IMAGES), 8, CNN(None))
    with pytest.raises(ConfigError, match="TS2Vec needs an encoder"):
        TS2Vec(None, Dataset(SERIES), 8, MLP(None, (2,))).run()


def test_the_neighbours_score_is_scikit_learns():
    x = RANDOM.normal(size=(60, 3))
    settings = {"metric": "cosine", "weights": lambda distance: np.exp((1 - distance) / 0.07)}
    for kind, y in (
        (KNeighborsClassifier, (x[:, 0] ** 2 * 2).astype(int) % 3),
        (KNeighborsRegressor, x[:, 0]),
    ):
        guess = cross_val_predict(kind(20, **settings), x - x.mean(0), y, cv=LeaveOneOut())
        expected = r2_score(y, guess) if y.dtype == float else (guess == y).mean()
        assert [*neighbours.score(x + 5, y).values()] == [pytest.approx(expected)]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*collapsed")
@pytest.mark.parametrize("kind", [MAE, TS2Vec, SimCLR])
def test_a_run_resumes_bit_for_bit_is_monitored_and_opens_again(kind, tmp_path, at_steps):
    rows = SERIES if kind is TS2Vec else {"features": IMAGES}
    model = {MAE: VIT, TS2Vec: DILATED, SimCLR: CNN(None, (4,), 8)}[kind]
    data, steps = Dataset(rows | {"target": np.arange(16) % 2}), []

    def build(folder="cut", **more):
        return kind(tmp_path / folder, data, 8, model, epochs=3, **more)

    whole = build("whole")
    whole.run()
    at_steps |= {2: signal.SIGTERM, 5: Crash}
    assert_same_run(until_done(build)[0], whole)
    embedded = load_run(tmp_path / "whole").embed(rows)
    assert_close(embedded, whole.embed(rows))
    score = neighbours.score(embedded, data["train"]["target"])["neighbours/accuracy"]
    assert whole.history["neighbours/accuracy"].iloc[-1] == score
    assert ("views" in events(tmp_path / "whole").Tags()["tensors"]) == (kind is not TS2Vec)
    if kind is TS2Vec:
        algo = kind(None, data, 8, model)
        step, train = algo.get_step_fn(), algo.train_state
        for _ in range(3):
            steps.append((train := step(train, {k: a[:8] for k, a in rows.items()})[0]).params)
        assert_close(train.algo_state["mean"], jax.tree.map(lambda *w: sum(w) / 3, *steps))
    else:  # the labels are only watched
        blind = kind(None, Dataset(rows), 8, model, epochs=3)
        assert_same(blind.run()[0], whole.params)


@pytest.mark.slow
def test_ts2vec_trains_another_encoder_of_steps():
    algo = TS2Vec(None, Dataset(SERIES), 8, S5(None, width=4, depth=1), epochs=2)
    algo.run()
    assert np.isfinite(algo.history["train/loss"]).all() and not algo.skipped_steps
