"""The public loaders, and the tables from which they pick the `Reader` for a name or a path."""

import dataclasses
import fnmatch
import os
import pkgutil
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar

from .assembly import NewRows, Reader, Request, assemble
from .dataset import Dataset
from .encoder_inputs import ImageInputs, PretrainedInputs, TextInputs, inputs_for
from .errors import DataError
from .files import folders
from .files.reading import existing_path, is_frame, path_or_frame
from .images.preprocessing import ImagePreprocessing
from .options import ReadOptions
from .preprocessing import Preprocessing
from .sequences import discovery, pools
from .sequences import reader as sequences
from .sequences.options import KINDS, PoolOptions, SequenceOptions
from .sequences.preprocessing import Kind, SequencePreprocessing
from .splitting import RowsBySplit, check_other_file
from .tables.preprocessing import TablePreprocessing
from .videos.options import VideoOptions

if TYPE_CHECKING:
    import pandas as pd

# Readers are named as "module:class" within this package. Each is imported only when it is needed,
# since pandas and Pillow are slow to import.
BUILT_IN = {"digits": "arrays.idx_images:IdxReader"}
FILE_READERS: dict[str, str] = {
    # Further formats, by a pattern for the name in lower case: "*.mat": "arrays.matlab:MatReader",
}
READERS = {  # any other file is a table, and a folder is what `folders.kind_of` says
    "table": "tables.reader:TableReader",
    "arrays": "arrays.npy:NpyReader",
    "idx": "arrays.idx_images:IdxReader",
    "images": "images.reader:ImageReader",
    "shards": "tables.shards.reader:ShardReader",
}
SEQUENCE_READERS = {  # by `SequencePreprocessing.kind`
    "series": "sequences.series:SeriesReader",
    "audio": "sequences.audio:AudioReader",
    "text": "sequences.text:TextReader",
    "pixels": "sequences.pixels:PixelReader",
    "listops": "sequences.generated:GeneratedReader",
    "parity": "sequences.generated:GeneratedReader",
}

Location: TypeAlias = str | os.PathLike[str]
Source: TypeAlias = "Location | pd.DataFrame"
R = TypeVar("R", bound=Request)
POOL_OPTIONS = PoolOptions(validation_share=0.0, numeric_bins=0)
ONLY_TABLES = (
    "--task multilabel is for train-supervised on a table. For arrays of 0 and 1, pass "
    "task='multilabel' to SupervisedTraining."
)


def load_dataset(
    data: Source,
    test_data: "Source | None" = None,
    target: str | Sequence[str] | None = None,
    *,
    seed: int = 0,
    options: ReadOptions = ReadOptions(),  # noqa: B008 (frozen)
    preprocessing: Preprocessing | None = None,
    pretrained: PretrainedInputs | None = None,
) -> Dataset:
    """Reads a data set and divides it into `train`, `validation` and `test`.

    Args:
        data: `"digits"`, a table file, compressed or not, a DataFrame, or a folder. That holds
            a sub-folder of images per class, Parquet shards, `features.npy` and `target.npy`, or
            IDX files.
        test_data: A second table or folder for the test split. Without one, and without test
            files in the folder, a share of `data` is held out.
        target: The table's column to predict; by default the last. A list, or "a,b", names several.
        seed: Decides which rows are held out.
        options: Overrides for what the readers would guess.
        preprocessing: An earlier run's, to encode a table or images as its model expects. By
            default it is fitted on the training rows.
        pretrained: An encoder from `load_pretrained`. Image files are resized as it expects, and
            a table's columns of text become its embeddings.

    Returns:
        A `Dataset` whose `notes` say what was understood. `features` is float32: `[rows, width]`
        for a table, `[rows, height, width, channels]` in [0, 1] for images. `target` is `[rows]`:
        int32 positions in `classes`, or for regression float32 in the file's own units. For
        several targets it is `[rows, targets]`, and for several labels a row, 0 or 1 in float32
        `[rows, labels]`. With `options.weight` there is `sample_weight` `[rows]`. Above
        32 MiB, the features of image files, shards and arrays stay on disk, as `MappedRows`.

    Raises:
        DataError: For a file that is missing, damaged or ambiguous.
    """
    given = (data, options, test_data, target, seed, preprocessing)
    return _load(Request(*given, pretrained=pretrained))


def load_rows(
    data: Source,
    target: str | Sequence[str] | None,
    rows: RowsBySplit,
    options: ReadOptions,
    preprocessing: Preprocessing | None = None,
    pretrained: PretrainedInputs | None = None,
) -> Dataset:
    """As `load_dataset`, with the given `rows` as the splits, such as a cross-validation's.

    They are numbered as the `train` split is when both shares are 0.
    """
    given = (data, options, None, target)
    return _load(Request(*given, earlier=preprocessing, rows=rows, pretrained=pretrained))


def load_pool(
    data: Source,
    test_data: "Source | None" = None,
    target: str | Sequence[str] | None = None,
    *,
    unlabelled: "Source | None" = None,
    needs_target: bool = False,
    seed: int = 0,
    options: ReadOptions = POOL_OPTIONS,
    preprocessing: Preprocessing | None = None,
    pretrained: PretrainedInputs | None = None,
) -> Dataset:
    """As `load_dataset` or, for series and recordings, `load_sequences`; with few labels or none.

    Rows with an empty target, images in a folder called "unlabelled", and all rows of the file or
    folder `unlabelled` form a split of that name. The preprocessing is fitted on it and on
    `train`. Data without any labels is all in `train`. So is a table without `target`, of which
    every column is a feature; but with `test_data` or `needs_target` the target is guessed. The
    default `options` make no validation split and no bins. `PoolOptions` has those for series too.
    """
    pool = [] if unlabelled is None else [path_or_frame(unlabelled, "--unlabelled")]
    options = PoolOptions(**vars(options))
    given = (test_data, target, seed, preprocessing, pool, needs_target)
    request = _located(Request(data, options, *given), path_or_frame, BUILT_IN)
    if not pools.holds_series(request, options):
        rows = options.for_rows(f"{'a DataFrame' if is_frame(data) else data} is read as rows")
        return _load(Request(data, rows, *given, pretrained=pretrained, notes=request.notes))
    if any(map(is_frame, [data, test_data, *pool])):
        raise DataError("Series are read from files; save the DataFrame, and give its path.")
    own = options.for_series(f"{data} holds series")
    return _load_sequences(
        sequences.SequenceRequest(
            data,
            own.for_tables(),
            *given,
            pretrained=pretrained,
            sequence_options=own,
            notes=request.notes,
            gaps="channel",
        )
    )


def load_sequences(
    data: Location,
    test_data: Location | None = None,
    target: str | None = None,
    *,
    seed: int = 0,
    options: SequenceOptions = SequenceOptions(),  # noqa: B008 (frozen)
    pairs: Literal["joined", "apart"] = "joined",
    gaps: Literal["timesteps", "channel"] = "timesteps",
    preprocessing: SequencePreprocessing | None = None,
    pretrained: PretrainedInputs | None = None,
) -> Dataset:
    """Reads or generates sequences, and divides them into `train`, `validation` and `test`.

    Args:
        data: A `.ts` or ARFF file, a table of series or of text, a folder of WAV or IDX files,
            a folder that names its splits, `"digits"`, `"listops"` or `"parity"`.
        test_data: More of the same kind, for the test split.
        target: The column to predict in a table; by default the one of few values.
        seed: Decides which rows are held out, and what is generated.
        options: Overrides for what the readers would guess.
        pairs: Whether two columns of text become one sequence or two.
        gaps: "channel" also puts uneven gaps in time into `features`, for a model that takes no
            `timesteps`.
        preprocessing: An earlier run's length, scales and tokenizer, to use in place of new ones.
        pretrained: An encoder of text from `load_pretrained`, whose tokenizer is used.

    Returns:
        A `Dataset` with a `SequencePreprocessing`, padded to its `length`. `features` is float32
        `[rows, time, channels]` or int32 tokens `[rows, time]`, and `target` is `[rows]`. Where
        they apply there are `lengths` `[rows]`, and `timesteps` and `segments` `[rows, time]`.
        Pairs kept apart have `features` `[rows, 2, time]` and `lengths` `[rows, 2]`.

    Raises:
        DataError: For a file that is missing, damaged or ambiguous, or an option it cannot take.
    """
    if pairs not in ("joined", "apart"):
        raise DataError(f"pairs is {pairs!r}; choose 'joined' or 'apart'.")
    if gaps not in ("timesteps", "channel"):
        raise DataError(f"gaps is {gaps!r}; choose 'timesteps' or 'channel'.")
    given = (data, options.for_tables(), test_data, target, seed, preprocessing)
    request = sequences.SequenceRequest(
        *given, pretrained=pretrained, sequence_options=options, pairs=pairs, gaps=gaps
    )
    return _load_sequences(request)


def _load_sequences(request: sequences.SequenceRequest) -> Dataset:
    data, pretrained = request.path, request.pretrained
    if request.options.task == "multilabel":
        raise DataError(ONLY_TABLES)
    request = _located(request, existing_path, sequences.BUILT_IN)
    kind, table = _sequence_kind(request), None
    if kind == "text":
        from .sequences.labelled_files import read_first_table  # imports pandas, which is slow

        table = read_first_table(request)
    if request.test_path is not None and (other := discovery.kind_of(request.test_path)) != kind:
        ours, theirs = (KINDS[k].noun if k != "text" else "a table" for k in (kind, other))
        raise DataError(
            f"{data} holds {ours}, but {request.test_path} holds {theirs}; use one kind."
        )
    request = dataclasses.replace(request, kind=table.kind if table else kind, table=table)
    if request.pool is not None and request.kind == "text":
        raise DataError(f"No series are found in {data}. Name them with --series-by or --channels.")
    if pretrained is not None and request.kind != "text":
        raise DataError(
            f"Here --pretrained is for texts, but {data} holds {KINDS[request.kind].noun}. Leave "
            "it out, or for images use train-supervised."
        )
    inputs_for(pretrained, TextInputs, f"{data} holds texts")
    return assemble(_imported(SEQUENCE_READERS[request.kind])(request))


def load_videos(
    data: Location,
    test_data: Location | None = None,
    *,
    seed: int = 0,
    options: VideoOptions = VideoOptions(),  # noqa: B008 (frozen)
    pretrained: PretrainedInputs | None = None,
) -> Dataset:
    """Reads or generates clips, and divides them into `train`, `validation` and `test`.

    Args:
        data: `"sprites"`, `"tetrominoes"`, or a path: a folder of frames, a GIF, an MP4 or similar,
            an `.npz`, MOVi or multi-object TFRecords, or a folder of any of these.
        test_data: A second path, for the test split. Without one, and without files named for a
            split, a share of the clips is held out.
        seed: Decides which clips are generated or held out.
        options: The size of frames and rows, the shares, and where decoded clips are kept.
        pretrained: A DINOv2 or ViT from `load_pretrained`. Frames then keep their shape, in whole
            patches, and held-out clips stay whole.

    Returns:
        A `Dataset` whose `notes` say what was understood. `features` is uint8
        `[rows, T, H, W, 3]`, with T = 1 for stills. Where the source has them, there are also
        `segmentations`, uint8 `[rows, T, H, W]` with 0 for the background; `boxes`, float32
        `[rows, T, objects, 4]`, where box i is (ymin, xmin, ymax, xmax) in [0, 1] of label i + 1,
        or zero; `flow`, uint8 `[rows, T, H, W, 3]`, in colour; and `depth`, float32
        `[rows, T, H, W, 1]`. If anything is padded, `padding_mask`, bool `[rows, T, H, W]`, is
        true for real pixels. Arrays read from files are read-only, and large ones memory-mapped.

    Raises:
        DataError: For a clip that is missing, damaged or beyond the limits, naming it.
    """
    from .videos.reader import read_videos  # imports Pillow, which is slow

    return read_videos(data, test_data, seed, options, pretrained)


def read_new_rows(
    data: Source,
    fitted: Preprocessing | None,
    options: ReadOptions,
    keep: Sequence[str],
    notes: list[str],
) -> Iterable[NewRows]:
    """Every example to predict for, in its order, read as a run's training data was.

    Args:
        data: A path, a DataFrame, or the name of a built-in data set.
        fitted: The run's preprocessing; None for a run on arrays.
        options: Overrides for what the readers would guess.
        keep: Further columns to treat as identifiers.
        notes: Gains a sentence on whatever is understood, guessed or skipped.

    Returns:
        Pieces that each fit in memory.
    """
    if not (is_frame(data) or isinstance(data, str | os.PathLike)):
        raise DataError(
            f"data is a {type(data).__name__}; pass a path or a DataFrame. For arrays and lists, "
            "use load_run(...).predict."
        )
    data = os.fspath(data) if isinstance(data, os.PathLike) else data
    is_table, kind = isinstance(fitted, TablePreprocessing), getattr(fitted, "kind", None)
    if (keep or is_frame(data)) and not (is_table or kind == "text"):
        raise DataError("--keep and DataFrames are for runs on tables or texts; this is neither.")
    given: dict[str, Any] = {"earlier": fitted, "keep": keep, "notes": notes}
    if isinstance(fitted, SequencePreprocessing):
        request = sequences.SequenceRequest(data, options, kind=fitted.kind, **given)
        request = _located(request, path_or_frame, sequences.BUILT_IN)
        if not is_frame(data):
            _check_new_sequences(request, fitted)
        return _imported(SEQUENCE_READERS[fitted.kind])(request).read_new()
    found = _located(Request(data, options, **given), path_or_frame, () if fitted else BUILT_IN)
    return _imported(_new_rows_reader(found))(found).read_new()


def preprocessing_from_dict(saved: Mapping[str, Any]) -> Preprocessing:
    """The inverse of `to_dict`, for a preprocessing of any kind."""
    if "image" in saved:
        return ImagePreprocessing.from_dict(saved)
    return (SequencePreprocessing if "sequence" in saved else TablePreprocessing).from_dict(saved)


def _imported(name: str) -> type[Reader]:
    return pkgutil.resolve_name(f"{__package__}.{name}")


def _located(request: R, find: Callable[..., Any], built_in: Collection[str]) -> R:
    """`request` with its paths found, by `existing_path` or by `path_or_frame`."""
    data, test_data = request.path, request.test_path
    if isinstance(data, str) and data in built_in:
        if request.target is not None or test_data is not None:
            raise DataError(f"The built-in {data!r} takes no --target or --test-data; omit them.")
        if request.pool:
            raise DataError(f"The built-in {data!r} takes no more rows; hide labels with --labels.")
        return dataclasses.replace(request, path=Path(data), built_in=True)
    path = find(data, "--data", built_in)
    test_path = None if test_data is None else find(test_data, "--test-data")
    check_other_file(path, test_path)
    return dataclasses.replace(request, path=path, test_path=test_path)


def _is_folder(path: Any) -> bool:
    return not is_frame(path) and path.is_dir()


def _reader_by_name(request: Request) -> str | None:
    """The reader of a built-in data set or of a listed file format."""
    name = "" if is_frame(request.path) else request.path.name
    if request.built_in:
        return BUILT_IN[name]
    listed = (r for like, r in FILE_READERS.items() if fnmatch.fnmatchcase(name.lower(), like))
    return next(listed, None)


def _load(request: Request) -> Dataset:
    options = request.options
    if request.test_path is None:
        options.check_total_share()
    if isinstance(request.earlier, SequencePreprocessing):
        fix = "use train-sequence with it" if request.pool is None else "give --data of that kind"
        raise DataError(f"The earlier run was trained on sequences; {fix}.")
    request = _located(request, path_or_frame, BUILT_IN)
    name, folder = _reader_by_name(request), _is_folder(request.path)
    reader = _imported(name or READERS[folders.kind_of(request.path) if folder else "table"])
    is_labelled_table = reader.preprocessing is TablePreprocessing and request.pool is None
    if options.task == "multilabel" and not is_labelled_table:
        raise DataError(ONLY_TABLES)
    if reader.preprocessing is TablePreprocessing:
        inputs_for(request.pretrained, TextInputs, "--data is a table")
    else:
        inputs_for(request.pretrained, ImageInputs, f"{request.path} holds images or arrays")
    if request.pool is not None and reader.preprocessing is not TablePreprocessing:
        if any(map(is_frame, request.pool)):
            raise DataError(f"unlabelled is a DataFrame, but {request.path} is no table.")
        if options.numeric_bins == POOL_OPTIONS.numeric_bins:  # a default, not the user's choice
            options = dataclasses.replace(options, numeric_bins=ReadOptions.numeric_bins)
    if is_frame(request.test_path) and folder:
        raise DataError(f"test_data is a DataFrame, but {request.path} is a folder; give a folder.")
    return assemble(reader(dataclasses.replace(request, options=options)))


def _new_rows_reader(request: Request) -> str:
    """The reader for prediction: a listed format's own, or else the one that the run calls for."""
    path, fitted = request.path, request.earlier
    own, is_folder = _reader_by_name(request), _is_folder(path)
    if own and isinstance(fitted, _imported(own).preprocessing):
        return own
    if isinstance(fitted, TablePreprocessing):
        return READERS["shards" if is_folder else "table"]
    if isinstance(fitted, ImagePreprocessing):
        return READERS["images"]
    if path.suffix.lower() == ".npy" or (path / "features.npy").is_file():
        return READERS["arrays"]
    if is_folder and folders.kind_of(path) == "idx":
        return READERS["idx"]
    raise DataError(
        f"The run was trained on arrays, not on a table or image files, so it cannot read {path}. "
        "Name an .npy file, or a folder with features.npy or IDX files."
    )


def _sequence_kind(request: Request) -> Kind:
    path = request.path
    return sequences.BUILT_IN[path.name] if request.built_in else discovery.kind_of(path)


def _check_new_sequences(request: Request, fitted: SequencePreprocessing) -> None:
    kind = _sequence_kind(request)
    # A table of series and a file of generated examples both look like text.
    looks_like_text = fitted.layout or fitted.kind in sequences.GENERATORS
    if kind != fitted.kind and not (kind == "text" and looks_like_text):
        raise DataError(
            f"The run was trained on {KINDS[fitted.kind].noun}, but {request.path} is read as "
            f"{KINDS[kind].noun}. Name data of the same kind."
        )
