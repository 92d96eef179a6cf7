"""Small runs of five algorithms, and a program that trains them on whatever devices it is given.

python device_cases.py OUT CASE[:DEVICES[:sharded]]... writes each result to OUT as an .npz file.
"""

import functools
import sys
from pathlib import Path

import jax
import numpy as np

from trainalgo import algos
from trainalgo.algos import Execution, Optimization
from trainalgo.algos.engine.step.trees import named_leaves, to_host
from trainalgo.data import Dataset
from trainalgo.models import MLP, S5

CASES = ("supervised", "q_match", "simclr", "slots", "s5")
ROWS, HELD_OUT, BATCH = 48, 21, 16


def data(shape, **more):
    random = np.random.default_rng(0)
    x = random.random((ROWS + HELD_OUT, *shape), np.float32)
    arrays = {"features": x, **{name: draw(random, len(x)) for name, draw in more.items()}}
    return Dataset(
        *({k: a[s] for k, a in arrays.items()} for s in (slice(ROWS), slice(ROWS, None)))
    )


def labels(random, rows):
    return random.integers(0, 3, rows)


def build(case, logdir=None, batch_size=BATCH, **options):
    """With momentum, since Adam would blow rounding up wherever a gradient is nearly zero."""
    from slot_support import tiny  # it starts JAX, which must wait until the hosts have joined

    options = {"epochs": 2, "optimizer": "momentum", "learning_rate": 0.02} | options
    options.setdefault("optimization", Optimization(clip_norm=0.5))
    encoder = MLP(None, hidden=(16,), norm="batch", dropout=0.1)
    heads = {"head_width": 16, "projection_width": 8}
    kind, dataset, model, own = {
        "supervised": (
            algos.SupervisedTraining,
            data([8], target=labels),
            encoder.clone(outputs=3),
            {"mixup": 0.4},
        ),
        "q_match": (algos.QMatch, data([8]), encoder, heads | {"queue_size": 24}),
        "simclr": (algos.SimCLR, data([8]), encoder, heads),
        "slots": (
            algos.SlotAttentionTraining,
            data([2, 8, 8, 3]),
            tiny(initial="gaussian", slots=3),
            {"pictures": 1},
        ),
        "s5": (
            algos.SupervisedTraining,
            data([6, 2], target=labels, lengths=lambda random, rows: random.integers(1, 7, rows)),
            S5(3, width=8, depth=1, state_size=8, dropout=0.1),
            {"length_buckets": 2},
        ),
    }[case]
    return kind(logdir, dataset, batch_size, model, **own, **options)


def outcome(algo):
    algo.run()
    train = algo.train_state
    arrays = named_leaves({"weights": (train.params, train.state, train.algo_state)})
    arrays |= {name: column for name, column in algo.history.items() if name.endswith("loss")}
    arrays |= algo.evaluate()
    return {name: to_host(array) for name, array in arrays.items()}


@functools.cache
def on_one_device(case):
    return outcome(build(case, execution=Execution(devices=1)))


def assert_like_one_device(found, case):
    """Counts are exact. The rest differs by the order of its sums."""
    expected = on_one_device(case)
    assert set(found) == set(expected)
    for name, value in expected.items():
        tolerance = 0 if name in ("accuracy", "confusion_matrix") else 1e-4
        np.testing.assert_allclose(found[name], value, tolerance, tolerance / 10, err_msg=name)
    assert "confusion_matrix" not in found or found["confusion_matrix"].sum() == HELD_OUT


def main(out, *runs):
    for run in runs:
        case, devices, sharded, *_ = *run.split(":"), "", ""
        execution = Execution(devices=int(devices or 0) or None, shard_parameters=bool(sharded))
        found = outcome(build(case, Path(out, run), execution=execution))
        np.savez(Path(out, f"{run}-{jax.process_index()}.npz"), **found)


if __name__ == "__main__":
    if sys.argv[1] == "--host":
        algos.Hosts(sys.argv[2], 2, int(sys.argv[3])).join()
        del sys.argv[1:4]
    main(*sys.argv[1:])
