"""The rules of docs/architecture.md that import-linter cannot state."""

import ast
from collections import Counter

import pytest
from support import ROOT, make

from trainalgo.algos.engine.wiring import Engine

SOURCE = {
    path.relative_to(ROOT): ast.parse(path.read_text(encoding="utf-8"))
    for folder in ("algos", "data", "models", "scripts")
    for path in (ROOT / folder).rglob("*.py")
}


def test_no_folder_has_more_than_25_modules():
    modules = (path for path in SOURCE if path.name != "__init__.py")
    assert max(Counter(path.parent for path in modules).values()) <= 25


def test_every_package_says_what_it_is_for():
    packages = {path: tree for path, tree in SOURCE.items() if path.name == "__init__.py"}
    assert [path for path, tree in packages.items() if not ast.get_docstring(tree)] == []


@pytest.mark.parametrize("name", ["_engine", "_optimizer_spec", "_total_steps"])
def test_built_in_algorithms_use_only_what_a_subclass_can(name):
    base_class = ("algos/base.py", "algos/base_attributes.py")
    allowed = base_class if name == "_engine" else (*base_class, "algos/engine/")
    users = {
        path.as_posix()
        for path, tree in SOURCE.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and node.attr == name
    }
    assert users and [path for path in users if not path.startswith(allowed)] == []


def test_the_parts_of_the_engine_hold_neither_it_nor_each_other_in_a_ring():
    algo = make(epochs=1)
    algo.run()

    def depth(part, holders):
        assert not any(part is holder for holder in holders), [*holders, part]
        held = (getattr(value, "__self__", value) for value in vars(part).values())
        parts = [
            value
            for value in held
            if type(value).__module__.startswith("trainalgo.algos.engine.") and vars_of(value)
        ]
        assert not any(isinstance(value, Engine) for value in parts)
        return 1 + max((depth(value, [*holders, part]) for value in parts), default=0)

    assert depth(algo._engine, []) > 5


def vars_of(value):
    return getattr(value, "__dict__", None)
