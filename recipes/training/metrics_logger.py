"""A run's metrics, as JSON Lines and as TensorBoard events."""

import importlib.util
import json
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from summ_ops.io.atomic import append_record
from summ_ops.recipes.data.output_formats import encode_json_line

METRICS_FILE, EVENTS_DIRECTORY = "metrics.jsonl", "tensorboard"


class MetricsLogger:
    """Discards the records after `step`, since a resumed run repeats those steps.

    Attributes:
        validated_step: The last retained step that has a validation loss, or -1.
    """

    def __init__(self, directory: Path, step: int) -> None:
        self.path, self.validated_step = directory / METRICS_FILE, -1
        self._writer: Any = None
        with self._explain_errors(), self.path.open("a+b") as stream:
            stream.seek(0)
            retained_bytes = 0
            for line in stream if step else ():
                try:
                    record = json.loads(line)
                except ValueError:  # a kill truncated it
                    break
                if record["step"] > step or "non_finite" in record or not line.endswith(b"\n"):
                    break
                retained_bytes += len(line)
                if "validation_loss" in record:
                    self.validated_step = record["step"]
            stream.truncate(retained_bytes)
            if importlib.util.find_spec("tensorboard"):
                from torch.utils.tensorboard import SummaryWriter

                self._writer = SummaryWriter(str(directory / EVENTS_DIRECTORY), purge_step=step + 1 if step else 0)

    def write_record(self, step: int, **values: Any) -> None:
        """A value that is not finite is written as null."""
        wall_time = round(time.time(), 3)
        with self._explain_errors():
            with self.path.open("ab", buffering=0) as stream:
                append_record(stream, encode_json_line({"step": step, "time": wall_time} | values))
            if self._writer:
                for name, value in values.items():
                    if isinstance(value, float) and math.isfinite(value):
                        self._writer.add_scalar(name, value, step, wall_time)
                self._writer.flush()  # also raises any error of the writer's thread

    def close_writer(self) -> None:
        if self._writer:
            with suppress(OSError):  # every record was flushed, so any error has been raised already
                self._writer.close()

    @contextmanager
    def _explain_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                f"could not write {self.path}: {error.strerror}; the run can resume from its last save"
            ) from error
