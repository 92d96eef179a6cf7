"""Folders of images, against pixels that are known by construction."""

import json
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from reader_support import read_new

from trainalgo.data import DataError, ImagePreprocessing, ReadOptions, load_dataset
from trainalgo.data.files import pictures

COLOURS = {"red": (255, 0, 0), "blue": (0, 0, 255)}
WHOLE = ReadOptions(validation_share=0, test_share=0)


def write(folder, count=6, colours=COLOURS, taller=0):
    for label, colour in colours.items():
        (folder / label).mkdir(parents=True)
        for index in range(count):
            Image.new("RGB", (8 + index, 12 - index + taller), colour).save(
                folder / label / f"{index}.png"
            )
    return folder


def assert_labelled_by_colour(data):
    for split in data.splits.values():
        expected = np.array([COLOURS[data.classes[label]] for label in split["target"]]) / 255
        assert (split["features"] == expected[:, None, None]).all()


def test_mixed_sizes_and_stray_files(tmp_path):
    folder = write(tmp_path / "unpacked" / "photos")
    for stray in ("red/Thumbs.db", "red/._0.png", "blue/phone.HEIC"):
        (folder / stray).write_text("x")
    (folder / "red" / "deeper").mkdir()
    (folder / "red" / "0.png").rename(folder / "red" / "deeper" / "no_suffix")
    shutil.copy(folder / "red" / "1.png", folder / "cover.png")
    (folder / "green").mkdir()
    (folder / "red" / "loop").symlink_to(folder)
    data = load_dataset(folder)
    assert data.preprocessing == ImagePreprocessing(10, 3, ("blue", "red"))
    assert data.description["rows"] == sum(map(data.rows, data)) == 12
    assert_labelled_by_colour(data)
    for name in ("Thumbs.db", "._0.png", "phone.HEIC", "cover.png", "'green'"):
        assert name in " ".join(data.notes)
    (folder / "cover.png").unlink()
    assert load_dataset(folder.parent).classes == ("blue", "red")
    sized = load_dataset(folder, options=ReadOptions(image_size=5))
    assert sized["train"]["features"].shape[1:] == (5, 5, 3)


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("grey.png", Image.new("L", (9, 5), 70), (70, 70, 70)),
        ("bits.png", Image.new("1", (9, 5), 1), (255, 255, 255)),
        ("palette.gif", Image.new("RGB", (9, 5), (255, 0, 51)).convert("P"), (255, 0, 51)),
        ("cmyk.jpg", Image.new("CMYK", (9, 5), (255, 0, 0, 0)), (0, 255, 255)),
        ("deep.png", Image.fromarray(np.full((5, 9), 100 * 257, np.uint16)), (100, 100, 100)),
        ("deep.tif", Image.fromarray(np.full((5, 9), 100 * 257, ">u2")), (100, 100, 100)),
        ("clear.png", Image.new("RGBA", (9, 5), (255, 0, 0, 0)), (128, 128, 128)),
        ("half.webp", Image.new("RGBA", (9, 5), (0, 0, 0, 128)), (64, 64, 64)),
        ("grey_clear.png", Image.new("LA", (9, 5), (0, 0)), (128, 128, 128)),
        ("large.jpg", Image.new("RGB", (900, 500), (10, 200, 90)), (10, 200, 90)),
    ],
)
def test_every_mode_gives_its_colour(tmp_path, name, image, expected):
    image.save(tmp_path / name)
    found = ImagePreprocessing(4).transform([tmp_path / name, image])
    assert found.dtype == np.float32
    np.testing.assert_allclose(255 * found, np.broadcast_to(expected, (2, 4, 4, 3)), atol=2)


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif"])
def test_every_exif_orientation_comes_out_upright(tmp_path, suffix):
    upright = np.kron(np.array([[0, 80], [160, 240]], np.uint8), np.ones((8, 8), np.uint8))
    turned = [np.rot90(upright, k) for k in range(4)]
    stored = [upright, upright[:, ::-1], turned[2], upright[::-1]]
    stored += [upright.T, turned[1], turned[2].T, turned[3]]
    for orientation, pixels in enumerate(stored, 1):
        (exif := Image.Exif())[0x0112] = orientation
        Image.fromarray(pixels).save(path := tmp_path / f"{orientation}.{suffix}", exif=exif)
        found = ImagePreprocessing(16, 1).transform(path)[0, ..., 0]
        np.testing.assert_allclose(255 * found, upright, atol=2, err_msg=str(orientation))


def test_the_default_is_grey_for_grey_images_and_at_most_64(tmp_path):
    for label in ("10", "9"):
        (tmp_path / label).mkdir()
        Image.fromarray(np.full((90, 200), 4095, np.uint16)).save(tmp_path / label / "a.png")
    data = load_dataset(tmp_path, options=WHOLE)
    assert data.preprocessing == ImagePreprocessing(64, 1, ("9", "10"), (0, 4095))
    saved = json.loads(json.dumps(data.preprocessing.to_dict()))
    assert saved["format"] == 2 and ImagePreprocessing.from_dict(saved) == data.preprocessing
    with pytest.raises(DataError, match=r"a\.png has values from 4095.*which value is white"):
        load_dataset(tmp_path, options=WHOLE, preprocessing=ImagePreprocessing(5))
    again = load_dataset(tmp_path, options=WHOLE, preprocessing=ImagePreprocessing(5, format=1))
    assert np.array_equal(again["train"]["features"], np.full((2, 5, 5, 3), 15 / np.float32(255)))


def test_stored_preprocessing_of_each_format_reads_12_bits_as_it_did():
    folder = Path(__file__).parents[2] / "fixtures" / "images-2"
    with Image.open(folder / "dim.png") as image:
        values = np.asarray(image)[None, ..., None]
    second = json.loads((folder / "preprocessing.json").read_bytes())
    first = {"format": 1, "image": {"size": 4, "channels": 1}, "classes": None}
    for saved, expected in ((second, values / 4095), (first, values // 256 / 255)):
        fitted = ImagePreprocessing.from_dict(saved)
        assert fitted.to_dict() == saved
        np.testing.assert_allclose(fitted.transform(folder / "dim.png"), expected, atol=1e-6)


def save_deep_colour(path, pixels):
    """A PNG with 16 bits for each of red, green and blue, which Pillow cannot write."""

    def chunk(kind, content):
        return (
            struct.pack(">I", len(content))
            + kind
            + content
            + struct.pack(">I", zlib.crc32(kind + content))
        )

    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


@pytest.mark.parametrize(
    ("suffix", "dtype", "channels", "low", "high", "white"),
    [
        ("png", "u2", 1, 0, 4000, 4095),
        ("png", "u2", 3, 0, 4000, 4095),
        ("tif", ">u2", 1, 0, 700, 1023),
        ("tif", "i4", 1, 0, 250, 255),
        ("tif", "i4", 1, -1000, 3000, 3000),
        ("tif", "f4", 1, 0, 0.9, 1),
    ],
)
def test_deep_images_keep_their_levels_on_one_scale(
    tmp_path, suffix, dtype, channels, low, high, white
):
    bright = np.linspace(low, high, 64 * channels).reshape(8, 8, channels)
    images = np.stack([bright / 8, bright]).astype(dtype)
    paths = [tmp_path / label / f"1.{suffix}" for label in "ab"]
    for path, pixels in zip(paths, images, strict=True):
        path.parent.mkdir()
        if channels == 3:
            save_deep_colour(path, pixels)
        else:
            Image.fromarray(pixels[..., 0]).save(path)
    data = load_dataset(tmp_path, options=WHOLE)
    expected = (images.astype(float) - low) / (white - low)
    np.testing.assert_allclose(data["train"]["features"], expected, atol=1e-6)
    with Image.open(paths[0]) as opened:
        found = data.preprocessing.transform([paths[0], opened, opened])
    np.testing.assert_allclose(found, expected[[0, 0, 0]], atol=1e-6)
    with pytest.raises(DataError, match="Save it on their scale"):
        data.preprocessing.transform(Image.new("I", (8, 8), 60_000))


def test_copies_under_any_name_or_format_lie_on_one_side(tmp_path):
    random, options = np.random.default_rng(0), ReadOptions(image_size=4, test_share=0.3)
    for index in range(20):
        (folder := tmp_path / "all" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        noise = Image.fromarray(random.integers(256, size=(4, 4, 3), dtype=np.uint8))
        noise.resize((48, 40)).save(folder / f"{index}.jpg")
        with Image.open(folder / f"{index}.jpg") as image:
            image.save(folder / f"copy of {index}.png")
            image.save(folder / f"z{index}.bmp")
    data = load_dataset(tmp_path / "all", options=options)
    train, test = (data[name]["features"].reshape(-1, 48) for name in ("train", "test"))
    assert len(test) == 18 and np.abs(train[:, None] - test).max(-1).min() > 0.1
    assert set(np.bincount(data.holdout.groups["train"]).tolist()) == {3}

    write(tmp_path / "new", 1, {"a": (255, 0, 0)})
    shutil.copy(tmp_path / "all/a/0.jpg", tmp_path / "new/a/other.jpg")
    data = load_dataset(tmp_path / "all", tmp_path / "new", options=ReadOptions(image_size=4))
    assert data["test"]["features"].mean((1, 2)).tolist() == [[1, 0, 0]]


@pytest.mark.parametrize(
    "layout",
    ["{label}/{split}", "seg_{split}/seg_{split}/{label}", "{split}_set/{label}", "{top}/{label}"],
)
def test_other_layouts_that_name_their_splits(tmp_path, layout):
    for split, count in {"train": 4, "dev": 1, "test": 2}.items():
        for label, colour in COLOURS.items():
            folder = tmp_path / layout.format(
                split=split, label=label, top=split.replace("train", ".")
            )
            folder.mkdir(parents=True, exist_ok=True)
            for index in range(count):
                Image.new("RGB", (10 * count + index, 5), colour).save(folder / f"{index}.png")
    data = load_dataset(tmp_path)
    assert [data.rows(name) for name in data] == [8, 2, 4]
    assert_labelled_by_colour(data)


def test_held_out_folders_alone_are_not_classes(tmp_path):
    for name in ("val", "test"):
        write(tmp_path / name)
    with pytest.raises(DataError, match="no images to train on"):
        load_dataset(tmp_path)


def test_folders_that_are_splits(tmp_path):
    for name, count in (("Train", 6), ("val", 2), ("test", 3)):
        write(tmp_path / "all" / name, count, taller=20 * count)
    data = load_dataset(tmp_path / "all")
    assert {split: data.rows(split) for split in data} == {"train": 12, "validation": 4, "test": 6}
    other = load_dataset(tmp_path / "all", write(tmp_path / "other", 1, {"RED": (255, 0, 0)}))
    assert other["test"]["target"].tolist() == [1]
    assert_labelled_by_colour(data)
    for label in COLOURS:  # a competition's test images have no labels
        (tmp_path / "all/test" / label / "0.png").rename(tmp_path / f"all/test/{label}.png")
        shutil.rmtree(tmp_path / "all/test" / label)
    data = load_dataset(tmp_path / "all")
    assert data.rows("test") == 2 and data.rows("train") == 10 and "red.png" in str(data.notes)
    vehicles = write(tmp_path / "vehicles", 3, {"train": (9, 9, 99), "car": (99, 9, 9)})
    assert load_dataset(vehicles).classes == ("car", "train")


def test_every_corrupt_file_is_named(tmp_path, cache):
    write(tmp_path)
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 255, (60, 60, 3), np.uint8))
    for name in ("blue/cut.jpg", "red/cut.png"):
        noise.save(tmp_path / name)
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:1500])
    with pytest.raises(DataError, match=r"blue/cut.jpg cannot be read.*red/cut.png"):
        load_dataset(tmp_path)
    assert not [path for path in (cache.parent / "images").iterdir() if path.is_dir()]
    (tmp_path / "blue/empty.png").touch()
    (tmp_path / "red/page.jpg").write_text("<html>")
    with pytest.raises(DataError, match=r"empty.png cannot be read.*\(empty\).*red/page.jpg"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("side", [13_000, 100_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, monkeypatch, side):
    content = bytearray((write(tmp_path) / "red/0.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "red/huge.png").write_bytes(content)
    monkeypatch.delattr(pictures, "square_pixels")
    with pytest.raises(DataError, match=r"huge.png has .* the limit is 160,000,000"):
        load_dataset(tmp_path)


def test_the_cache_serves_every_seed_until_a_file_changes(tmp_path, monkeypatch):
    load_dataset(write(tmp_path))
    with monkeypatch.context() as patch:
        patch.delattr(pictures, "square_pixels")
        assert_labelled_by_colour(load_dataset(tmp_path, seed=1))
    Image.new("RGB", (9, 9), "white").save(tmp_path / "blue/0.png")
    assert (load_dataset(tmp_path, options=WHOLE)["train"]["features"][0] == 1).all()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: type("Usage", (), {"free": 10}))
    with pytest.raises(DataError, match=r"take 576 bytes, and 10 are free.*XDG_CACHE_HOME"):
        load_dataset(tmp_path, options=ReadOptions(image_size=4))


def test_wrong_layouts_and_flags(tmp_path):
    good = write(tmp_path / "good")
    (tmp_path / "table.csv").write_text("a,b\n1,2\n")
    for arguments, message in [
        ({"data": good / "red"}, "none in a sub-folder"),
        ({"data": write(tmp_path / "one", 2, {"red": (9, 0, 0)})}, "one class only"),
        ({"data": write(tmp_path / "flat", 2, {"train": 0, "test": 0})}, "none in a sub-folder"),
        ({"test_data": write(tmp_path / "typo", 1, {"blu": 0})}, "Did you mean 'blue'"),
        ({"test_data": good / "red/0.png"}, "give a folder"),
        ({"options": ReadOptions(image_size=0)}, "--image-size is 0"),
        ({"options": ReadOptions(task="regression")}, "--task is for tables"),
        ({"options": ReadOptions(image_size=4), "preprocessing": ImagePreprocessing(5)}, "earlier"),
        ({"data": tmp_path / "table.csv", "options": ReadOptions(image_size=8)}, "not tables"),
    ]:
        with pytest.raises(DataError, match=message):
            load_dataset(**{"data": good} | arguments)


def test_new_images_are_prepared_as_in_training(tmp_path):
    data = load_dataset(write(tmp_path / "test", 2), options=WHOLE)
    inputs, identifiers, labels, _ = read_new(str(tmp_path), data.preprocessing, ReadOptions(), [])
    np.testing.assert_array_equal(inputs["features"][1:3], data["train"]["features"][1:3])
    assert identifiers["file"][:3].tolist() == [
        f"test/{n}.png" for n in ("blue/0", "blue/1", "red/0")
    ]
    assert labels.tolist() == ["blue", "blue", "red", "red"] and labels.dtype == object

    one = read_new(str(tmp_path / "test/red/0.png"), data.preprocessing, ReadOptions(), [])
    assert (len(one[0]["features"]), one[1]["file"].tolist(), one[2]) == (1, ["0.png"], None)
    (tmp_path / "test/red").rename(tmp_path / "test/pink")
    assert read_new(str(tmp_path), data.preprocessing, ReadOptions(), notes := [])[2] is None
    assert "no class 'pink'" in notes[-1]
    (tmp_path / "bad.png").touch()
    with pytest.raises(DataError, match=r"bad\.png"):
        read_new(str(tmp_path), data.preprocessing, ReadOptions(), [])
