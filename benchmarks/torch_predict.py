"""A PyTorch DataLoader script that labels a folder of class folders, to time `flaxcnn predict` by.

time python -m benchmarks.torch_predict my_photos mobilenet_v2 128x416 > predictions.csv
"""

import csv
import os
import sys

import torch
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from benchmarks import torch_models
from benchmarks.torch_step import autocast_for
from flaxcnn.runtime.memory import keep_freed_memory


def main(folder: str, model_name: str, shape: str) -> None:
    keep_freed_memory()
    height, width = map(int, shape.split("x"))
    steps = (
        transforms.Resize((height, width)),
        transforms.ToTensor(),
        transforms.Normalize(0.5, 0.25),
    )
    photos = datasets.ImageFolder(folder, transforms.Compose(steps))
    # The time does not depend on the weights, so they stay random.
    model = torch_models.build(model_name, (height, width), 3, len(photos.classes))
    model.eval().to(memory_format=torch.channels_last)
    paths, writer = iter(photos.samples), csv.writer(sys.stdout)
    with torch.inference_mode(), autocast_for("auto", "cpu"):
        for images, _ in DataLoader(photos, 32, num_workers=min(4, os.cpu_count() or 1)):
            logits = model(images.contiguous(memory_format=torch.channels_last))
            for probability, label in zip(*logits.float().softmax(1).max(1), strict=True):
                writer.writerow([next(paths)[0], photos.classes[label], float(probability)])


if __name__ == "__main__":
    main(*sys.argv[1:])
