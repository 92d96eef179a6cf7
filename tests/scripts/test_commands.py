"""What all commands have in common: their flags, their errors and their four functions."""

import dataclasses
import importlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import assert_same, differ

from trainalgo.scripts import cli, train_sequence, train_slot_video, train_supervised

SMALL = {
    train_supervised: "--model-args hidden=4",
    train_sequence: "--data parity --examples 40 --length 4 --model-args width=4 depth=1",
    train_slot_video: "--size 8 --frames 2 --clips 4",
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def script_of(command):
    return importlib.import_module(f"trainalgo.scripts.{command.replace('-', '_')}")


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
        train_supervised.finish(changed, algo)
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
