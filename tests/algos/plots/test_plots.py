"""Cards and figures, checked against the history, scikit-learn and the slots' own masks."""

import io
import sys
from html.parser import HTMLParser

import flax.linen as nn
import jax
import numpy as np
import pytest
from sklearn.metrics import confusion_matrix
from slot_support import tiny
from support import Crash, NNXNet, Regression, make

from trainalgo.algos import (
    ConfigError,
    EarlyStopping,
    SlotAttentionTraining,
    SupervisedTraining,
    load_run,
    plot_confusion,
    plot_embeddings,
    plot_slots,
    segment_videos,
)
from trainalgo.algos.slots.drawing import palette
from trainalgo.data import DataError, Dataset, VideoOptions, load_videos
from trainalgo.models import MLP

# Each would be markup, a broken formula or a hidden legend entry.
LABELS = ("$5^^ to $_", "<img src=x>", "_other")


class Card(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.text, self.tags = "", set()
        self.feed(source._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def draw(figure):
    figure.savefig(io.BytesIO(), format="png", dpi=20)


def texts(artists):
    return [artist.get_text() for artist in artists]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    random = np.random.default_rng(0)
    y = random.integers(3, size=96)
    x, names = np.eye(4)[y] + random.normal(size=(96, 4)), np.array(LABELS)[y]
    data = Dataset((x[:64], names[:64]), (x[64:], names[64:]))
    logdir = tmp_path_factory.mktemp("run") / "<b>&amp;"
    options = {"learning_rate": 0.5, "epochs": 5, "early_stopping": EarlyStopping()}
    algo = SupervisedTraining(logdir, data, 32, MLP(3, hidden=()), **options)
    algo.run()
    return algo


def test_the_card_follows_a_run():
    seen = []

    def look(algo, row):
        seen.append(repr(algo))
        if len(seen) == 2:
            raise Crash

    algo = make(epochs=3, callbacks=look)
    assert repr(algo) == "<Regression: Dense, 5 parameters; not started, epoch 0 of 3, step 0>"
    with pytest.raises(Crash):
        algo.run()
    assert "training, epoch 1 of 3, step 4" in seen[0]
    assert "unfinished, epoch 1 of 3, step 8" in repr(algo)
    algo.run()
    card, best = Card(algo).text, algo.history["validation/loss"].min()
    for text in ("finished", "Dense(features=1)", "train 64, validation 21", f"{best:.4g} at"):
        assert text in card
    assert "kept" not in card and "width:100%" in algo._repr_html_()
    algo.steps = 48
    assert "unfinished, epoch 3, step 12 of 48" in repr(algo) and "width:25%" in algo._repr_html_()
    algo.stop()
    assert "stopped early" in repr(algo)


def test_a_loop_by_hand_counts_its_updates():
    algo = make()
    for _ in range(3):
        algo.update_model(algo.params, algo.params, algo.optimizer_state)
    assert "trained by hand, 3 updates" in repr(algo)


def test_a_card_names_the_kept_epoch_and_keeps_text_as_text(classifier):
    loss = classifier.history["validation/loss"]
    best = f"validation/loss {loss.min():.4g} at epoch {loss.idxmin() + 1}, whose weights are kept"
    for card in (Card(classifier), Card(load_run(classifier.logdir))):
        assert best in card.text and "MLP(outputs=3, hidden=())" in card.text
        assert "Parameters 15" in card.text and str(classifier.logdir) in card.text
        assert card.tags == {"div", "span", "b"}
    assert ", ".join(LABELS) in card.text


def test_showing_neither_traces_nor_raises(caplog):
    class Odd(Regression):
        def _loss(self, *args):
            raise AssertionError("traced")

    algo = make(Odd, model=NNXNet())
    algo.dataset = object()
    with jax.log_compiles(), jax.transfer_guard("disallow"):
        assert "NNXNet" in Card(algo).text and "NNXNet, 57 parameters" in repr(algo)
    assert not caplog.records
    unbuilt = object.__new__(Odd)
    assert repr(unbuilt) == "<Odd>" and unbuilt._repr_html_() is None


def test_curves_are_the_history(classifier):
    history = classifier.history
    for source in (classifier, load_run(classifier.logdir)):
        figure = source.plot()
        titles = [panel.get_title() for panel in figure.axes]
        assert titles[:2] == ["loss", "accuracy"] and len(titles) == 4
        train, validation, kept = figure.axes[0].lines
        np.testing.assert_array_equal(train.get_xydata(), history[["epoch", "train/loss"]])
        np.testing.assert_array_equal(validation.get_ydata(), history["validation/loss"])
        assert kept.get_xdata()[0] == classifier.best_epoch
    assert texts(figure.legends[0].texts) == ["train", "validation", "kept epoch"]
    assert figure.canvas.manager is None  # pyplot does not hold it
    (panel,) = classifier.plot("train/accuracy").axes
    assert len(panel.lines) == 2


def test_curves_take_whatever_callbacks_add():
    def add(algo, row):
        row |= {"note": "text", "vector": np.ones(2), f"_own/{LABELS[0]}": np.float32(row["step"])}
        row |= {"rare": 2.0} if row["epoch"] == 2 else {"lost": np.inf}

    algo = make(epochs=3, callbacks=add)
    with pytest.raises(ConfigError, match=r"no curves yet.*fit\(\)"):
        algo.plot()
    algo.run()
    figure = algo.plot(LABELS[0], "rare", "lost")
    draw(figure)
    found = [panel.lines[0].get_xydata().tolist() for panel in figure.axes]
    assert found == [[[1, 4], [2, 8], [3, 12]], [[2, 2]], []]
    assert texts(figure.legends[0].texts) == ["_own"] and LABELS[0] in Card(algo).text
    with pytest.raises(ConfigError, match="Did you mean 'rare'"):
        algo.plot("rarer")


def test_a_missing_matplotlib_names_the_extra(classifier, monkeypatch):
    monkeypatch.delitem(sys.modules, "trainalgo.algos.display.notebook_figure", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ConfigError, match="'plot' extra"):
        classifier.plot()


def written(figure):
    return {text.get_position()[::-1]: text.get_text() for text in figure.axes[0].texts}


def test_the_confusion_matrix_is_scikit_learns(classifier):
    x, y = (classifier.dataset["validation"][name] for name in ("features", "target"))
    counts = confusion_matrix(y, classifier.predict(x))
    assert (counts != counts.T).any()
    shares = counts / counts.sum(1, keepdims=True)
    by_name = plot_confusion(load_run(classifier.logdir), (x, np.array(LABELS)[y]))
    for figure in (plot_confusion(classifier), by_name):
        assert written(figure) == {at: str(n) for at, n in np.ndenumerate(counts) if n}
        np.testing.assert_allclose(figure.axes[0].images[0].get_array() ** 2, shares)
        assert texts(figure.axes[0].get_yticklabels()) == list(LABELS)
    draw(figure)
    figure = plot_confusion(classifier, (x, np.eye(3)[y]), normalize=True)
    assert written(figure) == {at: f"{n:.0%}" for at, n in np.ndenumerate(shares) if n}


def test_of_many_classes_the_most_confused_are_drawn():
    y = np.arange(40)
    x = np.eye(40, dtype=np.float32)[np.where(y == 39, 35, y)]
    model, params = nn.Dense(40, use_bias=False), {"kernel": np.eye(40, dtype=np.float32)}
    figure = plot_confusion(SupervisedTraining(None, Dataset((x, y)), 40, model, params=params))
    assert texts(figure.axes[0].get_xticklabels())[-3:] == ["27", "35", "39"]
    assert written(figure)[29, 28] == "1" and (29, 29) not in written(figure)
    assert figure.axes[0].get_title().startswith("97.5% of 40 rows")


def test_embeddings_keep_their_geometry_and_labels():
    y = np.arange(30) % 3
    plane = np.random.default_rng(0).normal(size=(30, 2)) + 50 * np.eye(3, 2)[y]
    x = np.pad(plane, [(0, 0), (2, 1)])

    def distances(points):
        return np.linalg.norm(points[:, None] - points, axis=-1)

    found = {}
    for method in ("pca", "tsne"):
        figure = plot_embeddings(np.asarray, (x, np.array(LABELS)[y]), method=method)
        found[method] = np.concatenate([c.get_offsets().data for c in figure.axes[0].collections])
        assert texts(figure.legends[0].texts) == list(LABELS)
    draw(figure)
    by_class = np.argsort(y, kind="stable")
    np.testing.assert_allclose(distances(found["pca"]), distances(plane[by_class]), atol=1e-4)
    assert (distances(found["tsne"]).argsort(-1)[:, 1] // 10 == y[by_class]).all()

    measured = plot_embeddings(np.asarray, (plane, plane[:, 0]))
    np.testing.assert_allclose(measured.axes[0].collections[0].get_array(), plane[:, 0])
    many = plot_embeddings(np.asarray, (plane, np.arange(30) % 12))
    assert texts(many.legends[0].texts)[-2:] == ["9", "2 others"]
    assert "are equal" in plot_embeddings(np.ones_like, x).axes[0].get_title()


@pytest.mark.slow
def test_slots_are_drawn_with_their_own_masks():
    data = load_videos("sprites", options=VideoOptions(clips=2, image_size=12, frames=8))
    algo = SlotAttentionTraining(None, data, 2, tiny())
    clips = data["test"]
    masks = segment_videos(algo, clips["features"], clips["boxes"][:, 0])
    figure = plot_slots(algo, "test", frames=3)
    draw(figure)
    labels = texts(figure.axes[0].get_yticklabels())
    assert labels[-5:] == [f"slot {slot}" for slot in range(5)] and len(figure.axes) == 2
    tiles = figure.axes[1].images[0].get_array().reshape(len(labels), 13, 3, 13, 3)
    strips = dict(zip(labels, tiles.swapaxes(1, 2)[:, :, :12, :12], strict=True))
    times = [0, 4, 7]  # the last lies in a second slice
    np.testing.assert_array_equal(strips["frames"], clips["features"][1, times])
    np.testing.assert_array_equal(strips["predicted masks"], palette(5)[masks[1, times]])
    with pytest.raises(ConfigError, match="no 'boxes'"):
        plot_slots(algo, clips["features"])


def test_what_cannot_be_plotted_is_explained(classifier):
    x, run = classifier.dataset["validation"]["features"], load_run(classifier.logdir)
    cases = {
        "needs a SupervisedTraining": lambda: plot_confusion(make()),
        "Regression has no": lambda: plot_confusion(make(SupervisedTraining)),
        "Pass the rows too": lambda: plot_confusion(run),
        "Pass one split": lambda: plot_confusion(run, classifier.dataset),
        "no 'target'": lambda: plot_confusion(run, x),
        "no split 'test'": lambda: plot_confusion(classifier, "test"),
        "cannot be plotted.*unseen": lambda: plot_confusion(run, (x, ["unseen"] * len(x))),
        "not a pretext run": lambda: plot_embeddings(run, x),
        "or a function": lambda: plot_embeddings(classifier),
        "not all finite": lambda: plot_embeddings(lambda x: x * np.nan, x),
        "one array": lambda: plot_embeddings(lambda x: (x, x), x),
        "needs a SlotAttentionTraining": lambda: plot_slots(classifier),
    }
    for message, call in cases.items():
        with pytest.raises((ConfigError, DataError), match=message):
            call()


def test_the_card_counts_the_rows_of_a_dict_of_splits():
    x, y = np.ones((40, 4), "f"), np.ones(40, "f")
    algo = make(data={"train": (x[:32], y[:32]), "validation": (x[32:], y[32:])})
    assert "train 32, validation 8" in algo._repr_html_()
