"""Gives the models a signature in the API reference."""

from typing import Any

import griffe


class LinenFields(griffe.Extension):
    """Linen makes each module a dataclass at run time, which reading the source cannot show."""

    def on_class_instance(self, *, cls: griffe.Class, **_: Any) -> None:
        if cls.path.startswith("trainalgo.models.") and not cls.decorators:
            dataclass = griffe.ExprName("dataclasses.dataclass")
            cls.decorators.append(griffe.Decorator(dataclass, lineno=None, endlineno=None))
