"""Tables as data sets ship them: beside folders, beside each other, and with other columns."""

import shutil

import pytest

from flaxcnn.config import DataConfig
from flaxcnn.data.load import load_dataset
from flaxcnn.errors import UserError
from tests.data.pictures import counts, write, write_noise


@pytest.fixture
def table(tmp_path):
    """Write a table whose rows `row` makes from their numbers."""

    def write_table(name, header, row, count=20):
        lines = [header, *(",".join(map(str, row(number))) for number in range(count))]
        return write(tmp_path / name, "\n".join(lines))

    return write_table


@pytest.fixture
def root(tmp_path):
    return write_noise(
        tmp_path, [f"{part}/{n}.png" for part in ("train", "test") for n in range(20)]
    )


@pytest.mark.parametrize(
    "written",
    [
        ("a b", "a", "b c", "c"),
        ("a|b", "a", "b|c", "c"),
        ("a;b", "a", "b|c", "c"),
        ('"a, b"', "a", '"b,c"', "c"),
        ("\"['a', 'b']\"", "['a']", "\"['b', 'c']\"", "['c']"),
    ],
)
@pytest.mark.parametrize("rows", [20, 25], ids=["once", "some rows twice"])
def test_lists_of_labels(root, table, written, rows):
    source = table("train.csv", "id,tags", lambda n: (n % 20, written[n % 4]), rows)
    data = load_dataset(DataConfig(source=str(source)), 0, multilabel=True)
    assert data.classes == ("a", "b", "c")
    assert (data.train.labels.sum(0) + data.test.labels.sum(0)).tolist() == [10, 10, 10]


def test_names_of_several_words_are_no_lists(root, table):
    names = "sea lion", "sea otter", "tree frog"
    source = table("train.csv", "id,label", lambda n: (n, names[n % 3]))
    assert load_dataset(DataConfig(source=str(source)), 0, multilabel=True).classes == names


def test_ids_are_sought_in_the_part_that_the_table_names(root, table, load):
    for part in "train", "test":
        table(f"{part}Labels.csv", "id,label", lambda n: (n, n % 2))
    # Nor does a third table get in the way.
    table("meta.csv", "path,label", lambda n: (f"train/{n}.png", n), 2)
    data = load(root)
    assert [{name[:5] for name in s.names} for s in (data.train, data.test)] == [
        {"train"},
        {"test/"},
    ]


@pytest.mark.parametrize(("header", "cell"), [("id,label", 0), ("id,sex", "male")])
def test_a_test_table_without_real_labels_is_not_scored(root, table, load, header, cell):
    table("train.csv", "id,label", lambda n: (n, n % 2))
    table("test.csv", header, lambda n: (n, cell))
    assert counts(load(root)) == {"0": (8, 2), "1": (8, 2)}


@pytest.mark.parametrize("rows", [10, 14])
def test_a_table_keeps_the_parts_of_the_folders(tmp_path, table, load, rows):
    names = [f"{'train' if n < 10 else 'test'}/{'ab'[n % 2]}/{n}.png" for n in range(14)]
    table("metadata.csv", "path,label", lambda n: (names[n], "ab"[n % 2]), rows)
    assert counts(load(write_noise(tmp_path, names))) == {"a": (5, 2), "b": (5, 2)}


def test_a_position_is_not_a_label(tmp_path, table, load):
    names = [f"{'ab'[n % 2]}/{n}.png" for n in range(20)]
    table("boxes.csv", "image,x,y,w,h", lambda n: (names[n], n % 3, n % 4, n % 5, n % 6))
    assert load(write_noise(tmp_path, names)).classes == ("a", "b")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (("labels_v1.csv", "labels_v2.csv"), "several label tables"),
        (("one/train.csv", "two/train.csv"), "several label tables"),
        (("train-00000-of-00002.csv",), "only 1 of the 2 shards"),
    ],
)
def test_tables_that_are_not_all_the_shards_of_one(root, table, load, names, message):
    for name in names:
        table(name, "path,label", lambda n: (f"train/{n}.png", n % 2))
    with pytest.raises(UserError, match=message):
        load(root)


@pytest.mark.parametrize(
    ("header", "row", "options", "message"),
    [
        ("disease,male,female", lambda n: ("abc"[n % 3], n % 2, 1 - n % 2), {}, "Any of 'disease'"),
        ("label,patient", lambda n: (n // 10, "NaN" if n % 5 else n), {}, "cells were merged"),
        ("target", lambda n: (n + 0.25,), {}, "look like measurements"),
        ("label,day", lambda n: (n // 10, n if n > 9 else 0), {}, "only the class '1'"),
        ("label,day", lambda n: (n % 2, n % 3), {"folds": 4}, "too few values of day for 4 folds"),
    ],
)
def test_columns_that_would_mislead(root, table, load, header, row, options, message):
    with pytest.raises(UserError, match=message):
        load(table("train.csv", f"id,{header}", lambda n: (n, *row(n))), **options)


@pytest.mark.parametrize(
    ("column", "cell"),
    [("PatientNo", "{}"), ("StudyInstanceUID", "1.2.{}"), ("capture_date", "2020-01-0{} 10:{:02}")],
)
def test_other_spellings_of_groups(root, table, load, column, cell):
    source = table("train.csv", f"id,label,{column}", lambda n: (n, n % 2, cell.format(n // 4, n)))
    assert len({int(name[6:-4]) // 4 for name in load(source).test.names}) == 1


@pytest.mark.parametrize("folder", ["train", "."])
def test_a_missing_file_is_not_replaced_by_one_of_its_name(tmp_path, table, load, folder):
    write_noise(tmp_path, [f"{place}/{n}.png" for place in (folder, "test") for n in range(20)])
    (tmp_path / folder / "7.png").unlink()
    data = load(table("labels.csv", "file,label", lambda n: (f"{n}.png", n % 2)))
    assert [row.reason for row in data.skipped] == ["there is no file '7.png'"]
    assert not any("test" in name for name in (*data.train.names, *data.test.names))


def test_a_row_is_sought_in_the_folder_of_its_class(tmp_path, table, load):
    write_noise(tmp_path, [f"{label}/{n}.png" for label in "abc" for n in range(20)])
    source = table("labels.csv", "id,label", lambda n: (n, "abc"[n % 3]), 15)
    assert counts(load(source)) == dict.fromkeys("abc", (4, 1))


@pytest.mark.parametrize("parent", ["alice", "dev", "training"])
def test_folders_above_the_set_give_no_part(tmp_path, table, load, parent):
    names = [f"{parent}/{'train' if n < 14 else 'test'}/{n}.png" for n in range(20)]
    write_noise(tmp_path, names)
    source = table("labels.csv", "path,label", lambda n: (tmp_path / names[n], n % 2))
    assert counts(load(source)) == {"0": (7, 3), "1": (7, 3)}


def test_a_column_of_zeros_and_ones_among_others_is_no_group(root, table):
    source = table("train.csv", "id,car,dog,person", lambda n: (n, n % 2, n % 3 % 2, n % 5 % 2))
    data = load_dataset(DataConfig(source=str(source)), 0, multilabel=True)
    assert (data.classes, data.held_out) == (("car", "dog", "person"), "20% split, seed 0")


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("Patient ID", "{}", "share their patient_id"),
        ("patient", "{}", "share their patient_id"),
        ("patient_id", "{}.0", "share their patient_id"),
        ("patient_id", "00{}", "share their patient_id"),
        ("subject", "{}", "one name in both"),
    ],
)
def test_a_group_is_known_in_another_table(root, table, load, column, cell, message):
    table("train.csv", "id,label,patient_id", lambda n: (n, n % 2, n % 5))
    table("test.csv", f"id,label,{column}", lambda n: (n, n % 2, cell.format(n % 5)))
    with pytest.raises(UserError, match=message):
        load(root)


def test_every_shard_is_read_however_many(tmp_path, table, load):
    write_noise(tmp_path, [f"{n}.png" for n in range(54)])
    for shard, name in enumerate([*(f"train-{n:05}.csv" for n in range(26)), "val.csv"]):
        table(name, "id,label", lambda n, shard=shard: (2 * shard + n, n), 2)
    assert counts(load(tmp_path)) == {"0": (26, 1), "1": (26, 1)}


def test_a_slip_in_the_held_out_table_is_named(tmp_path, table, load):
    names = [f"train/{'ab'[n % 2]}/{n}.png" for n in range(10)]
    write_noise(tmp_path, names + [f"test/t{n}.png" for n in range(4)])
    table("test.csv", "file,label", lambda n: (f"t{n}.png", "Abab"[n]), 4)
    with pytest.raises(UserError, match="'a' and 'A'"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("disease_prediction.csv", r"guesses .*disease_prediction"),
        ("covid_test.csv", "only its test"),
    ],
)
def test_a_table_that_was_set_aside_is_explained(tmp_path, table, load, name, message):
    write_noise(tmp_path, [f"images/{n}.png" for n in range(20)])
    source = table(name, "id,label", lambda n: (n, n % 2))
    with pytest.raises(UserError, match=message):
        load(tmp_path)
    assert counts(load(source)) == {"0": (8, 2), "1": (8, 2)}


def test_the_training_tables_groups_hold_beside_a_test_table_without_any(root, table, load):
    table("train.csv", "id,label,patient", lambda n: (n, n % 2, n // 4))
    table("test.csv", "id,label", lambda n: (n, 0))
    assert len({int(name[6:-4]) // 4 for name in load(root).test.names}) == 1


def test_a_missing_picture_is_not_replaced_by_its_mask(tmp_path, table, load):
    names = [f"case{n}/{kind}/a{n}.png" for n in range(20) for kind in ("images", "masks")]
    write_noise(tmp_path, names[1:])
    assert len(load(table("labels.csv", "id,label", lambda n: (f"a{n}", n % 2))).skipped) == 1


def test_copies_of_most_images_do_not_hide_the_rest(tmp_path, table, load):
    write_noise(tmp_path, [f"images/{n}.png" for n in range(20)])
    shutil.copytree(tmp_path / "images", tmp_path / "train", ignore=shutil.ignore_patterns("?.png"))
    data = load(table("labels.csv", "id,label", lambda n: (n, n % 2)))
    assert counts(data) == {"0": (8, 2), "1": (8, 2)}


def test_a_table_for_each_image_does_not_overrule_the_folders(tmp_path, table, load):
    write_noise(tmp_path, [f"{'ab'[n % 2]}/{n:04}.png" for n in range(30)])
    for image in range(30):
        table(f"boxes/{image:04}.csv", "file,class", lambda _, n=image: (f"{n:04}.png", n % 3), 1)
    assert load(tmp_path).classes == ("a", "b")


def test_names_stay_whole_where_an_image_has_a_row_for_each_label(root, table):
    names = "apple rust", "apple scab", "pear rust", "pear scab"
    source = table("train.csv", "id,label", lambda n: (n % 20, names[(n + n // 20) % 4]), 21)
    assert load_dataset(DataConfig(source=str(source)), 0, multilabel=True).classes == names


def test_a_sparse_group_column_beside_a_whole_one_is_only_counted(root, table, load):
    header = "id,label,patient_id,lesion_id"
    data = load(table("train.csv", header, lambda n: (n, n % 2, n // 4, "" if n % 5 else n)))
    assert "16 rows give no 'lesion_id'" in data.notes[-1]


@pytest.mark.parametrize(("labels", "held_out"), [("ab", "test_part1.csv table"), ("aa", "20%")])
def test_a_held_out_table_is_read_whole_unless_it_has_placeholders(
    tmp_path, table, load, labels, held_out
):
    names = [f"train/{'ab'[n % 2]}/{n}.png" for n in range(30)]
    write_noise(tmp_path, names + [f"test/t{shard}{n}.png" for shard in "12" for n in range(3)])
    for shard in "12":
        table(
            f"test_part{shard}.csv", "id,label", lambda n, s=shard: (f"t{s}{n}", labels[n % 2]), 3
        )
    data = load(tmp_path)
    assert (len(data.test), data.held_out[: len(held_out)]) == (6, held_out)


def test_a_label_column_that_the_held_out_table_lacks_is_not_all_zeros(root, table):
    table("train.csv", "id,a,b,c", lambda n: (n, n % 2, n % 3 % 2, n % 5 % 2))
    table("test.csv", "id,a,b", lambda n: (n, n % 2, n % 3 % 2))
    with pytest.raises(UserError, match=r"test\.csv lacks the label columns 'c'"):
        load_dataset(DataConfig(source=str(root)), 0, multilabel=True)
