"""The least time to a good CIFAR-100 model.

flaxcnn train --config cifar100_fast
"""

from ml_collections import ConfigDict

from flaxcnn import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.source = "cifar100"
    config.model.name = "swift"
    config.augment.update(crop_padding=2, color_jitter=0.0, rotation=0.0)
    config.optimizer.update(name="muon", learning_rate=0.01, weight_decay=0.1)
    config.optimizer.update(momentum=0.8, nesterov=True, schedule="linear", warmup=0.05)
    config.train.update(epochs=4, batch_size=384, label_smoothing=0.2, evaluate_every=100)
    return config
