"""The training loops that `peers.py` compares. Each file imports only its own framework.

Each has `train(job)`, which starts from the job's weights, reshuffles every epoch, and uses AdamW
with decay on all but biases and normalisation layers.
"""

from typing import NamedTuple


class Contender(NamedTuple):
    """`variants` are ways to run it, of which the fastest counts."""

    title: str
    module: str
    needs: tuple[str, ...] = ()
    variants: tuple[str, ...] = ("",)
    compiles: bool = True
    every_workload: bool = False


# In the order of their turns, so that trainalgo runs beside its closest rivals.
CONTENDERS = {
    "jax": Contender("Bare JAX", "bare_jax", (), ("per step", "scanned"), every_workload=True),
    "trainalgo": Contender("trainalgo", "with_trainalgo", every_workload=True),
    "keras": Contender("Keras", "with_keras", ("keras",), ("32 steps", "1 step")),
    "torch": Contender("PyTorch", "plain_torch", ("torch",), compiles=False),
    "lightning": Contender("Lightning", "with_lightning", ("torch", "lightning"), compiles=False),
    "by-hand": Contender("trainalgo, by hand", "by_hand"),
}
PEERS = ("keras", "torch", "lightning")
