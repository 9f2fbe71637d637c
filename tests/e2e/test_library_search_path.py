"""No program or module loads a shared library from the working directory."""

import re
import subprocess
from pathlib import Path

from jobs import make_small_job
from tests.harness.lockstep_process import LOCKSTEP_BINARY, LockstepRun


def test_a_job_ignores_libraries_in_its_working_directory(tmp_path):
    for name in ("libstdc++.so.6", "libc.so.6", "libm.so.6", "libdnnl.so.2", "libdnnl.so.3"):
        (tmp_path / name).write_text("not a library")
    with LockstepRun(make_small_job(tmp_path), tmp_path, prefix=("env", "-C", tmp_path)) as run:
        run.wait_for_success()


def test_every_rpath_entry_is_absolute_or_relative_to_its_file():
    root = Path(LOCKSTEP_BINARY).resolve().parents[1]
    files = [*root.glob("bin/lockstep*"), *root.glob("lib/**/*.so")]
    sections = subprocess.check_output(["readelf", "--dynamic", *files], text=True)
    paths = re.findall(r"Library r(?:un)?path: \[(.*)\]", sections)
    assert paths
    for path in paths:
        assert all(entry.startswith(("/", "$ORIGIN")) for entry in path.split(":")), path
