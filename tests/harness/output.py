"""Reads a job's output directory, which the job may still be writing."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tests.harness.job import Json
from tests.harness.weights import Weights, read_weights

_TAIL_BYTES = 4096


class StepRecord(NamedTuple):
    """One line of metrics.jsonl."""

    step: int
    time: float
    loss: float
    workers: int
    generation: int  # The rendezvous round, which increases whenever the workers regroup.


@dataclass(frozen=True)
class OutputDirectory:
    path: Path

    @property
    def model_file(self) -> Path:
        return self.path / "model.safetensors"

    def read_weights(self) -> Weights:
        return read_weights(self.model_file)

    def read_status(self) -> Json:
        """Returns status.json, or an empty dict if the job has not written it yet."""
        try:
            return dict(json.loads((self.path / "status.json").read_text()))
        except FileNotFoundError:
            return {}

    def list_checkpoints(self) -> list[Path]:
        """Returns the completely written checkpoint files, oldest first."""
        return sorted((self.path / "checkpoints").glob("*.safetensors"))

    def read_records(self) -> list[StepRecord]:
        return [StepRecord(**json.loads(line)) for line in self._read_complete_lines()]

    def read_generations(self) -> set[tuple[int, int]]:
        """Returns the (generation, worker count) pairs of all logged steps."""
        return {(record.generation, record.workers) for record in self.read_records()}

    def read_last_record(self) -> StepRecord | None:
        lines = self._read_complete_lines(tail_bytes=_TAIL_BYTES)
        return StepRecord(**json.loads(lines[-1])) if lines else None

    def _read_complete_lines(self, tail_bytes: int | None = None) -> list[bytes]:
        try:
            with (self.path / "metrics.jsonl").open("rb") as file:
                if tail_bytes:
                    file.seek(max(0, os.fstat(file.fileno()).st_size - tail_bytes))
                return file.read().split(b"\n")[:-1]
        except FileNotFoundError:
            return []
