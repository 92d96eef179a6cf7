"""Training a byte-pair vocabulary, saved in the format of Hugging Face `tokenizers`.

That library's own trainers are gone in its version 1.0, and before that some of them numbered
their pieces differently in each process, so that a run could not be resumed.
"""

import heapq
import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import pairwise

# Where the format's ByteLevel step splits a text: no piece crosses these words.
WORD = re.compile(r"'(?:[stmd]|re|ve|ll)| ?[^\W\d_]+| ?\d+| ?(?:[^\s\w]|_)+|\s+(?!\S)|\s+")
LONGEST_WORD = 64  # bytes; longer words are counted in parts, which keeps merging quick
LEAST_COUNT = 2
# The format writes a printable byte as itself, and the others as the characters from 256 on.
_HIDDEN = [*range(33), *range(127, 161), 173]
ALPHABET = [chr(256 + _HIDDEN.index(byte) if byte in _HIDDEN else byte) for byte in range(256)]

Pair = tuple[str, str]


def train(texts: Iterable[str], size: int) -> str:
    """The `tokenizer.json` of a lower-casing byte-level BPE with from 256 to `size` tokens."""
    found: Counter[str] = Counter()
    for text in texts:
        found.update(WORD.findall(" " + unicodedata.normalize("NFKC", text).lower()))
    words: Counter[tuple[str, ...]] = Counter()
    for word, count in found.items():
        pieces = tuple(ALPHABET[byte] for byte in word.encode(errors="replace"))
        for start in range(0, len(pieces), LONGEST_WORD):
            words[pieces[start : start + LONGEST_WORD]] += count
    vocabulary, merges = _merge(list(words), list(words.values()), size)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    steps = [{"type": "NFKC"}, {"type": "Lowercase"}, {"type": "Prepend", "prepend": " "}]
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": [],
            "normalizer": {"type": "Sequence", "normalizers": steps},
            "pre_tokenizer": {**byte_level, "use_regex": True},
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
        }
    )


def _merge(
    words: list[tuple[str, ...]], weights: list[int], size: int
) -> tuple[dict[str, int], list[Pair]]:
    """Joins the commonest neighbours again and again. Ties go to the first in sorted order."""
    vocabulary = {piece: index for index, piece in enumerate(ALPHABET)}
    merges: list[Pair] = []
    counts: Counter[Pair] = Counter()
    holders: dict[Pair, set[int]] = defaultdict(set)
    for index, word in enumerate(words):
        for pair in pairwise(word):
            counts[pair] += weights[index]
            holders[pair].add(index)
    queue = sorted((-count, pair) for pair, count in counts.items())
    while queue and len(vocabulary) < size:
        queued, best = heapq.heappop(queue)
        if -queued != counts[best]:  # the pair has lost occurrences to merges since it was queued
            heapq.heappush(queue, (-counts[best], best))
            continue
        if counts[best] < LEAST_COUNT:
            break
        merges.append(best)
        piece, fresh = "".join(best), set()
        vocabulary.setdefault(piece, len(vocabulary))
        for index in holders.pop(best):
            for pair in pairwise(words[index]):
                counts[pair] -= weights[index]
            words[index] = _joined(words[index], best)
            for pair in pairwise(words[index]):
                counts[pair] += weights[index]
                if piece in pair:
                    holders[pair].add(index)
                    fresh.add(pair)
        for pair in fresh:
            heapq.heappush(queue, (-counts[pair], pair))
    return vocabulary, merges


def _joined(word: tuple[str, ...], pair: Pair) -> tuple[str, ...]:
    pieces: list[str] = []
    for piece in word:
        if piece == pair[1] and pieces and pieces[-1] == pair[0]:
            pieces[-1] += piece
        else:
            pieces.append(piece)
    return tuple(pieces)
