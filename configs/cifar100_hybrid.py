"""The hybrid on CIFAR-100 with the study's recipe.

flaxcnn train --config cifar100_hybrid

Result: 77.2% top-1 and 93.6% top-5 with one seed; 84.2% top-1 is claimed.
"""

from ml_collections import ConfigDict

from flaxcnn import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.source = "cifar100"
    config.model.name = "hybrid"
    return config
