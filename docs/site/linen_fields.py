"""Gives the models a signature in the API reference."""

import re
from typing import Annotated, Any, get_args, get_origin

import griffe

from trainalgo.models import _fields


def _plain(name: re.Match) -> str:
    """The type behind one of the private aliases by which fields are checked."""
    alias = getattr(_fields, name[0], None)
    if get_origin(alias) is not Annotated:
        return name[0]
    kind = get_args(alias)[0]
    return str(kind).removeprefix("collections.abc.") if get_origin(kind) else kind.__name__


class LinenFields(griffe.Extension):
    """Linen makes each module a dataclass at run time, which reading the source cannot show."""

    def on_class_instance(self, *, cls: griffe.Class, **_: Any) -> None:
        if cls.path.startswith("trainalgo.models.") and not cls.decorators:
            dataclass = griffe.ExprName("dataclasses.dataclass")
            cls.decorators.append(griffe.Decorator(dataclass, lineno=None, endlineno=None))

    def on_attribute_instance(self, *, attr: griffe.Attribute, **_: Any) -> None:
        if attr.path.startswith("trainalgo.models."):
            written = str(attr.annotation)
            if (plain := re.sub(r"\w+", _plain, written)) != written:
                attr.annotation = plain
