import gc
import os
import signal
from contextlib import nullcontext

import jax
import pytest
from quick_compiles import unoptimised
from support import Crash, LinenNet, NNXNet

from trainalgo.algos.engine.loop import training


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """Many tests, and the processes that they start, compile the same small programs."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    folder = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(shared / "compiled"))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A hook, since a fixture would come too late for the fixtures that a module shares."""
    with nullcontext() if item.get_closest_marker("optimised") else unoptimised():
        return (yield)


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all the imported libraries


@pytest.fixture(params=["linen", "nnx"])
def net(request):
    """Makes a network with batch norm and dropout, in each of Flax's two styles."""
    return LinenNet if request.param == "linen" else NNXNet


@pytest.fixture
def at_steps(monkeypatch):
    """Maps steps to the signal that arrives, or the exception that strikes, on reaching them."""
    planned, dispatch = {}, training.Trainer._dispatch

    def interrupted(self, *args, **kwargs):
        chunk = dispatch(self, *args, **kwargs)
        event = planned.pop(chunk.end, None)
        if event is Crash:
            raise Crash
        for number in event if isinstance(event, list) else [event] if event else []:
            signal.raise_signal(number)
        return chunk

    monkeypatch.setattr(training, "CHUNK_SECONDS", 0)  # so that every step ends a chunk
    monkeypatch.setattr(training.Trainer, "_dispatch", interrupted)
    return planned
