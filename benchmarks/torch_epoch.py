"""The usual torchvision script: the study's augmentation in DataLoader workers."""

import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from benchmarks.contenders import Case
from benchmarks.torch_step import DEVICE, make_step


class Augmented(Dataset):
    def __init__(self, source: Path) -> None:
        with np.load(source) as arrays:
            self.images, self.labels = arrays["x_train"], arrays["y_train"]
        self.transform = transforms.Compose(
            [
                transforms.RandomCrop(self.images.shape[1:3], padding=4),
                transforms.RandomHorizontalFlip(),
                transforms.RandomRotation(15),
                transforms.ColorJitter(0.2, 0.2, 0.2),
                transforms.ToTensor(),
                transforms.Normalize(0.5, 0.25),
            ]
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


def images_per_second(case: Case, source: Path, workers: int) -> float:
    """Of the second epoch, once the workers run and cuDNN has chosen its kernels."""
    step = make_step(case, training=True, compiled=False)
    batches = DataLoader(
        Augmented(source),
        case.batch_size,
        shuffle=True,
        num_workers=workers,
        pin_memory=DEVICE == "cuda",
        persistent_workers=True,
    )
    for _ in range(2):
        started = time.perf_counter()
        for images, labels in batches:
            images = images.to(DEVICE, non_blocking=True, memory_format=torch.channels_last)
            logits = step(images, labels.to(DEVICE))
        logits.cpu()  # Waits for a GPU.
    return len(batches.dataset) / (time.perf_counter() - started)
