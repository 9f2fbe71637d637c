"""Lets a training script inject faults into its own job, at exact points."""

import os
import signal
import time
from pathlib import Path


def kill_once(marker_file):
    """Kills this process, unless some process has already been killed for `marker_file`."""
    try:
        Path(marker_file).touch(exist_ok=False)
    except FileExistsError:
        return
    os.kill(os.getpid(), signal.SIGKILL)


def wait_for_file(file):
    while not Path(file).exists():
        time.sleep(0.05)
