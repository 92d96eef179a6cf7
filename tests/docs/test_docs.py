"""The manual's code runs, and its example algorithms learn."""

import ast
import re
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, assert_same, example

import trainalgo.algos

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SLOW_PAGES = (
    "few-labels",
    "own-data",
    "pretext",
    "scikit-learn",
    "migrating",
    "slots",
    "sequences",
    "sequence-models",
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
            "from trainalgo import algos; estimators = ('NeuralClassifier', 'PretextTransformer'); "
            "[getattr(algos, name) for name in algos.__all__ if name not in estimators]",
            "orbax.checkpoint pandas sklearn tensorboardX flax.nnx matplotlib",
        ),
    ],
)
def test_imports_stay_light(statement, heavy):
    code = f"import sys; {statement}; print([m for m in {heavy.split()} if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize("path", sorted(ROOT.glob("docs/examples/*.py")), ids=lambda p: p.stem)
def test_examples_are_short_and_use_the_public_interface(path):
    source = path.read_text()
    assert len(source.splitlines()) < 60
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("trainalgo"):
            assert node.module.count(".") == 1
        if isinstance(node, ast.Attribute):
            assert node.attr in ("_loss", "__init__") or not node.attr.startswith("_")


@pytest.mark.slow
@pytest.mark.optimised
def test_the_vae_beats_independent_pixels_and_anneals():
    algo = example("vae")(None)
    algo.run()
    mean = algo.dataset["train"]["features"].mean(0).clip(1e-6)
    x = algo.dataset["test"]["features"]
    independent = -(x * np.log(mean) + (1 - x) * np.log(1 - mean)).sum((1, 2, 3)).mean()
    found = algo.evaluate("test")
    assert found["loss"] < independent - 0.3
    assert found["kl"] > 1
    assert algo.history["train/beta"][0] == pytest.approx(np.arange(21).mean() / 300)
    assert algo.history["train/beta"].iloc[-1] == 1


@pytest.mark.slow
@pytest.mark.optimised
def test_the_mean_teacher_learns_from_few_labels():
    algo = example("mean_teacher")(None)
    assert algo.evaluate("test")["teacher_accuracy"] < 0.3
    algo.run()
    assert algo.evaluate("test")["teacher_accuracy"] > 0.88


@pytest.mark.slow
@pytest.mark.optimised
def test_the_student_learns_from_a_teacher_that_stays_frozen():
    algo = example("distillation")(None)
    teacher = np.array(algo.teacher_params["head"]["kernel"])
    algo.run()
    assert algo.evaluate("test")["accuracy"] > 0.93
    assert_same(np.array(algo.teacher_params["head"]["kernel"]), teacher)


@pytest.mark.slow
@pytest.mark.optimised
def test_the_gan_covers_the_ring():
    algo = example("gan")(None)
    algo.run()
    fake = algo.infer(algo.dataset["train"]["features"][:128])[0]
    assert np.abs(np.linalg.norm(fake, axis=1) - 2).mean() < 0.25
    assert np.histogram(np.arctan2(*fake.T), 8, (-np.pi, np.pi))[0].min() >= 3
