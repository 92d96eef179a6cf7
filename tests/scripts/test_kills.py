"""Real processes, killed at random moments. TRAINALGO_KILLS=100 runs the long form."""

import json
import os
import random
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest
from support import assert_same, curves

from trainalgo.algos import load_run

pytestmark = [pytest.mark.slow, pytest.mark.optimised]

KILLS = int(os.environ.get("TRAINALGO_KILLS", "4"))
# Patience and the budget grow with the kills, so that the run outlasts them.
FLAGS = (
    "--model-args hidden=[32] norm=batch dropout=0.2 --mixup 0.3 --schedule cosine "
    f"--epochs {60 * KILLS} --patience {25 * KILLS} --metric accuracy --log-every-steps 10 "
    "--checkpoints.every-steps 47"
)


def start(logdir, flags=FLAGS):
    command = [sys.executable, "-m", "trainalgo.scripts.train_supervised", *flags.split()]
    return subprocess.Popen(
        [*command, "--logdir", logdir], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )


def finish(process):
    errors = process.communicate(timeout=900)[1]
    assert "Traceback" not in errors, errors
    return process.returncode, errors


def await_new_checkpoint(logdir, process):
    def numbers():
        return set(logdir.glob("checkpoints/??????"))

    before = numbers()
    while not numbers() - before:
        assert process.poll() is None, finish(process)
        time.sleep(0.005)


def test_a_run_killed_at_random_moments_equals_an_undisturbed_one(tmp_path):
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    assert finish(start(whole))[0] == 0
    chance, during_saves = random.Random(0), 0
    for number in range(KILLS):
        process = start(killed)
        if number % 4 == 3:  # while it starts, restores or compiles
            time.sleep(chance.uniform(0, 5))
        else:
            await_new_checkpoint(killed, process)
            time.sleep(chance.uniform(0, 0.25))
        process.kill()
        status, errors = finish(process)
        assert (status, "damaged" in errors) == (-signal.SIGKILL, False)
        during_saves += (killed / "checkpoints" / "partial").exists()
    assert finish(start(killed))[0] == 0
    print(f"{KILLS} kills, {during_saves} of which left a save unfinished")

    a, b = load_run(whole), load_run(killed)
    assert_same((a.params, a.state), (b.params, b.state))
    pd.testing.assert_frame_equal(a.history, b.history, check_exact=True)
    summaries = [json.loads((path / "summary.json").read_text()) for path in (whole, killed)]
    assert summaries[0] == summaries[1]
    expected, logged = curves(whole), curves(killed)
    for tag in ("recent/loss", "train/loss", "validation/accuracy", "norms/updates"):
        assert logged[tag] == expected[tag], tag


ENDLESS = "--model-args hidden=[8] --epochs 1000000 --checkpoints.every-seconds 2"


def test_each_signal_saves_and_exits_with_its_status(tmp_path):
    for name, expected in [("SIGTERM", 75), ("SIGUSR1", 75), ("SIGINT", 130)]:
        process = start(tmp_path, ENDLESS)
        await_new_checkpoint(tmp_path, process)
        if name == "SIGTERM":
            status, errors = finish(start(tmp_path, ENDLESS))
            assert status == 1 and "Another run is using" in errors
        process.send_signal(getattr(signal, name))
        status, errors = finish(process)
        assert status == expected
        assert f"Paused by {name} at step {load_run(tmp_path).step}." in errors
    status, errors = finish(start(tmp_path, f"{ENDLESS} --max-time 1"))
    assert status == 75
    assert f"Paused by max_time at step {load_run(tmp_path).step}." in errors
