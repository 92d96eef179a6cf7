"""Tokenizers that are trained here, given as a `tokenizer.json`, or plain bytes."""

import functools
import json
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import DataError, shorten
from ..files.reading import about, decode, existing_path, read_bytes
from ..tokens import SPECIAL_TOKENS
from . import byte_pairs

BYTES = "bytes"
BYTE_VOCABULARY = SPECIAL_TOKENS + 256
TEXTS_PER_BLOCK = 4096


def train_tokenizer(texts: Sequence[str], vocabulary: int) -> str:
    """The JSON of a tokenizer for `texts` with at most `vocabulary` ids, specials included."""
    _library()  # encoding will need the library, so its absence is reported before the work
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
    with about(path, []):
        _parse(saved := decode(content, None, []))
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


@functools.lru_cache(maxsize=2)
def _parse(saved: str) -> Any:
    library = _library()
    try:
        spec = json.loads(saved) | {"padding": None, "truncation": None, "post_processor": None}
        if spec["model"].get("dropout"):
            spec["model"]["dropout"] = None  # or the same text would give other ids each time
        tokenizer = library.Tokenizer.from_str(json.dumps(spec))
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # tokenizers 1.0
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
