"""Self-supervised methods for tables, one to a file. `trainalgo.algos` exports their classes."""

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

# The comparison's defaults stand here, so that the script's flags can show them without JAX.
DEFAULT_METHOD = "q_match"
DEFAULT_ENCODER = {"hidden": (256, 256, 256), "norm": "batch"}
FINETUNE_RATES = (2e-4, 1e-3, 5e-3)
WARMUP_STEPS = 100


def names_file(algo: str) -> bool:
    """Whether this value of `--algo` has a Python file executed."""
    return ":" in algo or algo.endswith(".py")
