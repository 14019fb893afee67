import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from flaxcnn.errors import UserError
from flaxcnn.reports import significance
from flaxcnn.reports.compare import compare, print_comparison


def compare_runs(*runs, output=None):
    return compare([run.path for run in runs], output)


@pytest.mark.parametrize(("first", "second"), [(0, 1), (3, 12), (7, 7), (40, 0), (5100, 4900)])
def test_mcnemar_is_the_exact_binomial_test(first, second):
    expected = stats.binomtest(first, first + second).pvalue
    assert significance.mcnemar(first, second) == pytest.approx(expected)


def test_no_disagreement_is_no_evidence():
    assert significance.mcnemar(0, 0) == 1


def test_holm():
    adjusted = significance.holm([0.04, 0.01, 0.035, 0.6, 0.9])
    assert adjusted == pytest.approx([0.14, 0.05, 0.14, 1, 1])
    assert significance.holm([]) == []


def test_like_for_like_runs(make_run, capsys):
    runs = make_run("weak"), make_run("<i>$strong", accuracy=0.95), make_run("[twin]", seed=1)
    result = compare_runs(*runs)
    assert json.loads(json.dumps(result, allow_nan=False)) == result
    assert result["warnings"] == [] and result["differing_options"] == {"seed": [0, 0, 1]}
    assert [row["top1"] for row in result["runs"]] == [run.summary()["top1"] for run in runs]

    tests = {frozenset((test["first"], test["second"])): test for test in result["paired_tests"]}
    assert len(tests) == 3 and not tests[frozenset(("weak", "[twin]"))]["significant"]
    test = tests[frozenset(("weak", "<i>$strong"))]
    weak, strong = (run.arrays("predictions") for run in runs[:2])
    (_, lost), (won, _) = metrics.confusion_matrix(
        strong["labels"] == strong["predicted"], weak["labels"] == weak["predicted"]
    )
    assert (test["first"], test["only_first"], test["only_second"]) == ("<i>$strong", won, lost)
    assert test["p_value"] == pytest.approx(stats.binomtest(won, won + lost).pvalue)
    assert test["significant"] and test["adjusted_p_value"] > test["p_value"]

    print_comparison(result)
    printed, page = capsys.readouterr().out, Path("compare.html").read_text(encoding="utf-8")
    for expected in ("[twin]", "beyond noise", "within noise", "11.2 M", "555 M", "1 min 30 s"):
        assert expected in printed and expected in page
    assert "&lt;i&gt;$strong" in page and "<i>$strong" not in page


def test_different_examples_get_no_test_and_classes_match_by_name(make_run):
    first = make_run("a")
    second = make_run(
        "b",
        ("fox", "owl", "cat"),
        image_size=[16, 8],
        held_out="20% split, seed 1",
        test_fingerprint="other",
        train_fingerprint="other",
    )
    result = compare_runs(first, second)
    assert result["paired_tests"] == []
    warnings = "\n".join(result["warnings"])
    for expected in ("training data differ", "seed 1) for b", "classes differ", "16x8 for b"):
        assert expected in warnings
    arrays = second.arrays("predictions")
    f1 = metrics.f1_score(arrays["labels"], arrays["predicted"], average=None)
    np.testing.assert_allclose([result["per_class_f1"][c][1] for c in ("fox", "owl", "cat")], f1)
    assert result["per_class_f1"]["owl"][0] is None


def test_unfinished_runs_and_a_different_size(make_run, capsys):
    runs = make_run("a"), make_run("b", epochs=1, image_size=[9, 9]), make_run("c", epochs=0)
    result = compare_runs(*runs)
    assert [run["state"] for run in result["runs"]] == ["finished", "stopped", "in progress"]
    assert len(result["paired_tests"]) == 1 and result["runs"][2]["top1"] is None
    print_comparison(result)
    printed = capsys.readouterr().out
    assert "b is unfinished: stopped, with 1 of 3" in printed and "c has no predictions" in printed


def test_same_folder_names_are_told_apart(make_run):
    runs = [make_run(name, epochs=0) for name in ("x/old/run", "y/old/run", "new/run", "other")]
    names = [run["name"] for run in compare_runs(*runs)["runs"]]
    assert names == ["x/old/run", "y/old/run", "new/run", "other"]


def test_many_runs_and_classes_are_summarised(make_run, capsys):
    classes = [f"class{i}" for i in range(31)]
    result = compare_runs(*(make_run(f"run{i}", classes, seed=i) for i in range(11)))
    print_comparison(result)
    printed = capsys.readouterr().out
    assert len(result["paired_tests"]) == 55 and "first 28 of 55 pairs" in printed
    assert printed.count("the 10 of 31 classes that differ most") == 3


def test_replaces_only_its_own_or_a_named_file(make_run):
    first, second, page = make_run("a", epochs=0), make_run("b", epochs=0), Path("compare.html")
    page.write_text("my notes")
    with pytest.raises(UserError, match="not an earlier comparison"):
        compare_runs(first, second)
    assert page.read_text() == "my notes"
    compare_runs(first, output=page)
    compare_runs(first, second)
    assert "Comparison of 2 runs" in page.read_text(encoding="utf-8")


def test_mistakes(make_run):
    run = make_run(epochs=0)
    with pytest.raises(UserError, match="no runs"):
        compare([], None)
    with pytest.raises(UserError, match="not a run"):
        compare(["run", "missing"], None)
    with pytest.raises(UserError, match="given twice"):
        compare(["run", run.path], None)
    with pytest.raises(UserError, match="Cannot write"):
        compare(["run"], run.path / "run.json/compare.html")
    for taken in run.path, run.path / "run.json":
        with pytest.raises(UserError, match="not an earlier comparison"):
            compare(["run"], taken)


def test_a_flattered_score_is_pointed_out(make_run):
    (warning,) = compare_runs(make_run("clean"), make_run("leaky", repeats=3))["warnings"]
    assert warning.startswith("leaky also trained on 3 of its held-out images")


def test_a_url_is_not_taken_for_a_folder(make_run, tmp_path):
    with pytest.raises(UserError, match="is a URL"):
        compare([make_run().path], "demo://bucket/compare.html")
    assert not (tmp_path / "demo:").exists()
