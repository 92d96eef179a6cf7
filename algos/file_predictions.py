"""Applying a saved run to a file."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from trainalgo.algos import encoders, predictions
from trainalgo.algos.engine.errors import require
from trainalgo.algos.trained_run import TrainedRun
from trainalgo.data import ReadOptions


def _results(run: TrainedRun, features: np.ndarray, embed: bool) -> dict[str, Any]:
    if embed:
        return {f"embedding_{i}": values for i, values in enumerate(run.embed(features).T)}
    if run._task()[0].kind == "regression":
        values = run.predict(features).reshape(len(features), -1).T
        names = [f"prediction_{i}" for i in range(len(values))] if len(values) > 1 else None
        return dict(zip(names or ["prediction"], values, strict=True))
    probabilities = run.predict_proba(features)
    labels = np.array(run.classes or range(probabilities.shape[1]))
    shares = zip(labels, probabilities.T, strict=True)
    return {"prediction": labels[probabilities.argmax(1)]} | {
        f"probability_{label}": values for label, values in shares
    }


def _may_replace(out: Path) -> bool:
    """An earlier output may go; a slip of the hand must not cost the user their labels."""
    if not out.is_file():
        return True
    with out.open("rb") as file:
        header = file.readline(1 << 20)
    return not header or bool(
        re.search(rb"(^|[,\t])(prediction(_0)?|embedding_0)[,\t\r\n]", header)
    )


def predict_file(
    run: TrainedRun, data: str, out: Path | None, options: ReadOptions, embed: bool = False
) -> list[str]:
    """Writes a row for each row of `data`, and returns notes for the user.

    A run that had no labels gives embeddings, as any pretext run does with `embed`.
    """
    from trainalgo.data.new_rows import read_new_rows, write_columns

    require(
        run.memory.keys() & {encoders.MEMORY_KEY, predictions.MEMORY_KEY},
        f"{run.logdir} is not a run of a built-in kind; use its infer() in Python.",
    )
    embed = embed or predictions.MEMORY_KEY not in run.memory
    what = "embeddings" if embed else "predictions"
    out = (out or Path(f"{what}.csv")).expanduser()
    require(out.suffix in (".csv", ".tsv"), f"--out {out} must end in .csv or .tsv.")
    source = os.path.expanduser(data)
    require(
        not (out.exists() and os.path.exists(source) and out.samefile(source)),
        f"--out {out} is the data itself, which would be lost. Choose another name.",
    )
    require(
        _may_replace(out),
        f"--out {out} exists and holds no earlier output. Choose another name, or delete it.",
    )
    notes: list[str] = []
    features, identifiers = read_new_rows(data, run.preprocessing, options, notes)
    results = _results(run, features, embed)
    kept = {f"input_{n}" if n in results else n: values for n, values in identifiers.items()}
    write_columns(out, kept | results)
    return [*notes, f"Wrote the {what} of {len(features):,} rows to {out}"]
