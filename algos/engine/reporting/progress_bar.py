"""Progress on standard error: a live bar in a terminal or notebook, plain lines in a log."""

import importlib.util
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from tqdm import tqdm

from ..notebooks import in_notebook

SECONDS_BETWEEN_LINES, SECONDS_UNANNOUNCED = 10.0, 4.0
METRICS_SHOWN = 3


@contextmanager
def waiting(activity: str, shown: bool = True) -> Iterator[None]:
    """For work that has no steps to count: if it lasts, a line gives its seconds now and then."""
    done, start = threading.Event(), time.monotonic()

    def announce() -> None:
        pause = SECONDS_UNANNOUNCED
        while shown and not done.wait(pause):
            tqdm.write(f"{activity}: {time.monotonic() - start:.0f} s so far.", file=sys.stderr)
            pause = SECONDS_BETWEEN_LINES

    (thread := threading.Thread(target=announce, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class Bar:
    def __init__(self, enabled: Callable[[], bool]) -> None:
        self._enabled = enabled
        self._live: Any = None
        self._total: int | None = None  # None while the bar is closed or disabled
        self._values: dict[str, float] = {}
        self._label = ""
        self._before_first_step = ExitStack()

    def open(self, step: int, total: int) -> None:
        if not self._enabled():
            return
        self._first = self._step = step
        self._total = total
        self._opened = self._printed = time.monotonic()
        if not in_notebook():  # where a thread's lines could land in another cell
            self._before_first_step.enter_context(waiting("Preparing and compiling"))
        if in_notebook() or sys.stderr.isatty():
            kind: Any = tqdm
            if in_notebook() and importlib.util.find_spec("ipywidgets"):
                kind = importlib.import_module("tqdm.notebook").tqdm
            self._live = kind(total=total, initial=step, unit="step", dynamic_ncols=True)

    def resize(self, total: int) -> None:
        if self._total is not None:
            self._total = total
        if self._live is not None:
            self._live.total = total

    def advance(self, step: int) -> None:
        if self._total is None:
            return
        self._before_first_step.close()
        self._step = step
        if self._live is not None:
            self._live.update(step - self._live.n)
        elif time.monotonic() - self._printed >= SECONDS_BETWEEN_LINES:
            self._print_line()

    def show(self, values: Mapping[str, float], label: str | None = None) -> None:
        self._before_first_step.close()
        self._values |= values
        self._label = label or self._label
        if self._live is not None:
            self._live.set_description_str(self._label, refresh=False)
            self._live.set_postfix_str(self._postfix(), refresh=False)

    def _postfix(self) -> str:
        shown = list(self._values.items())[:METRICS_SHOWN]
        return ", ".join(f"{name}={value:.4g}" for name, value in shown)

    def _print_line(self) -> None:
        self._printed = time.monotonic()
        line = tqdm.format_meter(
            self._step,
            max(self._total or 0, self._step),
            self._printed - self._opened,
            ncols=0,  # figures without the bar itself
            prefix=self._label,
            unit="step",
            postfix=self._postfix(),
            initial=self._first,
        )
        print(line, file=sys.stderr, flush=True)

    def note(self, text: str) -> None:
        if self._enabled():
            tqdm.write(text, file=sys.stderr)

    def close(self) -> None:
        self._before_first_step.close()
        if self._live is not None:
            self._live.close()
        elif self._total is not None:
            self._print_line()
        self._live = self._total = None
