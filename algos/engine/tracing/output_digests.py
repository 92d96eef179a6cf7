"""A digest of what some outputs of a jaxpr compute, whatever else the jaxpr does."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from .digests import array_digest, digest

PLACES = re.compile(r"0x[0-9a-f]+| at \S+:\d+")


class CallsPython(Exception):
    """The jaxpr calls back into code that it does not show."""


def output_digest(closed: Any, inputs: Sequence[str], outputs: Sequence[str | None]) -> str:
    """`inputs` and `outputs` name those of the closed jaxpr. An output of None is left out.

    A value is marked by its operation and the marks of its operands, so the order of independent
    operations plays no part, nor does an input that goes unused.
    """
    # Dead code is eliminated for the sake of scans and branches, which are marked as a whole.
    jaxpr, _ = dce_jaxpr(closed.jaxpr, [name is not None for name in outputs], instantiate=True)
    marks = _marks(jaxpr, closed.consts, inputs, {})
    return digest([*filter(None, outputs), *marks])


def _parameter(value: Any, known: dict[int, str]) -> str:
    if hasattr(value, "eqns"):
        if id(value) not in known:
            jaxpr = getattr(value, "jaxpr", value)
            inputs = [str(number) for number in range(len(jaxpr.invars))]
            known[id(value)] = digest(_marks(jaxpr, getattr(value, "consts", ()), inputs, known))
        return known[id(value)]
    if isinstance(value, tuple | list):
        return f"({', '.join(_parameter(item, known) for item in value)})"
    return array_digest(value) if isinstance(value, np.ndarray) else PLACES.sub("", repr(value))


def _marks(jaxpr: Any, consts: Any, inputs: Sequence[str], known: dict[int, str]) -> list[str]:
    """A mark for each output, and one for the effects. `known` has those of inner jaxprs, by id."""
    constants, effects = dict(zip(jaxpr.constvars, consts, strict=True)), ""
    pairs = zip(jaxpr.invars, inputs, strict=True)
    marks = {variable: f"{name} {variable.aval.str_short()}" for variable, name in pairs}

    def mark(atom: Any) -> str:
        if hasattr(atom, "val"):
            return f"{array_digest(atom.val)} {atom.aval.str_short()}"
        if atom not in marks:
            marks[atom] = array_digest(constants[atom])
        return marks[atom]

    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name.startswith("debug_"):
            continue
        if "callback" in name:
            raise CallsPython
        parameters = [f"{k}={_parameter(v, known)}" for k, v in sorted(equation.params.items())]
        head = digest([name, *parameters, *map(mark, equation.invars)])
        if equation.effects:  # such as a write to a mutable array, whose order matters
            head = effects = digest([effects, head])
        marks |= {out: f"{head}.{number} " for number, out in enumerate(equation.outvars)}
    return [*map(mark, jaxpr.outvars), effects]
