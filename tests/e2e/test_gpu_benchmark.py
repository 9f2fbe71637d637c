"""`python -m loadtest gpu` and its baselines, on the CPU."""

import os
import re
import sys

import pytest
import torch

from assertions import write_shell_script
from loadtest import nvidia_smi
from loadtest.baselines.tuned_gpt2 import TunedGpt2
from tests.harness import REPOSITORY
from tests.harness.processes import ProcessTree

transformers = pytest.importorskip("transformers")

SIZES = {"layers": 2, "heads": 3, "width": 24, "context": 19, "vocabulary": 37}


@pytest.mark.parametrize(("uses_bf16", "tolerance"), [(False, 1e-5), (True, 2e-2)])
def test_tuned_gpt2_has_the_loss_and_gradient_of_transformers(uses_bf16, tolerance):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        n_layer=SIZES["layers"],
        n_head=SIZES["heads"],
        n_embd=SIZES["width"],
        n_positions=SIZES["context"],
        vocab_size=SIZES["vocabulary"],
    )
    reference = transformers.GPT2LMHeadModel(config).eval()
    # The initial weights give almost uniform logits, and zero biases, which would hide mistakes.
    with torch.no_grad():
        for parameter in reference.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    model = TunedGpt2(SIZES, uses_bf16)
    model.load_transformers_state(reference.state_dict())
    tokens = torch.randint(SIZES["vocabulary"], (5, SIZES["context"] + 1))
    inputs, labels = tokens[:, :-1], tokens[:, 1:]

    logits = reference(inputs).logits
    expected_loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
    loss = model(inputs, labels)
    assert loss.item() == pytest.approx(expected_loss.item(), rel=tolerance)

    (expected_loss + loss).backward()
    gradient, padding_gradient = model.token_embedding.weight.grad.split([37, 128 - 37])
    expected_gradient = reference.transformer.wte.weight.grad
    assert (gradient - expected_gradient).norm() < 2 * tolerance * expected_gradient.norm()
    assert not padding_gradient.any()


def start_benchmark(directory, *flags):
    command = [sys.executable, "-m", "loadtest", "gpu", REPOSITORY / "loadtest/gpt2-124m.yaml"]
    settings = {
        "device": "cpu",
        "model.gpt2": SIZES,
        "data.train.tokens": directory / "missing.npy",
        "training.precision": "fp32",
    }
    command += [f"--set={path}={value}" for path, value in settings.items()]
    command += ["--rounds=2", "--seconds=0.1", *flags]
    return ProcessTree(command, directory / "benchmark.log")


def find_row(log, label):
    (row,) = re.findall(rf"^\| {label} .*", log, re.MULTILINE)
    return row


def test_table_compares_lockstep_with_a_baseline(tmp_path):
    with start_benchmark(tmp_path, "--baselines=transformers") as benchmark:
        benchmark.wait_for_success(timeout=200)
    assert "Tokens/s" in benchmark.log
    assert " to " in find_row(benchmark.log, "Lockstep")
    assert "x as fast" in find_row(benchmark.log, "transformers, eager")


def test_compile_timeout_fails_only_its_row_and_timing_waits_for_the_start_file(tmp_path):
    flags = ["--baselines=tuned", "--compile-timeout=0", f"--start-after={tmp_path / 'start'}"]
    with start_benchmark(tmp_path, *flags) as benchmark:
        benchmark.wait_for(lambda: len(benchmark.get_processes()) > 1, "the baseline to start")
        assert "FAILED" not in benchmark.log
        (tmp_path / "start").touch()
        benchmark.wait_for_success()
    assert "FAILED to compile within" in find_row(benchmark.log, "Tuned PyTorch")
    assert "FAILED" not in find_row(benchmark.log, "Lockstep")


def test_released_memory_is_read_once_the_usage_is_stable(tmp_path, monkeypatch):
    readings = tmp_path / "readings"
    readings.write_text("900\n900\n900\n500\n200\n200\n")
    write_shell_script(tmp_path / "nvidia-smi", f'head -1 "{readings}"; sed -i 1d "{readings}"')
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert nvidia_smi.measure_released_bytes(nvidia_smi.get_used_bytes()) == 700 << 20
    assert nvidia_smi.get_used_bytes() is None
