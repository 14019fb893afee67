"""The hybrid on CIFAR-100 with a modern recipe, and no outside data.

flaxcnn train --config cifar100_hybrid_tuned
"""

from ml_collections import ConfigDict

from flaxcnn import load_config


def get_config() -> ConfigDict:
    config = load_config("cifar100_hybrid")
    config.model.stochastic_depth = 0.1
    config.augment.update(color_jitter=0.0, rotation=0.0, trivial=True, mixup=0.2, cutmix=1.0)
    config.optimizer.update(nesterov=True, schedule="cosine", warmup=0.025)
    config.train.update(epochs=300, label_smoothing=0.1, ema=0.999)
    return config
