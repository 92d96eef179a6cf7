"""MOVi and multi-object records, written by protobuf and tensorboardX from the public schema."""

import gzip
import io
import struct

import google_crc32c
import numpy as np
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from PIL import Image
from tensorboardX import record_writer

from trainalgo.data import DataError, VideoOptions, load_videos
from trainalgo.data.videos.flow import flow_to_rgb

SCHEMA = """
name: "tf_example.proto" syntax: "proto3"
message_type {
  name: "Bytes" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES }
}
message_type {
  name: "Floats" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT }
}
message_type {
  name: "Ints" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 }
}
message_type {
  name: "Feature" oneof_decl { name: "kind" }
  field { name: "bytes_list" number: 1 type_name: ".Bytes" oneof_index: 0 }
  field { name: "float_list" number: 2 type_name: ".Floats" oneof_index: 0 }
  field { name: "int64_list" number: 3 type_name: ".Ints" oneof_index: 0 }
}
message_type {
  name: "Features"
  field { name: "feature" number: 1 label: LABEL_REPEATED type_name: ".Features.FeatureEntry" }
  nested_type {
    name: "FeatureEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type_name: ".Feature" }
  }
}
message_type { name: "Example" field { name: "features" number: 1 type_name: ".Features" } }
"""
POOL = descriptor_pool.DescriptorPool()
POOL.Add(text_format.Parse(SCHEMA, descriptor_pb2.FileDescriptorProto()))
Example = message_factory.GetMessageClass(POOL.FindMessageTypeByName("Example"))
WHOLE = {"validation_share": 0, "test_share": 0}


def load(path, seed=0, **options):
    return load_videos(path, seed=seed, options=VideoOptions(**options))


def serialise(features):
    example = Example()
    for key, value in features.items():
        feature = example.features.feature[key]
        if isinstance(value, list):
            feature.bytes_list.value.extend(value)
        else:
            kind = feature.float_list if value.dtype.kind == "f" else feature.int64_list
            kind.value.extend(value.ravel().tolist())
    return example.SerializeToString()


def write(path, records, packed=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = record_writer.RecordWriter(str(path))
    for record in records:
        writer.write(record if isinstance(record, bytes) else serialise(record))
    writer.close()
    if packed:
        path.write_bytes(gzip.compress(path.read_bytes(), 1))
    return path


def pngs(frames):
    files = [io.BytesIO() for _ in frames]
    for file, frame in zip(files, frames, strict=True):
        Image.fromarray(frame).save(file, "PNG")
    return [file.getvalue() for file in files]


def movi(seed=0):
    """A record of three frames and three instances, of which the second never shows."""
    random = np.random.default_rng(seed)
    truth = {
        "video": random.integers(0, 256, (3, 8, 8, 3), np.uint8),
        "segmentations": random.choice(np.uint8([0, 1, 3]), (3, 8, 8)),
        "depth": random.integers(0, 65536, (3, 8, 8), np.uint16),
    }
    record = {
        **{key: pngs(frames) for key, frames in truth.items()},
        "backward_flow": random.integers(0, 65536, (3, 8, 8, 2)),
        "forward_flow": random.integers(0, 65536, (3, 8, 8, 2)),
        "metadata/backward_flow_range": np.array([-0.25, 0.125]),
        "metadata/forward_flow_range": np.array([-9.0, 9.0]),
        "metadata/depth_range": np.array([2.0, 50.0]),
        "instances/bboxes/ragged_flat_values": np.array(
            [[0, 0.25, 0.5, 1], [0.25, 0.25, 0.75, 1], [0.5, 0, 1, 0.125]]
        ),
        "instances/bboxes/ragged_row_lengths_0": np.array([2, 0, 1]),
        "instances/bbox_frames/ragged_flat_values": np.array([0, 2, 1]),
        "instances/bbox_frames/ragged_row_lengths_0": np.array([2, 0, 1]),
    }
    return record, truth


def scene(height=35, width=35, entities=4, channels=3, masks_last=False, visible=True, seed=0):
    random = np.random.default_rng(seed)
    image = random.integers(0, 256, (height, width, channels), np.uint8)
    labels = random.integers(0, entities, (height, width))
    masks = 255 * np.eye(entities, dtype=np.uint8)[labels]
    masks = masks if masks_last else masks.transpose(2, 0, 1)
    octets = [bytes([value]) for value in range(256)]
    record = {
        key: [octets[value] for value in array.tobytes()]
        for key, array in (("image", image), ("mask", masks))
    }
    return record | ({"visibility": np.ones(entities)} if visible else {}), image, labels


def test_movi_round_trip(tmp_path):
    record, truth = movi()
    train = load(write(tmp_path / "movi_a-train.tfrecord-00000-of-00001", [record]), **WHOLE)[
        "train"
    ]
    assert np.array_equal(train["features"][0], truth["video"])
    assert np.array_equal(train["segmentations"][0], truth["segmentations"])
    np.testing.assert_allclose(
        train["depth"][0, ..., 0], truth["depth"] / 65535 * 48 + 2, rtol=1e-6
    )
    flow = flow_to_rgb(record["backward_flow"] / 65535 * 0.375 - 0.25)
    np.testing.assert_allclose(train["flow"][0], flow, atol=1)
    boxes = np.zeros((3, 3, 4))
    boxes[0, 0], boxes[2, 0], boxes[1, 2] = record["instances/bboxes/ragged_flat_values"]
    assert np.array_equal(train["boxes"][0], boxes)

    fewer = load(tmp_path, max_objects=2, **WHOLE)["train"]
    assert np.array_equal(fewer["boxes"][0], boxes[:, :2])
    assert np.array_equal(fewer["segmentations"][0], truth["segmentations"] == 1)


def test_a_movi_folder_keeps_its_splits_and_needs_no_second_copy(tmp_path):
    folder = tmp_path / "movi_a" / "128x128" / "1.0.0"
    records, truths = zip(*map(movi, range(7)), strict=True)
    write(folder / "movi_a-train.tfrecord-00000-of-00002", records[:3])
    write(folder / "movi_a-train.tfrecord-00001-of-00002", records[3:5])
    write(folder / "movi_a-validation.tfrecord-00000-of-00001", records[5:])
    (folder / "dataset_info.json").write_text("{}")
    data = load(tmp_path, seed=3)
    for name, clips in (("validation", truths[:1]), ("train", truths[1:5]), ("test", truths[5:])):
        assert np.array_equal(data[name]["features"], [clip["video"] for clip in clips])
        assert all(isinstance(array, np.memmap) for array in data[name].values())

    write(tmp_path / "movi_a" / "256x256" / "movi_a-train.tfrecord-00000-of-00002", records[:1])
    with pytest.raises(DataError, match=r"in both .*128x128.* and .*256x256"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"video": [b"no picture"] * 3}, "cannot be read as a MOVi video"),
        ({"depth": []}, "3 of video, 3 of segmentations, 0 of depth"),
        ({"segmentations": pngs(np.zeros((3, 4, 4), np.uint8))}, "do not fit each other"),
        ({"backward_flow": np.arange(6)}, "cannot be read as a MOVi video"),
        ({"metadata/depth_range": None}, "lacks the feature 'metadata/depth_range'"),
        ({"metadata/depth_range": np.array([0, np.inf])}, "from 0.0 to inf"),
        ({"instances/bbox_frames/ragged_flat_values": np.array([0, 1, -1])}, "outside the video"),
        ({"instances/bboxes/ragged_row_lengths_0": np.array([1, 1])}, "do not match"),
        ({"video": None}, "has the features 'backward_flow'"),
        ({"image": [b"JPEG"], "mask": [b"PNG"], "video": None}, "unlike Tetrominoes"),
    ],
)
def test_an_unusable_record_is_named(tmp_path, change, message):
    good, _ = movi()
    bad = {key: value for key, value in (good | change).items() if value is not None}
    with pytest.raises(DataError, match=rf"Record 1 of .*a\.tfrecord .*{message}"):
        load(write(tmp_path / "a.tfrecord", [good, bad]))


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("Tetrominoes", {}),
        ("Objects Room", {"height": 64, "width": 64, "entities": 7, "visible": False}),
        ("Objects Room", {"height": 64, "width": 64, "entities": 4, "visible": False}),
        ("Multi-dSprites", {"height": 64, "width": 64, "entities": 6, "masks_last": True}),
        ("Multi-dSprites", {"height": 64, "width": 64, "channels": 1, "masks_last": True}),
    ],
)
def test_multi_object_round_trip(tmp_path, name, layout):
    record, image, labels = scene(**layout)
    data = load(write(tmp_path / "a.tfrecords", [record], packed=True), **WHOLE)
    assert data["train"]["features"].shape == (1, 1, *labels.shape, 3)
    assert (data["train"]["features"][0, 0] == image).all()
    assert np.array_equal(data["train"]["segmentations"][0, 0], labels)
    assert any(f"as {name}" in note for note in data.notes)


def test_clevr_is_cropped(tmp_path, monkeypatch):
    monkeypatch.setattr(record_writer, "crc32c", google_crc32c.value)  # its own takes seconds here
    record, image, labels = scene(240, 320, 11)
    path = write(tmp_path / "clevr.tfrecords", [record], packed=True)
    train = load(path, image_size=192, **WHOLE)["train"]
    assert np.array_equal(train["features"][0, 0], image[29 : 29 + 192, 64 : 64 + 192])
    assert np.array_equal(train["segmentations"][0, 0], labels[29 : 29 + 192, 64 : 64 + 192])
    assert load(path, **WHOLE).description["size"] == 128


def test_pixels_may_be_one_string(tmp_path):
    record, image, _ = scene()
    path = write(tmp_path / "a.tfrecords", [record | {"image": [image.tobytes()]}])
    assert np.array_equal(load(path, **WHOLE)["train"]["features"][0, 0], image)


def test_max_objects_leaves_out_crowded_scenes(tmp_path):
    records, images, _ = zip(*(scene(entities=n, seed=n) for n in (3, 4, 2)), strict=True)
    data = load(write(tmp_path / "a.tfrecords", records), max_objects=2, **WHOLE)
    assert np.array_equal(data["train"]["features"][:, 0], images[::2])
    with pytest.raises(DataError, match="raise --max-objects"):
        load(write(tmp_path / "b.tfrecords", records[:2]), max_objects=1)


def test_clips_stops_reading_early(tmp_path):
    path = write(tmp_path / "a.tfrecords", [movi()[0]] * 2 + [b"\xff not an example"])
    assert load(path, clips=2, **WHOLE).rows("train") == 2
    with pytest.raises(DataError, match=r"Record 2 .* cannot be read as a TFRecord"):
        load(path)


def test_a_plain_file_that_starts_like_gzip(tmp_path):
    record, truth = movi()
    size = len(serialise(record | {"filler": [bytes(20_000)]}))
    path = write(tmp_path / "a.tfrecord", [record | {"filler": [bytes(20_000 + 0x8B1F - size)]}])
    assert path.read_bytes()[:2] == b"\x1f\x8b"
    assert np.array_equal(load(path, **WHOLE)["train"]["features"][0], truth["video"])


@pytest.mark.parametrize("packed", [False, True])
def test_every_flip_and_cut_is_caught(tmp_path, packed):
    path = write(tmp_path / "a.tfrecord", [movi()[0]], packed)
    content = path.read_bytes()
    for at in [0, 11, 12, *range(50, len(content), 401), len(content) - 5, len(content) - 1]:
        for damaged in (content[:at], content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(DataError, match=r"a\.tfrecord"):
                load(path)


def test_a_huge_record_is_refused_unread(tmp_path):
    length = struct.pack("<Q", 1 << 40)
    (tmp_path / "a.tfrecord").write_bytes(
        length + struct.pack("<I", record_writer.masked_crc32c(length))
    )
    with pytest.raises(DataError, match="1,099,511,627,776 bytes, but at most 536,870,912"):
        load(tmp_path)
