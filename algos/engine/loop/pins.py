"""Epochs in which the run made something that a file cannot hold, such as an Optax optimiser.

A checkpoint keeps the position of each. A resumed run goes through their bodies and callbacks
again, without training, and so makes the same things.
"""

from typing import TYPE_CHECKING, Any

from ..errors import ConfigError
from ..run_state import Progress
from ..storage import run_state_format
from ..storage.saved_values import Packer
from ..tracing.python_state import changes

if TYPE_CHECKING:
    from ..wiring import Engine

MOST_PINS = 4  # each holds copies of the training state


def _refusal(paths: list[str], cause: str) -> ConfigError:
    return ConfigError(
        f"A checkpoint cannot hold {run_state_format.shown(paths)}, {cause}, so a resumed run "
        "would differ. Keep such state in numbers, arrays, containers or plain objects; make it "
        "anew in each epoch; or turn saving off with checkpoints=Checkpoints(keep=0)."
    )


class Pins:
    """Attributes:
    kept: for each epoch, oldest first, the "paths" that it made last, and its "position".
    """

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self.kept: list[dict[str, Any]] = []

    def note_epoch(self, baseline: run_state_format.Baseline, progress: Progress) -> None:
        """After the callbacks of the open epoch. `progress` is what it was before them."""
        engine = self._engine
        opening = engine.epochs.replay.opening
        changed = Packer(
            changes(engine.host.capture(), opening), opening, opening, engine.host.classes
        )
        if changed.stuck:
            raise _refusal(changed.stuck, "which the loop changes in place")
        if not changed.made:
            return
        earlier = (
            pin | {"paths": [path for path in pin["paths"] if path not in changed.made]}
            for pin in self.kept
        )
        kept = [pin for pin in earlier if pin["paths"]]
        if len(kept) >= MOST_PINS and changed.needed:
            raise _refusal(changed.needed, "to which the loop keeps adding such objects")
        if len(kept) >= MOST_PINS // 2 and not changed.needed:  # figures, say, must leave room
            return
        packed = run_state_format.pack(engine, baseline, progress)
        self.kept = [*kept, {"paths": list(changed.made), "position": packed}]

    def positions(self, saved: dict[str, Any], loop: int) -> list[dict[str, Any]]:
        """Those of the loop numbered `loop`, for `position.unpack`."""
        found = (pin["position"] for pin in self.kept)
        return [
            pinned | {"history": saved["history"][: pinned["progress"]["epoch"]]}
            for pinned in found
            if pinned["progress"]["loop"] == loop
        ]
