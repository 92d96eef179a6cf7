"""Self-supervised methods, one to a file. `trainalgo.algos` exports their classes.

A method extends `base.PretextTrainingAlgo`, declares its settings with the types of `settings`, and
builds its loss from `corruption` and `parts`. The base class stops early, and watches embeddings
through `collapse`. `registry` finds a method by name, and fills in default settings for the
comparison and `PretextTransformer`.

`METHODS` lists them for the commands and the tests. This module imports no JAX.
"""

METHODS = {
    "q_match": "QMatch",
    "vime": "VIME",
    "tabnet": "TabNetReconstruction",
    "scarf": "SCARF",
    "simclr": "SimCLR",
    "simsiam": "SimSiam",
    "dino": "DINO",
    "i_mix": "IMix",
    "vicreg": "VICReg",
}
"""Each class by its module's name, which is also its name for `--algo`."""

# The comparison's defaults. They are here so that a command's help can show them without JAX.
DEFAULT_METHOD = "q_match"
DEFAULT_ENCODER = {"hidden": (256, 256, 256), "norm": "batch"}
FINETUNE_RATES = (2e-4, 1e-3, 5e-3)
WARMUP_STEPS = 100


def names_file(algo: str) -> bool:
    """Whether this value of `--algo` has a Python file executed."""
    return ":" in algo or algo.endswith(".py")
