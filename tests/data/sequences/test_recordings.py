"""Folders of WAV files, written with the `wave` module or byte by byte."""

import struct
import wave

import numpy as np
import pytest
from reader_support import read_new

from trainalgo.data import DataError, ReadOptions, SequenceOptions, load_sequences
from trainalgo.data.sequences.audio import read_wav

TONE = np.sin(2 * np.pi * np.arange(400) / 40)


def options(**given):
    return SequenceOptions(validation_share=0, test_share=0, **given)


def write(path, samples=TONE / 2, width=2, rate=8000):
    path.parent.mkdir(parents=True, exist_ok=True)
    whole = np.round(samples * 2 ** (8 * width - 1)).astype("<i4") + 128 * (width == 1)
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.ndim, width, rate, 0, "NONE", ""))
        file.writeframes(whole.reshape(-1, 1).view(np.uint8)[:, :width].tobytes())
    return path


@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_every_integer_width_gives_the_mean_of_the_channels(tmp_path, width):
    path = write(tmp_path / "a.wav", np.stack([0.75 * TONE, 0.25 * TONE], 1), width)
    np.testing.assert_allclose(read_wav(path, []).samples, TONE / 2, atol=0.005)


def test_floats_in_the_extensible_format(tmp_path):
    form = struct.pack("<2H2I4HI", 0xFFFE, 1, 8000, 32000, 4, 32, 22, 32, 4)
    form += bytes.fromhex("0300000000001000800000aa00389b71")
    body = b"WAVEfmt " + struct.pack("<I", 40) + form + b"data" + struct.pack("<I2f", 8, 0.5, -1)
    (tmp_path / "a.wav").write_bytes(b"RIFF" + struct.pack("<I", len(body)) + body)
    assert read_wav(tmp_path / "a.wav", []).samples.tolist() == [0.5, -1]


def test_loudness_and_rate_are_evened_out(tmp_path):
    write(tmp_path / "cat/loud.wav", 0.9 * TONE)
    write(tmp_path / "cat/quiet.WAV", 0.02 * TONE[:320] + 0.1)
    write(tmp_path / "dog/fine.wav", np.sin(2 * np.pi * np.arange(800) / 80) / 2, rate=16000)
    write(tmp_path / "dog/silent.wav", 0 * TONE)
    (tmp_path / "dog/._fine.wav").write_text("litter")
    (tmp_path / "dog/more.mp3").write_text("other")
    data = load_sequences(tmp_path, options=options())
    train = data["train"]
    assert (data.classes, train["target"].tolist()) == (("cat", "dog"), [0, 0, 1, 1])
    assert train["lengths"].tolist() == [400, 320, 400, 400]
    for row in train["features"][:3, 20:320, 0]:
        np.testing.assert_allclose(row, TONE[20:320] * np.sqrt(2), atol=0.01)
    assert not train["features"][1, 320:].any() and not train["features"][3].any()
    for words in ("1 file from 16,000 Hz", "dog/more.mp3"):
        assert words in " ".join(data.notes)
    new = data.preprocessing.transform([1000 * TONE])
    np.testing.assert_allclose(new["features"][0], train["features"][0], atol=1e-3)
    half = load_sequences(
        tmp_path, options=options(sample_rate=4000), preprocessing=data.preprocessing
    )
    assert (half.preprocessing.length, half["train"]["lengths"][1]) == (200, 160)


def test_names_give_the_labels_and_the_test_split(tmp_path):
    for name in ("0_ann_4", "0_bob_14", "1_ann_5", "1_bob_0"):
        write(tmp_path / f"{name}.wav", TONE[: 300 + int(name.split("_")[2])] / 2)
    data = load_sequences(tmp_path, options=options(test_pattern=r"_[0-4]\.wav$"))
    assert (data.classes, data["test"]["lengths"].tolist()) == (("0", "1"), [304, 300])
    assert data["train"]["lengths"].tolist() == [314, 305]
    fitted = load_sequences(tmp_path, options=options(label_pattern="_([a-z]+)_")).preprocessing
    assert fitted.classes == ("ann", "bob")

    _, names, labels, _ = read_new(str(tmp_path), fitted, ReadOptions(), [])
    assert (names["file"][1], labels.tolist()) == ("0_bob_14.wav", ["ann", "bob"] * 2)
    alone = str(write(tmp_path / "new/take_1.wav"))
    inputs, names, labels, _ = read_new(alone, data.preprocessing, ReadOptions(), [])
    assert (inputs["features"].shape, names["file"].tolist()) == ((1, 314, 1), ["take_1.wav"])
    assert labels is None
    with pytest.raises(DataError, match="found in none"):
        load_sequences(tmp_path, options=options(test_pattern="eve"))


@pytest.mark.parametrize("size", [0, 6, 30, 36, 44])
def test_a_damaged_file_is_named(tmp_path, size):
    write(tmp_path / "a_1.wav")
    path = write(tmp_path / "b_1.wav")
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(DataError, match=r"b_1\.wav .* remove it"):
        load_sequences(tmp_path, options=options())


def test_a_file_that_ends_early_is_reported(tmp_path):
    path, notes = write(tmp_path / "a.wav"), []
    path.write_bytes(path.read_bytes()[:244])
    assert len(read_wav(path, notes).samples) == 100
    assert "ends before its header says" in notes[0]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["one.wav", "two.wav"], "--label-pattern"),
        (["train/a_1.wav", "test/b_2.wav"], "has only 'a'"),
        (["one.flac"], "only WAV is read"),
        ([], "it has nothing"),
    ],
)
def test_a_folder_that_cannot_train_says_why(tmp_path, names, message):
    for name in names:
        write(tmp_path / name)
    with pytest.raises(DataError, match=message):
        load_sequences(tmp_path)


@pytest.mark.parametrize("gain", [-1, -0.8])
def test_an_inverted_channel_does_not_cancel_the_sound(tmp_path, gain):
    stereo = np.stack([TONE / 2, gain * TONE / 2], 1)
    samples = read_wav(write(tmp_path / "a.wav", stereo), []).samples
    np.testing.assert_allclose(samples, (1 - gain) * TONE / 4, atol=1e-4)
    write(tmp_path / "tones/a_1.wav")
    write(tmp_path / "tones/b_1.wav", TONE / 4)
    fitted = load_sequences(tmp_path / "tones", options=options()).preprocessing
    features = fitted.transform([stereo])["features"]
    np.testing.assert_allclose(features[0, :, 0], TONE * np.sqrt(2), atol=1e-4)


def write_numbered(folder, names):
    """Each recording is as long as 100 and its number, so a split can be read off its lengths."""
    for number, name in names.items():
        write(folder / name, TONE[: 100 + number] / 2)


def numbers_of(data):
    return {name: sorted(data[name]["lengths"] - 100) for name in data}


@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("{split}/{label}/{number}.wav", "train"),
        ("{split}/{label}_{number}.wav", "train"),
        ("{label}/{split}/{number}.wav", "train"),
        ("{split}/{label}/{number}.wav", "."),
        ("{split}/{label}_{number}.wav", "."),
    ],
)
def test_folders_that_name_their_splits_are_obeyed(tmp_path, name, first):
    splits = [first] * 4 + ["dev"] * 2 + ["Test"] * 2
    names = {n: name.format(split=s, label="ab"[n % 2], number=n) for n, s in enumerate(splits)}
    write_numbered(tmp_path, names)
    write_numbered(tmp_path, {0: name.format(split="Test", label="a", number=99)})  # a copy
    data = load_sequences(tmp_path)
    assert numbers_of(data) == {"train": [0, 1, 2, 3], "validation": [4, 5], "test": [6, 7]}
    assert data.classes == ("a", "b") and data["test"]["target"].tolist() == [0, 1]
    rows = read_new(str(tmp_path), data.preprocessing, ReadOptions(), [])
    assert sorted(rows.labels) == ["a"] * 5 + ["b"] * 4


def test_a_class_may_be_called_train(tmp_path):
    write_numbered(tmp_path, {n: f"{['bus', 'train'][n % 2]}/{n}.wav" for n in range(6)})
    data = load_sequences(tmp_path, options=options())
    assert (data.classes, data.rows("train")) == (("bus", "train"), 6)


def test_a_pattern_keeps_each_speaker_in_one_split(tmp_path):
    write_numbered(tmp_path, {n: f"{n % 2}_{'abcdefghij'[n // 4]}_{n}.wav" for n in range(40)})
    data = load_sequences(tmp_path, options=SequenceOptions(group_by="_([a-z]+)_"))
    assert sum(len({n // 4 for n in numbers}) for numbers in numbers_of(data).values()) == 10
