import json

import numpy as np
import pandas as pd
import pytest
from support import assert_close, assert_same

from trainalgo.algos import load_run
from trainalgo.scripts import sweep, train_supervised

pytestmark = pytest.mark.slow
SMALL = ["--steps", "12", "--model-args", "hidden=8", "--optimizer", "sgd"]
OWN = """
from support import make

def build(logdir, seed):
    return make(logdir=logdir, seed=seed, optimizer="sgd")
"""


def test_members_share_a_split_and_repeat_alone_from_their_config(tmp_path, capsys):
    over = ["--over", "learning-rate=1e-4,1", "--seeds", "2", "--logdir", str(tmp_path / "all")]
    sweep.main(["train-supervised", *SMALL, *over])
    header, best, worst, following, _ = capsys.readouterr().out.splitlines()[-5:]
    assert following.startswith("Next: trainalgo runs")
    folders = [tmp_path / "all" / f"learning_rate=1,seed={seed}" for seed in (0, 1)]
    losses = [json.loads((f / "summary.json").read_text())["validation"]["loss"] for f in folders]
    assert header.split()[:2] == ["learning_rate", "validation/loss"]
    assert [float(best.split()[0]), float(worst.split()[0])] == [1, 1e-4]
    assert f"{np.mean(losses):.4f} +- {np.std(losses, ddof=1):.4f}" in best

    config = json.loads((folders[1] / "config.json").read_text())
    assert (config["seed"], config["data_seed"]) == (1, 0)
    train_supervised.main(["--config", str(folders[1]), "--logdir", str(tmp_path / "alone")])
    assert_same(load_run(tmp_path / "alone").params, load_run(folders[1]).params)


def test_a_default_that_follows_a_swept_flag_is_the_solo_commands(tmp_path, capsys):
    table = tmp_path / "rows.csv"
    table.write_text("size,kind\n" + "".join(f"{i / 7},{'ab'[i % 2]}\n" for i in range(99)))
    given = ["--data", str(table), "--target", "kind", "--model=mlp", *SMALL[:4], "--logdir"]
    sweep.main([*given, str(tmp_path / "all"), "--seeds", "1", "--over", "learning-rate=3e-3,0.1"])
    assert "weight_decay follows the swept flags, and was 3.0" in capsys.readouterr().out
    train_supervised.main([*given, str(tmp_path / "alone"), "--learning-rate", "0.1"])
    member = tmp_path / "all" / "learning_rate=0.1,seed=0"
    assert (member / "config.json").read_text() == (tmp_path / "alone/config.json").read_text()
    assert_same(load_run(tmp_path / "alone").params, load_run(member).params)


def test_ensembles_are_swept_at_once_and_a_sweep_of_mlps_goes_on_as_one(tmp_path):
    table = tmp_path / "rows.csv"
    table.write_text("size,kind\n" + "".join(f"{i / 7},{'ab'[i > 40]}\n" for i in range(99)))
    given = ["--data", str(table), *SMALL[:4], "--logdir"]
    sweep.main([*given, str(tmp_path / "all"), "--seeds", "2", "--at-once", "2"])
    train_supervised.main([*given, str(tmp_path / "alone"), "--no-report"])
    alone, member = load_run(tmp_path / "alone"), load_run(tmp_path / "all" / "seed=0")
    assert member.model.members == 10
    assert_close((alone.params, alone.state), (member.params, member.state), 1e-3)

    sweep.main([*given, str(tmp_path / "old"), "--seeds", "1", "--model", "mlp"])
    sweep.main([*given, str(tmp_path / "old"), "--seeds", "2"])
    assert type(load_run(tmp_path / "old" / "seed=1").model).__name__ == "MLP"


def test_a_swept_optimiser_is_never_replaced_by_adam(tmp_path):
    """--adam-epsilon selects Adam, and every config.json of an adamw run holds one."""
    flags = "train-sequence --data parity --examples 40 --length 4 --adam-epsilon 1e-8"
    with pytest.raises(SystemExit, match="--adam-epsilon is for --optimizer adamw"):
        sweep.main([*flags.split(), "--over", "optimizer=sgd,lion", "--logdir", str(tmp_path)])


def test_a_setting_that_is_part_of_the_loss_is_ranked_by_accuracy(capsys):
    scores = {"validation/loss": [0.5, 1.4], "validation/accuracy": [0.88, 0.9]}
    scores |= {f"{name}_std": 0 for name in scores} | {"seeds": 1, "diverged": 0}
    for name, best in {"label_smoothing": "0.3", "mixup": "0"}.items():
        table = pd.DataFrame(scores, pd.Index([0, 0.3], name=name))
        sweep.show(table, *sweep.comparable(("validation/loss", "auto"), [name], table))
        assert capsys.readouterr().out.splitlines()[-2].split()[0] == best


def test_a_users_own_algorithm_and_its_range_test(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # so that the script's addition is undone
    (tmp_path / "mine.py").write_text(OWN)
    sweep.main(
        ["mine.py:build", "--over", "scale=1,2.0", "--seeds", "1", "--logdir", "all", "--seed", "4"]
    )
    members = json.loads((tmp_path / "all/sweep.json").read_text())["members"]
    assert [member["run"] for member in members] == ["scale=1,seed=4", "scale=2,seed=4"]
    once, twice = (member["scores"]["validation/loss"] for member in members)
    assert twice == pytest.approx(2 * once, rel=0.1)

    sweep.main(["mine.py:build", "--range-test", "rates.png"])
    assert 1e-3 < float(capsys.readouterr().out.splitlines()[-2].split()[-1]) < 0.1
    assert (tmp_path / "rates.png").read_bytes().startswith(b"\x89PNG")


def test_values_are_numbers_words_or_tuples():
    pairs = ["a-b=1e-3,2", "optimizer=sgd,lion", "model.hidden=(8,8),(4,)", "norm=None,batch"]
    assert sweep.read_grid(pairs) == {
        "a_b": [1e-3, 2],
        "optimizer": ["sgd", "lion"],
        "model.hidden": [(8, 8), (4,)],
        "norm": [None, "batch"],
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--over learning_rat=1,2", "Did you mean 'learning_rate'"),
        ("--over learning_rate", "NAME=A,B"),
        ("--over learning_rate=fast", "must be a number"),
        ("--over data=a,b", "same throughout"),
        ("--over warmup-steps=-1,2", "warmup_steps must be a whole number"),
        ("--over schedule=cosine,cosin", "no factor 'cosin'"),
        ("--over seed=1,2", "--seeds COUNT"),
        ("train-pretext", "my_run.py:build"),
        ("missing.py:build", "no file"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(SystemExit, match=message):
        sweep.main(arguments.split())
