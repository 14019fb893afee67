"""Loss and accuracy, the same for training and evaluation."""

import flax
import jax
import jax.numpy as jnp
from clu import metrics


def _within_top(k: int) -> type:
    def hits(*, logits: jax.Array, labels: jax.Array, **_: jax.Array) -> jax.Array:
        true = jnp.take_along_axis(logits, labels[:, None], axis=1)
        # Ties go to the lower index, as in argmax. Counting needs no sort.
        earlier = jnp.arange(logits.shape[1]) < labels[:, None]
        ahead = jnp.where(earlier, logits >= true, logits > true).sum(axis=1)
        return ((ahead < k) & jnp.isfinite(true[:, 0])).astype(jnp.float32)

    return metrics.Average.from_fun(hits)


@flax.struct.dataclass
class Metrics(metrics.Collection):
    loss: metrics.Average.from_output("loss")  # type: ignore[valid-type]
    top1: _within_top(1)  # type: ignore[valid-type]
    top5: _within_top(5)  # type: ignore[valid-type]

    def means(self) -> dict[str, float]:
        """Divided on the host, where it is exact and needs no compilation."""
        sums = jax.device_get({"loss": self.loss, "top1": self.top1, "top5": self.top5})
        return {name: float(mean.total) / int(mean.count) for name, mean in sums.items()}
