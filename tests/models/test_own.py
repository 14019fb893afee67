import re

import flax.linen as nn
import pytest

import flaxcnn
from flaxcnn.config import validate
from flaxcnn.models import registry
from flaxcnn.training.job import Job
from tests.training.test_step import take_steps


@pytest.fixture
def job_with(monkeypatch):
    def prepare(module, overrides=None):
        monkeypatch.setitem(registry.REGISTERED, "mine", module)
        return Job.prepare(
            validate(flaxcnn.load_config("digits", {"model.name": "mine"} | (overrides or {})))
        )

    return prepare


class Backbone(nn.Module):
    width: int = 6

    @nn.compact
    def __call__(self, x, *, deterministic=True):
        x = nn.BatchNorm(use_running_average=deterministic)(nn.Conv(self.width, (3, 3))(x))
        return nn.Dropout(0.5, deterministic=deterministic)(x)


def test_a_backbone_keeps_its_defaults_and_gets_its_mode_by_name(job_with):
    job = job_with(Backbone)
    assert job.costs.parameters == 60 + 12 + 70
    state = take_steps(job, 1)[0]
    assert state.variables["batch_stats"]["backbone"]["BatchNorm_0"]["mean"].any()


def test_stock_convolutions_stay_out_of_loops_on_a_cpu(job_with):
    job = job_with(Backbone, {"train.accumulate": 2, "runtime.steps_per_dispatch": 2})
    if not job.devices.is_cpu:
        pytest.skip("needs a CPU backend")
    (program,) = take_steps(job)[2].programs.values()
    # XLA has a fast kernel for this layout alone, and rewrites others to it only outside loops.
    assert set(re.findall(r"dim_labels=([\w>-]+)", program.as_text())) == {"b01f_01io->b01f"}


class NotCompact(nn.Module):
    def __call__(self, x):
        return nn.Dense(3)(x)


class Pair(nn.Module):
    def __call__(self, x):
        return x, x


@pytest.mark.parametrize(("module", "message"), [(NotCompact, "compact"), (Pair, "one array")])
def test_a_faulty_module_is_explained(job_with, module, message):
    with pytest.raises(flaxcnn.UserError, match=message):
        job_with(module)
