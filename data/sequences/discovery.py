"""Which kind of sequences a file or folder holds, and which of its files are which split."""

import re
from collections.abc import Sequence
from pathlib import Path

from ..errors import DataError, counted, listing
from ..files import folders
from ..files.reading import read_bytes
from ..split import SPLIT_ORDER
from .preprocessing import Kind

WAV_SUFFIXES = (".wav", ".wave")
OTHER_AUDIO = (".mp3", ".flac", ".ogg", ".opus", ".m4a", ".aac", ".aif", ".aiff", ".wma")
PACKED = r"(\.(gz|bz2|xz|zst|zip))?"
TS_NAME = re.compile(rf"(?i)(?!\.)(?P<stem>.*)\.ts(\.txt)?{PACKED}")
TS_TAG = re.compile(rb"(?im)^(\xef\xbb\xbf)?@(problemname|timestamps|classlabel) ")
RELATIONAL = re.compile(rb"(?im)^\s*@attribute\s.*\srelational\s*$")
# The archives ship one data set in several formats, and the first in this list is read.
FORMATS = ("arff", "tsv", "csv", "parquet", "jsonl", "ndjson", "json", "xlsx", "ods", "txt")
TABLE_NAME = re.compile(
    rf"(?i)(?!\.|readme|licen[sc]e|.*dimension\d+_)(?P<stem>.*)\.(?P<format>{'|'.join(FORMATS)}){PACKED}"
)


def kind_of(path: Path) -> Kind:
    """The kind, by the names of the files or a header. A table is "text" until it has been read."""
    if path.is_dir():
        if folders.holds_idx(path):
            return "pixels"
        places = [path, *folders.split_folders(path).values()]
        if any(TS_NAME.fullmatch(file.name) for place in places for file in _files(place)):
            return "series"
        if find_wavs(path, []):
            return "audio"
        first = next(iter(split_files(path).values()))
        return "text" if first.is_dir() else kind_of(first)
    if path.suffix.lower() in WAV_SUFFIXES:
        return "audio"
    if path.suffix.lower() in OTHER_AUDIO:
        raise DataError(f"{path} is not in WAV format, the only audio that is read; convert it.")
    if path.name.lower().endswith((".tar", ".tar.gz", ".tgz")):
        raise DataError(f"{path} is a tar archive; unpack it and name the folder.")
    return "series" if is_ts(path) or is_relational(path) else "text"


def is_ts(path: Path) -> bool:
    return bool(TS_NAME.fullmatch(path.name) or TS_TAG.search(_start(path)))


def is_relational(path: Path) -> bool:
    """Whether `path` is an ARFF file with a table in each row."""
    if re.search(rf"(?i)\.arff(?=\.){PACKED}$", path.name) and path.is_file():
        return RELATIONAL.search(_as_ascii(read_bytes(path))) is not None
    return RELATIONAL.search(_start(path)) is not None


def _as_ascii(content: bytes) -> bytes:
    """`content` without zero bytes or carriage returns, so that a tag is found in UTF-16 too."""
    return content.translate(bytes.maketrans(b"\r", b"\n"), b"\0")


def _start(path: Path) -> bytes:
    if not path.is_file():  # a pipe can be read only once
        return b""
    try:
        with path.open("rb") as file:
            return _as_ascii(file.read(1 << 16))
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error}") from error


def split_files(path: Path) -> dict[str, Path]:
    """The file of each split that `path` has, `train` first. A file by itself is `train`.

    A split is named by a sub-folder, or by a word of a file's name, as in `Wafer_TEST.tsv`. In
    place of a file there may be a folder with a sub-folder of `.txt` files for each class.
    """
    if not path.is_dir():
        return {"train": path}
    found: dict[str, Path] = {}
    named = folders.split_folders(path)
    for stem, file in () if "train" in named else _data_files(path).items():
        split = split_of(stem) or "train"
        if found.setdefault(split, file) != file:
            raise _several(path, found[split], file)
    if not found and (texts := text_names(path)):
        splits = by_split(texts)
        if len(splits) > 1 and not named:
            raise DataError(
                f"{path} has its splits within its classes. Put the classes within the splits, as "
                "in train/pos/1.txt."
            )
        if len(splits) == 1 and all(name == short for name, short in splits["train"].items()):
            named = {}  # the folders that look like splits are classes
        found = {} if "train" in named else {"train": path}
    for split, folder in named.items():
        if split not in found:
            found[split], *others = split_files(folder).values()
            if others:
                raise _several(folder, found[split], others[0])
    if not found:
        held = listing(sorted(entry.name for entry in path.iterdir())) or "nothing"
        raise DataError(
            f"The folder {path} has no .ts, WAV or IDX files, and no table; it has {held}. Name "
            "the folder of one data set, and unpack any archive first."
        )
    return {split: found[split] for split in SPLIT_ORDER if split in found}


def by_split(names: Sequence[str]) -> dict[str, dict[str, str]]:
    """Sorts files in folders of classes by split, as `{"train": {"train/cat/1": "cat/1"}}`.

    Splits may lie above the classes, within them or beside them. A file in none is for training,
    or is left out if `train` has a folder. A class may itself be called `train` or `test`.
    """
    paths = [name.split("/") for name in names]
    for level in (0, 1):
        here = [path[level] if len(path) > level + 1 else "" for path in paths]
        named = folders.splits_among(set(here) - {""})
        inner = [path[:level] + path[level + 1 :] for path in paths]
        beside = set(here) - {"", *named}
        nested = any(len(path) > 1 for path, h in zip(inner, here, strict=True) if h in named)
        several = "train" in named.values() and len(named) > 1
        if several or (named and level == 0 and (nested or not beside)):
            rest = None if "train" in named.values() else "train"
            found: dict[str | None, dict[str, str]] = {}
            for name, folder, path in zip(names, here, inner, strict=True):
                short = "/".join(path) if folder in named else name
                found.setdefault(named.get(folder, rest), {})[name] = short
            if "train" in found:
                return {split: found[split] for split in SPLIT_ORDER if split in found}
    return {"train": {name: name for name in names}}


def find_wavs(folder: Path, notes: list[str]) -> list[str]:
    """The WAV files at any depth, as sorted paths relative to `folder`."""
    every = sorted(folders.walk(folder, once=True))
    names = [name for name in every if name.lower().endswith(WAV_SUFFIXES)]
    others = [name for name in every if not name.lower().endswith(WAV_SUFFIXES)]
    if not names and (audio := [name for name in others if name.lower().endswith(OTHER_AUDIO)]):
        raise DataError(f"{folder} has {listing(audio, 3)}, but only WAV is read; convert them.")
    if others and names:
        passed = f"{counted(len(others), 'file')} not in WAV format"
        notes.append(f"{folder.name}: Passed over {passed}: {listing(others, 4)}.")
    return names


def text_names(folder: Path) -> list[str]:
    return [name for name in folders.walk(folder) if name.lower().endswith(".txt") and "/" in name]


def file_to_score(path: Path) -> Path:
    """A file itself, or the file of a folder's last split."""
    return [*split_files(path).values()][-1]


def split_of(stem: str) -> str | None:
    words = re.split(r"[_ .-]", stem)
    return (
        folders.split_named(stem) or folders.split_named(words[-1]) or folders.split_named(words[0])
    )


def _data_files(folder: Path) -> dict[str, Path]:
    """Each stem's file in the preferred format. Beside a training file, only splits count."""
    files = _files(folder)  # sorted, so an unpacked file is preferred to its .gz
    matches = [(m["stem"], "ts", f) for f in files if (m := TS_NAME.fullmatch(f.name))]
    if not matches:
        tables = ((TABLE_NAME.fullmatch(file.name), file) for file in files)
        matches = [(m["stem"], m["format"].lower(), file) for m, file in tables if m]
        if any(split_of(stem) == "train" for stem, _, _ in matches):
            matches = [match for match in matches if split_of(match[0])]
    stems: dict[str, Path] = {}
    for stem, _, file in sorted(matches, key=lambda match: ("ts", *FORMATS).index(match[1])):
        stems.setdefault(stem, file)
    return stems


def _several(folder: Path, one: Path, other: Path) -> DataError:
    return DataError(
        f"{folder} has {one.name} and {other.name}. Name the files to read with --data and "
        "--test-data."
    )


def _files(folder: Path) -> list[Path]:
    return [folder / name for name in folders.entries(folder) if (folder / name).is_file()]
