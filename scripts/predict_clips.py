"""The part of the predict script that serves slot runs."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainalgo.algos import TrainedRun


def handles(run: "TrainedRun") -> bool:
    """Whether `run` trained a slot model."""
    from trainalgo.algos.slots.segmenting import MEMORY_KEY

    return MEMORY_KEY in run.memory


def predict_clips(
    run: "TrainedRun", data: str, out: str | None, boxes: tuple[float, ...] = ()
) -> None:
    """Segments the clip at `data` into the folder `out`; by default one named after the clip."""
    from trainalgo.algos.slots.export import export_masks

    folder = out or f"{Path(data).absolute().stem}-masks"
    print(*export_masks(run, data, folder, boxes), sep="\n")
