"""Tables of text: the guessed columns, the token layout and the tokenizers."""

import json
import os
import subprocess
import sys

import pandas as pd
import pytest
from reader_support import read_new

from trainalgo.data import (
    DataError,
    ReadOptions,
    SequenceOptions,
    SequencePreprocessing,
    load_sequences,
)
from trainalgo.data.sequences import byte_pairs
from trainalgo.data.tokens import PAD, SEPARATOR, START

MESSAGES = "".join(
    f'ham\t"See you at {n}, he said\nspam\tWin {n} "free" prizes, now\n' for n in range(6)
)
PAIRS = "\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\r\n" + "".join(
    f'{n % 2}\t{100 + n}\t{200 + n}\t"ab" {n}\tcd {n}\r\n' for n in range(8)
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(text, name="messages"):
    with open(name, "w", encoding="utf-8", newline="") as file:
        file.write(text)
    return name


def load(text, *more, pairs="joined", tokenizer="bytes", **given):
    options = SequenceOptions(validation_share=0, test_share=0, tokenizer=tokenizer, **given)
    return load_sequences(write(text), *more, options=options, pairs=pairs)


def ids(text):
    return [byte + 4 for byte in text.encode()]


def texts_of(inputs):
    rows = zip(inputs["features"], inputs["lengths"], strict=True)
    return [bytes((row[1:end] - 4).tolist()).decode() for row, end in rows]


def test_a_file_with_the_label_first_and_bare_quotes_keeps_every_row():
    data = load(MESSAGES)
    assert texts_of(data["train"]) == [line.split("\t")[1] for line in MESSAGES.splitlines()]
    assert data["train"]["features"][0].tolist() == [
        START,
        *ids('"See you at 0, he said'),
        PAD,
        PAD,
    ]
    assert (data.classes, data.preprocessing.vocabulary) == (("ham", "spam"), 260)
    assert "the column of few values, 'column_1'" in " ".join(data.notes)


def test_pairs_are_joined_with_segments_or_kept_apart():
    data = load(PAIRS, write(PAIRS.replace("cd", "ef"), "test.txt"))
    assert (data.rows("train"), data.rows("test")) == (8, 8)
    assert data["test"]["features"][0].tolist() == [START, *ids('"ab" 0'), SEPARATOR, *ids("ef 0")]
    assert data["test"]["segments"][0].tolist() == [0] * 8 + [1] * 4
    assert data.description["ignored"] == ["#1 ID", "#2 ID"]
    apart = load(PAIRS, pairs="apart")["train"]
    assert apart["features"][0, 1].tolist() == [START, *ids("cd 0"), PAD, PAD]
    assert (apart["lengths"][0].tolist(), "segments" in apart) == ([7, 5], False)


def test_the_longer_text_of_a_pair_is_cut_first():
    data, notes = load(PAIRS, max_length=8), []
    assert data.description["truncated"] == {"train": 8}
    given = [("abcdefgh", "x"), ("a", "stuvwxyz"), ("abcd", "wxyz"), ("", "")]
    found = data.preprocessing.transform(given, notes=notes)
    kept = [("abcde", "x"), ("a", "stuvw"), ("abc", "wxy")]
    assert found["features"][:3].tolist() == [[START, *ids(a), SEPARATOR, *ids(b)] for a, b in kept]
    assert found["lengths"].tolist() == [8, 8, 8, 2]
    assert notes == ["Truncated 3 of 4 examples to 8 tokens; the longest has 11."]
    with pytest.raises(DataError, match="must be a pair of strings"):
        data.preprocessing.transform(["alone"])
    with pytest.raises(DataError, match="at least 4"):
        load(PAIRS, max_length=3)


def test_typed_columns_and_missing_texts():
    words = [f"note number {n}" for n in range(7)]
    frame = pd.DataFrame({"id": range(8), "body": [*words, None], "y": [0, 1] * 4})
    frame.to_parquet("notes.parquet")
    options = SequenceOptions(validation_share=0, test_share=0, tokenizer="bytes")
    data = load_sequences("notes.parquet", options=options)
    inputs, names, labels, _ = read_new("notes.parquet", data.preprocessing, ReadOptions(), [])
    for found in (data["train"], inputs, data.preprocessing.transform(frame)):
        assert texts_of(found) == [*words, ""]
    assert (names["id"][7], labels[:2].tolist()) == ("7", ["0", "1"])
    assert "'body' is empty" in " ".join(data.notes)


@pytest.mark.parametrize(
    ("name", "text", "labels"),
    [
        ("new", "ham\tHello, you\n\tWin, now\n", ["ham", ""]),
        ("new.txt", "Hello, you\n\nWin, now\n", None),
        ("new.csv", '"Hello, you"\n"Win, now"\n', None),
        ("new.csv", 'column_2\n"Hello, you"\n"Win, now"\n', None),
    ],
)
def test_new_texts_are_read_with_or_without_labels(name, text, labels):
    fitted = load(MESSAGES).preprocessing
    inputs, _, found, _ = read_new(write(text, name), fitted, ReadOptions(), [])
    assert texts_of(inputs) == ["Hello, you", "Win, now"]
    assert labels == (None if found is None else found.tolist())


@pytest.mark.parametrize(
    ("head", "row", "message"),
    [
        ("a,b,y", "{n},1.5,{odd}", "looks like text"),
        ("a,b,c,y", "one {n},two {n},six {n},{odd}", "one or two with --text"),
        ("body,u,v", "one {n},{odd},{odd}", "any of 'u', 'v'; name it with --target"),
    ],
)
def test_unclear_columns_are_not_guessed(head, row, message):
    with pytest.raises(DataError, match=message):
        load("\n".join([head, *(row.format(n=n, odd=n % 2) for n in range(8))]))


def test_merges_follow_the_counts():
    model = json.loads(byte_pairs.train(["AB ab ab abc", "abc cd"], 1000))["model"]
    assert model["merges"] == [["a", "b"], ["Ġ", "ab"], ["Ġab", "c"]]
    assert sorted(model["vocab"].values()) == list(range(259))
    assert len(json.loads(byte_pairs.train(["ab ab abc abc"], 257))["model"]["vocab"]) == 257


def test_a_trained_tokenizer_is_the_same_in_another_process_and_imports_stay_light():
    code = (
        "import sys; from trainalgo.data.sequences import byte_pairs; "
        "assert not {'jax', 'pandas', 'scipy', 'tokenizers'} & set(sys.modules); "
        f"print(byte_pairs.train({MESSAGES.split()!r}, 300))"
    )
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    other = subprocess.check_output([sys.executable, "-c", code], text=True, env=environment)
    assert other.strip() == byte_pairs.train(MESSAGES.split(), 300)


def test_a_trained_tokenizer_knows_only_the_training_rows_and_travels_with_the_run():
    pytest.importorskip("tokenizers")
    test = write("ham\tzebra zebra\nspam\tzebra zebra\n", "test.txt")
    data = load(MESSAGES, test, tokenizer=None)
    fitted = SequencePreprocessing.from_dict(json.loads(json.dumps(data.preprocessing.to_dict())))
    vocabulary = json.loads(fitted.tokenizer)["model"]["vocab"]
    assert "Ġzebra" not in vocabulary
    assert fitted.vocabulary == len(vocabulary) + 4
    found = fitted.transform(["PRIZES you", "日"])
    assert found["features"][0, 1:4].tolist() == [
        vocabulary["Ġprizes"] + 4,
        vocabulary["Ġyou"] + 4,
        PAD,
    ]
    assert found["lengths"][1] == 5  # START, a space and three bytes


def test_a_given_tokenizer_neither_pads_nor_cuts_nor_adds(tmp_path):
    pytest.importorskip("tokenizers")
    padding = {"direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "?"}
    spec = {
        "version": "1.0",
        "added_tokens": [],
        "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst"},
        "padding": {"strategy": {"Fixed": 50}, **padding},
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {"type": "BertProcessing", "cls": ["?", 0], "sep": ["?", 0]},
        "model": {"type": "WordLevel", "unk_token": "?", "vocab": {"?": 0, "you": 1, "at": 2}},
    }
    write(json.dumps(spec), "tokenizer.json")
    data = load(MESSAGES, tokenizer=str(tmp_path))
    assert data["train"]["features"][0].tolist() == [START, 4, 5, 6, 4, 4, 4]
    assert data.preprocessing.vocabulary == 7
    with pytest.raises(DataError, match=r"vocab\.txt: It is not a Hugging Face tokenizer"):
        load(MESSAGES, tokenizer=write("you\nat\n", "vocab.txt"))


def test_bytes_do_not_depend_on_how_accents_and_spaces_were_saved():
    found = load(MESSAGES).preprocessing.transform(["cafe\u0301\xa0noir"])
    assert texts_of(found) == ["caf\xe9 noir"]


def test_without_the_library_bytes_still_work(monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert load(MESSAGES).rows("train") == 12
    with pytest.raises(DataError, match=r"pip install tokenizers.*--tokenizer bytes"):
        load(MESSAGES, tokenizer=None)


def numbered_texts(rows=100):
    """`y` is the number in the text."""
    texts = [f"this is the story of number {n}" for n in range(rows)]
    return pd.DataFrame({"body": texts, "y": range(rows)})


def split_numbers(frame, test=None, **given):
    frame.to_csv("first.csv", index=False)
    if test is not None:
        test.to_csv("second.csv", index=False)
    options = SequenceOptions(tokenizer="bytes", task="regression", **given)
    data = load_sequences("first.csv", None if test is None else "second.csv", "y", options=options)
    return {name: set(data[name]["target"].astype(int).tolist()) for name in data}


def test_copies_of_a_text_are_never_on_both_sides():
    frame = numbered_texts()
    retyped = frame.assign(body=" " + frame["body"].str.upper().str.replace(" ", "  "))
    assert [len(n) for n in split_numbers(pd.concat([frame, retyped])).values()] == [75, 10, 15]
    assert split_numbers(frame[:90], retyped[80:])["test"] == set(range(90, 100))


def test_texts_are_held_out_by_group_or_by_time():
    frame = numbered_texts().assign(author=lambda f: f["y"] % 20)
    parts = split_numbers(frame, group_by="author")
    assert [len({n % 20 for n in numbers}) for numbers in parts.values()] == [15, 2, 3]
    dated = frame.assign(sent=pd.date_range("2024-01-01", periods=100))
    latest = set(range(85, 100))
    assert split_numbers(dated)["test"] == latest != split_numbers(dated, split="random")["test"]
    assert split_numbers(dated.sample(frac=1, random_state=0), time_by="sent")["test"] == latest


@pytest.mark.parametrize("first", ["train", "."])
def test_folders_of_text_files_that_name_their_splits(tmp_path, first):
    for number, split in enumerate([first] * 4 + ["test"] * 2):
        (folder := tmp_path / split / ["neg", "pos"][number % 2]).mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.txt").write_text(f"review number {number}")
    data = load_sequences(tmp_path, options=SequenceOptions(tokenizer="bytes", validation_share=0))
    assert texts_of(data["test"]) == ["review number 4", "review number 5"]
    assert (data.classes, data.rows("train")) == (("neg", "pos"), 4)
