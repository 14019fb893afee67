import csv
import json

import jax
import numpy as np
import pytest
from PIL import Image

import flaxcnn
from flaxcnn import effects
from flaxcnn.config import validate
from flaxcnn.config_files import SHIPPED, run_config_file
from flaxcnn.models import costs
from flaxcnn.runs import Run
from flaxcnn.studies import timing
from flaxcnn.studies.study import Row, Study
from flaxcnn.studies.sweep import check_study
from flaxcnn.training.setup import Setup
from tests import helpers
from tests.helpers import cli
from tests.models.test_models import spec

STUDY = """
from flaxcnn.studies.study import Row, Study

def get_study():
    common = {"train.score_training_set": True, "data.validation_fraction": 0.2}
    rates = {"good": 0.1, "slow": 1e-5, "wild": 1e9}
    rows = [
        Row(name, "digits", common | {"optimizer.learning_rate": rate}, {"top1": 0.5})
        for name, rate in rates.items()
    ]
    return Study("<b>Rates_1 *&", rows, ("top1", "gap", "change"), seeds=2, kind="select")
"""


@pytest.fixture
def sweep(tmp_path, capsys):
    (tmp_path / "rates.py").write_text(STUDY)
    options = "--config", tmp_path / "rates.py", "--workdir", tmp_path / "out"
    return lambda *more: cli(capsys, "sweep", *options, *helpers.flags({"train.epochs": 1}), *more)


@pytest.mark.slow
def test_shards_make_one_table_and_divergence_is_recorded(sweep, tmp_path):
    out = tmp_path / "out"
    assert "so far" in sweep("--shard=0/2")[1]
    status, shown, progress = sweep("--shard=1/2")
    assert status == 0
    assert "[3/3]" in progress
    assert "Best on the validation split: good" in shown
    with (out / "table.csv").open() as file:
        good, slow, wild = csv.DictReader(file)
    summaries = [helpers.summary(out / f"good/seed{seed}") for seed in (0, 1)]
    scores = [summary["top1"] for summary in summaries]
    assert float(good["top1"]) == pytest.approx(np.mean(scores))
    assert float(good["top1_spread"]) == pytest.approx(np.std(scores, ddof=1))
    assert float(good["gap"]) == pytest.approx(
        np.mean([s["clean_train_top1"] - s["top1"] for s in summaries])
    )
    assert float(slow["change"]) == pytest.approx(float(slow["top1"]) - float(good["top1"]))
    assert (good["top1_claimed"], wild["top1"], wild["diverged"]) == ("0.5", "", "2")
    assert good["schedule"].startswith("1 epoch on")
    assert (
        len({Run(path).record()["data"]["test_fingerprint"] for path in out.glob("good/*/")}) == 1
    )
    assert "2 diverged" in (out / "table.md").read_text()
    assert (out / "table.md").read_text().startswith(r"# \<b>Rates_1 \*\&")
    assert r"Top-1 \%" in (out / "table.tex").read_text()
    assert len(list(out.glob("*.png"))) == 3
    table = (out / "table.csv").read_text()
    assert "epoch" not in sweep("--only=slow", "--seeds=1")[2]
    assert (out / "table.csv").read_text() == table
    assert "another recipe" in sweep("--config.train.epochs=2")[2]

    # Nothing but the seed may differ among the runs that a row averages.
    photos = helpers.write_digit_photos(tmp_path / "photos")
    assert "out of date: classes added" in sweep(f"--config.data.source={photos}")[2]
    assert "split_seed was 0" in sweep("--config.seed=2", "--config.data.split_seed=2")[2]
    assert "train.epochs was 1" in sweep("--config.seed=2", "--config.train.epochs=2")[2]
    assert "3 runs" in sweep("--config.seed=2", "--seeds=1", "--dry-run")[1]
    assert "done" in sweep("--only=wild", "--dry-run")[1]
    assert "done" not in sweep("--only=wild", "--dry-run", f"--config.data.source={photos}")[1]
    odd = Run(out / "good/seed1")
    record = odd.record()
    odd.write_json("run", record | {"model": record["model"] | {"parameters": 1}})
    assert "out of date: the model was" in sweep()[2]
    assert "seed0 and seed1" in sweep("--only=slow")[2]
    assert (out / "table.csv").read_text() == table


def test_a_dry_run_writes_nothing(sweep, tmp_path):
    status, shown, _ = sweep("--dry-run", "--only=s*", "--seeds=3")
    assert (status, shown.count("slow")) == (0, 3)
    assert "3 runs, roughly" in shown
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--config.data.validation_fraction=None", "picks a winner"),
        ("--shard=2/2", "--shard"),
        ("--only=x", "No row"),
    ],
)
def test_mistakes(sweep, argument, message):
    assert message in sweep(argument)[2]


@pytest.mark.parametrize(
    ("study", "message"),
    [
        ("Study('t', [row], ['top_1'])", "Did you mean 'top1'?"),
        ("Study('t', [row], 'top1')", "must be a list"),
        ("Study('t', [row], ['latency_ms'])", "does not measure 'latency_ms'"),
        ("Study('t', [row], kind='measure')", "does not measure 'top1'"),
        ("Study('t', [row], kind='measures')", "Did you mean 'measure'?"),
        ("Study('t', [row], ['gap'])", "needs train.score_training_set"),
        ("Study('t', [Row('a', 'digits', claimed={'top': 1})])", "no measure 'top'"),
        ("[row]", "must return a Study"),
        ("Study('t', [Row('a', adam)])", "a config's name or file"),
        ("Study('t', [Row(0.5, 'digits')])", "must have a name"),
        ("Study('t', row)", "must be a list of Row"),
        ("Study('t', [])", "has no rows"),
        ("Study('t', [row], seeds=[0, 1])", "number of runs per row"),
        ("Study('t', [row]).changing(['aa'], adam)", "no row 'aa' to change"),
        ("Study('t', [row, Row('b', 'cifar10_vgg', {'model.skips': False})])", "no effect"),
        (
            "Study('t', [Row('a', 'cifar10_fast', adam), "
            "Row('b', 'cifar10_fast', adam | {'optimizer.nesterov': False})])",
            "Rows a and b differ only in what has no effect",
        ),
    ],
)
def test_a_faulty_study_is_refused_before_any_training(study, message, tmp_path, capsys):
    (tmp_path / "study.py").write_text(
        "from flaxcnn.studies.study import Row, Study\n"
        "row, adam = Row('a', 'digits'), {'optimizer.name': 'adam'}\n"
        f"get_study = lambda: {study}"
    )
    command = "sweep", "--config", tmp_path / "study.py", "--workdir", tmp_path / "out"
    for more in ([], ["--dry-run"]):
        assert message in cli(capsys, *command, *more)[2]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("studies/*.py")), ids=lambda path: path.stem)
def test_shipped_studies_are_valid(path):
    study = run_config_file(path.stem, "get_study")
    configs = {validate(flaxcnn.load_config(row.config, row.overrides)) for row in study.rows}
    assert len(configs) == len(study.rows)
    assert {key for row in study.rows for key in row.claimed} <= set(study.measures)
    check_study(study)
    for config in configs:
        effects.refuse_unused(config)


def test_a_rows_own_changes_go_between_a_new_recipe_and_later_changes():
    study = Study("", [Row("a", "old", {"x": 1, "y": 1}), Row("b", "old")])
    rows = study.starting_from("new", {"x": 0}).changing(["a"], {"y": 2}).rows
    assert rows == [Row("a", "new", {"x": 1, "y": 2}), Row("b", "new", {"x": 0})]


def test_deep_and_wide_have_one_budget():
    for row in run_config_file("depth", "get_study").rows[-2:]:
        options = {key.removeprefix("model."): value for key, value in row.overrides.items()}
        assert costs.measure(spec("resnet18", **options)).parameters == pytest.approx(
            21.3e6, rel=0.03
        )
    assert costs.measure(spec("resnet50")).depth == 50


def test_imagenet100_selects_its_classes_and_streams(tmp_path):
    classes = flaxcnn.load_config("imagenet100_resnet18").data.classes
    random = np.random.default_rng(0)
    for name in [*classes, "n00000000"]:
        for file in (f"train/{name}/a.JPEG", f"train/{name}/b.JPEG", f"val/{name}/c.JPEG"):
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(random.integers(0, 256, (9, 12, 3), np.uint8)).save(tmp_path / file)
    overrides = {"data.source": tmp_path, "data.cache_gb": 0}
    setup = Setup.prepare(validate(flaxcnn.load_config("imagenet100_resnet18", overrides)))
    assert list(setup.spec.classes) == classes
    assert (setup.dataset.train.images.shape, len(setup.dataset.test)) == ((200, 256, 256, 3), 100)
    assert setup.spec.framing.size == (224, 224)


@pytest.mark.slow
def test_benchmark(capsys, monkeypatch):
    # As if every piece of work took one second. In training, that is one batch of 120.
    monkeypatch.setattr(timing, "rate", lambda work, seconds: work())
    options = *helpers.flags(), "--json", "--seconds=0.01"
    result = json.loads(cli(capsys, "benchmark", "--config", "digits", *options)[1])
    rates = result["images_per_second"], result["images_per_second_per_device"]
    assert rates == (120, 120 / jax.device_count())
    assert [row["devices"] for row in result["scaling"]] == [1, 2][: jax.device_count()]
    assert result["collectives"]["all-reduce"]["bytes"] >= 4 * result["parameters"] * 0.9
    assert 0 <= result["input_wait_share"] < 1
    assert min(result[key] for key in ("utilization", "peak_memory_bytes", "latency_ms")) > 0
