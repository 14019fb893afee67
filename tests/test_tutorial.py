"""The researcher's tutorial and the example notebook, as written."""

import re
import signal
import subprocess
import sys

import nbclient
import nbformat
import pytest

from flaxcnn.runs import Run
from tests import helpers

pytestmark = pytest.mark.slow


def test_the_tutorial_survives_a_kill_bit_for_bit(tmp_path, optimized):
    page = (helpers.ROOT / "docs/tutorial.md").read_text()
    script = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))

    def start(name, code=script):
        (tmp_path / name).mkdir(exist_ok=True)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path / name, **pipes)

    *_, top1, label, shape, evaluated = helpers.finish(start("whole")).splitlines()
    assert (label, shape, evaluated) == ("0", "(1797, 64)", top1)
    assert float(top1) > 0.95

    run = tmp_path / "killed/runs/small"
    process = start("killed", script.replace("checkpoint_seconds=1", "checkpoint_seconds=0"))
    helpers.wait_for(Run(run).history, process)
    process.kill()
    helpers.finish(process, -signal.SIGKILL)
    assert "Resuming from step" in helpers.finish(start("killed"))
    helpers.assert_same_run(run, tmp_path / "whole/runs/small")


def test_the_notebook_runs_with_plain_lines_and_one_bar(tmp_path):
    notebook = nbformat.read(helpers.ROOT / "examples/quickstart.ipynb", as_version=4)
    at_once = "import flaxcnn.progress; flaxcnn.progress.SECONDS_BEFORE_BAR = 0"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(at_once))
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)
    outputs = next(cell for cell in notebook.cells if ".train(\n" in cell.source).outputs
    text = "".join(output.text for output in outputs if output.output_type == "stream")
    assert "epoch 20/20" in text
    assert "\r" not in text
    bars = [output.data["text/html"] for output in outputs if output.output_type == "display_data"]
    assert bars == [""]
    assert float(outputs[-1].data["text/plain"]) > 0.95
