"""The hybrid for 50 epochs, with settings between those of its 13- and 300-epoch recipes.

flaxcnn train --config cifar100_hybrid_tuned_50

Result: not measured.
"""

from ml_collections import ConfigDict

from flaxcnn import load_config


def get_config() -> ConfigDict:
    config = load_config("cifar100_hybrid_tuned")
    config.optimizer.learning_rate = 0.04
    config.model.stochastic_depth = 0.0
    config.augment.update(mixup=0.0, cutmix=0.0)
    config.train.update(epochs=50, label_smoothing=0.2, ema=0.0, evaluate_every=100)
    return config
