"""Starts Lockstep processes, injects faults and reads results, for tests and benchmarks."""

from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
