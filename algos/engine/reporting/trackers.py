"""`Trackers`: the named trackers of one algorithm, and when their runs begin and end."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from ..errors import RunPaused, nearest, require
from . import writers
from .services import SERVICES
from .tracker import Records, Status, Tracker


class Trackers:
    """`named` are those that `writer` names now. One that it named earlier is still ended."""

    def __init__(
        self,
        records: Records,
        step: Callable[[], int],
        label: Callable[[], str | None],
    ) -> None:
        self._records, self._step, self._label = records, step, label
        self._all: dict[str, Tracker] = {}
        self._depth = 0
        self.named: list[Tracker] = []

    def choose(self, names: list[str]) -> None:
        for name in names:
            require(
                name in SERVICES,
                f"No tracker is called {name!r}. {nearest(name, SERVICES)} TensorBoard needs no "
                "name: its events go to logdir beside those of any tracker or list of writers.",
            )
            require(
                find_spec(name),
                f"The writer {name!r} needs its package: pip install 'trainalgo[{name}]'",
            )
            if name not in self._all:
                parts = (self._records, self._step, self._label)
                self._all[name] = Tracker(name, SERVICES[name], *parts)
        self.named = [self._all[name] for name in dict.fromkeys(names)]

    def begin(
        self,
        saved_step: int | None,
        is_changed: bool,
        settings: Callable[[], Mapping[str, Any]],
        note: Callable[[str], None],
    ) -> None:
        """As `Tracker.begin`, for each. `settings` gives the hyperparameters."""
        for name in SERVICES.keys() - {tracker.name for tracker in self.named}:
            if saved_step is None and not self._step():
                self._records.save(name, None, {})  # the id of a run that this one replaces
            elif saved_step is not None and self._records.has(name):
                note(f"This run was tracked with the writer {name!r}, not given now.")
        for tracker in self.named:
            writers.write_hparams(tracker, settings())
            reached = tracker.begin(saved_step, is_changed)
            if saved_step is not None and reached > saved_step:
                outcome = "gets both attempts" if is_changed else "does not get them twice"
                steps = f"steps {saved_step + 1} to {reached}"
                note(f"{tracker.title} has {steps} already, and {outcome}.")

    def flush(self) -> None:
        for tracker in self.named:
            tracker.flush()

    @contextmanager
    def open(self) -> Iterator[None]:
        """The tracked runs end with the outermost of these blocks, and are marked with how."""
        status: Status = "finished"
        self._depth += 1
        try:
            yield
        except (RunPaused, KeyboardInterrupt):
            status = "paused"
            raise
        except BaseException as error:
            is_clean_exit = isinstance(error, SystemExit) and not error.code
            if not (is_clean_exit or isinstance(error, GeneratorExit)):  # the latter is a `break`
                status = "failed"
            raise
        finally:
            self._depth -= 1
            for tracker in () if self._depth else self._all.values():
                tracker.end(status)
