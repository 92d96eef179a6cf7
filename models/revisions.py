"""Corrections to the models, and how stored weights keep the layers that they were trained with.

A corrected model has a field `revision`. It is None where its other fields leave the correction
no effect, so that such a model equals its stored self in every release.

Revision 1 is release 0.1, which stored no such field. Revision 2 has the original programs' gate
in `AdaTape`, padding in `ResNet`, hybrids in `FNet` and encoder in `InvariantSlotAttention`.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any, Literal

import flax.linen as nn
import jax

from . import _fields

FIRST, LATEST = 1, 2
Revision = Literal[None, 1, 2]
_default = contextvars.ContextVar("revision", default=LATEST)


class Revised:
    """Mixed into a model, which declares the field and calls `_settle_revision` when built."""

    revision: Revision

    def _revisions_differ(self) -> bool:
        """Whether the revision changes what a model with these fields computes."""
        raise NotImplementedError

    def _settle_revision(self: Any) -> None:
        _fields.check_field(self, "revision", Revision)
        revision = int(self.revision or _default.get()) if self._revisions_differ() else None
        object.__setattr__(self, "revision", revision)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"revision": FIRST} | state)
        self._settle_revision()


@contextlib.contextmanager
def default_revision(revision: int) -> Iterator[None]:
    """Sets the revision of models built within the block, such as those inside a user's module."""
    token = _default.set(revision)
    try:
        yield
    finally:
        _default.reset(token)


def _fields_of(module: nn.Module) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(module) if field.init]
    return {name: getattr(module, name) for name in names if name != "parent"}


def at_revision(value: Any, revision: int) -> Any:
    """A model, with itself and the modules in its fields at `revision`."""
    if not isinstance(value, nn.Module):
        return value
    changes: dict[str, Any] = {}
    for name, held in _fields_of(value).items():
        if any(_revisions_in(leaf) - {revision} for leaf in jax.tree.leaves(held)):
            changes[name] = jax.tree.map(lambda leaf: at_revision(leaf, revision), held)
    if isinstance(value, Revised) and value.revision not in (None, revision):
        changes["revision"] = revision
    return value.clone(**changes) if changes else value


def _revisions_in(value: object) -> set[int]:
    if not isinstance(value, nn.Module):
        return set()
    own = {value.revision} if isinstance(value, Revised) and value.revision else set()
    return own.union(*map(_revisions_in, jax.tree.leaves(_fields_of(value))))


def revision_of(model: object) -> int | None:
    """The revision of a model and of the modules in its fields; None if they differ."""
    found = _revisions_in(model) or {LATEST}
    return found.pop() if len(found) == 1 else None


def check_weights_suit(source: object, model: object) -> None:
    """Refuses weights of another revision, which may fit in shape yet compute something else."""
    trained, asked = _revisions_in(source), _revisions_in(model)
    if trained and asked and trained != asked:
        raise ValueError(
            f"These weights were trained at revision={min(trained)} of their model, whose layers "
            f"differ from those of revision={max(asked)}. Build the model with "
            f"revision={min(trained)}."
        )
