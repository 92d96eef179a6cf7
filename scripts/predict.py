"""Apply a trained run to a new file."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from trainalgo import algos
from trainalgo.algos.engine.errors import require
from trainalgo.data import ReadOptions
from trainalgo.data.options import CellOptions
from trainalgo.scripts._shared.flags import FLAT
from trainalgo.scripts._shared.parsing import read_arguments
from trainalgo.scripts._shared.process import as_script, prepare_process, working


@dataclass(frozen=True)
class Flags:
    """Apply a trained run to a new file. A table gets a row for each of its rows, in order."""

    run: str
    """A run directory."""
    data: str
    """A file or folder of the kind that the run was trained on."""
    out: str | None = None
    """A .csv or .tsv file. Default: predictions.csv, or embeddings.csv. For a clip, the folder that
    gets its masks, overlays and boxes."""
    threshold: float | None = None
    """With two classes, the probability from which the positive one is predicted; with several
    labels, each of them. Default: 0.5."""
    positive: str | None = None
    """That class, which precision and recall are also of. Default: the second, unless that is a
    denial such as 'not fraud'."""
    coverage: float | None = None
    """For a number that an ensemble predicts, the share of targets that the columns lower and
    upper are to hold. Default: 0.9."""
    keep: tuple[str, ...] = ()
    """A table's columns to copy to the output, beside its identifiers."""
    step_rescale: float | None = None
    """For an S5 run: 2 for series at half the training sample rate. Recordings are resampled."""
    boxes: tuple[float, ...] = ()
    """For a slot run, what to track: ymin xmin ymax xmax of each object in the first frame, from 0
    to 1. Default: the clip's own, if the run was conditioned."""
    mask: str | None = None
    """In place of --boxes: a PNG of the first frame's objects, each in a colour of its own."""
    embed: bool = False
    """Write the embeddings of a pretext or --pretrained run in place of predictions."""
    reading: Annotated[CellOptions, FLAT] = field(default_factory=CellOptions)


def segment_clip(flags: Flags, run: "algos.TrainedRun") -> None:
    from trainalgo.algos.slots.predict_clip import predict_clip

    given = flags.embed or flags.keep or flags.positive or flags.threshold is not None
    given = given or flags.coverage is not None or flags.reading != CellOptions()
    require(not given, "This run segments clips; the flags for tables do not apply.")
    folder = flags.out or f"{Path(flags.data).absolute().stem}-masks"
    with working("Segmenting"):
        lines = predict_clip(run, flags.data, folder, flags.boxes, flags.mask)
    print(*lines, sep="\n")


def predict_rows(flags: Flags, run: "algos.TrainedRun") -> None:
    require(not (flags.boxes or flags.mask), "--boxes or --mask is for slot runs; leave it out.")
    what = "embeddings" if flags.embed or run.info.task is None else "predictions"
    out, options = flags.out or f"{what}.csv", ReadOptions(**vars(flags.reading))
    names = ("threshold", "positive", "coverage", "keep", "embed")
    chosen = {name: getattr(flags, name) for name in names}
    with working("Predicting"):
        results = algos.predict_file(run, flags.data, out, options=options, **chosen)
    print(f"Wrote the {what} of {len(results):,} rows to {out}")
    if metrics := dict(results.attrs["metrics"]):
        label = f"On {metrics.pop('rows'):,} labelled rows:"
        print(label, *(f"{name} {value:.4f}" for name, value in metrics.items()), sep="  ")
    for note in results.attrs["notes"]:
        print(note)


def main(argv: list[str] | None = None) -> None:
    with as_script():
        flags = read_arguments(Flags, argv, "trainalgo predict")
        prepare_process()
        run = algos.load_run(flags.run)
        if not run.finished:
            print(f"This run has not ended; these are its weights at step {run.step}.")
        if flags.step_rescale is not None:
            require(hasattr(run.model, "step_rescale"), "--step-rescale is for S5; leave it out.")
            run.model = run.model.clone(step_rescale=flags.step_rescale)
        if run.info.kind == "slots":
            segment_clip(flags, run)
        else:
            predict_rows(flags, run)


if __name__ == "__main__":
    main()
