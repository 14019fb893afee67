"""The rows of `depth`, at an eighth of the width and for 3 epochs, so that a CPU can run them.

flaxcnn sweep --config depth_short

Result: not measured.
"""

from dataclasses import replace

from flaxcnn.studies.study import Row, Study, load_study


def narrowed(row: Row) -> Row:
    width = row.overrides.get("model.width", 1) / 8
    return replace(row, overrides={**row.overrides, "model.width": width})


def get_study() -> Study:
    changes = {"model.name": "resnet18", "train.epochs": 3}
    study = load_study("depth").starting_from("cifar100_quarter_width", changes)
    return replace(study, title="Short depth", rows=[*map(narrowed, study.rows)], seeds=2)
