"""The `export` command: a float32 ONNX file, made by jax2onnx from the plain operations."""

import dataclasses
import json
from pathlib import Path

import jax

from flaxcnn import files
from flaxcnn.errors import UserError
from flaxcnn.models import registry, storage
from flaxcnn.models.classifier import Classifier

OPSET = 21


def export(run: str | Path, output: Path) -> None:
    """The input is NHWC pixels in 0..255 at the model's size, and the output is logits."""
    if output.suffix.lower() != ".onnx" or not output.parent.is_dir():
        raise UserError(f"--output must be an .onnx file in a folder that exists, not {output}.")
    saved = storage.load_model(run)
    spec = saved.spec
    if not registry.is_known(spec.options.name):
        raise UserError(f"Give --config with the file that registers {spec.options.name!r}.")
    try:
        import jax2onnx
        import onnx
    except ImportError:
        raise UserError('Export needs the onnx extra: pip install ".[onnx]" in a clone.') from None

    def logits(images: jax.Array) -> jax.Array:
        return Classifier(spec).apply(saved.variables, images)  # type: ignore[return-value]

    model = jax2onnx.to_onnx(
        logits,
        [("batch", *spec.framing.size, spec.framing.channels)],
        model_name=spec.options.name,
        opset=OPSET,
        input_names=["images"],
        output_names=["logits"],
    )
    metadata = {"classes": spec.classes, "preprocessing": dataclasses.asdict(spec.framing)}
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    with files.replacing(output) as partial:
        partial.write_bytes(model.SerializeToString())
