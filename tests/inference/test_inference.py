import csv
import json
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from PIL import Image

import flaxcnn
from flaxcnn.inference.gradcam import grad_cam
from flaxcnn.models import storage
from flaxcnn.models.classifier import Classifier
from flaxcnn.runs import Run
from flaxcnn.training import results
from flaxcnn.training.programs import head_on_host
from tests import helpers
from tests.helpers import cli


@pytest.fixture
def photos(tmp_path):
    return helpers.write_digit_photos(tmp_path / "photos", per_class=4, names="012")


def test_evaluate_reproduces_the_runs_figures(finished_run, capsys):
    status, out, _ = cli(capsys, "evaluate", finished_run, "--json", "--flip-tta")
    scores, summary = json.loads(out), helpers.summary(finished_run)
    assert status == 0
    assert scores.pop("flip_tta")["top1"] < scores["top1"]  # Mirrored digits mislead.
    assert scores == {key: summary[key] for key in scores}


def test_evaluate_matches_classes_by_name(finished_run, photos, capsys):
    shutil.rmtree(photos / "0")
    scores = json.loads(cli(capsys, "evaluate", finished_run, "--data", photos, "--json")[1])
    predictions = flaxcnn.load(finished_run).predict(photos)
    assert scores["examples"] == 8
    assert scores["top1"] == np.mean([p.label == p.path.split("/")[-2] for p in predictions]) > 0.5


def test_a_copied_model_predicts_the_same_on_every_kind_of_input(finished_run, photos, tmp_path):
    predictor = flaxcnn.load(shutil.copytree(finished_run / "model", tmp_path / "copy"))
    paths = sorted(photos.glob("1/*.png"))
    expected = [prediction.top for prediction in flaxcnn.load(finished_run).predict(paths)]
    arrays = [np.asarray(Image.open(path)) for path in paths]
    forms = (
        photos / "1",
        str(photos / "1/*.png"),
        [*map(Image.open, paths)],
        arrays,
        np.stack(arrays),
    )
    for images in forms:
        assert [prediction.top for prediction in predictor.predict(images)] == expected
    assert dict(predictor.predict(arrays[0])[0].top) == pytest.approx(dict(expected[0]), abs=1e-6)
    assert len(predictor.predict(np.stack(arrays * 70), top_k=1)) == 280
    assert predictor.forward.program._cache_size() == 3  # For one, for four and for many.


def test_one_bad_file_is_named_and_names_stay_text(run_copy, photos, capsys, monkeypatch):
    description = json.loads((run_copy / "model/model.json").read_text())
    description["classes"] = [f"=SUM({digit})" for digit in range(10)]
    (run_copy / "model/model.json").write_text(json.dumps(description))
    monkeypatch.chdir(photos)
    shutil.copy("0/0.png", "@cmd, é.png")
    (photos / "1/0.png").write_bytes(b"broken")
    inputs = "@cmd, é.png", "1", "absent.png"
    status, _, err = cli(capsys, "predict", run_copy, *inputs, "--top-k=2", "--output=out.csv")
    assert status == 1
    assert "1/0.png" in err
    assert "absent.png" in err
    with (photos / "out.csv").open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["path", "label", "probability", "label_2", "probability_2", "unsure"]
    assert [row[0] for row in rows] == ["'@cmd, é.png", "1/1.png", "1/2.png", "1/3.png"]
    assert all(row[1].startswith("'=SUM") and float(row[2]) >= float(row[4]) for row in rows)


@pytest.mark.parametrize("file", ["model.safetensors", "model.json"])
def test_a_damaged_model_is_named(run_copy, file):
    path = run_copy / "model" / file
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(flaxcnn.UserError, match=file):
        flaxcnn.load(run_copy)


@pytest.mark.slow
def test_grad_cam_of_a_linear_head_is_the_class_activation_map():
    setup = helpers.prepare({"model.name": "vgg", "model.head_units": 0})
    head = head_on_host(setup.initial_state().variables)
    kernel, bias = (head["params"]["head"]["output"][name] for name in ("kernel", "bias"))
    maps = np.random.default_rng(0).random((2, 3, 4, len(kernel)), np.float32)
    winners = (maps.mean(axis=(1, 2)) @ kernel + bias).argmax(axis=1)
    expected = np.maximum(np.einsum("nhwc,cn->nhw", maps, kernel[:, winners]), 0)
    expected /= expected.max(axis=(1, 2), keepdims=True)
    np.testing.assert_allclose(grad_cam(setup.model, head, maps), expected, atol=1e-4)


def test_a_run_has_its_pictures_and_events(finished_run):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    run = Run(finished_run)
    samples = run.arrays("samples")
    assert (samples["mistake_labels"] != samples["mistake_predicted"]).all()
    assert (np.diff(samples["mistake_confidence"]) <= 0).all()
    assert len(samples["cam_maps"]) == 8
    assert "Grad-CAM" in run.report.read_text()
    (events,) = (finished_run / "tensorboard").iterdir()
    logged = [
        e.step
        for e in LegacyEventFileLoader(str(events)).Load()
        for v in e.summary.value
        if v.tag == "test/top1"
    ]
    assert logged == [row["step"] for row in run.history()]


@pytest.mark.slow
def test_profile(tmp_path):
    helpers.train(tmp_path, {"runtime.profile": True})
    assert any((tmp_path / "profile").rglob("*.xplane.pb"))


@pytest.mark.parametrize("name", helpers.DISTINCT_MODELS)
def test_every_model_agrees_with_onnxruntime(name, tmp_path, capsys):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("jax2onnx")
    # The deepest ResNets differ from ResNet-50 only in repeating its block.
    size = {"data.image_size": (72, 66) if "resnet" in name else (16, 20)}
    size["model.depth"] = 1 if name.startswith(("baseline", "swift")) else 0.1
    size["model.activation"] = "hard_gelu" if name == "swift_lean" else "relu"
    size["model.pooled_shortcuts"] = name == "resnet34"
    setup = helpers.prepare(
        size | {"model.name": name, "model.batch_norm": None, "data.train_examples": 20}
    )
    variables = helpers.random_variables(setup.costs.shapes)
    saved = storage.SavedModel(setup.spec, variables, "float32", setup.task)
    storage.save_model(tmp_path, saved)
    assert cli(capsys, "export", tmp_path, "--output", tmp_path / "model.onnx")[0] == 0
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == list("0123456789")
    images = setup.dataset.test.images[np.arange(3)].astype(np.float32)
    expected = jax.jit(Classifier(setup.spec).apply)(storage.load_model(tmp_path).variables, images)
    for count in (1, 3):
        np.testing.assert_allclose(
            session.run(None, {"images": images[:count]})[0], expected[:count], atol=1e-3
        )


OWN_MODEL = """
import flax.linen as nn
import flaxcnn

class Own(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x, train):
        x = nn.relu(nn.BatchNorm(not train, momentum=0.5)(nn.Conv(8, (3, 3))(x)))
        x = nn.Dropout(0.1, deterministic=not train)(x.reshape(len(x), -1))
        return nn.Dense(self.num_classes)(x)

def get_config():
    flaxcnn.register_model("own", Own)
    config = flaxcnn.load_config("digits")
    config.model.name = "own"
    config.train.epochs = 3
    return config
"""


@pytest.mark.slow
def test_a_users_module_trains_and_predicts_without_its_code(tmp_path, photos, capsys):
    (tmp_path / "own.py").write_text(OWN_MODEL)
    status, out, _ = cli(
        capsys, "train", "--config", tmp_path / "own.py", "--workdir", tmp_path / "run", "--json"
    )
    summary = json.loads(out)
    assert status == 0
    assert (summary["parameters"], summary["macs"]) == (80 + 16 + 5130, 64 * 72 + 5120)
    assert summary["top1"] > 0.6
    expected = flaxcnn.load(tmp_path / "run").predict(photos / "2/0.png")[0]
    command = [
        sys.executable,
        "-m",
        "flaxcnn.main",
        "predict",
        tmp_path / "run/model",
        photos / "2/0.png",
    ]
    _, label, probability, *_ = subprocess.check_output(command, text=True).split("\t")
    assert (label, float(probability)) == (
        expected.label,
        pytest.approx(expected.probability, abs=0.02),
    )


@pytest.mark.slow
def test_scoring_images_that_were_trained_on_never_passes_in_silence(tmp_path, capsys):
    photos, run = helpers.write_digit_photos(tmp_path / "photos", 10), tmp_path / "run"
    summary = helpers.train(run, {"data.source": photos})
    moved = shutil.move(photos, tmp_path / "moved")
    assert helpers.train(run, {"data.source": photos}) == summary
    assert "has gone" in cli(capsys, "evaluate", run)[2]
    assert "trained on 24 of these 30" in cli(capsys, "evaluate", run, "--data", moved)[2]
    helpers.train(run, {"data.source": moved})
    assert json.loads(cli(capsys, "evaluate", run, "--json")[1])["examples"] == 6


def test_an_unfinished_model_says_so(tmp_path, capsys):
    helpers.train(tmp_path, {"train.time_limit": 1e-6})
    flaxcnn.load(tmp_path)
    assert "stopped at 3% of its run" in capsys.readouterr().err


def test_odd_names_are_printed_as_text(finished_run, photos, capsys):
    shutil.copy(photos / "0/0.png", photos / "0/caf\udce9\t.png")
    assert r"caf\udce9\t.png" in cli(capsys, "predict", finished_run, photos / "0")[1]


def test_channels_first_is_not_taken_for_three_images(tmp_path, photos):
    helpers.train(tmp_path / "run", {"data.source": photos, "train.time_limit": 1e-6})
    with pytest.raises(flaxcnn.UserError, match="channels first"):
        flaxcnn.load(tmp_path / "run").predict(np.zeros((3, 8, 8), np.uint8))


@pytest.mark.slow
def test_the_report_is_there_while_training(tmp_path, monkeypatch):
    pages, publish = [], results.publish
    monkeypatch.setattr(
        results, "publish", lambda *a: pages.append(Run(tmp_path).report.read_text()) or publish(*a)
    )
    helpers.train(tmp_path)
    assert "In progress" in pages[0]


def test_predict_replaces_only_its_own_results(finished_run, tmp_path, capsys):
    image, table, arrays = tmp_path / "1.png", tmp_path / "labels.csv", tmp_path / "data.npz"
    Image.new("L", (8, 8)).save(image)
    table.write_text("path,label\n1.png,7\n")
    np.savez(arrays, x_train=np.zeros(3))
    for flag, path in ("--output", table), ("--embeddings", arrays):
        before, command = path.read_bytes(), ("predict", finished_run, image, flag, path)
        status, _, error = cli(capsys, *command)
        assert (status, "not an earlier result" in error, path.read_bytes()) == (1, True, before)
        path.unlink()
        assert [cli(capsys, *command)[0] for _ in range(2)] == [0, 0]
