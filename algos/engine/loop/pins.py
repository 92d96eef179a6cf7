"""Epochs in which the run made something that a file cannot hold, such as an Optax optimiser.

A pin is such an epoch's "position", and the "paths" of the values that it made last. A
resumed run goes through the pinned bodies and callbacks again, without training, and so makes
the same things.
"""

from typing import Any

from ..algorithm.interface import Algorithm
from ..errors import ConfigError
from ..progress import Progress
from ..run_state import RunState
from ..storage.run_state_format import pack_position, shown
from ..storage.saved_values import Packer
from ..tracing.python_state import changes

MOST_PINS = 4  # each holds copies of the training state


def _refusal(paths: list[str], cause: str) -> ConfigError:
    return ConfigError(
        f"A checkpoint cannot hold {shown(paths)}, {cause}, so a resumed run "
        "would differ. Keep such state in numbers, arrays, containers or plain objects; make it "
        "anew in each epoch; or turn saving off with checkpoints=Checkpoints(keep=0)."
    )


def pin_epoch(algo: Algorithm, run: RunState, progress: Progress) -> None:
    """Pins the open epoch if need be, after its callbacks. `progress` is that before them."""
    opening, python = run.body.opening, run.python
    changed = Packer(changes(python.capture(), opening), opening, opening, python.classes)
    if changed.stuck:
        raise _refusal(changed.stuck, "which the loop changes in place")
    if not changed.made:
        return
    earlier = (
        pin | {"paths": [path for path in pin["paths"] if path not in changed.made]}
        for pin in run.pins
    )
    kept = [pin for pin in earlier if pin["paths"]]
    if len(kept) >= MOST_PINS and changed.needed:
        raise _refusal(changed.needed, "to which the loop keeps adding such objects")
    if len(kept) >= MOST_PINS // 2 and not changed.needed:  # figures and the like must leave room
        return
    position = pack_position(algo, run, progress)
    run.pins = [*kept, {"paths": list(changed.made), "position": position}]


def pinned_positions(run: RunState, history: list[Any], loop: int) -> list[dict[str, Any]]:
    """The positions in the loop numbered `loop`, for `run_state_format.unpack`."""
    found = (pin["position"] for pin in run.pins)
    return [
        pinned | {"history": history[: pinned["progress"]["epoch"]]}
        for pinned in found
        if pinned["progress"]["loop"] == loop
    ]
