import os
import shutil
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from flaxcnn.data.find import find_images
from flaxcnn.data.load import load_labelled
from flaxcnn.errors import UserError

PETS = {"cats": 5, "dogs": 5}


def under(prefix, counts=PETS):
    return {f"{prefix}/{name}": count for name, count in counts.items()}


def test_each_row_is_its_file_and_class(photos, load, pixels_of):
    root = photos({"cats": 6, "cats/old": 4, "dogs": 10, "山羊 é": 1})
    data = load(root)
    assert data.classes == ("cats", "dogs", "山羊 é")
    assert data.held_out == "20% split, seed 0"
    assert np.bincount(data.train.labels).tolist() == [8, 8, 1]
    assert np.bincount(data.test.labels).tolist() == [2, 2]
    for split in data.train, data.test:
        assert split.labels.dtype == np.int32
        for name, label, pixels in zip(split.names, split.labels, pixels_of(split), strict=True):
            assert name.startswith(data.classes[label])
            np.testing.assert_array_equal(pixels, Image.open(root / name))


@pytest.mark.parametrize(
    ("layout", "held_out", "counts"),
    [
        (under("train"), "20% split, seed 0", (8, 2)),
        (under("export/all"), "20% split, seed 0", (8, 2)),
        (under("Train") | {"TEST/dogs": 3}, "TEST/ folder", (10, 3)),
        (under("train") | {"valid/dogs": 2, "test/cats": 3}, "valid/ folder", (10, 2)),
        (under("v1/train") | {"v1/validation/dogs": 2}, "validation/ folder", (10, 2)),
        (under("train") | {"test": 4}, "20% split, seed 0", (8, 2)),
        (PETS | {"val/dogs": 2}, "val/ folder", (10, 2)),
        (under("train/train") | {"test/test/dogs": 2}, "test/ folder", (10, 2)),
        (under("seg_train/seg_train") | {"seg_test/cats": 3}, "seg_test/ folder", (10, 3)),
        (under("Training_set") | under("Test_set"), "Test_set/ folder", (10, 10)),
        (under("train_images") | {"test_images": 3}, "20% split, seed 0", (8, 2)),
        (under("train/Train") | {"test/test": 3}, "20% split, seed 0", (8, 2)),
        (under("data_train") | {"data_eval/dogs": 1}, "data_eval/ folder", (10, 1)),
        (under("train2") | under("test2") | {"val2/dogs": 1}, "val2/ folder", (10, 1)),
    ],
)
def test_layouts(photos, load, layout, held_out, counts):
    data = load(photos(layout))
    assert (data.classes, data.held_out) == (("cats", "dogs"), held_out)
    assert (len(data.train), len(data.test)) == counts
    assert [data.classes[y] for y in data.test.labels] == [
        Path(name).parent.name for name in data.test.names
    ]


def test_train_can_be_a_class(photos, load):
    assert load(photos({"bus": 3, "train": 3})).classes == ("bus", "train")
    by_year = photos({"freight_train/2019": 3, "test_tube/2019": 3}, "by_year")
    assert load(by_year).classes == ("freight_train", "test_tube")


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"empty": 0}, "holds no images"),
        ({".": 3}, "no class folders"),
        ({"train": 3, "test": 3}, "no class folders"),
        ({"cats": 3}, "only the class 'cats'"),
        (under("val") | under("test"), "no images to train on"),
        ({"cats": 1, "dogs": 1}, "none can be held out"),
        (under("train") | {"val/pups": 1}, "no training images: 'pups'.*'cats', 'dogs'"),
    ],
)
def test_wrong_layouts_are_explained(photos, load, layout, message):
    with pytest.raises(UserError, match=message):
        load(photos(layout))


def test_junk_changes_nothing(photos, load):
    root = photos(PETS)
    clean = load(root)
    photos({".git": 2, "__MACOSX/cats": 2, "cats/.thumbs": 2, "cats/@eaDir": 1, "aaa": 0, ".": 1})
    for name in "cats/Thumbs.db", "cats/._0.png", "aaa/notes.txt", "README":
        (root / name).write_text("BMW is not a bitmap")
    (root / "cats/loop").symlink_to(root.parent)
    (root / "cats/self").symlink_to("self")
    os.mkfifo(root / "cats/pipe.png")
    data = load(root)
    assert (data.classes, data.train.fingerprint) == (clean.classes, clean.train.fingerprint)
    assert [(file.path, file.reason) for file in data.skipped] == [
        ("0.png", "not in a class folder")
    ]


def test_links_and_odd_names(photos, load):
    root, elsewhere = photos({"cats": 3}), photos({"dogs": 3, "one": 1}, "elsewhere")
    (root / "dogs").symlink_to(elsewhere / "dogs")
    (root / "cats/link.png").symlink_to(elsewhere / "one/0.png")
    (root / "cats/0.png").rename(root / "cats/no suffix")
    (root / "cats/1.png").rename(root / os.fsdecode(b"cats/latin \xe9.JPG"))
    data = load(root)
    assert np.bincount([*data.train.labels, *data.test.labels]).tolist() == [4, 3]


def test_accents_match_across_splits(photos, load):
    apart = unicodedata.normalize("NFD", "café")
    data = load(photos({"train/café": 2, "train/bar": 2, f"val/{apart}": 1}))
    assert (data.classes, data.test.labels.tolist()) == (("bar", "café"), [1])


@pytest.mark.parametrize("cache_gb", [0, 1])
def test_unreadable_files_are_named_and_left_out(photos, load, pixels_of, cache_gb):
    root = photos({"cats": 30, "dogs": 30, "ants": 0})
    clean = load(root)
    (root / "ants/empty.jpg").touch()
    (root / "cats/cut.png").write_bytes((root / "cats/0.png").read_bytes()[:99])
    (root / "dogs/gone.png").symlink_to("nowhere")
    data = load(root, cache_gb=cache_gb)
    names = [file.path for file in data.skipped]
    assert names == ["ants/empty.jpg", "cats/cut.png", "dogs/gone.png"]
    assert (data.classes, data.train.fingerprint) == (clean.classes, clean.train.fingerprint)
    np.testing.assert_array_equal(pixels_of(data.train), pixels_of(clean.train))
    (root / "dogs/page.jpg").write_text("<html>")
    with pytest.raises(UserError, match=r"4 of the 64 .* 5%: ants/empty.jpg \(the file is empty"):
        load(root, cache_gb=cache_gb)


def test_a_moved_or_zipped_copy_is_the_same_data(photos, load, pixels_of, tmp_path):
    root = photos({"cats": 10, "chèvres": 10})
    with zipfile.ZipFile(tmp_path / "pets.ZIP", "w") as archive:
        for path in sorted(root.rglob("*.png"), reverse=True):
            name = path.relative_to(tmp_path).as_posix().replace("è", "@@")
            archive.write(path, name)
            archive.writestr(f"__MACOSX/{name}", "junk")
    # As macOS does it: UTF-8 names without the flag.
    unflagged = (tmp_path / "pets.ZIP").read_bytes().replace(b"ch@@vres", "chèvres".encode())
    (tmp_path / "pets.ZIP").write_bytes(unflagged)
    data = load(root)
    for source in shutil.copytree(root, tmp_path / "moved"), tmp_path / "pets.ZIP":
        copy = load(source)
        assert copy.classes == data.classes
        assert copy.train.fingerprint == data.train.fingerprint
        np.testing.assert_array_equal(pixels_of(copy.test), pixels_of(data.test))
    (tmp_path / "pets.ZIP").write_bytes(unflagged[:999])
    with pytest.raises(UserError, match="not a readable zip"):
        load(tmp_path / "pets.ZIP")


@pytest.mark.parametrize(
    ("name", "encoding", "read_as"),
    [
        ("猫", "cp932", "öL"),
        ("café", "cp850", "café"),
        ("猫", "utf-8", None),
        ("cat", "ascii", None),
    ],
)
def test_a_zip_whose_names_must_be_guessed_says_so(photos, load, tmp_path, name, encoding, read_as):
    stand_in = "@" * len(name.encode(encoding)) + "/"
    root = photos({stand_in: 5, "chèvres": 5})
    archive = Path(shutil.make_archive(tmp_path / "pets", "zip", root))
    archive.write_bytes(
        archive.read_bytes().replace(stand_in.encode(), f"{name}/".encode(encoding))
    )
    data = load(archive)
    assert set(data.classes) == {read_as or name, "chèvres"}
    notes = [note for note in data.notes if "encoded" in note]
    assert [f"'{read_as}/" in note for note in notes] == ([True] if read_as else [])
    with pytest.raises(UserError) as refusal:
        load(archive, label_pattern="(犬)")
    assert ("encoded" in str(refusal.value)) == bool(read_as)


@pytest.mark.parametrize(
    ("options", "size", "stored"),
    [
        ({}, (128, 416), (128, 416)),
        ({"auto_size": 300}, (144, 480), (144, 480)),
        ({"image_size": 14, "crop_fraction": 0.875}, (14, 14), (16, 16)),
        ({"image_size": (8, 20)}, (8, 20), (8, 20)),
    ],
)
def test_image_size(photos, load, pixels_of, options, size, stored):
    photos({"wide": 3}, shape=(144, 480))
    data = load(photos({"small": 2}), **options)
    assert data.framing.size == size
    assert data.train.images.shape == pixels_of(data.train).shape == (3, *stored, 3)


def test_a_subset_of_imagenet_reads_only_its_classes(photos, load):
    counts = {"n01": 12, "n02": 6, "n03": 6}
    root = photos(under("train", counts) | under("val", counts))
    for path in root.glob("*/n02/*"):
        path.write_text("would stop the run")
    data = load(root, classes=("n03", "n01"), train_examples=9, test_examples=3, cache_gb=0)
    assert data.classes == ("n01", "n03")
    assert np.bincount(data.train.labels).tolist() == [6, 3]
    assert np.bincount(data.test.labels).tolist() == [2, 1]
    with pytest.raises(UserError, match=r"'n011', which .* Did you mean 'n01'"):
        load(root, classes=("n011", "n03"))
    with pytest.raises(UserError, match="Use 2 or more"):
        load(root, classes=("n03", "n01"), train_examples=1)


def test_validation_fraction_leaves_the_test_set_unread(photos, load):
    root = photos(under("train") | {"test/birds": 0})
    (root / "test/birds/bad.png").touch()
    data = load(root, seed=1, validation_fraction=0.4, split_seed=7)
    assert (len(data.train), len(data.test), data.held_out) == (6, 4, "40% split, seed 7")
    assert data.test.names == load(root, seed=7, validation_fraction=0.4).test.names


def test_load_labelled(photos, load):
    root = photos(under("train") | {"val/dogs": 3})
    data = load(root)
    split, skipped = load_labelled(str(root), data.classes, data.framing)
    assert (split.fingerprint, skipped) == (data.test.fingerprint, ())
    lone = photos({"café/2020": 2, "café/2021": 1}, "lone")
    classes = ["tea", unicodedata.normalize("NFD", "café")]
    assert load_labelled(str(lone), classes, data.framing)[0].labels.tolist() == [1, 1, 1]
    with pytest.raises(UserError, match=r"does not know: 'dogs'. Did you mean 'dog'"):
        load_labelled(str(root), ["cat", "dog"], data.framing)


def test_find_images(photos, monkeypatch):
    root = photos({"b": 2, "a/deep": 1, "a/.hidden": 1, "c[1]": 1, "none": 0})
    (root / "b/notes.txt").write_text("text")
    (root / "a/loop").symlink_to(root)
    monkeypatch.chdir(root)

    def find(*paths):
        return [path.as_posix() for path in find_images(paths)]

    everything = ["a/deep/0.png", "b/0.png", "b/1.png", "c[1]/0.png"]
    assert find(".") == find("**/*.png") == find("**") == everything
    assert find("b/*", Path("a")) == ["b/0.png", "b/1.png", "a/deep/0.png"]
    assert find("c[1]", "gone.jpg", "b/notes.txt") == ["c[1]/0.png", "gone.jpg", "b/notes.txt"]
    assert find(f"{root}/b/**1.png") == [f"{root}/b/1.png"]
    for nothing in "none", "b/*.jpg", "gone/*":
        with pytest.raises(UserError, match="Found no images"):
            find(nothing)


def test_a_sweep_among_the_photos_is_not_a_class(photos, load):
    root = photos({"cats": 3, "dogs": 3, "runs/study": 3})
    (root / "runs/study/sweep.json").write_text('{"title": "Rates"}')
    (root / "dogs/run.json").write_text('{"exposure": 10}')
    for source in root, shutil.make_archive(root, "zip", root):
        assert load(source).classes == ("cats", "dogs")


def test_an_empty_path_is_not_the_current_folder(photos, monkeypatch):
    monkeypatch.chdir(photos(PETS))
    with pytest.raises(UserError, match="empty path"):
        list(find_images([""]))
