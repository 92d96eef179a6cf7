"""Self-supervised methods, one to a file. `trainalgo.algos` exports their classes.

A method extends `base.PretextTrainingAlgo`, declares its settings with the types of `settings`, and
builds its loss from `parts`, and from views or `corruption`. The base class stops early, and
watches embeddings through `collapse` and `neighbours`. `registry` finds a method by name, and
`defaults` fills in its settings for the comparison and `PretextTransformer`.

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
    "byol": "BYOL",
    "lejepa": "LeJEPA",
    "mae": "MAE",
    "ts2vec": "TS2Vec",
}
"""Each class by its module's name, which is also its name for `--algo`."""

# The comparison's defaults. They are here so that a command's help can show them without JAX.
DEFAULT_METHODS = {"table": "q_match", "images": "simclr", "series": "ts2vec"}
DEFAULT_ENCODER = {"hidden": (256, 256, 256), "norm": "batch"}
WARMUP_STEPS = 100


def names_file(algo: str) -> bool:
    """Whether this value of `--algo` has a Python file executed."""
    return ":" in algo or algo.endswith(".py")
