"""Reuse, atomicity and the memory that streaming needs."""

import errno
import os
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from trainalgo.algos.engine.tracing import digests
from trainalgo.data import DataError, VideoOptions, load_videos
from trainalgo.data.files import cache as disk_cache
from trainalgo.data.videos import decoded_clips, rows


def load(path, seed=0, **options):
    return load_videos(path, seed=seed, options=VideoOptions(**options))


def save(path, value=1, shape=(10, 2, 8, 8, 3)):
    np.savez(path, video=np.random.default_rng(value).integers(0, 256, shape, np.uint8))
    return path


def entries(cache):
    return [path for path in cache.iterdir() if path.is_dir()]


@pytest.fixture
def decoded(monkeypatch):
    """The files that have been decoded."""
    paths, read = [], decoded_clips.read_arrays
    monkeypatch.setattr(
        decoded_clips, "read_arrays", lambda path, *more: paths.append(path) or read(path, *more)
    )
    return paths


def test_clips_are_decoded_once_whatever_the_seed_rows_or_place(tmp_path, cache, decoded):
    first = load(path := save(tmp_path / "a.npz"))
    assert load(path).notes == first.notes
    load(path, seed=1, frames=1, test_share=0.3)
    (tmp_path / "copy").mkdir()
    load(shutil.copy(path, tmp_path / "copy"))
    assert len(decoded) == len(entries(cache)) == 1
    if os.name == "posix":
        assert cache.stat().st_mode & 0o077 == entries(cache)[0].stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "change",
    [{"image_size": 4}, {"fit": "crop"}, {"frame_step": 2}, {"max_objects": 1}, {"clips": 5}],
)
def test_options_that_change_the_frames_decode_again(tmp_path, decoded, change):
    load(path := save(tmp_path / "a.npz"))
    load(path, **change)
    assert len(decoded) == 2


@pytest.mark.parametrize("hashed_bytes", [0, 1 << 20])
def test_new_content_of_the_same_size_and_time_is_noticed(tmp_path, monkeypatch, hashed_bytes):
    monkeypatch.setattr(disk_cache, "MOST_HASHED_BYTES", hashed_bytes)
    before, status = load(path := save(tmp_path / "a.npz")), path.stat()
    save(path, 2)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # the file system's clock is coarse
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not np.array_equal(load(path)["train"]["features"], before["train"]["features"])


@pytest.mark.parametrize("name", ["features", "lengths", "manifest.json"])
def test_a_damaged_entry_is_made_again(tmp_path, cache, decoded, name):
    expected = np.array(load(path := save(tmp_path / "a.npz"))["train"]["features"])
    os.truncate(entries(cache)[0] / name, 8)
    assert np.array_equal(load(path)["train"]["features"], expected) and len(decoded) == 2


@pytest.mark.parametrize(
    ("failure", "raised", "message"),
    [
        (KeyboardInterrupt(), KeyboardInterrupt, None),
        (OSError(errno.ENOSPC, "No space left"), DataError, "No space left.*--cache-dir"),
    ],
)
def test_a_failed_write_leaves_nothing(tmp_path, cache, monkeypatch, failure, raised, message):
    def fail(*_):
        raise failure

    monkeypatch.setattr(decoded_clips._Writer, "_append", fail)
    with pytest.raises(raised, match=message):
        load(save(tmp_path / "a.npz"))
    assert entries(cache) == []


def test_what_a_killed_run_left_is_not_trusted(tmp_path, cache, decoded):
    load(path := save(tmp_path / "a.npz"))
    (entry,) = entries(cache)
    entry.rename(entry.with_suffix(".partial"))
    load(path)
    assert entries(cache) == [entry] and len(decoded) == 2


def test_simultaneous_runs_decode_once(tmp_path, decoded):
    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(load, [save(tmp_path / "a.npz")] * 3))
    assert len({run["train"]["features"].tobytes() for run in runs}) == len(decoded) == 1


def test_the_place_can_be_chosen(tmp_path, cache):
    load(path := save(tmp_path / "a.npz"), cache_dir=tmp_path / "scratch")
    assert len(entries(tmp_path / "scratch")) == 1 and not cache.exists()
    with pytest.raises(DataError, match="--cache-dir"):
        load(path, cache_dir=path)


def test_mapped_rows_equal_those_in_memory(tmp_path, monkeypatch):
    path = save(tmp_path / "a.npz", shape=(10, 5, 6, 8, 3))
    small = [load(path, seed, frames=2)["train"] for seed in (0, 1)]
    monkeypatch.setattr(rows, "MOST_BYTES_IN_MEMORY", 0)
    for seed, expected in enumerate(small):
        for key, array in load(path, seed, frames=2)["train"].items():
            assert isinstance(array, np.memmap) and np.array_equal(array, expected[key])


def test_memory_does_not_grow_with_the_clips(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "MOST_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr(digests, "BLOCK_BYTES", 1 << 17)
    peaks = []
    for clips in (5, 20, 200):  # the first pays for the imports
        path = save(tmp_path / f"{clips}.npz", shape=(clips, 4, 64, 64, 3))
        tracemalloc.start()
        try:
            digests.array_digest(load(path)["train"]["features"])
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1] and peaks[2] < path.stat().st_size / 10


def test_seeds_replace_each_other_unless_they_are_in_use(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(rows, "MOST_BYTES_IN_MEMORY", 0)
    path = save(tmp_path / "a.npz", shape=(40, 2, 8, 8, 3))
    live = load(path)["train"]["features"][1:]
    for seed in range(1, 8):
        load(path, seed)
    assert len(entries(cache)) == 1 + 1 + 3  # the clips, the rows in use, the last seed's splits
    assert os.path.exists(live.filename)


def test_the_entries_used_longest_ago_go_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINALGO_CACHE_GB", "250e-9")
    (own := tmp_path / ("0" * 32)).mkdir()
    (killed := tmp_path / f"{'1' * 32}.partial").mkdir()
    clock = iter(range(100))

    def use(key):
        entry, _ = decoded_clips.clip_cache(tmp_path).entry(
            key, lambda to: (to / "a").write_bytes(bytes(100))
        )
        os.utime(entry, (0, next(clock)))
        return entry

    live = disk_cache.mapped(use("live") / "a", np.uint8, (100,))
    a, b, _, c, d = map(use, "abacd")
    assert [entry.exists() for entry in (a, b, c, d, own, killed)] == [1, 0, 1, 1, 1, 0]
    assert os.path.exists(name := live.filename)
    del live
    use("e")
    assert not os.path.exists(name)
