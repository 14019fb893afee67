"""PyTorch's step at its best: autocast, channels-last and a fused optimizer."""

from collections.abc import Callable
from functools import partial

import torch
import torch._inductor.config

from benchmarks import torch_models
from benchmarks.contenders import CLASSES, Case
from flaxcnn.runtime.hardware import cpu_has_bfloat16

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def autocast_for(precision: str, device: str = DEVICE) -> torch.autocast:
    """As in flaxcnn, "auto" avoids emulated bfloat16, which is many times slower than float32."""
    is_native = (
        torch.cuda.is_bf16_supported(including_emulation=False)
        if device == "cuda"
        else cpu_has_bfloat16()
    )
    enabled = is_native if precision == "auto" else precision == "bfloat16"
    return torch.autocast(device, torch.bfloat16, enabled=enabled)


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
        model = torch.compile(model)
    autocast = autocast_for(case.precision)

    def step(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with autocast, torch.set_grad_enabled(training):
            logits = model(images)
        if training:
            torch.nn.functional.cross_entropy(logits.float(), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
        return logits

    return step


def replaying(step: Callable[..., torch.Tensor], *batch: torch.Tensor) -> Callable[[], object]:
    """On a GPU, the whole step as one CUDA graph: "reduce-overhead" leaves the optimizer out."""
    call = partial(step, *batch)
    if DEVICE != "cuda":
        return call
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    # The graph holds only addresses, so the model and the batch must be kept alive.
    return lambda alive=call: graph.replay()
