"""All that is needed to build a model again."""

from dataclasses import dataclass

from flaxcnn.config import ModelConfig
from flaxcnn.data.dataset import Framing

# Up to this size, a stem that quarters the image would leave too little of it.
LARGEST_SMALL_IMAGE = 64


@dataclass(frozen=True)
class ModelSpec:
    options: ModelConfig
    classes: tuple[str, ...]
    framing: Framing
    # Per channel, of pixels scaled to 0..1.
    mean: tuple[float, ...]
    std: tuple[float, ...]
    # Whether the first layers keep the resolution.
    small_stem: bool

    def channels(self, count: int) -> int:
        """A layer's channels at the chosen width, in multiples of 8."""
        return max(8, round(count * self.options.width / 8) * 8)

    def repeats(self, count: int) -> int:
        """A stage's blocks at the chosen depth."""
        return max(1, round(count * self.options.depth))
