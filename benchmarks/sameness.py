"""The seconds that it takes to show that a run, or a compiled program, is the same as another.

They are added up within one process, for a short job and for the sweep of `sweeps.py`. The first
member of a sweep has to be traced anyway, so only the tracing of the others counts.

    python benchmarks/sameness.py
"""

import collections
import tempfile
import time

import sweeps
from workloads import WORKLOADS

from trainalgo.algos import Execution, SupervisedTraining
from trainalgo.algos.engine import wiring
from trainalgo.algos.engine.algorithm import interface, reach
from trainalgo.algos.engine.devices import array_feeds, step_programs
from trainalgo.algos.engine.storage import identity
from trainalgo.algos.engine.tracing import python_state, sharing
from trainalgo.data import Dataset

TRACING = "tracing each member"
PARTS = {
    "following the code": [(reach.Reach, "__init__"), (interface.Algorithm, "_outer_variables")],
    "hashing data and weights": [
        (identity, "data_digests"),
        (identity, "weights_signature"),
        (array_feeds, "_checksums"),
    ],
    "hashing the trace": [(identity, "trace_digest")],
    "copying the state": [(python_state.PythonState, "capture")],
    TRACING: [
        (step_programs.StepProgram, "__init__"),
        (step_programs.EvalProgram, "__init__"),
        (sharing._SharedJit, "executable"),
    ],
}
spent, calls = collections.Counter(), collections.Counter()


def count(owner, name: str, label: str) -> None:
    function = getattr(owner, name)

    def timed(*args, **kwargs):
        calls[label] += 1
        start = time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            if label != TRACING or calls["algorithms"] > 1:
                spent[label] += time.perf_counter() - start

    setattr(owner, name, timed)


def short_job(folder: str) -> None:
    work = WORKLOADS["small-mlp"]
    data = Dataset.from_arrays(*work.arrays(), validation_share=0.02)
    options = {"steps": sweeps.STEPS, "execution": Execution(progress=False)}
    SupervisedTraining(folder, data, work.batch_size, work.model, **options).run()


def report(title: str, job) -> None:
    spent.clear()
    calls.clear()
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        job(folder)
        wall = time.perf_counter() - start
    print(f"{title}: {sum(spent[label] for label in PARTS):.2f} of {wall:.1f} s")
    for label in PARTS:
        print(f"  {label:28}{spent[label]:6.2f} s")


if __name__ == "__main__":
    count(wiring.Engine, "__init__", "algorithms")
    for label, places in PARTS.items():
        for place in places:
            count(*place, label)
    report("A short job", short_job)
    report("A sweep of 16", lambda folder: sweeps.train("sweep", folder))
