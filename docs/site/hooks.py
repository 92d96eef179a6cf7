"""MkDocs hooks: the README as the home page, and an API reference made from `__all__`."""

import posixpath
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import event_priority
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[2]
ROOT_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
PACKAGES = ("algos", "data", "models")
PUBLIC_DESPITE_THE_NAME = ("_loss", "__call__")
# Code comes first, so that what looks like a link inside it is passed over.
CODE_OR_LINK = re.compile(r'^```.*?^```|`[^`\n]*`|(\]\(|src=")([^\s)"#:]+)(?=[)"#])', re.S | re.M)

_sources = tempfile.TemporaryDirectory()


@event_priority(100)  # before mkdocstrings reads its paths
def on_config(config: MkDocsConfig) -> None:
    """Lays the folders out as `setup.py` installs them. They are read, never imported."""
    for package in PACKAGES:
        copy = Path(_sources.name, "trainalgo", package)
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(ROOT / package, copy, ignore=shutil.ignore_patterns("__pycache__"))
    config.plugins["mkdocstrings"].config["handlers"]["python"]["paths"] = [_sources.name]


def on_shutdown() -> None:
    _sources.cleanup()


def on_files(files: Files, config: MkDocsConfig) -> None:
    for name, uri in ROOT_PAGES.items():
        files.append(File.generated(config, uri, abs_src_path=str(ROOT / name)))
    source: Any = griffe.load("trainalgo", search_paths=[_sources.name], allow_inspection=False)
    # griffe finds exports only in `__all__`. Those of `algos` are the imports of its stub.
    source["algos"].exports = [name for name in source["algos"].imports if name != "lazy_loader"]
    public = {source[p][name].canonical_path for p in PACKAGES for name in source[p].exports}
    for package in PACKAGES:
        text = "\n\n".join(_reference(source[package], public))
        files.append(File.generated(config, f"api/{package}.md", content=text))


def _reference(package: Any, public: set[str]) -> Iterator[str]:
    yield f"# {package.path}\n\n{package.docstring.value}"
    for name in sorted(package.exports, key=str.lower):
        entry = f"::: {package.path}.{name}"
        if package[name].is_class:
            members = list(_members(package[name].final_target, public))
            entry += f"\n    options: {{members: {members}, inherited_members: {members}}}"
        yield entry


def _members(kind: Any, public: set[str]) -> Iterator[str]:
    """What is documented, and a method's settings; also from bases that have no entry."""
    above = {b.path for base in kind.mro() if base.path in public for b in (base, *base.mro())}
    is_method = "trainalgo.algos.pretext.base.PretextTrainingAlgo" in above
    for name, member in kind.all_members.items():
        if member.canonical_path.rpartition(".")[0] in above:
            continue
        if name.startswith("_") and name not in PUBLIC_DESPITE_THE_NAME:
            continue
        if member.docstring or (is_method and member.is_attribute and member.annotation):
            yield name


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Links are written for the repository. A file from outside docs/ is brought along."""
    here = posixpath.dirname(page.file.src_uri)
    folder = ROOT if page.file.src_uri in ROOT_PAGES.values() else ROOT / "docs" / here

    def relinked(match: re.Match[str]) -> str:
        target = Path(posixpath.normpath((folder / (match[2] or "")).as_posix()))
        if not (match[2] and target.is_file() and target.is_relative_to(ROOT)):
            return match[0]
        path = target.relative_to(ROOT).as_posix()
        if path in ROOT_PAGES or path.startswith("docs/"):
            uri = ROOT_PAGES.get(path, path.removeprefix("docs/"))
        else:
            uri = f"source/{path}" + ("" if target.suffix else ".txt")
            if files.get_file_from_path(uri) is None:
                files.append(File.generated(config, uri, abs_src_path=str(target)))
        return match[1] + posixpath.relpath(uri, here or ".")

    return CODE_OR_LINK.sub(relinked, markdown)
