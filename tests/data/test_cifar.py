import hashlib
import http.server
import shutil
import socket
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow_datasets as tfds

from flaxcnn.errors import UserError

X = np.random.default_rng(0).integers(0, 256, (12, 32, 32, 3), np.uint8)
Y = np.arange(12, dtype=np.uint8) % 3


def write_cifar(root, name):
    """Ten training and two test records in the published layout. Returns folder and archive."""
    if name == "cifar10":
        folder, names, labels = root / "cifar-10-batches-bin", "batches.meta.txt", [Y]
        parts = {f"data_batch_{n + 1}.bin": slice(2 * n, 2 * n + 2) for n in range(5)}
        parts["test_batch.bin"] = slice(10, 12)
    else:
        folder, names, labels = root / "cifar-100-binary", "fine_label_names.txt", [Y + 9, Y]
        parts = {"train.bin": slice(10), "test.bin": slice(10, 12)}
    folder.mkdir(parents=True)
    (folder / names).write_text("plane\ncar\nbird\n\n")
    records = np.column_stack([*labels, X.transpose(0, 3, 1, 2).reshape(12, -1)])
    for file, rows in parts.items():
        records[rows].tofile(folder / file)
    return folder, Path(shutil.make_archive(root / name, "gztar", root, folder.name))


def check(data):
    assert (data.classes, data.held_out) == (("plane", "car", "bird"), "test set")
    np.testing.assert_array_equal(np.concatenate([data.train.images, data.test.images]), X)
    np.testing.assert_array_equal([*data.train.labels, *data.test.labels], Y)


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_local_copies(tmp_path, load, name):
    for source in (*write_cifar(tmp_path, name), tmp_path):
        check(load(source))


def test_damaged_copies(tmp_path, load):
    folder, archive = write_cifar(tmp_path, "cifar10")
    whole = archive.read_bytes()
    for damaged in b"", whole[:9999], whole[:9999] + b"flip" + whole[10003:]:
        archive.write_bytes(damaged)
        with pytest.raises(UserError, match="Cannot read"):
            load(archive)
    (folder / "data_batch_2.bin").write_bytes(bytes(4000))
    with pytest.raises(UserError, match=r"data_batch_2\.bin .* cut short"):
        load(folder)
    (folder / "test_batch.bin").unlink()
    with pytest.raises(UserError, match=r"lacks test_batch\.bin"):
        load(folder)


def test_the_python_version_is_refused(tmp_path, load):
    (tmp_path / "py").mkdir()
    (tmp_path / "py/data_batch_1").write_bytes(b"a pickle")
    with pytest.raises(UserError, match="binary version rather than"):
        load(shutil.make_archive(tmp_path / "cifar-10-python", "gztar", tmp_path / "py"))


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_tfds_knows_one_checksummed_binary_archive(name):
    [info] = tfds.builder_cls(name).url_infos.values()
    assert info.filename.endswith("-binary.tar.gz")
    assert len(info.checksum) == 64


@pytest.fixture
def publish(monkeypatch, fresh_cache):
    """Point TFDS's record of a dataset at a loopback port."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def point(name, port, content):
        info = tfds.core.download.checksums.UrlInfo(
            tfds.core.utils.Size(len(content)), hashlib.sha256(content).hexdigest(), "cifar.tar.gz"
        )
        urls = {f"http://127.0.0.1:{port}/cifar.tar.gz": info}
        monkeypatch.setattr(tfds, "builder_cls", {name: SimpleNamespace(url_infos=urls)}.get)

    return point


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200 if self.server.content else 404)
            self.end_headers()

        def do_GET(self):
            self.server.downloads += 1
            self.do_HEAD()
            self.wfile.write(self.server.content)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        running.content, running.downloads = b"", 0
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield running
        running.shutdown()


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_download_is_checked_and_happens_once(tmp_path, load, server, publish, fresh_cache, name):
    content = write_cifar(tmp_path, name)[1].read_bytes()
    publish(name, server.server_port, content)
    for server.content, cause in [(b"", "server refused"), (content[:-1] + b"!", "wrong checksum")]:
        with pytest.raises(UserError, match=cause):
            load(name)
    server.content, server.downloads = content, 0
    check(load(name))
    check(load(name))
    assert server.downloads == 1
    assert all(path.is_file() for path in (fresh_cache / "downloads" / name).iterdir())


def test_no_network_skips_the_retries_and_offers_a_local_copy(load, publish, monkeypatch):
    monkeypatch.setattr(tfds.download.DownloadManager, "download", None)
    # Bound but not listening: closed, and nobody else's.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        publish("cifar10", closed.getsockname()[1], b"")
        with pytest.raises(UserError, match=r"connection failed.*data\.source=/path/to/cifar"):
            load("cifar10")
