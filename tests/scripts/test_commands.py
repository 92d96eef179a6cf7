"""What all commands have in common: their flags, their errors and their steps."""

import dataclasses
import inspect
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tyro
from support import ROOT, assert_same, differ

from trainalgo import algos, data
from trainalgo.algos.engine.reporting import progress_bar
from trainalgo.algos.pretext import METHODS
from trainalgo.algos.pretext.settings import declared
from trainalgo.scripts import (
    cli,
    predict,
    train_pretext,
    train_sequence,
    train_slot_video,
    train_supervised,
)
from trainalgo.scripts._shared.help_page import help_page
from trainalgo.scripts._shared.process import working

TRAINING = ("train-supervised", "train-pretext", "train-sequence", "train-slot-video")
SMALL = {
    train_supervised: "--model-args hidden=4",
    train_sequence: "--data parity --examples 40 --length 4 --model-args width=4 depth=1",
    train_slot_video: "--image-size 8 --frames 2 --clips 4",
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(script, flags):
    return script.load(script.read_flags(f"{flags} {SMALL[script]}".split()))


def test_help_imports_nothing_heavy():
    code = (
        "import contextlib, sys; from trainalgo.scripts import cli\n"
        "for command in cli.COMMANDS:\n"
        "    with contextlib.suppress(SystemExit): cli.main([command, '--help'])\n"
        "print(sys.modules.keys() & {'jax', 'pandas', 'pyarrow', 'sklearn', 'PIL'})"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.count("usage: trainalgo") >= len(cli.COMMANDS)
    assert printed.splitlines()[-1] == "set()"


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_a_command_runs_as_a_file(command):
    file = ROOT / "scripts" / f"{command.replace('-', '_')}.py"
    printed = subprocess.check_output([sys.executable, file, "--help"], text=True)
    assert f"trainalgo {command}" in printed


@pytest.mark.parametrize("script", SMALL, ids=lambda script: script.__name__)
def test_the_data_seed_alone_decides_the_data(script):
    loaded = [load(script, f) for f in ("--seed 1", "--seed 2 --data-seed 1", "--seed 2")]
    assert [flags.data_seed for flags, _ in loaded] == [1, 1, 2]
    first, same, other = (dataset["train"]["features"] for _, dataset in loaded)
    assert np.array_equal(first, same) and not np.array_equal(first, other)


def test_a_run_built_from_changed_flags_is_repeated_by_its_config():
    flags, dataset = load(train_supervised, "--steps 3")
    runs = {}
    for logdir, seed in [(None, 0), ("trial", 5)]:
        changed = dataclasses.replace(flags, seed=seed)
        algo = train_supervised.build(changed, dataset, logdir)
        runs[seed] = algo.run()
        train_supervised.COMMAND.finish(changed, algo)
    assert differ(runs[0], runs[5]) and [path.name for path in Path().iterdir()] == ["trial"]
    again = train_supervised.load(train_supervised.read_flags(["--config", "trial"]))
    assert_same(train_supervised.build(*again, None).run(), runs[5])
    assert json.loads(Path("trial/summary.json").read_text())["steps"] == 3


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train-supervised --clip-norm -1", "clip_norm must be"),
        ("train-pretext --test-share 2", "--test-share"),
        ("train-sequence --data-seed -1", "--data-seed must be"),
        ("train-slot-video --checkpoints.keep -1", "keep must be"),
        ("predict --run r --data d --separator ab", "--separator is 'ab'"),
    ],
)
def test_a_refused_value_is_one_plain_line(command, message, capsys):
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        cli.main(command.split())
    assert capsys.readouterr().err == ""


def test_an_unknown_flag_has_status_2(capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        cli.main(["train-supervised", "--epoch", "3"])
    assert "--epoch" in capsys.readouterr().err


def flags_of(command, capsys):
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    plain = re.sub(r"\x1b\[[0-9;]*m", "", capsys.readouterr().out)
    return set(re.findall(r"(?m)^\S? {1,2}(--[\w.-]+)", plain))


def test_the_manuals_common_flags_are_in_every_training_command(capsys):
    page = (ROOT / "docs" / "scripts.md").read_text(encoding="utf-8")
    rows = "".join(re.findall(r"(?m)^\| `--.*", page))
    common = set(re.findall(r"--[a-z][\w.-]+", rows))
    assert len(common) > 20
    for command in TRAINING:
        assert common <= flags_of(command, capsys), command


@pytest.mark.parametrize(
    ("script", "kind"),
    [
        (train_supervised, "SupervisedTraining"),
        (train_sequence, "SupervisedTraining"),
        (train_slot_video, "SlotAttentionTraining"),
    ],
)
def test_a_flag_sets_the_argument_of_its_name(script, kind):
    given = "--batch-size 2 --eval-batch-size 3 --steps 7 --steps-per-epoch 5 --seed 11"
    given += " --learning-rate 0.25 --weight-decay 0.5 --clip-norm 9 --checkpoints.keep 1"
    given += " --patience 4 --no-progress"
    given += " --window-frames 1 --pictures 2" if script is train_slot_video else " --top-k 3"
    flags, dataset = load(script, given)
    algo = script.build(flags, dataset, None)
    names = {*inspect.signature(algos.TrainingAlgo).parameters}
    names |= {*inspect.signature(getattr(algos, kind)).parameters}
    translated = {"model", "optimizer", "schedule", "class_weights", "epochs", "score_first_frame"}
    translated |= {"writer", "views"}  # these flags ask for what the attributes hold
    shared = names & vars(flags).keys() - translated
    assert len(shared) > 12
    assert {name: getattr(algo, name) for name in shared} == {n: vars(flags)[n] for n in shared}


def test_options_that_share_a_name_share_a_meaning():
    """Sharing another name is a decision: --algo-args gives a setting to all that have it."""
    methods = [getattr(algos, name) for name in METHODS.values()]
    names = [name for method in methods for name in declared(method, algos.PretextTrainingAlgo)]
    assert {name for name in names if names.count(name) > 1} == {
        *("corruption", "temperature", "teacher_temperature", "momentum"),
        *("head_width", "projection_width", "views", "hidden_share"),
    }
    tables, sequences, videos = (
        set(vars(kind())) for kind in (data.ReadOptions, data.SequenceOptions, data.VideoOptions)
    )
    shares = {"validation_share", "test_share"}
    assert tables & sequences == shares | {
        *("task", "split", "group_by", "time_by", "text"),
        *("separator", "encoding", "header", "sheet", "decimal", "date_order", "extrapolate"),
    }
    assert tables & videos == shares | {"image_size"}


@pytest.mark.parametrize(
    ("script", "run"),
    [(train_supervised, "format-1/run"), (train_sequence, "preprocessing-1/s5")],
)
def test_a_config_without_a_data_seed_splits_by_its_seed(script, run):
    flags = script.read_flags(["--config", str(ROOT / "tests/fixtures" / run), "--seed", "4"])
    assert flags.seed_of_data == 4


def test_the_other_spellings_of_format_1_are_read():
    Path("video.json").write_text('{"format": 1, "reading": {"size": 12}}')
    assert train_slot_video.read_flags(["--config", "video.json"]).reading.image_size == 12
    for methods, wanted in {
        "vime": ["reconstruction_weight=2"],
        "all": ["reconstruction_weight=2", "mixup=2"],
        "mine.py:Mine": ["alpha=2"],
    }.items():
        Path("c.json").write_text(json.dumps({"algo": [methods], "algo_args": ["alpha=2", "a=1"]}))
        flags = train_pretext.read_flags(["--config", "c.json", "--algo", methods])
        assert flags.algo_args == (*wanted, "a=1")


@pytest.mark.parametrize("script", [*SMALL, train_pretext, predict], ids=lambda s: s.__name__)
def test_help_leads_with_a_dozen_flags_and_lists_all_that_are_parsed(script, capsys):
    def listed(text):
        plain = re.sub(r"\x1b\[[0-9;]*m", "", text)
        return re.findall(r"(?m)^\S? {1,2}(--\w[\w.-]+)", plain)

    with pytest.raises(SystemExit):
        tyro.cli(script.Flags, args=["--help"])
    parsed = listed(capsys.readouterr().out)
    page = help_page(script.Flags, None if script is predict else script.Flags(), "trainalgo")
    assert sorted(listed(page)) == sorted(set(parsed))
    first = listed(page.partition("Start here:")[2].partition("\n\n")[0])
    assert "--data" in first[:2] and 10 <= len(first) <= 12


def test_work_that_lasts_is_announced_and_quick_work_is_not(monkeypatch, capsys):
    with working("Reading"):
        pass
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress_bar, "SECONDS_UNANNOUNCED", 0)
    with working("Reading"):
        while not (printed := capsys.readouterr().err):
            time.sleep(0.01)
    assert printed.startswith("Reading: ")
