"""A short real run on the tuned operations in bfloat16, and on the plain ones in float32.

flaxcnn sweep --config benchmarks/same_accuracy.py
"""

from flaxcnn.studies.study import Row, Study

SHORT = {
    "data.train_examples": 8000,
    "data.test_examples": 2000,
    "train.epochs": 1,
    "train.batch_size": 64,
    "optimizer.learning_rate": 0.05,
    "optimizer.schedule": "cosine",
    "optimizer.warmup": 0.1,
}


def get_study() -> Study:
    paths = {"tuned": "bfloat16", "plain": "float32"}
    rows = [
        Row(name, "cifar100_resnet18", SHORT | {"runtime.lowering": name, "precision": precision})
        for name, precision in paths.items()
    ]
    return Study("Tuned against plain", rows, ("top1", "top5", "loss"))
