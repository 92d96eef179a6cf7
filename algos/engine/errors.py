"""The exceptions that training raises, and helpers for wording them."""

import errno
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from trainalgo.data.errors import listed as listed
from trainalgo.data.errors import suggestion

REQUEUE_STATUS = 75  # EX_TEMPFAIL in sysexits.h


class ConfigError(ValueError):
    """A setting, model or subclass that cannot work. The message names the fix."""


class DivergenceError(FloatingPointError):
    """The loss or its gradient stayed non-finite."""


class RunDirectoryError(RuntimeError):
    """The run directory is busy, unwritable, damaged or holds a different run."""


class DifferentRun(RunDirectoryError):
    def __init__(
        self, logdir: Path, differences: list[str], can_continue: bool, remark: str = ""
    ) -> None:
        self.summary = f"{logdir} holds a different run: {listed(differences, most=6)}.{remark}"
        self.choices = "'new' trains in a folder beside it"
        if can_continue:
            self.choices += ", and 'continue' carries on from its checkpoint regardless"
        super().__init__(
            f"{self.summary} Nothing was changed. Choose another logdir, go back to the earlier "
            f"settings, or pass checkpoints=Checkpoints(on_change=...): {self.choices}. "
            "Checkpoints(restart='LABEL') sets it aside, and starts afresh."
        )


class RunPaused(SystemExit):
    """SIGTERM, SIGUSR1 or `max_time` stopped the run. Uncaught, it exits with status 75."""

    def __init__(self, reason: str) -> None:
        super().__init__(REQUEUE_STATUS)
        self.reason = reason

    def __str__(self) -> str:
        return f"paused by {self.reason}"


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known name, or lists them all."""
    names = sorted(known)
    return suggestion(name, names).strip() or f"Choose from: {listed(names, most=30)}."


def warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=3)


def require(condition: object, message: str) -> None:
    if not condition:
        raise ConfigError(message)


@contextmanager
def writing(folder: Path, errors: type[Exception] = OSError) -> Iterator[None]:
    """Turns a failure to write into `folder` into an error that says what to do."""
    try:
        yield
    except errors as error:
        # Orbax's storage layer reports system errors as text only.
        text = f"{getattr(error, 'strerror', None) or error}"
        full = (os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
        if cause := next((message for message in full if message in text), None):
            text, fix = cause, "Free some space and run again to resume"
        else:
            fix = "Make it a writable folder, or choose another logdir"
        raise RunDirectoryError(
            f"Cannot write to {folder}: {text[:300]}. {fix}; earlier checkpoints are whole."
        ) from error
