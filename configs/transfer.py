"""A classifier for a folder of photos: a new head on a frozen ImageNet MobileNetV2.

flaxcnn train --config transfer --config.data.source=my_photos
"""

from ml_collections import ConfigDict

from flaxcnn import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.source = ""
    config.model.update(name="mobilenet_v2", pretrained="imagenet", frozen=True)
    # With nothing random before the backbone, each image goes through it only once.
    config.augment.update(flip=False, crop_padding=0, color_jitter=0.0, rotation=0.0)
    config.optimizer.update(name="adamw", learning_rate=3e-3, weight_decay=0.05, schedule="cosine")
    config.train.update(epochs=40, batch_size=64, imbalance="logit_adjustment")
    return config
