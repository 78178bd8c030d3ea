import os
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker import UserError
from stoker.cache.cache import Key
from stoker.cache.entries import CacheUnavailable, open_or_build
from stoker.core.parallel import in_parallel

from fixtures import files_limited_to, noise, write

ARRAYS = [noise(40, 50, seed) for seed in range(20)]


def build(folder, arrays=ARRAYS, expected_bytes=0):
    return open_or_build(folder, lambda: iter(arrays), lambda: expected_bytes)


@given(shapes=st.lists(st.tuples(st.integers(0, 3), st.integers(2, 3)), min_size=1, max_size=8))
def test_arrays_of_any_shape_come_back_as_they_went_in(tmp_path_factory, shapes):
    arrays = [np.arange(h * w, dtype=np.int32).reshape(h, w) + n for n, (h, w) in enumerate(shapes)]
    entry = build(tmp_path_factory.mktemp("cache") / "entry", arrays)
    rows = np.flatnonzero([array.size for array in arrays])[::-1]
    assert [array.tolist() for array in entry.take(rows)] == [arrays[row].tolist() for row in rows]
    assert entry.empty_rows() == [n for n, array in enumerate(arrays) if not array.size]


def test_an_entry_pickles_as_its_path_and_is_read_only(tmp_path):
    entry = build(tmp_path / "entry")
    entry.load_into_memory()
    assert len(pickle.dumps(entry)) < 1000
    for one in (entry, pickle.loads(pickle.dumps(entry))):
        assert np.array_equal(one[3], ARRAYS[3])
        assert not one[3].flags.writeable


@pytest.mark.parametrize("name", ["values.bin", "shapes.npy", "manifest.json"])
@pytest.mark.parametrize("damage", ["cut", "overwritten", "removed"])
def test_a_damaged_entry_is_rebuilt(tmp_path, name, damage):
    path = build(tmp_path / "entry").folder / name
    later = path.stat().st_mtime_ns + 10**9
    if damage == "removed":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:20] if damage == "cut" else bytes(path.stat().st_size))
        os.utime(path, ns=(later, later))
    assert np.array_equal(build(tmp_path / "entry").take(np.arange(20)), ARRAYS)


def test_a_failed_build_publishes_nothing(tmp_path):
    def fills_the_disk():
        yield ARRAYS[0]
        raise OSError(28, "No space left on device")

    with pytest.raises(CacheUnavailable, match=r"No space left.*data\.cache_dir"):
        build(tmp_path / "entries" / "entry", fills_the_disk())
    assert not [path for path in (tmp_path / "entries").iterdir() if path.suffix != ".lock"]


def test_what_a_killed_build_left_is_cleared(tmp_path):
    write(tmp_path / "entry.draft" / "values.bin", "left")
    assert not (build(tmp_path / "entry").folder / "left.png").exists()


def test_disk_space_is_checked_before_anything_is_decoded(tmp_path):
    with pytest.raises(CacheUnavailable, match="about 900 TB is needed"):
        build(tmp_path / "entry", None, expected_bytes=9 * 10**14)


def test_builders_that_race_build_once(tmp_path):
    builds, start = [], threading.Barrier(4)

    def arrays():
        builds.append(1)
        yield from ARRAYS

    def racer(_):
        start.wait()
        return build(tmp_path / "entry", arrays()).nbytes

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(racer, range(4))) == [120_000] * 4
    assert len(builds) == 1


@given(st.integers(0, 50), st.integers(1, 4), st.integers(1, 9))
def test_parallel_work_keeps_its_order(count, threads, chunk):
    made = in_parallel(str, count, threads=threads, chunk=chunk, label="")
    assert list(made) == [str(n) for n in range(count)]


def test_a_disk_that_fills_during_the_build_keeps_whole_rows(tmp_path):
    with files_limited_to(50_000):
        entry = open_or_build(tmp_path / "entry", lambda: iter(ARRAYS), lambda: 0, budget=np.inf)
    assert entry.rows == 6 and np.array_equal(entry.take(np.arange(6)), ARRAYS[:6])


def test_stale_entries_go_but_not_one_in_use_or_a_strangers_folder(tmp_path):
    def entry(place, version):
        return build(tmp_path / Key("images", place, version).name)

    in_use, old, other = entry("a", 0), entry("b", 0).folder, entry("c", 0).folder
    mine = write(tmp_path / "images-mine" / "1.txt", "mine").parent
    for path in (old, *old.iterdir(), mine, *mine.iterdir()):
        os.utime(path, (0, 0))
    later = [entry("a", version).folder for version in range(1, 9)]
    assert [folder.exists() for folder in later] == [False] * 4 + [True] * 4
    assert in_use.folder.exists() and other.exists() and mine.exists() and not old.exists()


def test_an_entry_that_no_longer_holds_goes_on_serving_the_run_that_has_it(tmp_path):
    def rebuild(arrays):
        valid = lambda entry: np.array_equal(entry[0], arrays[0])  # noqa: E731
        return open_or_build(tmp_path / "entry", lambda: iter(arrays), lambda: 0, valid)

    first, second = rebuild(ARRAYS), rebuild(ARRAYS[::-1])
    for entry, arrays in ((first, ARRAYS), (second, ARRAYS[::-1])):
        for process in (entry, pickle.loads(pickle.dumps(entry))):
            assert np.array_equal(process.take(np.arange(20)), arrays)
    assert rebuild(ARRAYS[::-1]).stamps == second.stamps  # It is found, and not built again.


@pytest.mark.skipif(os.name == "nt", reason="Windows does not let a mapped file be deleted")
def test_a_run_keeps_a_deleted_entry_and_a_new_worker_never_takes_another_for_it(tmp_path):
    entry = build(tmp_path / "entry")
    shutil.rmtree(entry.folder)
    build(tmp_path / "entry", ARRAYS[1:])
    assert np.array_equal(entry.take(np.arange(20)), ARRAYS)
    with pytest.raises(UserError, match="deleted or changed while this run used it"):
        pickle.loads(pickle.dumps(entry))
