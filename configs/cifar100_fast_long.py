"""The recipe of cifar100_fast given more time, spent on a deeper network and more epochs.

flaxcnn train --config cifar100_fast_long

Result: 74.4% top-1 and 92.8% top-5 with one seed.
"""

from ml_collections import ConfigDict

from flaxcnn import load_config


def get_config() -> ConfigDict:
    config = load_config("cifar100_fast")
    config.model.update(name="hybrid", width=0.5, pooled_shortcuts=True, identity_init=False)
    config.augment.crop_padding = 2
    config.optimizer.learning_rate = 0.08
    config.train.epochs = 12
    return config
