"""Patients, machines and the like that have one target each are held out whole, with no flag."""

import numpy as np
import pandas as pd
import pytest
from sklearn.neighbors import KNeighborsClassifier

from trainalgo.algos import SupervisedTraining
from trainalgo.data import DataError, ReadOptions, load_dataset, load_pool
from trainalgo.models import MLP

UNITS, STEPS = 60, 10


def log(name="machine", units=UNITS, steps=STEPS, seed=0):
    """`mark` tells the units apart, and nothing says anything of a new unit's `fault`."""
    random, unit = np.random.default_rng(seed), np.arange(units).repeat(steps)
    fault = random.permutation(np.resize(["yes", "no"], units))
    columns = {name: unit, "cycle": np.tile(range(steps), units)}
    return pd.DataFrame(
        columns | {"mark": unit + random.random(len(unit)) / 2, "fault": fault[unit]}
    )


def load(frame, test=None, target="fault", **options):
    return load_dataset(frame, test, target, options=ReadOptions(numeric_bins=0, **options))


def marks(data, split):
    return np.asarray(data[split]["features"])[:, data.preprocessing.column_slices["mark"]]


def are_whole(data, steps=STEPS):
    """Whether the nearest mark to any held-out one is of another unit, as its distance shows."""
    every = np.sort(np.concatenate([marks(data, split)[:, 0] for split in data]))
    unit = {mark: position // steps for position, mark in enumerate(every)}
    owned = [{unit[mark] for mark in marks(data, split)[:, 0]} for split in data]
    return sum(map(len, owned)) == len(set(unit.values()))


def test_recognising_a_unit_scores_by_chance():
    def score(**options):
        data = load(log(units=400), **options)
        neighbour = KNeighborsClassifier(1).fit(marks(data, "train"), data["train"]["target"])
        return neighbour.score(marks(data, "test"), data["test"]["target"])

    assert score(split="random") > 0.99 and abs(score() - 0.5) < 0.15


def dated(frame):
    return frame.assign(cycle=pd.Timestamp("2024-01-01") + pd.to_timedelta(frame["cycle"], "D"))


LAYOUTS = {
    "as logged": lambda: log(),
    "shuffled": lambda: log().sample(frac=1, random_state=0),
    "in the order of dates": lambda: dated(log()).sort_values("cycle"),
    "without a time": lambda: log("Patient No").drop(columns="cycle"),
    "by any name": lambda: log("well").assign(well=lambda f: "W" + f["well"].astype(str)),
    "by any name and date": lambda: dated(log("well")).rename(columns={"cycle": "seen"}),
    "by two columns": lambda: log("trial").assign(
        subject=lambda f: f["trial"] // 6, trial=lambda f: f["trial"] % 6
    ),
    "with a slip": lambda: log().assign(fault=lambda f: (f["fault"] == "yes") ^ (f.index == 0)),
    "with a full stop": lambda: log("Patient No.").drop(columns="cycle"),
    "as many words": lambda: (
        log("well")
        .drop(columns="cycle")
        .astype({"well": str})
        .replace({"well": {"^": "W"}}, regex=True)
    ),
    "in merged cells": lambda: log().assign(machine=lambda f: f["machine"].where(f["cycle"] == 0)),
    "with a late change": lambda: log().assign(
        fault=lambda f: (f["fault"] == "yes") | (f["cycle"] == 9)
    ),
    "with a number": lambda: log().assign(fault=lambda f: np.sin(f["machine"])),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_units_stay_whole(layout):
    data = load(LAYOUTS[layout]())
    assert are_whole(data) and [data.rows(name) for name in data] == [450, 60, 90]
    assert len(set(data.holdout.groups["train"])) == 45
    assert not {"machine", "well", "Patient No"} & set(data.preprocessing.column_slices)
    assert "Warning" not in " ".join(data.notes)


def test_shards_and_several_targets_keep_units_whole(tmp_path):
    frame = log().assign(wear=lambda f: np.sin(f["machine"]), age=lambda f: np.cos(f["machine"]))
    assert are_whole(load(frame.drop(columns="fault"), target="wear,age"))
    for index in range(2):
        log()[index::2].to_parquet(tmp_path / f"part-{index}.parquet", index=False)
    assert are_whole(load(tmp_path))


def test_few_units_are_stratified_and_the_coarsest_counts():
    for seed in range(5):
        data = load(log(units=14, seed=seed))
        assert set(data["test"]["target"]) == {0, 1}
    frame = log("patient").assign(trial_id=lambda f: f.index // 2)
    assert are_whole(load(frame))


def test_other_columns_stay_features():
    random = np.random.default_rng(0)
    level = random.integers(0, 10, 600)
    for name in "sensor_1", "unit_price", "colour":
        frame = pd.DataFrame({name: level, "date": random.permutation(600), "fault": level > 4})
        assert name in load(frame.assign(mark=random.random(600))).preprocessing.column_slices
    changing = log().assign(fault=random.random(600) < 0.03)
    assert not are_whole(load(changing))


def test_a_placeholder_does_not_hide_the_units():
    frame = log().assign(machine=lambda f: f["machine"].where(f["machine"] < 35, -1))
    assert are_whole(load(frame))


def test_a_target_that_often_changes_gets_a_warning_and_a_few_words_are_categories():
    changing = log().assign(
        fault=lambda f: (f["fault"] == "yes") ^ (f["cycle"] >= 9 - f["machine"] % 2)
    )
    assert "add --group-by machine." in " ".join(load(changing).notes)
    kinds = np.array(["phone", "tablet", "laptop", "desktop", "watch", "console"])
    frame = log().assign(machine=lambda f: kinds[f.index % 6], fault=lambda f: f.index % 2)
    assert "machine" in load(frame).preprocessing.column_slices


def test_a_measurement_that_tells_the_units_apart_stays_a_feature():
    data = load(log("weight").assign(weight=lambda f: 60.5 + f["weight"]))
    assert are_whole(data) and "weight" in data.preprocessing.column_slices


def test_copies_and_sentences_are_no_units():
    names = log(steps=1).assign(machine=lambda f: "W" + f["machine"].astype(str))
    copies = pd.concat([names.rename(columns={"machine": "well"})] * 3)
    sentences = log("remark").drop(columns="cycle")
    sentences["remark"] = "it was the case that " + sentences["remark"].astype(str)
    for frame in copies, sentences:
        assert "held out whole" not in " ".join(load(frame).notes)


def test_units_that_follow_one_another_are_held_out_by_time():
    frame = dated(log().assign(cycle=range(600)))
    data = load(frame)
    assert marks(data, "test").min() > marks(data, "train").max()


def test_a_test_file_is_scored_on_its_new_units():
    frame = log()
    assert load(frame[:405], frame[405:]).rows("test") == 190
    renumbered = log(seed=1)
    assert load(frame, renumbered).rows("test") == 600
    assert "it lacks 'machine'" in " ".join(load(frame, renumbered.drop(columns="machine")).notes)
    with pytest.raises(DataError, match="add --split random"):
        load(frame[::2], frame[1::2])
    assert load(frame[::2], frame[1::2], split="random").rows("test") == 300


def test_unlabelled_rows_of_a_test_unit_do_not_pre_train():
    frame = log().assign(fault=lambda f: f["fault"].where(f["cycle"] < 4))
    data = load_pool(frame, target="fault")
    assert (data.rows("test"), data.rows("unlabelled")) == (9 * 4, 51 * 6)


def test_a_warm_start_does_not_score_new_rows_of_the_units_that_it_learned(tmp_path):
    frame = log(units=200)
    first = load(frame[:1000][::2])
    SupervisedTraining(tmp_path, first, 32, MLP(2, (4,)), steps=1).run()
    data = load_dataset(frame[1::2], None, "fault", preprocessing=first.preprocessing)
    algo = SupervisedTraining(None, data, 32, MLP(2, (4,)))
    algo.warm_start(tmp_path)

    encoded = first.preprocessing.transform(frame)[:, -1]

    def units(data, split):
        return set(frame["machine"][np.isin(encoded, marks(data, split))])

    learned, drawn = units(first, "train"), units(data, "test")
    assert drawn & learned and units(algo.dataset, "test") == drawn - learned
