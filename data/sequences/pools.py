"""Whether data to pre-train on holds series or recordings, when it may be of any kind."""

from contextlib import suppress

from ..assembly import Request
from ..errors import DataError, listing
from ..files import folders
from ..files.reading import is_frame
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
    is_by_row = request.earlier is not None or any(getattr(options, n) for n in ONLY_FOR_ROWS)
    if is_by_row or not path.is_file():  # a pipe reads only once
        return False
    if found := _has_labelled_series(request, options):
        request.notes.append("The table holds series (--kind table reads each row on its own).")
    return found


def _has_labelled_series(request: Request, options: PoolOptions) -> bool:
    """Whether a row of the table is a step, and the target is a whole series'."""
    from ..tables import sources  # imports pandas, which is slow
    from ..tables.columns.cell_parsing import category_keys
    from ..tables.units import row_units
    from .series_layouts import find_layout, is_fixed

    try:
        table = sources.read_first(request.path, request.target, options, [])
        frame, names = table.frame, list(table.frame.columns)
        target = match_column(str(request.target), names) if request.target else None
        found = find_layout(frame, table.named, target, SequenceOptions())
    except DataError:  # the reader of tables will say what is wrong
        return False
    if found is None or not (layout := found[0]).time:
        return False
    if FEWEST_STEPS * (row_units(frame, layout.unit).max() + 1) > len(frame):
        return False
    if request.target is None and (request.needs_target or request.test_path is not None):
        target = names[-1]
    if target is None or (category_keys(frame[target]) == "").all():
        request.notes.append(
            f"Each row is one example. If each {listing(layout.unit)} is a series, add --kind "
            "series."
        )
        return False
    return target not in layout.unit and is_fixed(frame, layout.unit, target)
