"""Functions, iterables and objects with get_train_ds as data. They need no other library."""

import functools
import itertools
import multiprocessing
import signal
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from support import assert_close, assert_same, assert_same_run, curves, make, until_done

from trainalgo.algos import (
    SCARF,
    ConfigError,
    Execution,
    FineTuning,
    PretextTrainingAlgo,
    RunDirectoryError,
    RunPaused,
    SupervisedTraining,
    pretrain_and_compare,
)
from trainalgo.algos.engine.devices import stream_feeds
from trainalgo.data import DataError, Dataset
from trainalgo.data.loaders import streams
from trainalgo.models import MLP

X = np.random.default_rng(0).normal(size=(70, 4)).astype(np.float32)
Y = X @ np.float32([1, -2, 0.5, 0])
LABELS = (Y > 0).astype(np.int64)


def in_batches(*arrays, size=10):
    return (tuple(a[i : i + size] for a in arrays) for i in range(0, len(arrays[0]), size))


def order(epoch):
    return np.random.default_rng(epoch).permutation(len(X))


def shuffled(epoch):
    return in_batches(X[order(epoch)], Y[order(epoch)])


def endless():
    return itertools.chain.from_iterable(map(shuffled, itertools.count()))


@pytest.fixture(autouse=True)
def small_sample(monkeypatch):
    """As for a large source, of which the sample is only the start."""
    monkeypatch.setattr(streams, "SAMPLE_ROWS", 20)


def descend(start, batches):
    """Plain gradient descent on the squared error, in NumPy."""
    w, b = np.array(start["kernel"][:, 0]), np.array(start["bias"])
    for rows in batches:
        error = X[rows] @ w + b - Y[rows]
        w, b = w - 0.2 * X[rows].T @ error / len(rows), b - 0.2 * error.mean()
    return {"kernel": w[:, None], "bias": b}


SGD = {"optimizer": "sgd", "learning_rate": 0.1}


@pytest.mark.parametrize("execution", [Execution(), Execution(debug=True)])
def test_each_pass_is_regrouped_in_its_own_order_and_evaluation_takes_every_row(execution):
    algo = make(data={"train": shuffled, "val": shuffled}, execution=execution, **SGD)
    row_of = {y: row for row, y in enumerate(Y.tolist())}
    first, second = (
        [row_of[y] for b in algo.batches() for y in b["target"].tolist()] for _ in "ab"
    )
    for epoch, rows in enumerate([first, second]):
        assert rows[:70] == order(epoch).tolist() and len(set(rows[64:])) == 16
    expected = descend(algo.params, np.reshape(first + second, (10, 16)))
    algo.run()
    assert_close(algo.params, expected)
    error = X @ expected["kernel"][:, 0] + expected["bias"] - Y
    assert algo.history["validation/mae"][1] == pytest.approx(abs(error).mean(), rel=1e-4)
    assert [len(batch["target"]) for batch in algo.batches("validation")] == [16] * 4 + [6]


@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": 2}])
def test_the_last_rows_of_an_unshuffled_source_are_learnt(options):
    labels = np.arange(63) >= 32
    x = np.eye(2, dtype=np.float32)[labels.astype(int)]
    data = Dataset(lambda: in_batches(x, labels))
    algo = SupervisedTraining(None, data, 32, nn.Dense(2), learning_rate=0.3, epochs=10, **options)
    algo.run()
    assert algo.step == 20 and (algo.predict_proba(x).argmax(1) == labels).all()


def test_an_endless_source_goes_on_across_epochs_windows_and_batch_sizes(monkeypatch):
    monkeypatch.setattr(stream_feeds, "WINDOW_SECONDS", 0)
    algo = make(data=endless, steps_per_epoch=3, **SGD)
    rows = np.concatenate([order(0), order(1)])
    expected = descend(algo.params, [*rows[:96].reshape(6, 16), *rows[96:120].reshape(3, 8)])
    algo.run()
    algo.batch_size, algo.epochs = 8, 3
    algo.run()
    assert_close(algo.params, expected)


def test_an_endless_source_cannot_be_counted_or_evaluated(monkeypatch):
    monkeypatch.setattr(streams, "MOST_BATCHES", 50)
    with pytest.raises(DataError, match=r"not ended after 50 batches.*steps_per_epoch"):
        make(data=endless).run()
    with pytest.raises(DataError, match="cannot be evaluated"):
        make(data=Dataset(shuffled, endless)).evaluate()


class TfStyle:
    def __init__(self, repeats=False):
        self.repeats = repeats

    def cardinality(self):
        return -1 if self.repeats else -2

    def as_numpy_iterator(self):
        names = np.where(LABELS, b"yes", b"no").astype(object)
        for x, name in in_batches(X, names):
            yield {"image": x, "label": name, "file_name": name}

    def __iter__(self):
        raise AssertionError("this would yield TensorFlow's tensors")


def test_a_tf_data_style_object_with_text_labels():
    data = Dataset(TfStyle(), TfStyle())
    assert data.classes == ("no", "yes") and "file_name" in data.notes[0]
    assert "train=streamed" in repr(data) and data.rows("train") == 70
    algo = SupervisedTraining(None, data, 16, nn.Dense(2), class_weights="balanced", epochs=1)
    algo.run()
    arrays = Dataset((X, LABELS), (X, LABELS))
    twin = SupervisedTraining(
        None, arrays, 16, nn.Dense(2), class_weights="balanced", params=algo.params
    )
    assert_same(algo.evaluate(), twin.evaluate())
    with pytest.raises(DataError, match=r"is endless.*classes="):
        Dataset(TfStyle(repeats=True))


@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": 3}])
def test_a_resume_is_exact_if_the_passes_can_be_repeated(tmp_path, at_steps, options):
    data = {"train": shuffled, "validation": shuffled}
    whole = make(data=data, epochs=3, **options)
    whole.run()
    at_steps |= dict.fromkeys([4, 7], signal.SIGTERM)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        resumed, stops = until_done(lambda: make(logdir=tmp_path, data=data, epochs=3, **options))
    assert stops == [4, 7]
    assert_same_run(whole, resumed)
    with pytest.raises(RunDirectoryError, match="data 'train' is different"):
        other = data | {"train": lambda: in_batches(X, -Y)}
        make(logdir=tmp_path, data=other, epochs=4, **options).run()


def test_a_random_source_resumes_between_passes_and_inside_one(tmp_path, at_steps):
    calls = itertools.count()

    def source():
        return shuffled(next(calls))

    make(logdir=tmp_path, data=source, epochs=1).run()
    at_steps[7] = signal.SIGTERM
    with pytest.raises(RunPaused):
        make(logdir=tmp_path, data=source).run()
    resumed = make(logdir=tmp_path, data=source, epochs=3)
    with pytest.warns(RuntimeWarning, match="from step 7 the rest of its pass is drawn afresh"):
        resumed.run()
    assert resumed.history["step"].tolist() == [5, 10, 15]


def test_every_row_that_an_endless_stream_gave_is_recorded(tmp_path, at_steps, monkeypatch):
    def source(changed=-1):
        for start in itertools.count(0, 10):
            rows = np.arange(start, start + 10)
            yield X[rows % 70], Y[rows % 70] + (rows == changed)

    def trained(logdir):
        algo, _ = until_done(lambda: make(logdir=logdir, data=source, steps_per_epoch=3))
        algo.batch_size, algo.epochs = 7, 3
        algo.run()
        return algo._engine.run.feed().position(algo.step)

    saved = trained(None)
    monkeypatch.setattr(stream_feeds, "WINDOW_SECONDS", 0)
    at_steps[4] = signal.SIGTERM
    assert trained(tmp_path) == saved
    last = 6 * 16 + 3 * 7 - 1
    for changed, same in {30: False, 95: False, last: False, last + 1: True}.items():
        other = make(data=functools.partial(source, changed), steps_per_epoch=3)
        assert stream_feeds.gives_seen_rows(other.fed_split("train"), other.seed, saved) is same


def test_a_resume_on_other_rows_of_a_later_pass_is_refused(tmp_path):
    data = [Y, Y]

    def source(epoch):
        return in_batches(X, data[epoch > 0])

    make(logdir=tmp_path, data=source, epochs=1).run()
    data[1] = -Y
    with pytest.raises(RunDirectoryError):
        make(logdir=tmp_path, data=source).run()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_that_the_source_forks_exits_cleanly():
    statuses = []

    def source(epoch):
        if epoch == 1:  # on the thread that reads ahead
            worker = multiprocessing.get_context("fork").Process()
            worker.start()
            worker.join()
            statuses.append(worker.exitcode)
        return shuffled(epoch)

    make(data=source).run()
    assert statuses == [0]


@pytest.mark.parametrize("later", [48, 112])
def test_a_pass_of_another_length_needs_steps_per_epoch(later):
    def source(epoch):
        rows = np.arange(later if epoch else 70) % 70
        return in_batches(X[rows], Y[rows])

    with pytest.raises(DataError, match=r"Pass 1 .* than the 5 batches.*steps_per_epoch=5"):
        make(data=source).run()
    algo = make(data=source, steps_per_epoch=5)
    algo.run()
    assert algo.step == 10


def test_passes_of_slightly_different_lengths_follow_on_without_loss():
    passes = [np.arange(rows) % 70 for rows in (80, 96, 64)]
    algo = make(
        data=lambda epoch: in_batches(X[passes[epoch % 3]], Y[passes[epoch % 3]]), epochs=3, **SGD
    )
    expected = descend(algo.params, np.concatenate(passes).reshape(15, 16))
    algo.run()
    assert_close(algo.params, expected)


def test_an_exhausted_generator_is_an_error():
    with pytest.raises(DataError, match="generator, which is exhausted after one pass"):
        Dataset(shuffled(0))
    once = shuffled(0)
    with pytest.raises(DataError, match="same iterator again"):
        make(data=lambda: once).run()
    shared = endless()
    with pytest.raises(DataError, match="goes on with the iterator 'shared'"):
        Dataset(lambda: itertools.islice(shared, 7))
    algo = make(data=lambda epoch: iter(()) if epoch else shuffled(0))
    with pytest.raises(DataError, match="yielded no rows"):
        algo.run()
    assert algo.epoch == 1


def test_an_exception_in_the_source_is_raised_and_the_run_can_go_on():
    broken = True

    def source(epoch):
        for number, batch in enumerate(shuffled(epoch)):
            if broken and (epoch, number) == (1, 5):
                raise OSError("unreadable")
            yield batch

    algo, whole = make(data=source), make(data=shuffled)
    with pytest.raises(OSError, match="unreadable") as caught:
        algo.run()
    assert "split 'train'" in caught.value.__notes__[0]
    broken = False
    algo.run()
    whole.run()
    assert_same_run(algo, whole)


@pytest.mark.parametrize(
    ("late", "message"),
    [
        ((X[:16] * np.nan, LABELS[:16]), "In batch 7 of its pass, 'features'.* has nan"),
        ((X[:16, :3], LABELS[:16]), r"rows of shape \(4,\) and of \(3,\)"),
        ((X[:16], LABELS[:16] + 0.5), "starts as int64"),
        ((X[:16], LABELS[:16] + 2), "later part of the train split has the label"),
        ((X[:16], LABELS[:9]), "one number of rows"),
        ((X[:16],), "lacks 1"),
    ],
)
def test_rows_beyond_the_sample_are_checked(late, message):
    with pytest.raises(DataError, match=message):
        make(
            SupervisedTraining, model=nn.Dense(2), data=lambda: [*in_batches(X, LABELS), late]
        ).run()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Dataset(lambda: X), "must return an iterator"),
        (lambda: Dataset(lambda: in_batches(X, Y, Y)), "name them by position"),
        (lambda: Dataset([{"text": "a", "label": 0}]), "Tokenise"),
        (lambda: Dataset(TfStyle(), columns={"features": "imag"}), "Did you mean 'image'"),
        (lambda: Dataset(shuffled, columns=["image"]), "must map each key"),
        (lambda: Dataset(X, columns={"features": 0}), "are for loaders"),
        (lambda: Dataset({"train": shuffled}), "unpack it"),
        (lambda: Dataset(shuffled, (X[:, :2], Y)), "prepare every split the same way"),
        (lambda: np.mean(Dataset(shuffled)["train"]["target"]), "is streamed"),
        (lambda: make(data=shuffled, length_buckets=2).run(), "length_buckets regroups"),
        (lambda: pretrain_and_compare(None, Dataset(TfStyle())), "is streamed"),
    ],
)
def test_what_cannot_work_says_why(attempt, message):
    with pytest.raises((DataError, ConfigError), match=message):
        attempt()


class Getters:
    """Its passes end in a short batch, and it changes as it is read."""

    def __init__(self):
        self.passes = 0

    def _pass(self, rows):
        self.passes += 1
        return ({"features": x, "target": y} for x, y in in_batches(X[rows], LABELS[rows], size=16))

    def get_pretext_ds(self):
        return self._pass(slice(56))

    def get_pretext_validation_ds(self):
        return self._pass(slice(62, 70))

    def get_train_ds(self):
        return list(self._pass(slice(32)))

    def get_validation_ds(self):
        return None

    def get_test_epoch_iterator(self):
        return self._pass(slice(54, 70))

    def get_example_features(self):
        return X[:16]

    def get_num_classes(self):
        return 3


@pytest.mark.slow
def test_pretext_methods_take_the_pretext_splits_and_others_the_labelled_ones():
    traces = []

    class Counted(SCARF):
        def _loss(self, params, state, batch, ctx):
            traces.append(ctx.training)
            return super()._loss(params, state, batch, ctx)

    data = Getters()
    pretext = Counted(None, data, 16, MLP(None, (8,)), epochs=3, head_width=8)
    pretext.run()
    assert pretext.dataset is data and pretext.step == 3 * 4 and traces.count(True) == 1
    assert pretext.best_early_stop_loss == pretext.history["validation/loss"].min()
    tuned = FineTuning(None, data, 16, pretext, epochs=2)
    tuned.run()
    assert tuned.step == 2 * 2 and "validation/loss" not in tuned.history
    assert tuned.evaluate("test")["confusion_matrix"].sum(1).tolist() == [
        *np.bincount(LABELS[54:], minlength=3)
    ]


class TwoModes(nn.Module):
    training: bool

    @nn.compact
    def __call__(self, x, linear_over_features=False):
        hidden = nn.Dense(8, name="pretext_encoder")(x)
        hidden = nn.BatchNorm(not self.training, momentum=0.5, name="pretext_batch_norm")(hidden)
        hidden = nn.Dropout(0.1, deterministic=not self.training)(hidden)
        return {"pretext": {"reconstruction": nn.Dense(4, name="pretext_decoder")(hidden)}}


class OwnLoop(PretextTrainingAlgo):
    def _loss(self, params, state, features, training):
        variables = {"params": params, **state}
        if training:
            out, state = self.model.apply(
                variables, features, mutable=["batch_stats"], rngs=self.rngs
            )
        else:
            out = self.eval_model.apply(variables, features)
        loss = optax.l2_loss(out["pretext"]["reconstruction"], features).mean()
        return loss, {"state": state, "loss": loss}

    def run(self):
        params, state, optimizer_state = self.params, self.state, self.optimizer_state
        gradient_of, steps = self.get_grad_fn(), 0
        for _ in range(self.epochs):
            for example in self.dataset.get_pretext_ds():
                gradients, aux = gradient_of(params, state, jnp.array(example["features"]), True)
                params, optimizer_state = self.update_model(params, gradients, optimizer_state)
                state, steps = aux["state"], steps + 1
                self.update_rngs()
            (held_out,) = self.dataset.get_pretext_validation_ds()
            loss, _ = self.loss(params, state, held_out["features"], False)
            self.writer.write_scalars(steps, {"pretext_validation_loss": loss})
            if loss < self.best_early_stop_loss:
                self.best_early_stop_loss, self.patience_counter = loss, 0
                self.early_stop_params, self.early_stop_state = params, state
            else:
                self.patience_counter += 1
            if self.patience_counter >= self.patience:
                break
        return self.early_stop_params, self.early_stop_state


def test_a_subclass_with_its_own_loop_over_such_an_object(tmp_path):
    data, models = Getters(), (TwoModes(training=True), TwoModes(training=False))
    variables = jax.jit(models[1].init)(jax.random.key(0), data.get_example_features())
    weights = variables["params"], {"batch_stats": variables["batch_stats"]}
    algo = OwnLoop(tmp_path, data, 16, *models, 0.05, 200, *weights, None, 0.01, patience=2)
    params, state = algo.run()
    steps, losses = zip(*curves(tmp_path)["pretext_validation_loss"], strict=True)
    assert steps[:2] == (4, 8) and len(losses) == np.argmin(losses) + 3 < 200
    out = models[1].apply({"params": params, **state}, X[62:])["pretext"]["reconstruction"]
    assert ((out - X[62:]) ** 2).mean() / 2 == pytest.approx(min(losses), rel=1e-4)
    assert min(losses) < losses[0] / 2
    # Without weights, they are initialised from the object's first batch.
    assert_same(*jax.tree.map(np.shape, (OwnLoop(None, data, 16, *models).params, params)))


def test_dataframes_are_read_by_their_column_names():
    frame = pd.DataFrame(X, columns=list("abcd")).assign(y=Y)
    chunks = Dataset(
        lambda: (frame[start : start + 10] for start in range(0, 70, 10)),
        columns={"features": list("abcd"), "target": "y"},
    )
    assert_same(make(data=chunks).run(), make(data=Dataset(lambda: in_batches(X, Y))).run())


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([({"a": X}, {"a": Y})], "two parts named 'a'"),
        ([{"x": X}, {"x": X, "weight": Y}], "'weight' in later rows"),
        ([{"x": X[0], "age": None}, {"x": X[1], "age": 3}], "'age'.*has None"),
        ([{"x": X}, {"x": 1.7e9 + np.arange(280.0).reshape(70, 4)}], "'features'.*float32"),
        (
            [
                {
                    "x": X,
                    "start": 1.7e9 + 1e5 * Y.astype(float),
                    "end": 1.7e9 + 1e5 * Y.astype(float) + 30,
                }
            ],
            "difference of 30",
        ),
    ],
)
def test_no_numbers_are_lost_in_silence(batches, message):
    with pytest.raises(DataError, match=message):
        list(make(data=lambda: batches).batches())


def test_big_endian_arrays_train_and_predict_like_others():
    def trained(x, y):
        algo = SupervisedTraining(None, Dataset((x, y)), 16, MLP(2, ()), epochs=1)
        algo.run()
        return algo.predict_proba(x)

    assert_same(trained(X.astype(">f4"), LABELS.astype(">i2")), trained(X, LABELS))
