"""The recipe of cifar100_fast_long, unchanged, on CIFAR-10.

flaxcnn train --config cifar10_fast_long

Result: not measured.
"""

from ml_collections import ConfigDict

from flaxcnn import load_config


def get_config() -> ConfigDict:
    config = load_config("cifar100_fast_long")
    config.data.source = "cifar10"
    return config
