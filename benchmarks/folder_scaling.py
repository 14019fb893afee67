"""Time and peak memory of streaming a folder of photos, and one ten times its size.

python -m benchmarks.folder_scaling my_photos
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STREAMED = {"data.cache_gb": 0, "data.device_gb": 0, "data.auto_size": 112}
CONFIGS = {
    "transfer": STREAMED,
    "cifar100_fast": STREAMED | {"data.auto_size": 48, "model.width": 0.25, "train.epochs": 1},
}


def write_copies(source: Path, target: Path, copies: int) -> None:
    for file in source.glob("*/*.jpg"):
        (target / file.parent.name).mkdir(parents=True, exist_ok=True)
        for copy in range(copies):
            # A byte after the end of a JPEG makes it another file, and the same picture.
            content = file.read_bytes() + bytes([copy])
            (target / file.parent.name / f"{copy}_{file.name}").write_bytes(content)


def main(source: Path) -> None:
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as scratch:
            write_copies(source, Path(scratch, "photos"), copies)
            for config, overrides in CONFIGS.items():
                overrides = overrides | {"data.source": f"{scratch}/photos"}
                command = [sys.executable, "-m", "flaxcnn.main", "--config", config]
                command += [f"--config.{key}={value}" for key, value in overrides.items()]
                started = time.monotonic()
                process = subprocess.Popen(
                    [*command, "--workdir", f"{scratch}/{config}"],
                    env=os.environ | {"FLAXCNN_CACHE": f"{scratch}/{config}_cache"},
                    stdout=subprocess.DEVNULL,
                )
                _, status, usage = os.wait4(process.pid, 0)
                seconds, megabytes = time.monotonic() - started, usage.ru_maxrss / 1024
                print(f"{config} x{copies}: status {status}, {seconds:.0f} s, {megabytes:.0f} MiB")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
