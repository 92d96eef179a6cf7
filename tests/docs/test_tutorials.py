"""The tutorials' commands run as they are typed, on small stand-ins for the reader's files."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from encoder_references import FOLDER
from PIL import Image
from support import ROOT

from trainalgo.algos.slots.mask_files import video_writer
from trainalgo.scripts import cli

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*collapsed")]
STAND_INS = {"facebook/dinov2-small": str(FOLDER / "dinov2"), "112": "16"}


@pytest.fixture
def follow(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def follow(name):
        """Runs the page, and requires the lines that lead its output."""
        text = (ROOT / "docs" / "tutorials" / f"{name}.md").read_text(encoding="utf-8")
        for kind, block in re.findall(r"(?ms)^```(python|sh)\n(.*?)^```", text):
            if kind == "python":
                exec(block, {})
            elif block.startswith("trainalgo "):
                cli.main([STAND_INS.get(word, word) for word in shlex.split(block)[1:]])
        printed = capsys.readouterr().out
        assert "\nResult on the test rows: " in printed and "\nNext: trainalgo predict" in printed
        return text, printed

    return follow


def test_a_table(follow):
    text, printed = follow("table")
    for note in re.findall(r"(?m)^(?:cells.csv:|Rows per).*", text):
        assert note in printed
    found = pd.read_csv("predictions.csv")
    assert found["sample_id"].tolist() == [512, 457, 439, 298, 37]
    assert found["prediction"][0] == "malignant" and Path("runs/cells/report.html").exists()


def test_photographs(follow):
    random = np.random.default_rng(0)
    for folder in "photos/red", "photos/green", "photos/unlabelled", "new":
        Path(folder).mkdir(parents=True)
        for index in range(15):
            pixels = random.integers(0, 120, (20, 20, 3), np.uint8)
            pixels[..., int(folder == "photos/green")] += 120
            Image.fromarray(pixels).save(f"{folder}/{index}.jpg")
    assert "against the published encoder" in follow("photographs")[1]
    assert (pd.read_csv("photos.csv")["prediction"] == "red").all()


def test_a_clip(follow):
    with video_writer(Path("clip.mp4"), (32, 32), 25) as append:
        for index in range(84):
            frame = np.full((32, 32, 3), index, np.uint8)
            frame[2:30, 9:21] = 255, 40, 40
            append(frame)
    follow("clip")
    assert len(list(Path("found").glob("*.png"))) == 6
    assert pd.read_csv("tracked/boxes.csv")["object"].tolist() == [1] * 6
