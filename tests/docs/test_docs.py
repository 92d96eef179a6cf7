"""The manual's code runs, and names all that is public."""

import re
import subprocess
import sys

import pytest
from support import ROOT

import trainalgo.algos

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SLOW_PAGES = (
    *("few-labels", "pretrained", "own-data", "scikit-learn"),
    *("migrating", "slots", "sequences", "own-loop", "supervised", "sweeps", "scores"),
)


@pytest.mark.parametrize(
    "page",
    [pytest.param(p, marks=[pytest.mark.slow] * (p.stem in SLOW_PAGES), id=p.name) for p in PAGES],
)
def test_a_pages_code_runs_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(encoding="utf-8"), {"__name__": "manual"}
    for block in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(compile(block, str(page), "exec"), names)
    for link in re.findall(r"\]\(([^)#:]+)[)#]", text):
        assert (page.parent / link).exists(), link


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    for name in trainalgo.algos.__all__:
        assert getattr(trainalgo.algos, name).__name__ == name
        assert re.search(rf"\b{name}\b", manual), name


@pytest.mark.parametrize(
    ("statement", "heavy"),
    [
        (
            "from trainalgo.algos import Checkpoints; "
            "from trainalgo.scripts import export, predict, train_pretext, train_sequence; "
            "from trainalgo.scripts import train_supervised",
            "jax",
        ),
        (
            "from trainalgo import algos; "
            "estimators = ('NeuralClassifier', 'NeuralRegressor', 'PretextTransformer'); "
            "[getattr(algos, name) for name in algos.__all__ if name not in estimators]",
            "orbax.checkpoint pandas sklearn tensorboardX flax.nnx matplotlib",
        ),
    ],
)
def test_imports_stay_light(statement, heavy):
    code = f"import sys; {statement}; print([m for m in {heavy.split()} if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
