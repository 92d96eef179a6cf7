"""Text as token ids: the special ids, and tokenizers that are trained, given or plain bytes."""

import functools
import json
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from .errors import DataError, shorten
from .files.reading import decode, existing_path, read_bytes
from .sequences import byte_pairs

PAD, START, SEPARATOR, MASK = range(4)
SPECIAL_TOKENS = 4  # a tokenizer's own ids follow these
BYTES = "bytes"
BYTE_VOCABULARY = SPECIAL_TOKENS + 256
TEXTS_PER_BLOCK = 4096


def train_tokenizer(texts: Sequence[str], vocabulary: int) -> str:
    """The JSON of a tokenizer for `texts` with at most `vocabulary` ids, specials included."""
    _library()  # it will be needed, so fail before the work
    return byte_pairs.train(texts, vocabulary - SPECIAL_TOKENS)


def read_tokenizer(location: str) -> str:
    """The JSON of the tokenizer file or folder at `location`, or `BYTES`."""
    if location == BYTES:
        return BYTES
    try:
        path = existing_path(location, "--tokenizer")
    except DataError as error:
        raise DataError(
            f"{error} It takes {BYTES!r} or a local tokenizer.json; names on a hub are not fetched."
        ) from None
    if path.is_dir() and not (path := path / "tokenizer.json").is_file():
        raise DataError(
            f"--tokenizer {path.parent} has no tokenizer.json. Save one with Tokenizer.save, or "
            "with save_pretrained of a fast tokenizer."
        )
    _library()
    content = read_bytes(path)
    try:
        _parse(saved := decode(content, None, []))
    except DataError as error:
        raise DataError(f"{path}: {error}") from None
    return saved


def vocabulary_of(tokenizer: str) -> int:
    """The number of ids, specials included. A given vocabulary may leave some unused."""
    if tokenizer == BYTES:
        return BYTE_VOCABULARY
    spec = json.loads(tokenizer)
    pieces, added = spec["model"]["vocab"], spec.get("added_tokens") or []
    ids = [*pieces.values()] if isinstance(pieces, dict) else [len(pieces) - 1]  # Unigram's list
    return SPECIAL_TOKENS + 1 + max(ids + [token["id"] for token in added], default=0)


def tokenize(tokenizer: str, texts: Sequence[str]) -> list[np.ndarray]:
    """The ids of each text, int32 `[tokens]`, above the special ones and without them."""
    if tokenizer == BYTES:
        # Text that looks the same gets the same bytes, whichever program saved it.
        plain = (unicodedata.normalize("NFC", text).replace("\xa0", " ") for text in texts)
        encoded = (np.frombuffer(text.encode(errors="replace"), np.uint8) for text in plain)
        return [ids.astype(np.int32) + SPECIAL_TOKENS for ids in encoded]
    parsed, found = _parse(tokenizer), []
    for start in range(0, len(texts), TEXTS_PER_BLOCK):  # an Encoding is far larger than its ids
        block = list(texts[start : start + TEXTS_PER_BLOCK])
        try:
            encodings = parsed.encode_batch(block, add_special_tokens=False)
        except Exception as error:  # the library raises nothing narrower
            raise DataError(
                f"The tokenizer cannot encode these texts ({shorten(str(error), 200)}). Give one "
                "that has an unknown token, or leave out --tokenizer to train one."
            ) from error
        found += [np.array(encoding.ids, np.int32) + SPECIAL_TOKENS for encoding in encodings]
    return found


def pack(rows: Sequence[Sequence[np.ndarray]], length: int, apart: bool) -> dict[str, np.ndarray]:
    """Rows of one or two texts' ids, marked with the special ids and cut or padded to `length`.

    Returns int32 `features` `[rows, length]` and `lengths` `[rows]`. Joined pairs also have
    `segments` `[rows, length]`, which is 1 on the second text. Pairs `apart` have `features`
    `[rows, 2, length]` and `lengths` `[rows, 2]`.
    """
    if apart:
        flat = pack([(ids,) for row in rows for ids in row], length, apart=False)
        return {key: array.reshape(len(rows), 2, *array.shape[1:]) for key, array in flat.items()}
    features = np.full((len(rows), length), PAD, np.int32)
    features[:, 0] = START
    lengths = np.empty(len(rows), np.int32)
    if len(rows[0]) == 1:
        for row, (ids,) in enumerate(rows):
            lengths[row] = end = min(1 + len(ids), length)
            features[row, 1:end] = ids[: end - 1]
        return {"features": features, "lengths": lengths}
    segments, room = np.zeros_like(features), length - 2
    for row, (first, second) in enumerate(rows):
        first = first[: max(room - len(second), (room + 1) // 2)]
        second = second[: room - len(first)]
        middle = 2 + len(first)
        lengths[row] = end = middle + len(second)
        features[row, 1:end] = np.concatenate([first, [SEPARATOR], second])
        segments[row, middle:end] = 1
    return {"features": features, "lengths": lengths, "segments": segments}


def packed_lengths(rows: Sequence[Sequence[np.ndarray]], apart: bool) -> np.ndarray:
    """The length that each row needs for `pack` to cut nothing, `[rows]`."""
    combine = max if apart else sum
    return np.array([combine(1 + len(ids) for ids in row) for row in rows])


@functools.lru_cache(maxsize=2)
def _parse(saved: str) -> Any:
    library = _library()
    try:
        spec = json.loads(saved) | {"padding": None, "truncation": None, "post_processor": None}
        if spec["model"].get("dropout"):
            spec["model"]["dropout"] = None  # or the same text would give other ids each time
        tokenizer = library.Tokenizer.from_str(json.dumps(spec))
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from 1.0 on
    except Exception as error:  # the library raises nothing narrower
        raise DataError(
            f"It is not a Hugging Face tokenizer.json ({shorten(str(error), 200)}). Save one "
            "with Tokenizer.save, or leave out --tokenizer to train one."
        ) from error


def _library() -> Any:
    try:
        import tokenizers
    except ImportError:
        raise DataError(
            "Text needs the tokenizers package. Run pip install tokenizers, or install the 'text' "
            "extra, or use --tokenizer bytes."
        ) from None
    return tokenizers
