import os
import pickle
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from flaxcnn.data import cache
from flaxcnn.errors import UserError

PETS = {"cats": 10, "dogs": 10}


@pytest.fixture
def decodes(monkeypatch):
    calls, read_image = [], cache.read_image
    monkeypatch.setattr(cache, "read_image", lambda *args: calls.append(1) or read_image(*args))
    return calls


def suffixes(cache_folder):
    return sorted(path.suffix for path in cache_folder.glob("images/*/*"))


@pytest.mark.parametrize("cache_gb", [0, 1])
def test_files_are_scanned_once_for_every_seed(photos, load, decodes, cache_gb):
    root = photos(PETS)
    first, second = (load(root, seed, cache_gb=cache_gb) for seed in (0, 1))
    assert first.test.names != second.test.names
    assert len(decodes) == 20


def test_a_changed_file_replaces_the_cache(photos, load, pixels_of, fresh_cache):
    root = photos({"train/cats": 2, "train/dogs": 2, "val/dogs": 0})
    path = root / "val/dogs/flat.bmp"
    runs = []
    for shade in 10, 20:
        Image.new("L", (10, 6), shade).save(path)
        os.utime(path, (0, 0))  # The same size and date, as `cp -p` may leave.
        runs.append(load(root))
    assert [pixels_of(run.test).max() for run in runs] == [10, 20]
    assert runs[0].test.fingerprint != runs[1].test.fingerprint
    assert runs[0].train.fingerprint == runs[1].train.fingerprint
    assert suffixes(fresh_cache) == [".json", ".pixels"]


@pytest.mark.parametrize("suffix", ["json", "pixels"])
def test_a_cut_cache_is_rebuilt(photos, load, pixels_of, fresh_cache, suffix):
    root = photos(PETS)
    expected = pixels_of(load(root).train)
    os.truncate(next(fresh_cache.glob(f"images/*/*.{suffix}")), 9)
    np.testing.assert_array_equal(pixels_of(load(root).train), expected)


def test_a_kill_while_building_leaves_nothing_wrong(photos, load, pixels_of, fresh_cache):
    root = photos(PETS)
    script = """
import os, signal, sys
from flaxcnn.config import DataConfig
from flaxcnn.data import cache, sources
def track(items, *_):
    yield next(items)
    os.kill(os.getpid(), signal.SIGKILL)
cache.track = track
sources.load_dataset(DataConfig(source=sys.argv[1]), 0)
"""
    assert subprocess.run([sys.executable, "-c", script, root]).returncode == -signal.SIGKILL
    assert suffixes(fresh_cache) == [".partial"]
    rebuilt = pixels_of(load(root).train)
    np.testing.assert_array_equal(rebuilt, pixels_of(load(root, cache_gb=0).train))
    assert suffixes(fresh_cache) == [".json", ".pixels"]


def test_simultaneous_loads_build_once(photos, load, decodes):
    # Each thread opens the lock file itself, so they exclude each other as processes do.
    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(load, [photos(PETS)] * 3))
    assert len({run.train.fingerprint for run in runs}) == 1
    assert len(decodes) == 20


def test_workers_get_no_pixels_and_import_no_jax(photos, load, pixels_of, fresh_cache, tmp_path):
    root = photos(PETS)
    archive = shutil.make_archive(tmp_path / "pets", "zip", root)
    x = np.random.default_rng(0).integers(0, 256, (20, 32, 32, 3), np.uint8)
    np.savez(tmp_path / "x.npz", x_train=x, y_train=np.arange(20) % 2)
    splits = [
        load(source, cache_gb=budget, image_size=40).train
        for source in (root, archive, tmp_path / "x.npz")
        for budget in (0, 1)
    ]
    assert all(len(pickle.dumps(split.images)) < 3000 for split in splits)
    script = """
import pickle, sys, numpy as np
batches = [images[np.arange(16)] for images in pickle.load(sys.stdin.buffer)]
assert not {"jax", "grain", "sklearn", "tensorflow_datasets"} & set(sys.modules)
pickle.dump(batches, sys.stdout.buffer)
"""
    sent = pickle.dumps([split.images for split in splits])
    output = subprocess.check_output([sys.executable, "-c", script], input=sent)
    batches = pickle.loads(output)
    np.testing.assert_array_equal(batches, [pixels_of(split) for split in splits])
    np.testing.assert_array_equal(batches[::2], batches[1::2])


def test_streaming_stores_no_pixels_and_names_a_lost_file(photos, load, pixels_of, fresh_cache):
    root = photos(PETS)
    data = load(root, cache_gb=0)
    assert suffixes(fresh_cache) == [".json"]
    (root / data.train.names[3]).unlink()
    with pytest.raises(UserError, match=f"{data.train.names[3]} .* can no longer be read"):
        pixels_of(data.train)


def test_an_unwritable_cache_is_explained(photos, load, fresh_cache):
    fresh_cache.write_text("a file where the folder should be")
    with pytest.raises(UserError, match="Set FLAXCNN_CACHE"):
        load(photos(PETS))


def test_slow_work_reports_progress(monkeypatch, capsys):
    monkeypatch.setattr("flaxcnn.progress.SECONDS_BETWEEN_LINES", 0)
    assert list(cache.track("abc", 3, "Reading")) == ["a", "b", "c"]
    assert "Reading" in capsys.readouterr().err
