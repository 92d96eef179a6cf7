"""A safetensors file as the source of a warm start, under Flax's names or PyTorch's."""

import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import unflatten_dict

from ...engine.adapters.layers import STATISTICS, Layer, intercepting
from ...engine.errors import require
from ...engine.step.trees import named_leaves
from ...lora import plain_path
from ...pretrained.files import read_safetensors
from ...pretrained.tensors import TORCH_NAMES, as_kernel
from .probes import Probe, Weights


def renamed(path: str, rename: Mapping[str, str]) -> str:
    for old, new in rename.items():
        if not old or f"{path}/".startswith(f"{old}/"):
            return "/".join(part for part in (new, path[len(old) :].lstrip("/")) if part)
    return path


def _check_layout(probe: Probe, file: Path, turned: Mapping[str, int]) -> None:
    """Refuses the two uses of PyTorch's convolutions whose weights fit, but in another order."""

    def check(layer: Layer, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        name = plain_path("/".join(layer.path))
        require(
            not (name in turned and layer.kind.__name__ == "ConvTranspose"),
            f"{file} has PyTorch's weights for {name}, a transposed convolution, whose padding and "
            "kernel differ from Flax's. Convert them yourself, and pass the parameters.",
        )
        return call(*args, **kwargs)

    with intercepting(check):
        equations = probe.jaxpr().eqns
    reordered = {id(eqn.outvars[0]) for eqn in equations if eqn.primitive.name == "transpose"}
    for eqn in (eqn for eqn in equations if eqn.primitive.name == "reshape"):
        given: Any = eqn.invars[0].aval
        is_flattened = eqn.params["new_sizes"] == (*given.shape[:1], math.prod(given.shape[1:]))
        require(
            not (is_flattened and math.prod(given.shape[1:-1]) > 1 and 2 in turned.values())
            or id(eqn.invars[0]) in reordered,
            f"{file} has PyTorch's weights, and PyTorch flattens the channels first, but this "
            f"model flattens {given.shape} with them last. Put jnp.moveaxis(x, -1, 1) before that.",
        )


def read_weights(probe: Probe, file: Path, rename: Mapping[str, str]) -> Weights:
    """The file's tensors as trees, whose paths are their names split at "." and "/".

    A layer of the model that lacks a tensor's last name gets it under its own word for that, so
    PyTorch's "weight" becomes a transposed "kernel", a "scale" or an "embedding".
    """
    require(file.is_file(), f"{file} does not exist. Name a .safetensors file or a run directory.")
    own = named_leaves(probe.algo.params) | named_leaves(probe.algo.state.get(STATISTICS, {}))
    paths, found = set(map(plain_path, own)), dict[tuple[str, ...], np.ndarray]()
    turned = {}  # by layer, the rank of a kernel that came from PyTorch
    for name, tensor in read_safetensors(file).items():
        *layer, leaf = re.split("[./]", re.sub(f"^(params|{STATISTICS})[./]", "", name))
        for ours, theirs in TORCH_NAMES.items():
            if leaf == theirs and (path := renamed("/".join([*layer, ours]), rename)) in paths:
                if (leaf := ours) == "kernel":
                    tensor, turned[path.rpartition("/")[0]] = as_kernel(tensor), tensor.ndim
                break
        if leaf != "num_batches_tracked":
            found[*layer, leaf] = tensor
    if max(turned.values(), default=0) > 2:
        _check_layout(probe, file, turned)
    tree = unflatten_dict(found)
    return tree, {STATISTICS: tree}
