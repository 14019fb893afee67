import pytest

from flaxcnn.reports import formatting
from flaxcnn.reports.csv_text import safe_cell
from flaxcnn.reports.terminal import print_scores


def test_scores_keep_names_whole(make_run, capsys):
    long = "[bold]a very long name :smile: " * 6 + "猫"
    scores = make_run("run", (long, "esc\x1b[2J\udcff", "absent"), labels=[0, 1] * 20).summary()
    flipped = {"top1": 0.5, "top5": 1, "macro_f1": 0.25}
    print_scores(scores | {"skipped_files": 2, "flip_tta": flipped})
    lines = capsys.readouterr().out.splitlines()
    assert f"top-1 {scores['top1']:.2%}" in lines[0] and "(40 examples)" in lines[0]
    assert lines[1] == "With flip TTA: top-1 50.00%  macro-F1 0.250"
    (row,) = (line for line in lines if long in line)
    assert row.split()[-2:] == [f"{scores['per_class'][long]['f1']:.3f}", "20"]
    assert any(line.startswith(r"esc\x1b[2J\udcff") for line in lines)
    assert lines[-2].endswith(": absent") and "2 files" in lines[-1]


@pytest.mark.parametrize(("count", "shown"), [(30, 30), (31, 10)])
def test_many_classes_show_the_weakest(make_run, capsys, count, shown):
    scores = make_run("run", [f"kind{i}" for i in range(count)]).summary()
    print_scores(scores)
    lines = capsys.readouterr().out.splitlines()
    f1 = {name: row["f1"] for name, row in scores["per_class"].items()}
    printed = [f1[line.split()[0]] for line in lines if line.startswith("kind")]
    assert sorted(printed) == sorted(f1.values())[:shown]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-x.jpg", "@a", "\tx", "\rx", "  =1", "＝1"])
def test_formulas_become_text(text):
    assert safe_cell(text) == "'" + text


@pytest.mark.parametrize("text", ["", "cat", "a=b", "photos/-1.jpg", "猫"])
def test_other_cells_are_unchanged(text):
    assert safe_cell(text) == text


def test_units_round_before_they_are_chosen():
    assert [formatting.magnitude(n) for n in (12, 999_999, 1_310_000_000)] == [
        "12",
        "1 M",
        "1.31 G",
    ]
    assert [formatting.duration(s) for s in (1.23, 59.99, 3599.9)] == [
        "1.2 s",
        "1 min 0 s",
        "1 h 0 min",
    ]
