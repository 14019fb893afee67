import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from flaxcnn.config import DataConfig
from flaxcnn.data.load import load_dataset, load_labelled
from flaxcnn.errors import UserError
from tests.data.pictures import counts, write, write_noise

LABELS = ["007", "NA"] * 20
ROWS = [(f"images/{n:03}.png", label) for n, label in enumerate(LABELS)]


def text(header, rows=ROWS, delimiter=","):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in [header, *rows] if row)


CLEAN = text(("path", "label"))


@pytest.fixture
def table(tmp_path):
    root = write_noise(tmp_path / "set", [path for path, _ in ROWS])
    return lambda content, name="labels.csv": write(root / name, content)


def labelled(data):
    parts = data.train, data.test
    return {n: data.classes[y] for s in parts for n, y in zip(s.names, s.labels, strict=True)}


def test_labels_stay_text_and_rows_are_their_files(table, load, pixels_of):
    path = table(CLEAN)
    data = load(path)
    assert labelled(data) == dict(ROWS)
    assert counts(data) == {"007": (16, 4), "NA": (16, 4)}
    expected = [Image.open(path.parent / name) for name in data.test.names]
    np.testing.assert_array_equal(pixels_of(data.test), expected)


SAME = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs in UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": CLEAN.replace("\n", "\r"),
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "titles": "My labels,\nExported,today\n,\n" + CLEAN,
    "blank rows and columns": CLEAN.replace("\n", ",,\n,,,\n"),
    "spaces and quotes": text(("Path ", " Label"), [(f'"{p}"', f' "{y}" ') for p, y in ROWS]),
    "no header": text(()),
    "shuffled and repeated": text(("path", "label"), ROWS[::-1] + ROWS[:3]),
    "late notes without a name": text(
        ("path", "label", ""), [(*row, f"note {n}" * (n > 9)) for n, row in enumerate(ROWS)]
    ),
    "a note of two lines": text(
        ("path", "label", "note"), [(*r, '"a, b\nc, d, e\nsee, 1.png"') for r in ROWS]
    ),
    "ticks": text(("image", "007", "NA"), [(p, "1," if y == "007" else ",1") for p, y in ROWS]),
    "joined": CLEAN + CLEAN,
    "pandas index": text(("", "kind", "file"), [(n, y, p) for n, (p, y) in enumerate(ROWS)]),
    "ids": text(("id", "target"), [(p[7:10], y) for p, y in ROWS]),
    "another machine": text(
        ("path", "label"), [("C:\\set\\" + p.upper().replace("/", "\\"), y) for p, y in ROWS]
    ),
    "number and name": text(("image", "class_id", "class_name"), [(p, len(y), y) for p, y in ROWS]),
    "one-hot": text(
        ("image", "007", "NA"), [(p, float(y == "007"), float(y == "NA")) for p, y in ROWS]
    ),
}


@pytest.mark.parametrize("form", SAME)
def test_tables_as_people_save_them(table, load, form):
    expected, data = load(table(CLEAN)), load(table(SAME[form]))
    assert (data.train.fingerprint, data.skipped) == (expected.train.fingerprint, ())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("NA", "é").encode("cp1252"), "Line 3 of labels.csv is not in the UTF-8"),
        (CLEAN.replace("NA", "").replace(",007", ","), "No row of labels.csv has a label"),
        (CLEAN.replace("003.png,NA", "003.png,**NA**"), "differ only in spelling"),
        ("path,label\n", "only a header"),
        (text(("path",), [row[:1] for row in ROWS]), "no column of labels"),
        (CLEAN.replace("images/", "other/"), "No column .* names images.*data.image_folder"),
        (CLEAN.replace("/00", "/90"), r"10 of the 40 rows name files .* row 2 of labels.csv"),
        (
            CLEAN + text((), [(p, "NA") for p, _ in ROWS[:4]]),
            "row 42 of labels.csv gives images/000",
        ),
        (CLEAN.replace("003.png,NA", "003.png,NA;007"), "2 labels in row 5 .*task=multilabel"),
        (CLEAN.replace("003.png,NA", "003.png,NA, or so"), "Row 5 .* has 3 cells"),
        (CLEAN.replace("003.png,NA", '003.png,"NA'), "several lines in row 5"),
        (
            text(("id", "label", "note"), [(p[7:10], y, '"' * ("030" in p)) for p, y in ROWS]),
            "several lines in row 32",
        ),
        (
            text(
                ("path", "label", "note"), [(*r, '"' * (n in (3, 9))) for n, r in enumerate(ROWS)]
            ),
            "several lines in row 5",
        ),
        (
            text(("id", "label", ""), [(p[7:10], y, p[7:10] * (p[8] > "0")) for p, y in ROWS]),
            "which row of labels.csv is its header",
        ),
        (
            text(
                ("path", "label", "patient"), [(*r, "" if n % 4 else n) for n, r in enumerate(ROWS)]
            ),
            "'patient' is blank in 30 rows, such as row 3",
        ),
        (
            text(("id", "label", "note"), [(p[7:10], y, '"' * (p[9] == "3")) for p, y in ROWS]),
            "several lines in row 5",
        ),
        (CLEAN.replace("003.png,NA", "003.png,na"), "'NA' and 'na'"),
        (
            text(("path", "a", "b"), [(*r, n % 3) for n, r in enumerate(ROWS)]),
            "'a', 'b' .*label_column",
        ),
        (text(("path", "label", "split"), [(*r, "tarin") for r in ROWS]), "row 2 .* is 'tarin'"),
    ],
    ids=lambda value: value if len(value) < 60 else "",
)
def test_wrong_tables_are_explained(table, load, content, message):
    with pytest.raises(UserError, match=message):
        load(table(content))


def test_a_few_bad_rows_are_named_and_left_out(table, load):
    content = CLEAN.replace("001.png,NA", "001.png,").replace("002.png", "gone.png")
    data = load(table(content + "images/000.png,NA\n" + text((), ROWS[3:8])))
    assert [(row.path.split()[1], row.reason) for row in data.skipped] == [
        ("3", "it has no label"),
        ("4", "there is no file 'images/gone.png'"),
        ("2", "row 42 of labels.csv gives images/000.png another label"),
        ("42", "row 2 of labels.csv gives images/000.png another label"),
    ]
    assert labelled(data) == dict(ROWS[3:])


def test_gaps_in_a_column_of_numbers_are_not_classes(table, load):
    labels = ["NaN", "#N/A", "#DIV/0!", "-1.0"] + ["0.0", "1.0"] * 18
    data = load(table(text(("path", "y"), zip([path for path, _ in ROWS], labels, strict=True))))
    assert (data.classes, len(data.skipped), len(labelled(data))) == (("0", "1"), 3, 36)


def test_one_odd_cell_does_not_drop_a_column_of_zeros_and_ones(table):
    def read(odd):
        rows = [(path, n % 2 if n else odd, n % 3 % 2) for n, (path, _) in enumerate(ROWS)]
        source = table(text(("path", "cat", "dog"), rows))
        return load_dataset(DataConfig(source=str(source)), 0, multilabel=True)

    for odd, left_out in ("0.00E+00", 0), ("０", 0), ("NaN", 1), ("#REF!", 1):
        assert (read(odd).classes, len(read(odd).skipped)) == (("cat", "dog"), left_out)
    with pytest.raises(UserError, match="'o' in row 2"):
        read("o")


def test_options_name_the_columns_and_the_folder(table, load, tmp_path):
    rows = [(p[7:], n % 3, y) for n, (p, y) in enumerate(ROWS)]
    folder = table("", "notes.txt").parent / "images"
    path = write(tmp_path / "far/away.tsv", text(("a", "label", "b"), rows, "\t"))
    options = {"image_folder": str(folder), "image_column": "a"}
    assert load(path, label_column="b", **options).classes == ("007", "NA")
    with pytest.raises(UserError, match=r"names 'lable'.* Did you mean 'label'"):
        load(path, label_column="lable", **options)
    with pytest.raises(UserError, match=r"data\.group_column needs a table"):
        load("digits", group_column="day")


@pytest.mark.parametrize("column", ["day", "Patient ID"])
def test_a_group_stays_on_one_side(table, load, column):
    path = table(text(("path", "boat", column), [(*r, n // 4) for n, r in enumerate(ROWS)]))
    data = load(path)
    days = [{int(name[7:10]) // 4 for name in s.names} for s in (data.train, data.test)]
    assert (len(days[1]), days[0] & days[1]) == (2, set())
    assert data.held_out == f"20% split by {column}, seed 0"
    assert load(path, label_column="boat", group_column="").held_out == "20% split, seed 0"


def test_a_split_column_gives_the_parts_but_may_not_cut_a_group(table, load):
    parts = ["Train"] * 30 + ["valid"] * 6 + ["test"] * 4
    rows = [(*row, part, n // 4) for n, (row, part) in enumerate(zip(ROWS, parts, strict=True))]
    path = table(text(("path", "label", "set", "site"), rows))
    data = load(path)
    assert (len(data.train), len(data.test), data.is_test_set) == (30, 6, False)
    with pytest.raises(UserError, match=r"2 images in the val rows .* share their site"):
        load(path, group_column="site")


def test_several_labels_as_a_list_as_columns_or_as_rows(table):
    truth = np.random.default_rng(0).random((40, 3)) < 0.4
    truth[~truth.any(1), 0] = True
    names = [[c for c, has in zip("abc", row, strict=True) if has] for row in truth]
    pairs = list(zip([path for path, _ in ROWS], names, truth.astype(int), strict=True))
    found = set()
    for content in (
        text(("path", "tags"), [(p, "; ".join(y)) for p, y, _ in pairs]),
        text(("path", *"abc"), [(p, *row) for p, _, row in pairs]),
        text(("path", "label"), [(p, label) for p, y, _ in pairs for label in y]),
    ):
        data = load_dataset(DataConfig(source=str(table(content))), 0, multilabel=True)
        rows = [int(name[7:10]) for name in data.test.names]
        np.testing.assert_array_equal(data.test.labels, truth[rows])
        found.add((data.classes, data.train.fingerprint))
    assert len(found) == 1


def test_a_competition_folder_is_read_by_its_table(tmp_path, load):
    names = [f"{part}_images/{n}.png" for part in ("train", "test") for n in range(20)]
    root = write_noise(tmp_path / "set", names)
    write(root / "train.csv", text(("id", "label"), [(n, n % 2) for n in range(20)]))
    write(root / "test.csv", text(("id",), [(n,) for n in range(20)]))
    write(root / "sample_submission.csv", text(("id", "label"), [(n, 0) for n in range(20)]))
    expected = {f"train_images/{n}.png": str(n % 2) for n in range(20)}
    for source in root, root / "train.csv", shutil.make_archive(tmp_path / "set", "zip", root):
        assert labelled(load(source)) == expected
    write(root / "test.csv", text(("id", "label"), [(n, n % 2) for n in range(6)]))
    assert load(root).test.names[0] == "test_images/0.png"
    shutil.copy(root / "train.csv", root / "train_clean.csv")
    with pytest.raises(UserError, match="several label tables"):
        load(root)


@pytest.mark.parametrize(
    ("header", "classes"),
    [
        (("path", "label"), ("x", "y")),
        (("path", "camera"), ("a", "b")),
        (("path", "label", "probability"), ("a", "b")),
    ],
)
def test_only_a_table_of_labels_overrules_class_folders(tmp_path, load, header, classes):
    names = [f"{c}/{n}.png" for c in "ab" for n in range(4)]
    rows = [(name, "xy"[n % 2], 0.5)[: len(header)] for n, name in enumerate(names)]
    write(write_noise(tmp_path, names) / "table.csv", text(header, rows))
    assert load(tmp_path).classes == classes


def test_parquet_with_paths(table, load):
    path = table("", "labels.parquet")
    pq.write_table(pa.table(dict(zip(("file", "y"), zip(*ROWS, strict=True), strict=True))), path)
    assert load(path).train.fingerprint == load(table(CLEAN)).train.fingerprint
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match=r"Cannot read labels\.parquet"):
        load(path)


@pytest.mark.parametrize("cache_gb", [0, 1])
def test_hugging_face_shards_with_embedded_images(table, tmp_path, load, pixels_of, cache_gb):
    root, hub = table(CLEAN).parent, tmp_path / "hub/data"
    hub.mkdir(parents=True)
    features = {"img": {"_type": "Image"}, "label": {"names": ["z", "a"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    shards = {"train-00000-of-00002-9af3": 0, "train-00001-of-00002-bc01": 10, "test-0": 20}
    for name, first in (shards | {"validation-00000-of-00001": 30}).items():
        images = [{"bytes": (root / p).read_bytes(), "path": None} for p, _ in ROWS[first:][:10]]
        labels = [-1 if first == 30 else n % 2 for n in range(10)]
        shard = pa.table({"img": images, "label": labels}, metadata=metadata)
        pq.write_table(shard, hub / f"{name}.parquet", row_group_size=4)
    data = load(hub.parent, cache_gb=cache_gb)
    assert (counts(data), data.is_test_set) == ({"z": (10, 5), "a": (10, 5)}, True)
    assert data.classes == ("z", "a")
    rows = [19 + int(name.split("#")[1]) for name in data.test.names]
    expected = [Image.open(root / ROWS[row][0]) for row in rows]
    np.testing.assert_array_equal(pixels_of(data.test), expected)
    assert data.test.labels.tolist() == [row % 2 for row in rows]
    alone, _ = load_labelled(str(hub / "test-0.parquet"), data.classes, data.framing)
    assert alone.fingerprint == data.test.fingerprint
