"""List a folder of runs: the settings that differ, beside the scores."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

from trainalgo import algos
from trainalgo.scripts._shared.parsing import read_arguments
from trainalgo.scripts._shared.process import as_script


@dataclass(frozen=True)
class Flags:
    """List the runs in a folder, at any depth: the settings that differ, beside the scores."""

    folder: tyro.conf.Positional[str] = "runs"
    """A folder of runs, sweeps and comparisons."""
    sort: str | None = None
    """A column, or a metric such as accuracy. The best run comes first."""
    out: str | None = None
    """A .csv or .tsv file to write the table to, with all digits."""


def _cell(value: Any) -> str:
    """`value` for a terminal, to which a name must not send control characters."""
    import pandas as pd

    if pd.isna(value) is True:
        return "-"
    text = f"{value:.5g}" if isinstance(value, float) else str(value)
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def main(argv: list[str] | None = None) -> None:
    with as_script():
        flags = read_arguments(Flags, argv, "trainalgo runs")
        from trainalgo.algos.engine.reporting.text_tables import text_table
        from trainalgo.algos.runs.result_files import check_output, write_results

        if out := Path(flags.out).expanduser() if flags.out else None:
            check_output(out, None)
        table = algos.list_runs(flags.folder, flags.sort)
        if out:
            write_results(out, table)
        shown = table.drop(columns="problem", errors="ignore")
        lines: list[Any] = [shown.columns, *shown.itertuples(index=False)]
        rows = [[_cell(value) for value in line] for line in lines]
        print(text_table(rows) if len(table) else f"{flags.folder} holds no runs.")
        for _, row in table.dropna(subset="problem").iterrows() if "problem" in table else ():
            print(f"{_cell(row['run'])}: {_cell(row['problem'])}")
        if out:
            print(f"Wrote {out}")


if __name__ == "__main__":
    main()
