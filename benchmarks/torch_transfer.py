"""An ordinary PyTorch script: a frozen MobileNetV2 on a folder of photos, for five epochs.

time python -m benchmarks.torch_transfer my_photos
"""

import os
import sys

import timm
import torch
from torch.utils.data import DataLoader, random_split
from torchvision import datasets, transforms

EPOCHS = 5


def main(folder: str) -> None:
    torch.manual_seed(0)
    normalize = transforms.Normalize(
        timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
    )
    steps = transforms.Compose([transforms.Resize((224, 224)), transforms.ToTensor(), normalize])
    photos = datasets.ImageFolder(folder, steps)
    train, held_out = random_split(photos, (0.8, 0.2))
    model = timm.create_model(
        "mobilenetv2_100.ra_in1k", pretrained=True, num_classes=len(photos.classes)
    )
    model.requires_grad_(False).eval().to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.classifier.requires_grad_(True).parameters())
    workers = min(4, os.cpu_count() or 1)
    for _ in range(EPOCHS):
        for images, labels in DataLoader(train, 32, shuffle=True, num_workers=workers):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
    with torch.no_grad():
        batches = DataLoader(held_out, 32, num_workers=workers)
        hits = sum((model(images).argmax(1) == labels).sum() for images, labels in batches)
    print(f"top-1 {hits / len(held_out):.4f}")


if __name__ == "__main__":
    main(sys.argv[1])
