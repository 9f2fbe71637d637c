"""Loads, queries and modifies a TrainingJob manifest."""

from __future__ import annotations

import copy
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from tests.harness import REPOSITORY

Json = dict[str, Any]

# LOCKSTEP_DATASETS replaces the dataset directory that the example manifests name.
_DEFAULT_DATASETS = "/usr/share/datasets"
_DATASETS = os.environ.get("LOCKSTEP_DATASETS", _DEFAULT_DATASETS)

_EXCLUSIVE_FIELDS = {"epochs": "steps", "steps": "epochs"}


class _Loader(yaml.SafeLoader):
    """Parses 1e-3 as a float, as Lockstep does. YAML 1.1 would parse it as a string."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def parse_assignments(assignments: Iterable[str]) -> Json:
    """Parses the PATH=VALUE arguments of --set into a mapping for Job.with_settings."""
    pairs = (assignment.partition("=") for assignment in assignments)
    return {path: yaml.load(value, _Loader) for path, _, value in pairs}


def count_gpt2_flops_per_sample(sizes: Json) -> int:
    """Returns the GEMM FLOPs of forward and backward for one sequence of `spec.model.gpt2`."""
    width, context = sizes["width"], sizes["context"]
    # The causal mask halves the multiply-accumulates of attention.
    macs_per_token = width * (sizes["layers"] * (12 * width + context) + sizes["vocabulary"])
    return int(6 * context * macs_per_token)


@dataclass(frozen=True)
class Job:
    manifest: Json

    @staticmethod
    def load(file: Path, settings: Mapping[str, Any] | None = None) -> Job:
        text = file.read_text("utf-8-sig").replace(_DEFAULT_DATASETS, _DATASETS)
        job = Job(yaml.load(text, _Loader)).with_settings(settings or {})
        splits = [f"data.{split}" for split in ("train", "validation")]
        names = ("inputs", "labels", "csv", "text", "tokens")
        fields = ["model.weights", *(f"{split}.{name}" for split in splits for name in names)]
        directory = file.resolve().parent
        return job.with_settings({f: str(directory / job.get(f)) for f in fields if job.get(f)})

    @staticmethod
    def load_example(name: str) -> Job:
        return Job.load(REPOSITORY / "examples" / f"{name}.yaml")

    @property
    def name(self) -> str:
        return str(self.manifest["metadata"]["name"])

    @property
    def worker_count(self) -> int:
        return int(self.get("replicas", 1) * self.get("workersPerPod", 1))

    @property
    def batch_size(self) -> int:
        return int(self.get("training.globalBatchSize"))

    def get(self, path: str, default: Any = None) -> Any:
        """Returns the value at the dotted `path` below spec, or `default` if it is absent."""
        value = self.manifest["spec"]
        for part in path.split("."):
            if part not in value:
                return default
            value = value[part]
        return value

    def with_settings(self, settings: Mapping[str, Any]) -> Job:
        """Returns a copy with values set at dotted paths below spec.

        A value of None removes the field. Setting `steps` removes `epochs`, and vice versa.
        """
        manifest = copy.deepcopy(self.manifest)
        for path, value in settings.items():
            *parents, field = re.findall(r"[^.\[\]]+", path)
            node = manifest["spec"]
            for part in parents:
                node = node[int(part)] if isinstance(node, list) else node.setdefault(part, {})
            if value is None:
                node.pop(field, None)
                continue
            node[int(field) if isinstance(node, list) else field] = copy.deepcopy(value)
            if field in _EXCLUSIVE_FIELDS:
                node.pop(_EXCLUSIVE_FIELDS[field], None)
        return Job(manifest)

    def with_name(self, name: str) -> Job:
        return Job({**self.manifest, "metadata": {"name": name}})

    def with_unlimited_steps(self) -> Job:
        """Returns a copy that trains until it is stopped."""
        return self if self.get("command") else self.with_settings({"training.steps": 10**9})

    def save(self, directory: Path) -> Path:
        directory.mkdir(parents=True, exist_ok=True)
        file = directory / "job.json"
        file.write_text(json.dumps(self.manifest, indent=2))
        return file
