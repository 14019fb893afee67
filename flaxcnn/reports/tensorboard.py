"""TensorBoard event files, written from a run's history without TensorFlow."""

from typing import Any

from flaxcnn.runs import Run


class Events:
    def __init__(self, run: Run) -> None:
        from tensorboard.summary import Writer

        # Rows may have been logged after the checkpoint that this run resumes from.
        folder = run.path / "tensorboard"
        for earlier in folder.glob("events.out.tfevents.*"):
            earlier.unlink()
        self._writer = Writer(str(folder))
        self._rows = 0

    def catch_up(self, history: list[dict[str, Any]]) -> None:
        for row in history[self._rows :]:
            for name, value in row.items():
                if name != "step" and value is not None:
                    tag = name.replace("_", "/", 1) if name.startswith(("train", "test")) else name
                    self._writer.add_scalar(tag, value, row["step"])
        self._rows = len(history)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
