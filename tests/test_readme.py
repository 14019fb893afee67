"""The README's commands, as written, on a small folder of real handwriting."""

import csv
import re
import shlex
import shutil

import numpy as np
import pytest
from PIL import Image

from flaxcnn.models.registry import BUILT_IN
from tests import helpers

README = (helpers.ROOT / "README.md").read_text()


@pytest.mark.slow
def test_the_demo_reaches_97_percent(tmp_path, capsys, monkeypatch, optimized):
    (command,) = re.findall(r"\$\(BIN\)/flaxcnn (.*)", (helpers.ROOT / "Makefile").read_text())
    monkeypatch.chdir(tmp_path)
    assert helpers.cli(capsys, *command.split())[0] == 0
    assert helpers.summary("runs/digits")["top1"] >= 0.97


@pytest.mark.slow
def test_from_photos_to_an_onnx_file(tmp_path, capsys, monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    helpers.require_download(BUILT_IN["mobilenet_v3_large"].imagenet)
    monkeypatch.chdir(tmp_path)
    photos = helpers.write_digit_photos(tmp_path / "my_photos", per_class=13, side=224)
    shutil.copytree(photos / "one", "new_photos")
    for command in re.findall(r"^flaxcnn (.*)", README, re.MULTILINE):
        status, _, err = helpers.cli(capsys, *shlex.split(command, comments=True))
        assert status == 0, err
    exec(re.search(r"```python\n(.*?)```", README, re.DOTALL)[1], {})

    assert helpers.summary("runs/transfer")["top1"] > 0.85
    assert "Grad-CAM" in (tmp_path / "runs/finetune/report.html").read_text()
    assert "finetune" in (tmp_path / "compare.html").read_text()
    with (tmp_path / "predictions.csv").open() as file:
        rows = list(csv.DictReader(file))
    images = np.float32([Image.open(row["path"]).convert("RGB") for row in rows])
    (logits,) = onnxruntime.InferenceSession("model.onnx").run(None, {"images": images})
    classes = helpers.summary("runs/finetune")["classes"]
    assert [classes[best] for best in logits.argmax(axis=1)] == [row["label"] for row in rows]
    assert len(rows) == 13


def test_links_lead_somewhere():
    pages = [helpers.ROOT / "README.md", *(helpers.ROOT / "docs").glob("*.md")]
    links = [
        page.parent / link
        for page in pages
        for link in re.findall(r"\]\(([\w./]+)[#)]", page.read_text())
    ]
    assert links
    assert [link for link in links if not link.exists()] == []
