"""Apply a trained run to a new file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from trainalgo import algos
from trainalgo.algos.engine.errors import require
from trainalgo.data import ReadOptions
from trainalgo.scripts import predict_clips
from trainalgo.scripts.process import as_script


@dataclass(frozen=True)
class Flags:
    """Apply a trained run to a new file. A table gets a row for each of its rows, in order."""

    run: str
    """A run directory."""
    data: str
    """A table with the columns of the training file, a folder of IDX files, or a clip."""
    out: str | None = None
    """A .csv or .tsv file. Default: predictions.csv, or embeddings.csv. For a clip, the folder that
    gets masks.npy and overlay.gif."""
    boxes: tuple[float, ...] = ()
    """For a slot run from boxes: ymin xmin ymax xmax of each object in the first frame, from 0 to
    1. Default: the clip's own."""
    embed: bool = False
    """Write a pretext run's embeddings in place of predictions."""
    separator: str | None = None
    """The character between cells, or 'tab' or 'space'. Detected by default."""
    encoding: str | None = None
    """The text encoding, such as cp1251. Unicode and Western European text is detected."""
    header: Literal["auto", "yes", "no"] = "auto"
    """Whether a row names the columns."""


def main(argv: list[str] | None = None) -> None:
    with as_script():
        flags = tyro.cli(Flags, args=argv, prog="trainalgo predict")
        options = ReadOptions(
            separator=flags.separator, encoding=flags.encoding, header=flags.header
        )
        run = algos.load_run(flags.run)
        if not run.finished:
            print(f"This run has not ended; these are its weights at step {run.step}.")
        if predict_clips.handles(run):
            given = flags.embed or options != ReadOptions()
            require(not given, "This run segments clips; the flags for tables do not apply.")
            return predict_clips.predict_clips(run, flags.data, flags.out, flags.boxes)
        require(not flags.boxes, "--boxes is for slot runs; leave it out.")
        from trainalgo.algos.file_predictions import predict_file

        out = None if flags.out is None else Path(flags.out)
        print(*predict_file(run, flags.data, out, options, flags.embed), sep="\n")


if __name__ == "__main__":
    main()
