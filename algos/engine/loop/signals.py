"""Turning signals into a request that the loop answers at its next safe point."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..errors import RunPaused

SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, n)]


class Signals:
    """The handlers of one call of `run`.

    Attributes:
        deferring: whether a safe point will come. In a hand-written loop none does, and a signal
            raises at once.
        requested: the name of the signal that is waiting for one.
        forced: whether Ctrl-C came twice, so that nothing should be waited for.
    """

    def __init__(self) -> None:
        self.deferring = self.forced = self._shielded = False
        self.requested: str | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        self.deferring, self.forced, self.requested = False, False, None
        on_main_thread = threading.current_thread() is threading.main_thread()
        previous = {s: signal.signal(s, self._handle) for s in SIGNALS} if on_main_thread else {}
        try:
            yield
        finally:
            self.deferring, self.requested = False, None
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, _frame: Any) -> None:
        name = signal.Signals(number).name
        self.forced |= name == "SIGINT" and self.requested is not None
        first, self.requested = self.requested is None, self.requested or name
        if self.forced and not self._shielded:
            raise KeyboardInterrupt
        if first and not self.deferring:
            self.raise_if_requested()

    def request(self, name: str | None) -> None:
        """Asks for a stop as the signal `name` would, unless another came first."""
        self.requested = self.requested or name

    def raise_if_requested(self) -> None:
        if self.requested == "SIGINT":
            raise KeyboardInterrupt
        if self.requested is not None:
            raise RunPaused(self.requested)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        before, self.deferring = self.deferring, True
        try:
            yield
        finally:
            self.deferring = before
        if not before:
            self.raise_if_requested()

    @contextmanager
    def shield(self) -> Iterator[None]:
        """Holds back even a second Ctrl-C: between donating the state and storing the next
        one, an exception would leave the object without weights."""
        self._shielded = True
        try:
            yield
        finally:
            self._shielded = False
        if self.forced:
            raise KeyboardInterrupt
