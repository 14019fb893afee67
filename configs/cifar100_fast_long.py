"""The recipe of cifar100_fast given five times as long, spent on depth, width and epochs.

flaxcnn train --config cifar100_fast_long
"""

from ml_collections import ConfigDict

from flaxcnn import load_config


def get_config() -> ConfigDict:
    config = load_config("cifar100_fast")
    config.model.update(width=1.5, depth=2.0)
    config.augment.update(crop_padding=2, color_jitter=0.15, erasing=0.25)
    config.train.update(epochs=14, batch_size=384)
    return config
