"""How a script behaves as a process: its folder, its memory, its messages and its exit status."""

import ctypes
import os
import platform
import signal
import sys
import time
import uuid
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NoReturn

from trainalgo import algos
from trainalgo.algos import ConfigError, DivergenceError, Hosts, RunDirectoryError
from trainalgo.algos.engine import hosts
from trainalgo.algos.engine.errors import REQUEUE_STATUS, DifferentRun, require, warn
from trainalgo.algos.engine.loop.signals import SIGNALS
from trainalgo.algos.engine.reporting.progress_bar import waiting
from trainalgo.algos.engine.storage.run_directory import require_one_host

M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h
INTERRUPT_STATUS, LINGER_SECONDS = 130, 5
LOST_HOST = "The hosts could not compute together; one may be gone. The same commands resume."


def new_logdir(data: str) -> str:
    name = Path(data).name.partition(".")[0] or "run"
    return str(Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"))


def keep_freed_memory() -> None:
    """Has glibc reuse large blocks. Call it before JAX starts its threads; results do not change.

    XLA allocates its scratch space anew for each dispatch. Above 32 MiB glibc maps and unmaps such
    a block every time, and touching fresh pages can take longer than the step's arithmetic. Only
    the main arena can hold a block of any size, hence the one arena.
    """
    if platform.libc_ver()[0] != "glibc" or any(name.startswith("MALLOC_") for name in os.environ):
        return
    for option, value in ((M_ARENA_MAX, 1), (M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, 2**31 - 1)):
        ctypes.CDLL(None).mallopt(option, value)


def prepare_process() -> None:
    """Sets up the allocator and the compilation cache. Call it before JAX computes."""
    keep_freed_memory()
    if os.environ.get("JAX_ENABLE_COMPILATION_CACHE", "").lower() not in ("0", "false"):
        try:
            algos.enable_compilation_cache()
        except ConfigError as error:
            warn(f"Compiling without a cache. {error} Set JAX_COMPILATION_CACHE_DIR to name one.")


def working(activity: str, flags: object = None) -> AbstractContextManager[None]:
    """Announces an activity that lasts, unless `flags` have --no-progress."""
    wanted = getattr(getattr(flags, "execution", None), "progress", True)
    return waiting(activity, wanted and hosts.leads())


def join_hosts(cluster: Hosts, logdir: str | None) -> None:
    """Connects to the other hosts, if any, and silences all but the first."""
    require(
        logdir or not cluster.several, "Several hosts need a --logdir, in a folder that they share."
    )
    require_one_host(logdir, cluster.several)
    cluster.join()
    if not hosts.leads():
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115 (until the process ends)
        warnings.simplefilter("ignore")


def _fail(message: str) -> NoReturn:
    if hosts.several():  # an orderly exit would wait for hosts that are waiting for this one
        print(message, file=sys.stderr, flush=True)
        _exit_now(1)
    sys.exit(message)


def _as_flags(text: object) -> str:
    return str(text).replace("Execution(debug=True)", "--debug")


def _exit_now(status: int) -> NoReturn:
    """Exits without waiting for threads, since the checkpoint is already saved."""
    sys.stdout.flush()
    if hosts.several() and hosts.leads():
        # JAX aborts the other hosts once the first is gone, so let them print their errors.
        time.sleep(LINGER_SECONDS)
    os._exit(status)


@contextmanager
def as_script(farewell: str = "") -> Iterator[None]:
    """Mistakes are reported without a traceback, and signals give the documented statuses.

    `farewell` is printed if a signal comes while nothing is training.
    """

    # During training the run's own handlers take over; before and after, nothing needs saving.
    # These handlers exit directly, since JAX's garbage collection hook can swallow exceptions.
    def stop(number: int, _frame: object) -> NoReturn:
        if farewell:
            os.write(2, f"{farewell}\n".encode())
        os._exit(INTERRUPT_STATUS if number == signal.SIGINT else REQUEUE_STATUS)

    previous = {number: signal.signal(number, stop) for number in SIGNALS}
    formatter = warnings.formatwarning
    warnings.formatwarning = lambda text, *_, **__: f"warning: {_as_flags(text)}\n"
    try:
        yield
    except KeyboardInterrupt:
        _exit_now(INTERRUPT_STATUS)
    except BrokenPipeError:  # as from `--help | head`
        os._exit(1)
    except DifferentRun as error:
        _fail(
            f"error: {error.summary} Nothing was changed. Choose another --logdir, go back to the "
            f"settings in its config.json, or pass --checkpoints.on-change: {error.choices}. "
            "--checkpoints.restart LABEL sets it aside, and starts afresh."
        )
    except (ValueError, OSError, DivergenceError, RunDirectoryError) as error:
        if hosts.several() and "Gloo" in str(error):
            _fail(f"error: {LOST_HOST} ({str(error)[:200]})")
        _fail(f"error: {_as_flags(error)}")
    except RuntimeError as error:
        if not (hosts.several() and type(error).__name__ == "JaxRuntimeError"):
            raise
        _fail(f"error: {LOST_HOST} ({str(error)[:200]})")
    finally:
        warnings.formatwarning = formatter
        for number, handler in previous.items():
            signal.signal(number, handler)
