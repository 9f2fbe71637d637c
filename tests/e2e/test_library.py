"""Builds and runs the examples against the installed C++ library, outside the source tree."""

import re
import shutil
import subprocess

import pytest

from jobs import make_command_job
from tests.harness import REPOSITORY
from tests.harness.lockstep_process import LOCKSTEP_BINARY, LockstepRun


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("outside")
    shutil.copytree(REPOSITORY / "examples/cpp", directory / "source")
    for command in (
        ["--install", LOCKSTEP_BINARY.parent.parent, "--prefix", directory / "prefix"],
        ["-G", "Ninja", "-S", "source", "-B", "build", f"-DCMAKE_PREFIX_PATH={directory}/prefix"],
        ["--build", "build"],
    ):
        subprocess.run(["cmake", *command], cwd=directory, check=True, stdout=subprocess.DEVNULL)
    return directory / "build"


def run_and_parse(program, replicas, directory, key):
    with LockstepRun(
        make_command_job([str(program)], {"replicas": replicas, "backoffLimit": 0}), directory
    ) as run:
        run.wait_for_success()
    return float(re.search(rf"\[rank 0\] {key} ([\d.]+)", run.log)[1]), run.output.read_status()


def test_mlp_example_has_the_same_loss_on_one_and_three_workers(programs, tmp_path):
    single_worker_loss, _ = run_and_parse(programs / "fashion-mlp", 1, tmp_path / "one", "loss")
    three_worker_loss, status = run_and_parse(
        programs / "fashion-mlp", 3, tmp_path / "three", "loss"
    )
    assert single_worker_loss < 0.6
    assert three_worker_loss == pytest.approx(single_worker_loss, rel=0.02)
    assert status["communication"]["bytes"] > 1e9


def test_custom_model_example_converges(programs, tmp_path):
    assert run_and_parse(programs / "eigen-model", 2, tmp_path, "error")[0] < 1e-3
