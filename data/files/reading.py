"""Reads a file as bytes, decompressed if need be, or as text, and names it in errors."""

import bz2
import gzip
import io
import lzma
import os
import re
import sys
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from ..errors import DataError, listing, shorten, suggestion

MAX_BYTES = 2 << 30
BLOCK_BYTES = 16 << 20
# A file may unpack to FREE_BYTES, or to MAX_RATIO times its size. Real tables reach about 100.
FREE_BYTES, MAX_RATIO = 256 << 20, 500
COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")
NO_CONTENT = re.compile(r"__MACOSX|\.DS_Store\Z|/\Z")  # in a zip: macOS's metadata, and folders
WORKBOOK_PARTS = {"[Content_Types].xml", "META-INF/manifest.xml"}


def existing_path(location: object, flag: str, built_in: Collection[str] = ()) -> Path:
    """The local path that `flag` names; `built_in` are the other names that it takes."""
    if not isinstance(location, str | os.PathLike):
        raise DataError(
            f"{flag} takes a path, not a {type(location).__name__}. For arrays in memory, use "
            "Dataset or Dataset.from_arrays."
        )
    path = Path(os.path.expanduser(location))
    if str(location) and os.path.exists(path):
        return path
    neighbours = []
    with suppress(OSError, ValueError):
        neighbours = os.listdir(path.parent)
    hint = suggestion(path.name, [*built_in, *neighbours])
    raise DataError(
        f"{flag} {str(location)!r} is not a file or folder"
        + (f", nor a built-in data set ({', '.join(built_in)})." if built_in else ".")
        + (" Download it first." if "://" in str(location) else hint)
    )


def is_frame(value: object) -> bool:
    """Whether `value` is a DataFrame, without the cost of importing pandas to find out."""
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)


def path_or_frame(location: object, flag: str, built_in: Collection[str] = ()) -> Any:
    """A DataFrame as it is, and anything else as `existing_path` gives it."""
    return location if is_frame(location) else existing_path(location, flag, built_in)


def content_suffix(path: Path) -> str:
    """The suffix in lower case, but for one of compression: ".csv" for `a.CSV.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def read_bytes(path: Path) -> bytes:
    """The content of `path`, unpacked if it is gzip, bzip2, xz, zstd or a zip of one file."""
    blocks: list[bytes] = []
    size = 0
    try:
        with _open_unpacked(path) as stream:
            while block := stream.read(BLOCK_BYTES):
                blocks.append(block)
                size += len(block)
                check_unpacked(str(path), size, path.stat().st_size or size)
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile, zipfile.BadZipFile) as error:
        raise DataError(
            f"{path} is truncated or damaged ({error}). Download or copy it again."
        ) from error
    except (OSError, RuntimeError) as error:  # zipfile raises RuntimeError for a password
        raise DataError(f"{path} cannot be read: {error}") from error
    return b"".join(blocks)


def decode(content: bytes, encoding: str | None, notes: list[str]) -> str:
    """`content` as text, in `encoding` or else the one detected."""
    from bs4 import UnicodeDammit

    if encoding is not None or not content:
        try:
            return content.decode(encoding or "utf-8").removeprefix("\ufeff")
        except UnicodeDecodeError as error:
            line = content.count(b"\n", 0, error.start) + 1
            raise DataError(
                f"line {line} has {content[error.start : error.end]!r}, which is not {encoding} "
                "text. Give the right --encoding."
            ) from None
    # A few accents cannot identify a single-byte code page, so the commonest is tried first.
    found = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"])
    text = found.unicode_markup or ""
    if (text and found.contains_replacement_characters) or 4 * text.count("\0") > len(text):
        raise DataError(
            "its encoding cannot be told. If it is text, name that, as in --encoding cp1251 or "
            "--encoding utf-16-le; otherwise export it as CSV."
        )
    if found.original_encoding and not found.original_encoding.startswith("utf"):
        notes.append(f"Read as {found.original_encoding} text (--encoding overrides this).")
    return text


def text_lines(text: str) -> Iterator[str]:
    """The lines of `text` with their endings. `io.StringIO` would take four bytes a character."""
    return io.TextIOWrapper(io.BytesIO(text.encode()), encoding="utf-8", newline="")


@contextmanager
def about(path: Path, notes: list[str]) -> Iterator[list[str]]:
    """Puts the file's name on errors within the block, and on notes added to the yielded list."""
    found: list[str] = []
    try:
        yield found
    except DataError as error:
        raise DataError(f"{path}: {error}") from None
    notes.extend(f"{path.name}: {note}" for note in found)


@contextmanager
def decoding(name: object, kind: str) -> Iterator[None]:
    """Turns a decoder's failure into an error that names the file."""
    try:
        yield
    except DataError:
        raise
    except PermissionError as error:
        raise DataError(f"{name} may not be read; change its permissions.") from error
    except Exception as error:  # on damaged input, decoders raise nearly every built-in type
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise DataError(
            f"{name} cannot be read as {kind} ({shorten(cause, 120)}). It is damaged, cut short "
            "or in another format: copy or export it again, or remove it."
        ) from error


def too_large(name: str) -> DataError:
    return DataError(
        f"{name} holds more than the {MAX_BYTES:,} bytes that are read into memory. Use a sample "
        "of it, or name a folder that holds it as Parquet, which streams."
    )


def check_unpacked(name: str, size: int, packed: int) -> None:
    """Refuses `size` bytes unpacked from `packed`, if too many or a decompression bomb."""
    if size > MAX_BYTES:
        raise too_large(name)
    if size > max(FREE_BYTES, MAX_RATIO * packed):
        raise DataError(
            f"{name} unpacks to more than {MAX_RATIO} times its size, as a decompression bomb "
            "does. If you trust it, unpack it or save it as CSV first."
        )


@contextmanager
def _open_unpacked(path: Path) -> Iterator[IO[bytes] | io.BufferedIOBase]:
    # Compression is told by content, since browsers unpack a download and keep its .gz suffix.
    with path.open("rb") as file:
        start = file.peek(10)
        if start.startswith(b"\x1f\x8b"):
            yield gzip.GzipFile(fileobj=file)
        elif start.startswith(b"BZh") and start[4:10] == b"1AY&SY":
            yield bz2.BZ2File(file)
        elif start.startswith(b"\xfd7zXZ"):
            with lzma.LZMAFile(file) as stream:
                yield stream
        elif start.startswith(b"\x28\xb5\x2f\xfd"):
            import pyarrow as pa

            yield pa.CompressedInputStream(file, "zstd")
        elif start.startswith(b"PK\x03\x04"):
            archive = zipfile.ZipFile(file)
            parts = [p for p in archive.infolist() if not NO_CONTENT.search(p.filename)]
            names = [part.filename for part in parts]
            if WORKBOOK_PARTS.intersection(names):
                file.seek(0)
                yield file
                return
            if len(parts) != 1:
                raise DataError(
                    f"{path} is an archive of {listing(names, 4)}; unpack it and name one table."
                )
            check_unpacked(str(path), parts[0].file_size, parts[0].compress_size)
            yield archive.open(parts[0])
        else:
            check_unpacked(str(path), size := path.stat().st_size, size)
            yield file
