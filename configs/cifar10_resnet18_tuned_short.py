"""The recipe of cifar100_resnet18_tuned_short, unchanged, on CIFAR-10.

flaxcnn train --config cifar10_resnet18_tuned_short

Result: not measured.
"""

from ml_collections import ConfigDict

from flaxcnn import load_config


def get_config() -> ConfigDict:
    config = load_config("cifar100_resnet18_tuned_short")
    config.data.source = "cifar10"
    return config
