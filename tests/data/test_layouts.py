"""Data sets laid out as their authors ship them."""

import re
import shutil
import tarfile

import numpy as np
import pytest

from flaxcnn.config import DataConfig
from flaxcnn.data.dataset import Framing
from flaxcnn.data.load import load_labelled
from flaxcnn.errors import UserError
from tests.data.pictures import counts, write, write_noise

SPLIT = {"cat": (4, 1), "dog": (4, 1)}


def files(*patterns, count=5):
    """Each pattern for each class and number, where it has {c} and {n}."""
    names = (p.format(c=c, n=n) for p in patterns for c in ("cat", "dog") for n in range(count))
    return list(dict.fromkeys(names))


@pytest.mark.parametrize(
    ("extra", "note"),
    [
        ("test/{c}{n}.png", r"Not using test/ \(10 images\): it is not sorted"),
        ("test1/unknown/{n}.png", "Not using test1/"),
        ("Validation Images/{n}.png", "Not using Validation Images/"),
        ("test_samples/{n}.png", "Not using test_samples/"),
        ("unlabeled/{n}.png", "Not using unlabeled/"),
        ("PetImages/{c}/{n}.png", "Not using PetImages/.* repeats the class folders"),
        ("{c}/{n}_mask.png", "Not using 10 masks"),
        ("{c}/{n}-seg_1.png", "Not using 10 masks"),
        ("{c}/masks/{n}.png", "Not using 10 masks"),
        ("annotations/trimaps/{n}.png", "Not using 5 masks"),
    ],
)
@pytest.mark.parametrize("wrapper", ["", "export/", "train/"])
def test_what_lies_beside_the_classes_is_not_one(tmp_path, load, extra, note, wrapper):
    data = load(write_noise(tmp_path, files(wrapper + "{c}/{n}.png", wrapper + extra)))
    assert counts(data) == SPLIT
    assert re.search(note, " ".join(data.notes))


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["{c}/train/{n}.png", "{c}/test/{n}.png"], (5, 5)),
        (["set/{c}/Training/{n}.png", "set/{c}/val/{n}.png", "set/{c}/test/{n}.png"], (5, 5)),
        (["Train Data/{c}/{n}.png", "Validation Set/{c}/{n}.png"], (5, 5)),
        (["train/images/{c}/{n}.png", "val/images/{c}/{n}.png"], (5, 5)),
        (["train/{c}/images/{n}.png", "val/images/{c}{n}.png"], (4, 1)),
        (["{c}/images/{n}.png", "{c}/masks/m{n}.png"], (4, 1)),
        (["images/{c}/{n}.png", "labels/{c}/{n}.png"], (4, 1)),
        (["data/{c}/{n}.png", "test/{c}{n}.png"], (4, 1)),
    ],
)
def test_parts_and_roles_are_read_as_such(tmp_path, load, patterns, expected):
    data = load(write_noise(tmp_path, files(*patterns)))
    assert counts(data) == {"cat": expected, "dog": expected}


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (
            ["color/{c}/{n}.png", "grayscale/{c}/{n}.png", "segmented/{c}/{n}.png"],
            r"source=.*/color;",
        ),
        (["photo/{c}/{n}.png", "sketch/{c}/{c}{n}.png"], "parallel folders, photo/, sketch/"),
        (["original/{n}.png", "augmented/{n}.png"], "parallel folders"),
        (["images/{c}_{n}.png", "annotations/{c}_{n}.png"], r"file names \(cat, dog\)"),
        (["train_images/{n}.png", "test_images/{n}.png"], "table of labels"),
        (["images_part_1/{n}.png", "images_part_2/{n}.png"], "looks like a part"),
        (["train/{n}.png", "test/{n}.png", "extra/{n}.png"], "test/ looks like a part"),
        (
            ["cat/{n}.png", "cat /{n}.png", "Cat/{n}.png", "dog/{n}.png"],
            "'Cat' and 'cat' and 'cat '",
        ),
        (["cars_train/{n}.png", "cars_test/{n}.png"], "looks like a part"),
        (["trainA/{n}.png", "trainB/{n}.png", "testA/{n}.png"], "looks like a part"),
        (["Skin_Input/{n}.png", "Skin_GroundTruth/m{n}.png"], "GroundTruth/ looks like"),
        (["a/train/{c}/{n}.png", "a/test/{c}/{n}.png", "b/{n}.png"], "a/ looks like a part"),
        (["sea lion/{n}.png", "sea_lion/{n}.png"], "differ only in spelling"),
    ],
)
def test_ambiguous_layouts_are_refused(tmp_path, load, patterns, message):
    with pytest.raises(UserError, match=message):
        load(write_noise(tmp_path, files(*patterns)))


@pytest.mark.parametrize(
    "names",
    [
        ("mask", "no_mask"),
        ("invalid", "valid"),
        ("bus", "car", "train"),
        ("-1", "1"),
        ("1-1", "11"),
        ("ALL", "AML"),
        ("hat", "mask"),
        ("bullet_train", "bus", "car", "lamp", "test_tube"),
        ("cat_images", "dog_images"),
    ],
)
def test_real_classes_with_suspicious_names(tmp_path, load, names):
    assert (
        load(write_noise(tmp_path, files(*(name + "/{n}.png" for name in names)))).classes == names
    )


@pytest.mark.parametrize("names", [("A", "a", "b"), ("control", "other", "test"), ("-1", "0", "1")])
def test_data_classes_insists(tmp_path, load, names):
    root = write_noise(tmp_path, files(*(name + "/{n}.png" for name in names)))
    data = load(root, classes=names)
    assert data.classes == names
    assert len(load_labelled(str(root), names, data.framing)[0]) == 15


def test_the_suggested_pattern_takes_labels_from_file_names(tmp_path, load):
    root = write_noise(tmp_path, files("train/{c}.{n}.jpg", "test1/1{n}.jpg"))
    with pytest.raises(UserError, match="label_pattern=") as caught:
        load(root)
    pattern = re.search(r"label_pattern='(.*?)'\.", str(caught.value))[1]
    data = load(root, label_pattern=pattern)
    assert (counts(data), data.notes) == (SPLIT, ("Not using the 5 test images.",))
    options = DataConfig(label_pattern=pattern)
    assert len(load_labelled(str(root), data.classes, data.framing, trained_with=options)[0]) == 10
    write(root / "val/dog.9.png", np.zeros((4, 4), np.uint8))
    assert counts(load(root, label_pattern=pattern)) == {"cat": (5, 0), "dog": (5, 1)}
    for wrong, message in ("(", "not a regular"), ("cat", "needs a group"), ("(x)", "matches no"):
        with pytest.raises(UserError, match=message):
            load(root, label_pattern=wrong)


@pytest.mark.parametrize("names", [None, ["a", "b"]])
def test_minus_one_marks_the_unlabelled(tmp_path, load, names):
    x = np.random.default_rng(0).integers(0, 256, (15, 4, 4), np.uint8)
    more = {"classes": names} if names else {}
    np.savez(tmp_path / "x.npz", x_train=x, y_train=np.arange(15) % 3 - 1, **more)
    data = load(tmp_path / "x.npz")
    assert list(counts(data).values()) == [(4, 1), (4, 1)]
    assert data.notes == ("Left out 5 images with the label -1.",)


@pytest.mark.parametrize("form", ["tar", "gztar", "xztar"])
@pytest.mark.parametrize("cache_gb", [0, 1])
def test_a_tar_is_the_same_data_as_its_folder(tmp_path, load, pixels_of, form, cache_gb):
    root = write_noise(tmp_path / "pets", files("{c}/{n}.png", "{c}/._{n}.png"))
    (root / "cat/again.png").hardlink_to(root / "cat/0.png")
    archive = shutil.make_archive(tmp_path / "pets", form, tmp_path, "pets")
    data, expected = load(archive, cache_gb=cache_gb), load(root)
    assert data.train.fingerprint == expected.train.fingerprint
    np.testing.assert_array_equal(pixels_of(data.test), pixels_of(expected.test))


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_tar_that_is_cut_short_is_refused(tmp_path, load, mode):
    root, path = write_noise(tmp_path / "pets", files("{c}/{n}.png", count=40)), tmp_path / "p.tar"
    with tarfile.open(path, mode) as archive:
        archive.add(root, "pets")
    whole = path.read_bytes()
    for end in len(whole) // 2048 * 1536 + np.array([0, 512, 1024, 100]):
        path.write_bytes(whole[:end])
        with pytest.raises(UserError, match="Cannot read"):
            load(path)


def test_the_first_rules_read_a_layout_as_they_did(tmp_path, load):
    root = write_noise(tmp_path, files("{c}/{n}.png", "{c}/{n}_mask.png", "test/{n}.png"))
    assert counts(load(root, rules=1)) == {"cat": (8, 2), "dog": (8, 2), "test": (4, 1)}


@pytest.mark.parametrize(
    ("names", "below"), [(("bus", "car", "train"), "2019/"), (("expired", "forged", "valid"), "")]
)
def test_a_class_named_like_a_part_is_neither_dropped_nor_put_first(tmp_path, load, names, below):
    root = write_noise(tmp_path, files(*(f"{name}/{below}{{n}}.png" for name in names)))
    with pytest.raises(UserError, match=rf"{names[-1]}/.*data\.classes"):
        load(root)
    assert counts(load(root, classes=names)) == dict.fromkeys(names, (4, 1))


def test_a_holdout_folder_is_a_test_set(tmp_path, load):
    assert load(
        write_noise(tmp_path, files("train/{c}/{n}.png", "holdout/{c}/{n}.png"))
    ).is_test_set


@pytest.mark.parametrize(
    ("folders", "is_own_source", "expected"),
    [("aaaab", False, "aaaab"), ("aaaab", True, "aaabb"), ("ababa", False, "aaabb")],
    ids=["corrected", "trained on", "batches"],
)
def test_class_folders_beside_a_runs_pattern(tmp_path, folders, is_own_source, expected):
    names = [f"{folder}/{'aaabb'[n]}.{n}.png" for n, folder in enumerate(folders)]
    root = str(write_noise(tmp_path, names))
    options = DataConfig(source=root if is_own_source else "elsewhere", label_pattern=r"^(\w+)\.")
    split, _ = load_labelled(root, ("a", "b"), Framing((4, 4)), trained_with=options)
    found = dict(zip(split.names, split.labels, strict=True))
    assert "".join("ab"[found[name]] for name in names) == expected


def test_unlabelled_test_folders_do_not_make_train_a_class(tmp_path, load):
    names = files("train/{c}/{n}.png", "test_stg1/{c}{n}.png", "test_stg2/{c}{n}.png")
    assert counts(load(write_noise(tmp_path, names))) == SPLIT
