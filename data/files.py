"""Finding a file, and its bytes, compressed or not."""

import bz2
import gzip
import lzma
import os
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from io import BufferedIOBase
from pathlib import Path
from typing import IO

from trainalgo.data.errors import DataError, listing, suggestion

MAX_BYTES = 2 << 30
BLOCK_BYTES = 16 << 20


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


def read_bytes(path: Path) -> bytes:
    """The content of `path`, unpacked if it is gzip, bzip2, xz or a zip of one file."""
    blocks: list[bytes] = []
    size = 0
    try:
        with _open(path) as stream:
            while block := stream.read(BLOCK_BYTES):
                blocks.append(block)
                size += len(block)
                if size > MAX_BYTES:
                    raise DataError(
                        f"{path} holds more than the {MAX_BYTES:,} bytes that are read into "
                        "memory. Use a sample of it, or pass memory-mapped arrays to Dataset."
                    )
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile, zipfile.BadZipFile) as error:
        raise DataError(
            f"{path} is truncated or damaged ({error}). Download or copy it again."
        ) from error
    except (OSError, RuntimeError) as error:  # zipfile raises the latter for a password
        raise DataError(f"{path} cannot be read: {error}") from error
    return b"".join(blocks)


@contextmanager
def _open(path: Path) -> Iterator[IO[bytes] | BufferedIOBase]:
    # By content, not by name: browsers unpack a download and keep its .gz.
    with path.open("rb") as file:
        start = file.peek(10)
        if start.startswith(b"\x1f\x8b"):
            yield gzip.GzipFile(fileobj=file)
        elif start.startswith(b"BZh") and start[4:10] == b"1AY&SY":
            yield bz2.BZ2File(file)
        elif start.startswith(b"\xfd7zXZ"):
            with lzma.LZMAFile(file) as stream:
                yield stream
        elif start.startswith(b"PK\x03\x04"):
            archive = zipfile.ZipFile(file)
            names = [n for n in archive.namelist() if n[-1] != "/" and "__MACOSX" not in n]
            if len(names) != 1:
                raise DataError(
                    f"{path} is an archive of {listing(names, 4)}; unpack it and name one table."
                )
            yield archive.open(names[0])
        else:
            yield file
