"""The real data sets and writers of PyTorch, Hugging Face, Grain, tensorboardX and CLU."""

import importlib.util
import io
import logging
import signal
import sys
import types

import flax.linen as nn
import numpy as np
import pytest
from PIL import Image
from slot_support import PLAIN, random_params, tiny
from support import assert_same, assert_same_run, curves, events, make, until_done

from trainalgo.algos import Aux, PretextTrainingAlgo, SlotAttentionTraining, SupervisedTraining
from trainalgo.algos.slots.tensorboard_pictures import write_pictures
from trainalgo.data import DataError, Dataset, lazy_rows
from trainalgo.data.loaders import streams
from trainalgo.models import MLP

pytestmark = pytest.mark.slow

X = np.random.default_rng(0).normal(size=(70, 4)).astype(np.float32)
Y = X @ np.float32([1, -2, 0.5, 0])
ROWS = [{"x": x, "y": y} for x, y in zip(X, Y, strict=True)]


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    monkeypatch.setattr(streams, "SAMPLE_ROWS", 20)
    monkeypatch.setattr(lazy_rows, "MOST_BYTES_IN_MEMORY", 100)


def torch_loader(noise=0.0, **options):
    import torch
    from torch.utils.data import DataLoader, TensorDataset, default_collate

    def collate(examples):
        x, y = default_collate(examples)
        return [x + noise * torch.randn(x.shape), y] if noise else [x, y]

    rows = TensorDataset(torch.tensor(X), torch.tensor(Y))
    return DataLoader(rows, 10, shuffle=True, collate_fn=collate, **options)


def hugging_face():
    import datasets

    return datasets.Dataset.from_dict({"x": X, "y": Y})


def grain_rows():
    import grain

    return grain.MapDataset.source(ROWS)


def grain_loader():
    import grain

    sampler = grain.samplers.IndexSampler(len(ROWS), shuffle=True, num_epochs=1, seed=1)
    return grain.DataLoader(
        data_source=ROWS, sampler=sampler, operations=[grain.transforms.Batch(10)]
    )


class ByEpoch:
    """A sampler of batches, as those that group by length are."""

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(np.random.default_rng(self.epoch).permutation(70).reshape(7, 10).tolist())


class ByGlobalGenerator:
    def __iter__(self):
        return iter(np.random.permutation(70).reshape(7, 10).tolist())


def loader_of(rows=ROWS, **options):
    from torch.utils.data import DataLoader

    return DataLoader(rows, **options)


def shuffled_iterable():
    return hugging_face().to_iterable_dataset().shuffle(seed=1)


STREAMS = {
    "torch": torch_loader,
    "torch unbatched": lambda: loader_of(batch_size=None, shuffle=True),
    "torch set_epoch": lambda: loader_of(batch_sampler=ByEpoch()),
    "torch global generator": lambda: loader_of(batch_sampler=ByGlobalGenerator()),
    "torch over hf": lambda: loader_of(shuffled_iterable().with_format("torch"), batch_size=10),
    "hf iterable": shuffled_iterable,
    "hf transform": lambda: hugging_face().with_transform(dict),
    "grain batched": lambda: grain_rows().shuffle(1).batch(10),
    "grain filtered": lambda: grain_rows().shuffle(1).filter(bool),
    "grain augmented": lambda: grain_rows().random_map(lambda row, rng: row, seed=1),
    "grain iter": lambda: grain_rows().shuffle(1).to_iter_dataset().batch(10),
    "grain loader": grain_loader,
}


def assert_resumes_exactly(source, logdir, at_steps, stops=(6,), **options):
    whole = make(data=source(), **options)
    whole.run()
    at_steps |= dict.fromkeys(stops, signal.SIGTERM)
    resumed, stopped = until_done(lambda: make(logdir=logdir, data=source(), **options))
    assert stopped == list(stops)
    assert_same_run(whole, resumed)
    return whole


@pytest.mark.parametrize("name", STREAMS)
def test_streams_reshuffle_give_every_row_and_resume_exactly(name, tmp_path, at_steps):
    source = STREAMS[name]
    algo = assert_resumes_exactly(lambda: {"train": source(), "dev": source()}, tmp_path, at_steps)
    assert algo.step == 10
    rows = [np.column_stack([b["features"], b["target"]]) for b in algo.batches("validation")]
    assert sorted(np.concatenate(rows).tolist()) == sorted(np.column_stack([X, Y]).tolist())
    first, second = (next(algo.batches())["target"].tolist() for _ in range(2))
    assert first != second


def test_an_endless_grain_pipeline_needs_steps_per_epoch(tmp_path, at_steps):
    def source():
        noisy = grain_rows().random_map(lambda row, rng: row | {"y": rng.normal()}, seed=2)
        return noisy.shuffle(1).repeat()

    with pytest.raises(DataError, match=r"is endless.*steps_per_epoch"):
        make(data=source()).run()
    assert_resumes_exactly(source, tmp_path, at_steps, steps_per_epoch=5)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_random_transforms_resume_exactly_with_and_without_workers(tmp_path, at_steps):
    options = {"num_workers": 1, "persistent_workers": True}
    assert_resumes_exactly(lambda: torch_loader(0.1, **options), tmp_path / "workers", at_steps)
    assert_resumes_exactly(lambda: torch_loader(0.1), tmp_path / "main", at_steps)
    noisy = Dataset(torch_loader(0.1), torch_loader(0.1))
    assert not np.isin(
        noisy["train"].sample["features"], noisy["validation"].sample["features"]
    ).any()


def test_a_loaders_order_follows_the_seed_and_leaves_torch_alone():
    import torch

    loader, before = torch_loader(0.1), torch.get_rng_state()
    a, b, c = (next(make(data=loader, seed=s).batches())["target"].tolist() for s in (1, 1, 2))
    assert a == b != c
    assert torch.equal(before, torch.get_rng_state()) and loader.sampler.generator is None
    with pytest.raises(DataError, match="pass a DataLoader"):
        Dataset(loader.dataset)
    with pytest.raises(DataError, match="list of tensors"):  # collating lists transposes them
        Dataset(torch.utils.data.DataLoader(hugging_face(), 4))


@pytest.mark.parametrize("source", [hugging_face, grain_rows])
def test_rows_read_by_number_give_the_run_of_their_arrays(source, tmp_path, at_steps):
    assert isinstance(Dataset(source())["train"]["features"], lazy_rows.LazyRows)
    algo = assert_resumes_exactly(lambda: {"train": source(), "val": source()}, tmp_path, at_steps)
    arrays = make(data=Dataset((X, Y), (X, Y)))
    arrays.run()
    assert_same_run(algo, arrays)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_dataset_dict_of_pictures_with_class_names(streamed):
    import datasets

    pixels = np.random.default_rng(0).integers(256, size=(16, 3, 2), dtype=np.uint8)
    labels = [0, 1] * 8
    kinds = {"image": datasets.Image(), "label": datasets.ClassLabel(names=["dog", "cat"])}
    rows = datasets.Dataset.from_dict(
        {"image": list(map(Image.fromarray, pixels)), "label": labels, "path": ["a"] * 16},
        features=datasets.Features(kinds | {"path": datasets.Value("string")}),
    )
    splits = datasets.DatasetDict(train=rows, test=rows)
    if streamed:
        splits = datasets.IterableDatasetDict({n: rows.to_iterable_dataset() for n in splits})
    algo = SupervisedTraining(None, splits, 16, MLP(2, ()), epochs=1)
    algo.run()
    (batch,) = algo.batches("test")
    assert_same(
        batch, {"features": pixels[..., None] / np.float32(255), "target": np.array(labels)}
    )
    assert set(algo.predict(batch["features"], as_labels=True)) <= {"dog", "cat"}


@pytest.mark.parametrize("streamed", [False, True])
def test_the_label_minus_one_marks_unlabelled_rows(streamed):
    import datasets

    def split(*labels):
        rows = datasets.Dataset.from_dict({"x": X[: len(labels)], "label": labels})
        rows = rows.cast_column("label", datasets.ClassLabel(names=["no", "yes"]))
        return rows.to_iterable_dataset() if streamed else rows

    data = Dataset(split(0, -1, 1), split(1, 0), split(-1, -1), unsupervised=split(-1))
    assert "test" not in data and data.rows("unlabelled_test") == 2
    assert list(data["unlabelled_test"]) == list(data["unsupervised"]) == ["features"]
    assert_same(data["train"]["features"][:3], X[[0, 2]])
    assert data["train"]["target"][:3].tolist() == [0, 1] and data.classes == ("no", "yes")


@pytest.mark.parametrize("streamed", [False, True])
def test_class_labels_are_matched_by_name(streamed):
    import datasets

    def split(*labels):
        rows = datasets.Dataset.from_dict({"x": X[: len(labels)], "label": labels})
        rows = rows.class_encode_column("label")  # which numbers the names that occur
        return rows.to_iterable_dataset() if streamed else rows

    for classes, names in ((None, "abc"), ("cab", "abc"), ("xyz", "xyz")):
        data = Dataset(split(*"abc"), split(*"cb"), classes=classes and list(classes))
        found = [data.classes[label] for name in data for label in data[name]["target"][:3]]
        assert found == [*names, names[2], names[1]]
    with pytest.raises(DataError, match="'validation' has the classes 'd'"):
        Dataset(split(*"abc"), split(*"ad"))


def test_hugging_face_keeps_nested_columns_and_time_stamps():
    import datasets

    stamps = 1.7e9 + np.arange(70.0)
    nested = [{"w": float(y), "points": [{"at": 1}, {"at": 2}]} for y in Y]
    split = Dataset(datasets.Dataset.from_dict({"x": X, "meta": nested, "time": stamps}))["train"]
    assert split["time"].tolist() == stamps.tolist() and split["meta.w"].tolist() == Y.tolist()
    assert split["meta.points.at"].tolist() == [[1, 2]] * 70


def test_a_bad_value_among_lazy_rows_is_found_when_it_is_read():
    bad = hugging_face().map(lambda row, i: {"x": [np.nan] * 4} if i == 50 else row, True)
    with pytest.raises(DataError, match=r"Among the rows 48 to 63.*nan in row 2"):
        list(make(data=Dataset(hugging_face(), bad)).batches("validation"))


@pytest.fixture(scope="module")
def slots():
    video = np.random.default_rng(0).random((2, 2, 12, 12, 3), np.float32)
    model = tiny(initial="gaussian", slots=2, **PLAIN)
    params = random_params(model, video)
    return SlotAttentionTraining(None, lambda: [video], 2, model, params=params, state={})


def picture(logdir, tag):
    return Image.open(io.BytesIO(events(logdir).Tensors(tag)[-1].tensor_proto.string_val[2]))


class Shrink(PretextTrainingAlgo):
    def _loss(self, params, state, batch, ctx):
        out, state = self.apply(params, state, ctx, batch["features"])
        return (out**2).mean(), Aux(state)


@pytest.mark.parametrize("library", ["tensorboardX", "torch.utils.tensorboard"])
def test_summary_writers_get_everything(library, tmp_path, slots):
    with importlib.import_module(library).SummaryWriter(str(tmp_path)) as writer:
        algo = Shrink(None, torch_loader(), 16, nn.Dense(8), epochs=1, writer=writer)
        algo.run()
        slots.writer = writer
        write_pictures(slots, "train", 1)
    reader = events(tmp_path)
    (loss,), (text,) = reader.Tensors("train/loss"), reader.Tensors("parameters/text_summary")
    assert (loss.step, loss.tensor_proto.float_val) == (
        5,
        [np.float32(algo.history["train/loss"][0])],
    )
    assert b"trainable" in text.tensor_proto.string_val[0]
    assert b"Shrink" in reader.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    assert np.loadtxt(tmp_path / "00005/embedding/tensors.tsv").shape == (20, 8)
    assert picture(tmp_path, "train_overview/0").width == 24
    assert picture(tmp_path, "train_animation").n_frames == 2


@pytest.fixture
def clu(monkeypatch):
    """`clu.metric_writers`. Its `__init__` imports TensorFlow, which these writers do not use."""
    package = types.ModuleType("clu.metric_writers")
    package.__path__ = importlib.util.find_spec("clu.metric_writers").submodule_search_locations
    monkeypatch.setitem(sys.modules, package.__name__, package)
    return lambda name: importlib.import_module(f"clu.metric_writers.{name}")


def test_clus_writers_get_what_they_implement(clu, tmp_path, caplog, slots):
    files = clu("torch_tensorboard_writer").TorchTensorboardWriter(str(tmp_path))  # refuses text
    writer = clu("async_writer").AsyncMultiWriter([clu("logging_writer").LoggingWriter(), files])
    with caplog.at_level(logging.INFO, "absl"):
        algo = make(model=nn.Dense(1), writer=writer)
        algo.run()
        slots.writer = writer
        write_pictures(slots, "train", 1)
        writer.close()
    assert "trainable" in caplog.text and "'batch_size': 16" in caplog.text
    logged = events(tmp_path).Tensors("validation/loss")
    assert [e.tensor_proto.float_val[0] for e in logged] == pytest.approx(
        algo.history["validation/loss"].tolist()
    )
    assert picture(tmp_path, "train_overview/0").width == 24


def test_the_default_writer_has_clus_methods(tmp_path):
    writer, image = make(logdir=tmp_path).writer, np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    writer.write_images(1, {"one": image, "two": np.stack([image, image])})
    writer.write_histograms(1, {"spread": Y}, {"spread": 5})
    writer.write_texts(1, {"note": "hello"})
    writer.write_hparams({"depth": 3})
    assert_same(np.asarray(picture(tmp_path, "one")), image)
    assert picture(tmp_path, "two").width == 4
    found = curves(tmp_path)
    assert found["note/text_summary"] == [(1, b"hello")] and "spread" in found
    assert (
        b"depth" in events(tmp_path).PluginTagToContent("hparams")["_hparams_/session_start_info"]
    )
