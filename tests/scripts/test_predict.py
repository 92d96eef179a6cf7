import csv
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn import metrics

from trainalgo.algos import load_run, predict_file
from trainalgo.data import load_dataset
from trainalgo.scripts import cli

RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame({"id": [f"c{i}" for i in range(200)], "size": RANDOM.normal(size=200)})
TABLE["kind"] = np.where(TABLE["size"] > 0, "=Big()", "-1")
TABLE["colour"] = RANDOM.choice([*"rgb"], 200)
QUICK = "--model-args hidden=8 --epochs 20 --learning-rate 0.05 --warmup-steps 0"


def run(command):
    cli.main(command.split())


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.to_csv("shop.csv", index=False)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    TABLE.to_csv(folder / "shop.csv", index=False)
    run(f"train-supervised --data {folder}/shop.csv --target kind --logdir {folder}/run {QUICK}")
    return folder / "run"


def test_rows_keep_their_order_and_their_text_stays_text(trained):
    Path("new.csv").write_text("colour;extra;ID;size\nr;x;@SUM(1);2,5\npink;y;007;-2\n;z;+3;3\n")
    run(f"predict --run {trained} --data new.csv")
    header, *rows = csv.reader(Path("predictions.csv").read_text().splitlines())
    assert header == ["ID", "prediction", "probability_-1", "probability_=Big()"]
    assert [r[:2] for r in rows] == [["'@SUM(1)", "'=Big()"], ["007", "-1"], ["+3", "'=Big()"]]
    frame = pd.DataFrame({"size": [2.5, -2, 3], "colour": ["r", "pink", None]})
    expected = load_run(trained).predict_proba(frame)
    np.testing.assert_allclose(np.array(rows)[:, 2:].astype(float), expected, rtol=1e-5)


@pytest.mark.slow
def test_a_file_without_a_header_may_leave_its_target_out():
    TABLE[["size", "colour"]].assign(twice=2 * TABLE["size"]).to_csv(
        "bare.csv", header=False, index=False
    )
    run(f"train-supervised --data bare.csv --target column_1 --logdir run {QUICK}")
    Path("new.csv").write_text("r,2.0\ng,-2.0\nb,1.0\n")
    run("predict --run run --data new.csv --out out/found.tsv")
    found = pd.read_csv("out/found.tsv", sep="\t")
    np.testing.assert_allclose(found["prediction"], [1, -1, 0.5], atol=0.25)
    scored = predict_file("run", "bare.csv")
    error = metrics.mean_absolute_error(TABLE["size"], scored["prediction"])
    assert scored.attrs["metrics"]["mae"] == pytest.approx(error, rel=1e-4)
    as_frame = predict_file("run", pd.read_csv("bare.csv", header=None))
    np.testing.assert_allclose(as_frame["prediction"], scored["prediction"], atol=1e-5)
    Path("new.csv").write_text("1,r,2.0,4\n2,g,-2.0,4\n")
    with pytest.raises(SystemExit, match="4 columns but the training file had 3"):
        run("predict --run run --data new.csv")


@pytest.mark.slow
def test_images_are_scaled_as_in_training():
    run("train-supervised --logdir run --model-args hidden=8 --epochs 1")
    run("predict --run run --data digits")
    data = load_dataset("digits")
    everything = np.concatenate([data[split]["features"] for split in data])
    found = pd.read_csv("predictions.csv")["probability_3"]
    expected = load_run("run").predict_proba(everything)[:, 3]
    np.testing.assert_allclose(np.sort(found), np.sort(expected), rtol=1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data lacking.csv", "lacks 1 column used in training: 'size'"),
        ("--data shop.csv --out shop.csv", "is the data itself"),
        ("--data lacking.csv --out shop.csv", "not an earlier output"),
        ("--data shop.csv --out found.xlsx", "must end in .csv"),
        ("--data shop.csv --out shop.csv/found.csv", "Cannot write"),
        ("--data shop.csv --embed", "not a pretext run"),
        ("--data shop.csv --threshold 1.5", "below 1"),
        ("--data shop.csv --positive big", "is not a class"),
        ("--data shop.csv --keep color", "Did you mean 'colour'"),
        ("--data shop.csv --out mine.csv", "not an earlier output"),
        ("--data bare.csv", "seems to have no header"),
        ("--data .", "trained on a table"),
        ("--data shoop.csv", "Did you mean 'shop.csv'"),
    ],
)
def test_mistakes_end_in_one_line(trained, flags, message):
    TABLE.drop(columns="size").to_csv("lacking.csv", index=False)
    TABLE.assign(prediction="mine").to_csv("mine.csv", index=False)
    TABLE.to_csv("bare.csv", index=False, header=False)
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        run(f"predict --run {trained} {flags}")
    assert pd.read_csv("shop.csv").shape == TABLE.shape


def test_a_folder_of_shards_is_predicted_as_one_file(trained):
    Path("shards/test").mkdir(parents=True)
    TABLE[:60].to_parquet("shards/a-2.parquet")
    TABLE[60:120].to_parquet("shards/a-10.parquet")
    TABLE[120:].to_parquet("shards/test/b.parquet")
    found, expected = predict_file(trained, "shards"), predict_file(trained, "shop.csv")
    pd.testing.assert_frame_equal(found, expected, atol=1e-6)
    assert found.attrs["metrics"] == pytest.approx(expected.attrs["metrics"])


@pytest.mark.slow
def test_image_folders_and_arrays_are_predicted_as_they_were_trained():
    pixels = (RANDOM.integers(0, 50, (40, 4, 4)) + 200 * (np.arange(40) % 2)[:, None, None]).astype(
        "u1"
    )
    names = np.array(["dark", "light"] * 20)
    for index, (image, name) in enumerate(zip(pixels, names, strict=True)):
        Path("pictures", name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"pictures/{name}/{index:02}.png")
    Path("arrays").mkdir()
    np.save("arrays/features.npy", pixels)
    np.save("arrays/target.npy", np.eye(2)[np.arange(40) % 2])
    for folder in ("pictures", "arrays"):
        run(f"train-supervised --data {folder} --model mlp --logdir {folder}-run {QUICK}")
        assert predict_file(f"{folder}-run", folder).attrs["metrics"]["accuracy"] == 1
    alone = predict_file("pictures-run", "pictures/light/03.png")
    assert alone.iloc[0, :2].tolist() == ["03.png", "light"]
    found = predict_file("arrays-run", "arrays/features.npy")["probability_1"]
    np.testing.assert_allclose(
        found, load_run("arrays-run").predict_proba(pixels / 255)[:, 1], 1e-4
    )


def test_empty_rows_and_titles_are_reported_and_identifiers_are_kept(trained):
    header = "order_id,size,colour,note\n"
    Path("new.csv").write_text(f"{header}7,1,r,x\n,,,\nSouth,,,\n{header}8,-1,g,y\n")
    for _ in range(2):  # the second replaces the first
        found = predict_file(trained, "new.csv", "Found.CSV", positive="=BIG()")
    assert found["order_id"].tolist() == ["7", "8"]
    notes = " ".join(found.attrs["notes"])
    assert "the empty line 3" in notes and "line 4, holding only a title" in notes


@pytest.mark.slow
def test_whole_numbers_stay_so_and_one_column_may_have_gaps():
    table = pd.DataFrame({"x": TABLE["size"], "y": (TABLE["size"] > 0).astype(int)})
    table.to_csv("one.csv", index=False)
    run(f"train-supervised --data one.csv --logdir run {QUICK}")
    assert (predict_file("run", table)["prediction"] == table["y"]).mean() > 0.95
    pd.DataFrame({"x": [1, None, -1, None]}).to_csv("new.csv", index=False)
    assert predict_file("run", "new.csv")["prediction"][::2].tolist() == [1, 0]


def test_a_ragged_row_keeps_its_place(trained):
    Path("new.csv").write_text("id,size,colour\na,1,r\nb,2,g,oops\nc,-1,b\n")
    run(f"predict --run {trained} --data new.csv --keep colour")
    rows = list(csv.reader(Path("predictions.csv").read_text().splitlines()))[1:]
    assert [row[:3] for row in rows] == [["a", "r", "'=Big()"], ["", "", ""], ["c", "b", "-1"]]
    assert rows[1][3:] == ["", ""]


@pytest.mark.parametrize(("threshold", "positive"), [(None, None), (0.7, None), (0.02, "-1")])
def test_a_files_labels_are_scored_as_scikit_learn_would(trained, threshold, positive):
    frame = TABLE.set_axis(range(500, 700)).assign(
        size=TABLE["size"].to_numpy() + RANDOM.normal(size=200)
    )
    frame.loc[:509, "kind"] = None
    found = predict_file(trained, frame, threshold=threshold, positive=positive)
    assert found["id"].equals(frame["id"].astype(found["id"].dtype))
    label = positive or "=Big()"
    share = found[f"probability_{label}"]
    assert ((found["prediction"] == label) == (share >= (threshold or 0.5))).all()
    true, called = frame["kind"][10:] == label, found["prediction"][10:] == label
    expected = {
        name: getattr(metrics, f"{name}_score")(true, called)
        for name in ("accuracy", "balanced_accuracy", "precision", "recall", "f1")
    }
    expected["roc_auc"] = metrics.roc_auc_score(true, share[10:])
    expected["pr_auc"] = metrics.average_precision_score(true, share[10:])
    assert found.attrs["metrics"] == pytest.approx(expected | {"rows": 190})


def test_labels_that_training_never_saw_are_named_and_wrong(trained, capsys):
    Path("new.csv").write_text("size,colour,Kind\n3,r,=big()\n-3,r,-1.0\n-3,r,tiny\n2,g,\n")
    run(f"predict --run {trained} --data new.csv")
    printed = capsys.readouterr().out
    assert "count as mistakes: 'tiny' on line 4" in printed
    assert "On 3 labelled rows:  accuracy 0.6667" in printed


@pytest.mark.slow
def test_an_exported_model_runs_where_trainalgo_is_never_imported(trained):
    run(f"export --run {trained} --out model.jax")
    loaded = load_run(trained)
    np.save("features.npy", features := loaded.preprocessing.transform(TABLE))
    program = """
import sys, jax, numpy as np
model = jax.export.deserialize(open("model.jax", "rb").read())
x = np.load("features.npy")
np.save("found.npy", np.concatenate([model.call(x[:1]), model.call(x[1:])]))
assert not [name for name in sys.modules if name.startswith(("trainalgo", "flax"))]
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    np.testing.assert_allclose(np.load("found.npy"), loaded.predict_proba(features), atol=1e-6)
    with pytest.raises(SystemExit, match=r"must end in \.jax"):
        run(f"export --run {trained} --out shop.csv")
