"""The recipe of cifar100_fast given five times as long, spent on width and on epochs.

flaxcnn train --config cifar100_fast_long
"""

from ml_collections import ConfigDict

from flaxcnn import load_config


def get_config() -> ConfigDict:
    config = load_config("cifar100_fast")
    config.model.width = 2.0
    config.augment.crop_padding = 2
    config.optimizer.learning_rate = 0.09
    config.train.update(epochs=12, batch_size=512)
    return config
