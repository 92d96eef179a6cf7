import os
import signal
from contextlib import nullcontext

import jax
import pytest
from quick_compiles import unoptimised
from support import Crash, LinenNet, NNXNet

from trainalgo.algos.engine import trainer


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """Many tests, and the processes that they start, compile the same small programs."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    folder = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(shared / "compiled"))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True)
def quick_compiles(request):
    """Compiling is most of a quick test's time, and this takes a third off it."""
    marked = {marker.name for marker in request.node.iter_markers()} & {"slow", "optimised"}
    with nullcontext() if marked else unoptimised():
        yield


@pytest.fixture(params=["linen", "nnx"])
def net(request):
    """Makes a network with batch norm and dropout, in each of Flax's two styles."""
    return LinenNet if request.param == "linen" else NNXNet


@pytest.fixture
def at_steps(monkeypatch):
    """Maps steps to the signal that arrives, or the exception that strikes, on reaching them."""
    planned, dispatch = {}, trainer.Trainer._dispatch

    def interrupted(self, *args, **kwargs):
        chunk = dispatch(self, *args, **kwargs)
        event = planned.pop(chunk.end, None)
        if event is Crash:
            raise Crash
        for number in event if isinstance(event, list) else [event] if event else []:
            signal.raise_signal(number)
        return chunk

    monkeypatch.setattr(trainer, "CHUNK_SECONDS", 0)  # so that every step ends a chunk
    monkeypatch.setattr(trainer.Trainer, "_dispatch", interrupted)
    return planned
