"""Shared benchmark code: interleaved rounds and result tables."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from tests.harness.launch import compile_cpp
from tests.harness.processes import get_core_count, log_progress

T = TypeVar("T")


Name = TypeVar("Name")


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", info := Path("/proc/cpuinfo").read_text())
    simd = "AVX-512" if "avx512f" in info else "no AVX-512"
    return f"{model[1] if model else 'unknown processor'} ({simd}), {get_core_count()} cores"


def run_interleaved(trials: Mapping[Name, Callable[[], T]], rounds: int) -> dict[Name, list[T]]:
    """Runs each trial once per round, in alternating order, so that timing drift favors none."""
    results: dict[Name, list[T]] = {name: [] for name in trials}
    for index in range(rounds):
        log_progress(f"round {index + 1} of {rounds}")
        for name in list(trials)[:: -1 if index % 2 else 1]:
            results[name].append(trials[name]())
    return results


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Prints a Markdown table, which can be pasted into the docs."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    print(f"\n{title}\n")
    for row in (header, ["-" * width for width in widths], *rows):
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        print(f"| {' | '.join(cells)} |", flush=True)


def format_number(value: float) -> str:
    """Formats `value` with at least three significant digits and thousands separators."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"


def build_benchmark(name: str, directory: Path, compiler: str, *flags: str) -> Path:
    """Compiles loadtest/native/NAME.cpp into `directory`, and returns the executable."""
    source = Path(__file__).parent / "native" / f"{name}.cpp"
    return compile_cpp(source, directory, compiler, *flags)
