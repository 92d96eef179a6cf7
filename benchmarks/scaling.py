"""An estimate of where data parallelism stops paying, and the memory that rematerialising saves.

The operations and the gradient's bytes are counted from each model's traced step. The times are a
model, not a measurement: computing at a fixed rate, then an all-reduce of the gradient that does
not overlap it, and a fixed cost for the step.
"""

import argparse
import math
from contextlib import nullcontext

import jax
import numpy as np

from trainalgo.algos import Optimization, SupervisedTraining
from trainalgo.algos.engine.adapters.remat import rematerializing
from trainalgo.algos.engine.tracing.jaxprs import count_flops
from trainalgo.data import Dataset
from trainalgo.models import MLP, S5, AdaTape, ResNet, Transformer, ViT

COUNTS = [2**power for power in range(9)]
IMAGE = ((224, 224, 3), np.float32)
VIT_S = {"patch_size": 16, "width": 384, "depth": 12, "heads": 6, "expansion": 4}
BERT = {"vocabulary": 32_000, "width": 768, "depth": 12, "heads": 12}
SPEECH = {"width": 96, "depth": 6, "state_size": 128, "blocks": 16, "bidirectional": True}
# The model, one example's shape and type, and the global batch.
WORKLOADS = {
    "MLP 108-256x4-2": (MLP(2, (256,) * 4), ((108,), np.float32), 512),
    "S5, 16,000 samples": (S5(35, **SPEECH), ((16_000, 1), np.float32), 256),
    "ResNet-18": (ResNet(1000, (2, 2, 2, 2), 64, "imagenet"), IMAGE, 1024),
    "Transformer, base, 512 tokens": (Transformer(2, **BERT), ((512,), np.int32), 256),
    "AdaTape-S/16": (AdaTape(1000, bank_patch_size=8, tape_length=10, **VIT_S), IMAGE, 4096),
}


def counted(model, shape, dtype):
    """The FLOPs of one example's forward and backward pass, and the bytes of the gradient."""
    x = jax.ShapeDtypeStruct((2, *shape), dtype)
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    gradient = jax.grad(lambda params, rest, x: model.apply(rest | {"params": params}, x).sum())
    params = variables.pop("params")
    flops = count_flops(jax.make_jaxpr(gradient)(params, variables, x)) / 2
    return flops, sum(4 * leaf.size for leaf in jax.tree.leaves(params))


def seconds(flops, size, count, flags):
    gigabytes = flags.node_gbs if count <= flags.per_node else flags.network_gbs
    exchange = 2 * (count - 1) / count * size / (gigabytes * 1e9)
    waiting = 1e-6 * (flags.step_us + 2 * flags.hop_us * math.log2(count))
    return flops / count / (flags.tflops * 1e12) + exchange + waiting


def estimate(flags):
    print("| Model | Batch | GFLOP a step | Gradient, MB | At 8 | At 64 | At 256 | Flattens at |")
    for name, (model, example, batch) in WORKLOADS.items():
        flops, size = counted(model, *example)
        times = {count: seconds(flops * batch, size, count, flags) for count in COUNTS}
        flat = next((n for n in COUNTS[:-1] if times[n] / times[2 * n] < 1.5), "past 256")
        gains = (f"{times[1] / times[count]:.1f}" for count in (8, 64, 256))
        cells = [
            name,
            f"{batch:,}",
            f"{flops * batch / 1e9:,.1f}",
            f"{size / 1e6:.1f}",
            *gains,
            flat,
        ]
        print("|", " | ".join(map(str, cells)), "|")


def memory(model, shape, rematerialize):
    """MiB that the backward pass keeps, and of the scratch space that XLA plans for the step."""
    batch = {"features": np.zeros((32, *shape), np.float32), "target": np.arange(32) % 2}
    options = Optimization(rematerialize=rematerialize)
    algo = SupervisedTraining(None, Dataset(batch), 32, model, optimization=options)

    def loss(params):
        with rematerializing() if rematerialize else nullcontext():
            return algo._loss(params, algo.state, batch, algo.context())[0]

    kept = jax.tree.leaves(jax.eval_shape(lambda params: jax.vjp(loss, params)[1], algo.params))
    compiled = jax.jit(algo.get_step_fn()).lower(algo.train_state, batch).compile()
    scratch = compiled.memory_analysis().temp_size_in_bytes
    return sum(leaf.size * leaf.dtype.itemsize for leaf in kept) / 2**20, scratch / 2**20


def rematerialising():
    for model, shape in (S5(2), (784, 1)), (ViT(2), (32, 32, 3)):
        for on in (False, True):
            kept, scratch = memory(model, shape, on)
            print(f"{type(model).__name__}, {on=}: keeps {kept:.0f} MiB, plans {scratch:.0f} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tflops", type=float, default=100, help="sustained by one accelerator")
    parser.add_argument("--per-node", type=int, default=8)
    parser.add_argument("--node-gbs", type=float, default=200, help="GB/s within a node")
    parser.add_argument("--network-gbs", type=float, default=25, help="GB/s between nodes")
    parser.add_argument("--hop-us", type=float, default=10, help="latency of one stage")
    parser.add_argument("--step-us", type=float, default=100, help="the fixed cost of a step")
    parser.add_argument("--memory", action="store_true", help="compare rematerialising instead")
    flags = parser.parse_args()
    rematerialising() if flags.memory else estimate(flags)
