import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from flaxcnn.scores import class_scores


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1))
def test_scores_equal_scikit_learns(pairs):
    labels, predicted = np.array(pairs).T
    scores, present = class_scores(labels, predicted, "abcde"), np.unique(labels)
    options = {"labels": present, "zero_division": 0}
    expected = metrics.precision_recall_fscore_support(labels, predicted, average=None, **options)
    for column, key in zip(expected, ("precision", "recall", "f1", "support"), strict=True):
        np.testing.assert_allclose([scores["per_class"]["abcde"[i]][key] for i in present], column)
    assert scores["macro_f1"] == pytest.approx(
        metrics.f1_score(labels, predicted, average="macro", **options)
    )
    assert scores["balanced_accuracy"] == pytest.approx(
        metrics.balanced_accuracy_score(labels, predicted)
    )
    assert scores["not_evaluated"] == [name for i, name in enumerate("abcde") if i not in present]
