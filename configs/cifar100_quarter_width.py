"""The base of the short studies: the short tuned recipe, on a network of a quarter of the width.

flaxcnn train --config cifar100_quarter_width

Result: 63.1% top-1, as the mean of two seeds.
"""

from ml_collections import ConfigDict

from flaxcnn import load_config


def get_config() -> ConfigDict:
    config = load_config("cifar100_hybrid_tuned_short")
    config.model.width = 0.25
    config.optimizer.learning_rate = 0.1
    config.train.update(epochs=4, batch_size=256, evaluate_every=1)
    return config
