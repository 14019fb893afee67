import json
import shutil

import huggingface_hub
import jax
import numpy as np
import pytest
import safetensors.numpy

from flaxcnn import UserError, default_config, load_config
from flaxcnn.config import ModelConfig, RuntimeConfig, validate
from flaxcnn.data.dataset import Framing
from flaxcnn.inference.forward import Forward
from flaxcnn.models import costs, registry, storage
from flaxcnn.models.classifier import Classifier, pixel_statistics
from flaxcnn.models.layers import is_frozen
from flaxcnn.models.pretrained import load_pretrained
from flaxcnn.models.spec import ModelSpec
from flaxcnn.runs.provenance import find_pretrained, following_weights
from flaxcnn.runtime.devices import Devices
from tests import helpers

SLOW = ("resnet34", "resnet50", "mobilenet_v2", "mobilenet_v3_small", "efficientnet_b0")
SLOW += ("efficientnet_b2", "convnext_atto", "convnext_tiny")


def test_a_mirror_s_endless_timeout_still_downloads(tmp_path, monkeypatch):
    options = registry.with_defaults(ModelConfig("mobilenet_v3_small", pretrained="imagenet"))
    helpers.require_download(registry.BUILT_IN[options.name].imagenet)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    huggingface_hub.close_session()  # Only a new connection overflows.
    load_pretrained(options)
    assert list(tmp_path.rglob("model.safetensors"))


@pytest.mark.parametrize(
    "name",
    ["mobilenet_v3_large", "resnet18", *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW)],
)
def test_logits_match_timm(name):
    timm, torch = pytest.importorskip("timm"), pytest.importorskip("torch")
    from sklearn.datasets import load_sample_image

    options = registry.with_defaults(ModelConfig(name, pretrained="imagenet"))
    helpers.require_download(registry.BUILT_IN[name].imagenet)
    start = load_pretrained(options)
    photos = np.stack([load_sample_image(f"{n}.jpg")[:388:4, :524:4] for n in ("china", "flower")])
    classes = tuple(map(str, range(1000)))
    spec = ModelSpec(options, classes, Framing((97, 131)), start.mean, start.std, start.small_stem)
    variables = start.fitted_to(costs.measure(spec).shapes, classes) | {
        "pixels": pixel_statistics(spec)
    }
    ours = Forward(spec, Devices.choose("float32", RuntimeConfig()), 2).collect(
        "logits", variables, photos
    )

    theirs = timm.create_model(f"hf-hub:{start.name}", pretrained=True).eval()
    trained_on = theirs.pretrained_cfg
    inputs = torch.tensor((photos / 255 - trained_on["mean"]) / trained_on["std"]).float()
    np.testing.assert_allclose(ours, theirs(inputs.permute(0, 3, 1, 2)).detach(), atol=1e-3)
    assert start.interpolation == trained_on["interpolation"]


def test_a_local_file_brings_its_own_preprocessing_and_must_fit(tmp_path):
    timm = pytest.importorskip("timm")
    from safetensors.torch import save_file

    theirs = timm.create_model("resnet18")
    save_file(theirs.state_dict(), tmp_path / "weights.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": {"mean": [0.5] * 3}}))
    options = {"model.name": "resnet18", "model.pretrained": tmp_path / "weights.safetensors"}
    options["data.classes"] = "0", "1"
    setup = helpers.prepare(options | {"model.width": 1})
    assert setup.spec.mean == (0.5,) * 3
    assert (setup.spec.framing.size, setup.spec.framing.channels) == ((224, 224), 3)
    ours = setup.pretrained["params"]["backbone"]["layer2.0"]["downsample.0"]["kernel"]
    np.testing.assert_array_equal(
        ours[0, 0].T, theirs.layer2[0].downsample[0].weight.detach()[..., 0, 0]
    )
    with pytest.raises(UserError, match="do not fit this model"):
        helpers.prepare(options)


@pytest.mark.parametrize(
    "frozen", [{"model.frozen": True}, {"model.frozen_layers": ("conv1", "bn1")}]
)
def test_frozen_layers_keep_their_weights_and_statistics(finished_run, tmp_path, frozen):
    helpers.train(tmp_path, frozen | {"model.pretrained": finished_run, "train.epochs": 1})
    before, after = helpers.weights(finished_run), helpers.weights(tmp_path)
    kept = {name for name in before if np.array_equal(before[name], after[name])}
    layers = ("/backbone/",) if "model.frozen" in frozen else ("/conv1.1/", "/bn1.1/")
    assert kept == {name for name in before if any(layer in name for layer in layers)}


@pytest.mark.slow
def test_cached_features_give_the_same_head_as_running_the_backbone(tmp_path, monkeypatch):
    small = {
        "model.name": "vgg",
        "model.depth": 0.3,
        "train.epochs": 1,
        "augment.crop_padding": 0,
        "augment.color_jitter": 0,
    }
    helpers.train(tmp_path / "start", small)
    frozen = small | {"model.pretrained": tmp_path / "start", "model.frozen": True}
    assert helpers.prepare(frozen).caches_features
    assert not helpers.prepare(frozen | {"augment.flip": True}).caches_features
    helpers.train(tmp_path / "cached", frozen)
    monkeypatch.setattr(helpers.Setup, "caches_features", False)
    helpers.train(tmp_path / "recomputed", frozen)
    helpers.assert_same_run(tmp_path / "cached", tmp_path / "recomputed", tolerance=1e-4)


def test_a_head_is_reused_only_for_the_same_classes(finished_run):
    same = helpers.prepare({"model.pretrained": finished_run})
    assert "head" in same.pretrained["params"]
    start = find_pretrained(same.spec.options)
    renamed = start.fitted_to(same.costs.shapes, tuple("abcdefghij"))
    assert set(renamed["params"]) == {"backbone"}
    assert jax.tree.leaves(renamed["batch_stats"])


@pytest.fixture
def checkpoint(tmp_path):
    def write(described):
        safetensors.numpy.save_file({"fc.bias": np.zeros(2)}, tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text(json.dumps(described))
        return str(tmp_path / "model.safetensors")

    return write


def test_a_folder_from_the_hub_stands_for_its_weights(checkpoint, tmp_path):
    checkpoint({"architecture": "resnet34"})
    config = validate(load_config("transfer", {"model.pretrained": tmp_path}))
    assert following_weights(config).model.name == "resnet34"


@pytest.mark.parametrize(
    ("model", "option", "value"),
    [
        ("resnet18", "activation", "hard_gelu"),
        ("resnet18", "pooled_shortcuts", True),
        ("mobilenet_v2", "skips", False),
    ],
)
def test_weights_are_refused_where_they_would_mean_something_else(checkpoint, model, option, value):
    options = ModelConfig(model, checkpoint({}), **{option: value})
    with pytest.raises(UserError, match=rf"need model\.{option}="):
        load_pretrained(options)
    assert load_pretrained(options, resuming=True).variables


def test_an_option_that_a_stored_model_ignored_need_not_match(run_copy):
    description = json.loads((run_copy / "model/model.json").read_text())
    description["model"]["skips"] = False
    (run_copy / "model/model.json").write_text(json.dumps(description))
    assert helpers.prepare({"model.pretrained": run_copy}).pretrained
    with pytest.raises(UserError, match=r"need model\.activation=relu"):
        helpers.prepare({"model.pretrained": run_copy, "model.activation": "hard_gelu"})


@pytest.mark.parametrize(
    ("described", "message"),
    [
        ({"architecture": "resnetaa50"}, "resnetaa50, which is unsupported.* resnet18, resnet34"),
        ({"architectures": ["ResNetForImageClassification"]}, "unsupported"),
        ({"architecture": "resnet50", "model_args": {"output_stride": 8}}, "output_stride=8"),
        ({"architecture": "resnet50", "global_pool": "max"}, "global_pool=max"),
        ({"architecture": "resnet101"}, r"Set model\.name=resnet101"),
    ],
)
def test_a_checkpoint_of_another_architecture_is_refused(checkpoint, described, message):
    with pytest.raises(UserError, match=message):
        load_pretrained(ModelConfig("resnet50", checkpoint(described)))


@pytest.mark.slow
@pytest.mark.parametrize("theirs", ["mobilenetv2_050", "mobilenetv2_140", "mobilenetv3_small_050"])
def test_other_widths_match_timm(theirs, tmp_path):
    timm, torch = pytest.importorskip("timm"), pytest.importorskip("torch")
    torch.manual_seed(0)
    reference = timm.create_model(theirs, num_classes=3, drop_rate=0.1)
    inputs = torch.rand(4, 3, 40, 40)
    for layer in reference.modules():
        layer.momentum = 1.0  # So that one pass gives BatchNorm fitting statistics.
    reference(inputs)
    timm.models.save_for_hf(
        reference, tmp_path, model_args={"drop_rate": 0.1}, safe_serialization=True
    )
    options = followed("transfer", {"model.pretrained": tmp_path / "model.safetensors"})
    start, classes = load_pretrained(options), tuple("abc")
    spec = ModelSpec(
        registry.with_defaults(options), classes, Framing((40, 40)), (0,) * 3, (1,) * 3, False
    )
    variables = start.fitted_to(costs.measure(spec).shapes, classes)
    pixels = inputs.permute(0, 2, 3, 1).numpy() * 255
    ours = jax.jit(Classifier(spec).apply)(variables | {"pixels": pixel_statistics(spec)}, pixels)
    np.testing.assert_allclose(ours, reference.eval()(inputs).detach(), atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "theirs"),
    [(name, theirs) for name, entry in registry.BUILT_IN.items() for theirs in entry.timm],
)
def test_every_supported_architecture_has_timms_tensors(name, theirs):
    timm, torch = pytest.importorskip("timm"), pytest.importorskip("torch")
    entry = registry.BUILT_IN[name]
    with torch.device("meta"):
        tensors = timm.create_model(theirs, num_classes=2).state_dict()
    options = registry.with_defaults(ModelConfig(name, width=entry.timm[theirs]))
    spec = ModelSpec(options, ("a", "b"), Framing((32, 32)), (0,) * 3, (1,) * 3, False)
    measured = costs.measure(spec)
    sizes = [x.numel() for key, x in tensors.items() if "num_batches" not in key]
    ours = jax.tree.leaves([measured.shapes["params"], measured.shapes["batch_stats"]])
    assert sorted(x.size for x in ours) == sorted(sizes)
    assert entry.imagenet is None or entry.imagenet[5:] in timm.list_pretrained()
    layers = measured.shapes["params"]["backbone"]
    assert all(any(is_frozen(layer, (early,)) for layer in layers) for early in entry.early)


def followed(config, overrides):
    return following_weights(validate(load_config(config, overrides))).model


@pytest.mark.parametrize("config", ["transfer", "finetune", "digits", "cifar10_resnet18"])
def test_the_weights_alone_choose_the_network(checkpoint, config):
    weights = checkpoint({"architecture": "mobilenetv3_small_075"})
    options = followed(config, {"model.pretrained": weights})
    assert (options.name, options.width, options.depth) == ("mobilenet_v3_small", 0.75, 1)
    plain = default_config()
    plain.model.pretrained = weights
    assert following_weights(validate(plain)).model.name == "mobilenet_v3_small"


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_large", "vgg"])
def test_a_name_that_the_user_gave_is_never_replaced(checkpoint, name):
    weights = checkpoint({"architecture": "convnext_tiny"})
    options = followed("transfer", {"model.pretrained": weights, "model.name": name})
    with pytest.raises(UserError, match=f"holds a convnext_tiny, not a {name}"):
        load_pretrained(options)


def test_a_run_brings_its_network_to_another_config(finished_run):
    options = followed("transfer", {"model.pretrained": finished_run})
    assert (options.name, options.width) == ("baseline", 0.125)


@pytest.mark.slow
@pytest.mark.parametrize("theirs", ["mobilenetv3_small_050", "convnext_atto"])
def test_finetune_needs_only_the_weights(theirs, tmp_path, capsys):
    timm = pytest.importorskip("timm")
    timm.models.save_for_hf(timm.create_model(theirs), tmp_path / "hub", safe_serialization=True)
    photos = helpers.write_digit_photos(tmp_path / "photos", side=32)
    command = ["train", "--config", "finetune", "--workdir", tmp_path / "run"]
    command += [f"--config.model.pretrained={tmp_path / 'hub/model.safetensors'}"]
    command += [f"--config.data.source={photos}", "--config.data.image_size=32"]
    command += ["--config.train.epochs=1", "--config.train.batch_size=8"]
    status, _, err = helpers.cli(capsys, *command)
    assert status == 0, err
    assert "Grad-CAM" in (tmp_path / "run/report.html").read_text()

    options = registry.with_defaults(validate(load_config(tmp_path / "run/config.json")).model)
    saved = storage.load_model(tmp_path / "run/model")
    shapes = costs.measure(saved.spec).shapes
    before = load_pretrained(options).fitted_to(shapes, ())["params"]["backbone"]
    for layer, after in saved.variables["params"]["backbone"].items():
        is_kept = jax.tree.all(jax.tree.map(np.array_equal, before[layer], after))
        assert is_kept == is_frozen(layer, options.frozen_layers), layer

    shutil.rmtree(photos), shutil.rmtree(tmp_path / "hub")
    assert "has finished already" in helpers.cli(capsys, *command)[2]
