"""PyTorch's step at its best: autocast, channels-last and a fused optimizer."""

from collections.abc import Callable

import torch
import torch._inductor.config

from benchmarks import torch_models
from benchmarks.contenders import CLASSES, Case

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def make_step(
    case: Case, training: bool, compiled: bool
) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """A function of images and labels that gives the logits and, in training, takes a step."""
    torch.backends.cudnn.benchmark = True
    torch._inductor.config.freezing = not training
    model = torch_models.build(case.model, case.size, case.channels, CLASSES)
    model = model.to(DEVICE, memory_format=torch.channels_last).train(training)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9, weight_decay=5e-4, fused=True)
    if compiled:
        model = torch.compile(model, mode="reduce-overhead" if DEVICE == "cuda" else None)

    def step(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        autocast = torch.autocast(DEVICE, torch.bfloat16, enabled=case.precision == "bfloat16")
        with autocast, torch.set_grad_enabled(training):
            logits = model(images)
        if training:
            torch.nn.functional.cross_entropy(logits.float(), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
        return logits

    return step
