"""cifar100_hybrid_tuned_50, which also learns from the run of cifar100_teacher.

flaxcnn train --config cifar100_hybrid_distilled

Result: not measured. Through its teacher, it uses outside data.
"""

from ml_collections import ConfigDict

from flaxcnn import load_config


def get_config() -> ConfigDict:
    config = load_config("cifar100_hybrid_tuned_50")
    config.train.teacher = "runs/cifar100_teacher"
    return config
