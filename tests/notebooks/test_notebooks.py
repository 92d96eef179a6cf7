"""The notebooks run under a real kernel, and their results are what their text says."""

import json

import jax
import pytest
from support import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
# By notebook: values for its cell of parameters, how many pictures it shows, and a last cell.
EXPECTED = {
    "1-first-classifier": (
        "",
        2,
        """
assert scores["accuracy"] > 0.95
assert list(table.index) == [1e-3, 1e-2] and list(table["seeds"]) == [3, 3]
assert table["validation/accuracy"].min() > 0.85 and table["validation/accuracy_std"].min() > 0
assert (predicted == data["test"]["target"]).mean() > 0.93
""",
    ),
    "2-your-own-algorithm": (
        "",
        2,
        """
assert report.ok
assert abs(before - 0.3**2) < 0.005 and after < before / 3
assert abs(algo.learning_rate - 3e-4) < 1e-9
""",
    ),
    "3-few-labels": (
        "",
        2,
        """
assert not pretext.collapsed
assert accuracy["pre-trained"] > accuracy["from scratch"] > 0.6, accuracy
""",
    ),
    "4-slots": (
        "steps = 300",
        2,
        """
assert untrained["fg_ari"] < 0.5 and untrained["miou"] < 0.3, untrained
assert trained["fg_ari"] > 0.8 and trained["miou"] > 0.6, trained
""",
    ),
    "5-a-table": (
        "",
        1,
        """
rmse = assessment.table.query("metric == 'rmse'").set_index("model")["value"]
assert rmse["network"] < rmse["linear_model"], rmse
assert (low < [600, 2000]).all() and (high > [600, 2000]).all() and (high < 1.6 * low).all()
""",
    ),
    "6-views": ("", 3, "assert accuracy > 0.7 and not pretext.collapsed, accuracy"),
    "7-pretrained": (
        "",
        2,
        """
bright = clip[0, :, :180, :, 0] > 120
found = masks[:, :180] == 1
assert accuracy == 1 and (bright & found).sum() > 0.85 * (bright | found).sum(), accuracy
""",
    ),
}


def test_each_notebook_is_checked_and_stored_without_outputs():
    assert [path.stem for path in NOTEBOOKS] == list(EXPECTED)
    for path in NOTEBOOKS:
        for cell in json.loads(path.read_bytes())["cells"]:
            assert not cell.get("outputs") and cell.get("execution_count") is None, path.name


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
@pytest.mark.optimised
def test_a_notebook_runs_and_learns(path, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    parameters, pictures, checks = EXPECTED[path.stem]
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    for cell in notebook.cells:
        if "parameters" in cell.metadata.get("tags", ()):
            cell.source += f"\n{parameters}"
    notebook.cells.append(nbformat.v4.new_code_cell(checks))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", jax.config.jax_compilation_cache_dir)
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    try:
        nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    finally:
        nbformat.write(notebook, tmp_path / path.name)  # to look at after a failure

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = [output.get("data", {}) for output in outputs]
    assert sum("image/png" in data for data in shown) == pictures
    assert any("finished" in data.get("text/html", "") for data in shown)
    assert not [output.text for output in outputs if "Warning" in output.get("text", "")]
