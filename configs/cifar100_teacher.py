"""An ImageNet ConvNeXt fine-tuned on CIFAR-100, as the teacher of cifar100_hybrid_distilled.

flaxcnn train --config cifar100_teacher

Result: not measured. It uses outside data.
"""

from ml_collections import ConfigDict

from flaxcnn import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.update(source="cifar100", image_size=128)
    config.model.update(name="convnext_tiny", pretrained="imagenet")
    config.augment.update(crop_padding=8, color_jitter=0.0, rotation=0.0)
    config.optimizer.update(name="adamw", learning_rate=2e-3, backbone_rate=0.1)
    config.optimizer.update(weight_decay=0.05, schedule="cosine", warmup=0.05)
    config.train.update(epochs=5, batch_size=64, label_smoothing=0.1, evaluate_every=100)
    return config
