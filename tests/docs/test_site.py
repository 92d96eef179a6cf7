"""The manual builds as a site, with an entry for every public name."""

import importlib
import re
import subprocess
import sys

import pytest
from support import ROOT


@pytest.mark.slow
def test_the_site_builds_with_every_public_name_and_nothing_from_elsewhere(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    pages = {path: path.read_text(encoding="utf-8") for path in tmp_path.rglob("*.html")}

    for package in ("algos", "data", "models"):
        module = importlib.import_module(f"trainalgo.{package}")
        reference = pages[tmp_path / "api" / f"{package}.html"]
        entries = re.findall(rf'<h2 id="{module.__name__}\.(\w+)"', reference)
        assert sorted(entries) == sorted(module.__all__)
    members = re.findall(r'<h3 id="trainalgo\.algos\.([\w.]+)"', pages[tmp_path / "api/algos.html"])
    assert {"TrainingAlgo._loss", "TrainingAlgo.history", "DINO.momentum"} <= set(members)
    assert "DINO.history" not in members  # it stands once, under the base class
    assert "hidden: Sequence[int] = (64, 64)" in text_of(pages[tmp_path / "api/models.html"])

    introduction = (ROOT / "README.md").read_text(encoding="utf-8").split("\n\n")[1]
    assert introduction[:40] in text_of(pages[tmp_path / "index.html"])

    del pages[tmp_path / "404.html"]  # it is served at any depth, so its links start from the root
    for path, html in pages.items():
        assert not re.search(r'<(link|script|img)\b[^>]*(href|src)="(https?:)?//', html), path
        for link in re.findall(r'<\w[^>]* (?:href|src)="([^"#:]+)["#]', html):
            assert (path.parent / link).exists(), (path, link)


def text_of(html):
    return re.sub(r"<[^>]+>", "", html)
