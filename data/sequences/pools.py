"""Whether data to pre-train on holds series or recordings, when it may be of any kind."""

import shlex
from contextlib import suppress

from ..assembly import Request
from ..errors import DataError, listing
from ..files import folders
from ..files.reading import is_frame
from ..options import flag
from ..spelling import match_column
from . import discovery
from .options import PoolOptions, SequenceOptions
from .preprocessing import SequencePreprocessing

FEWEST_STEPS = 8  # on average; a few rows for each customer are still a table
ONLY_FOR_ROWS = ("numeric", "categorical", "ignore", "text", "weight")


def holds_series(request: Request, options: PoolOptions) -> bool:
    """By the options, the earlier run, the files' names, and last by a table's contents."""
    path = request.path
    if request.built_in:
        return False
    if options.asks_for_series and options.kind != "table":
        return True
    if is_frame(path):
        return False
    if path.is_dir():
        with suppress(DataError):
            folders.kind_of(path)
            return False  # images, shards or arrays
        with suppress(DataError):  # then the reader of images says what the folder lacks
            return bool(discovery.kind_of(path))
        return bool(discovery.find_wavs(path, []))
    if discovery.is_ts(path) or discovery.is_relational(path) or path.suffix.lower() == ".wav":
        return True
    if options.kind == "table":
        return False
    if isinstance(request.earlier, SequencePreprocessing):
        return True
    unit = _series_unit(request, options) if path.is_file() else ()  # a pipe reads only once
    if not unit:
        return False
    # Read by row, steps of one series would be both learned and tested.
    fact = f"{path} holds series with one target each"
    by_row = f"--kind table --group-by {shlex.quote(unit[0])}"
    if request.earlier is not None:
        raise DataError(
            f"{fact}, but the earlier run read each row on its own, and rows of one series would "
            f"then be both learned and tested. Pre-train again with --kind series, or add {by_row}."
        )
    if given := [flag(name) for name in ONLY_FOR_ROWS if getattr(options, name)]:
        raise DataError(
            f"{fact}, but {given[0]} is for single rows. Leave it out, and pick the columns with "
            f"--channels; or to learn from single rows, add {by_row}."
        )
    request.notes.append(f"The table holds series ({by_row} reads each row on its own).")
    return True


def _series_unit(request: Request, options: PoolOptions) -> tuple[str, ...]:
    """The columns that tell series apart, if a row is a step and the target is a whole series'."""
    from ..tables import sources  # imports pandas, which is slow
    from ..tables.columns.cell_parsing import category_keys
    from .series_layouts import find_layout, is_fixed, row_units

    try:
        table = sources.read_first(request.path, request.target, options, [])
        frame, names = table.frame, list(table.frame.columns)
        target = match_column(str(request.target), names) if request.target else None
        found = find_layout(frame, table.named, target, SequenceOptions())
    except DataError:  # the reader of tables will say what is wrong
        return ()
    if found is None or not (layout := found[0]).time:
        return ()
    if FEWEST_STEPS * (row_units(frame, layout.unit).max() + 1) > len(frame):
        return ()
    if request.target is None and (request.needs_target or request.test_path is not None):
        target = names[-1]
    if target is None or (category_keys(frame[target]) == "").all():
        request.notes.append(
            f"Each row is one example. If each {listing(layout.unit)} is a series, add --kind "
            "series."
        )
    elif target not in layout.unit and is_fixed(frame, layout.unit, target):
        return tuple(layout.unit)
    return ()
