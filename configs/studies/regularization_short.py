"""The rows of `regularization` on CIFAR-100, at a quarter of the width and for 5 epochs.

flaxcnn sweep --config regularization_short

Result: 57.1% top-1 with all regularisers and 51.2% with none, with two seeds.
"""

from dataclasses import replace

from flaxcnn.studies.study import Study, load_study


def get_study() -> Study:
    changes = {"model.name": "resnet18", "train.epochs": 5}
    study = load_study("regularization").starting_from("cifar100_quarter_width", changes)
    # Without BatchNorm, the recipe's own rate can leave a network at chance.
    study = study.changing(["none", "dropout", "augmentation"], {"optimizer.learning_rate": 0.03})
    return replace(study, title="Short regularisation", seeds=2)
