"""GPT-2, compared with Hugging Face `transformers`."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import oracle
from assertions import run_expecting_failure, run_lockstep
from jobs import make_small_job, save_array, with_initial_weights
from test_parity import assert_parity
from tests.harness import REPOSITORY
from tests.harness.job import Job
from tests.harness.lockstep_process import run_to_completion
from tests.harness.torch_job import Samples

transformers = pytest.importorskip("transformers")

FORTUNES = "/usr/share/games/fortunes/cookie"
# Blockwise attention splits a context of 71 tokens into one full and one partial query block.
SIZES = {"layers": 2, "heads": 3, "width": 21, "context": 71, "vocabulary": 37}


def make_gpt2_job(directory, settings=None):
    tokens = np.random.default_rng(0).zipf(1.3, 16 * SIZES["context"] + 9) % SIZES["vocabulary"]
    defaults = {
        "model": {"gpt2": SIZES},
        "data.train": {"tokens": save_array(directory, "tokens", tokens.astype(np.uint16))},
        # Use SGD: the gradient of attention's key bias is only rounding noise, which Adam would
        # amplify.
        "optimizer": {"type": "sgd", "learningRate": 0.1, "momentum": 0.9},
        "training": {"steps": 12, "globalBatchSize": 7, "logEvery": 1, "clipNorm": 1},
    }
    return make_small_job(directory, defaults).with_settings(settings or {})


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_parity(tmp_path, workers):
    assert_parity(make_gpt2_job(tmp_path, {"replicas": workers}), tmp_path)


@pytest.mark.parametrize("reproducible", [False, True])
def test_parity_on_bytes_in_micro_batches_and_buckets(tmp_path, reproducible):
    (tmp_path / "text").write_text("Grüße, 世界! " * 60)
    settings = {
        "model.gpt2.vocabulary": 256,
        "data.train": {"text": str(tmp_path / "text")},
        "training.microBatchSize": 2,
        "training.reproducible": reproducible,
        "sync": {"backend": "gloo", "bucketSizeMb": 0.001},
    }
    assert_parity(make_gpt2_job(tmp_path, settings), tmp_path)


def test_transformers_loads_the_output_and_computes_the_same_loss(tmp_path):
    job = make_gpt2_job(tmp_path)
    job = job.with_settings({"data.validation": job.get("data.train")})
    output = run_to_completion(job, tmp_path)
    model, report = transformers.GPT2LMHeadModel.from_pretrained(
        output.path, output_loading_info=True
    )
    assert not any(report.values())
    samples = Samples.read(job)
    with torch.no_grad():
        logits = model(samples.inputs).logits.flatten(0, 1)
    loss = torch.nn.functional.cross_entropy(logits, samples.labels.flatten())
    validation = output.read_status()["validation"]
    assert validation["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert validation == pytest.approx(oracle.validate(job, output.read_weights()), rel=1e-3)
    assert "language model" in run_lockstep("predict", output.path, tmp_path / "tokens.npy").stderr


def test_weight_initialization_matches_gpt2(tmp_path):
    settings = {"model.gpt2.width": 192, "optimizer.learningRate": 0, "training.steps": 1}
    job = make_gpt2_job(tmp_path, settings)
    weights, expected_weights = (
        run_to_completion(job, tmp_path).read_weights(),
        oracle.train(job).initial_weights,
    )
    for name, tensor in expected_weights.items():
        assert weights[name].mean() == pytest.approx(tensor.mean(), abs=2e-3), name
        # GPT-2 scales down the residual projections, but not every `transformers` release does.
        stddev = 0.01 if name.endswith("c_proj.weight") else tensor.std()
        assert weights[name].std() == pytest.approx(stddev, rel=0.05), name


def test_weights_load_with_or_without_prefix_but_not_with_an_untied_head(tmp_path):
    job = with_initial_weights(make_gpt2_job(tmp_path), tmp_path)
    expected = run_to_completion(job, tmp_path / "prefixed").model_file.read_bytes()
    weights = load_file(job.get("model.weights"))
    unprefixed = {name.removeprefix("transformer."): value for name, value in weights.items()}
    unprefixed |= {
        "h.0.attn.bias": np.ones((1, 1, 4, 4), bool),
        "lm_head.weight": unprefixed["wte.weight"],
    }
    save_file(unprefixed, job.get("model.weights"))
    assert run_to_completion(job, tmp_path / "bare").model_file.read_bytes() == expected

    save_file(
        unprefixed | {"lm_head.weight": 2 * unprefixed["wte.weight"]}, job.get("model.weights")
    )
    assert "the model ties these weights" in run_lockstep("validate", job.save(tmp_path)).stderr


def test_config_of_the_weights_is_honored_or_rejected_by_name(tmp_path):
    job = with_initial_weights(make_gpt2_job(tmp_path, {"training.steps": 1}), tmp_path)
    file = Path(job.get("model.weights")).with_name("config.json")
    config = transformers.GPT2Config(
        n_head=SIZES["heads"], bos_token_id=5, eos_token_id=6
    ).to_dict()
    unsupported = {
        "activation_function": "relu",
        "layer_norm_epsilon": 1e-6,
        "scale_attn_weights": False,
        "scale_attn_by_inverse_layer_idx": True,
        "tie_word_embeddings": False,
    }
    for text, expected_texts in {
        json.dumps(config | unsupported): unsupported,
        json.dumps(config | {"n_head": 7}): ["the weights have 7"],
        json.dumps(config)[:-1]: ["config.json is not valid JSON"],
    }.items():
        file.write_text(text)
        completed = run_lockstep("validate", job.save(tmp_path))
        assert completed.returncode == 2
        assert all(expected in completed.stderr for expected in expected_texts), completed.stderr

    file.write_text(json.dumps(config))
    published = json.loads((run_to_completion(job, tmp_path).path / "config.json").read_text())
    assert (published["bos_token_id"], published["eos_token_id"]) == (5, 6)


def test_distilgpt2_has_the_loss_of_transformers_and_learns(tmp_path, monkeypatch):
    script = REPOSITORY / "scripts/tokenize_text.py"
    try:
        reference = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"the model cannot be fetched: {error}")
    monkeypatch.setattr(sys, "argv", [script, "distilbert/distilgpt2", FORTUNES, str(tmp_path)])
    runpy.run_path(script, run_name="__main__")

    sequence = np.load(tmp_path / "tokens.npy")[:65]
    settings = {
        "replicas": 1,
        "model.gpt2.context": 64,
        "model.weights": str(tmp_path / "model.safetensors"),
        "data": {"train": {"tokens": save_array(tmp_path, "window", sequence)}},
        "optimizer": {"type": "sgd", "learningRate": 0.02},
        "training.steps": 3,
    }
    output = run_to_completion(
        Job.load_example("distilgpt2").with_settings(settings), tmp_path, timeout=300
    )
    first, *_, last = (record.loss for record in output.read_records())
    tokens = torch.from_numpy(sequence.astype(np.int64))[None]
    with torch.no_grad():
        assert first == pytest.approx(reference(tokens, labels=tokens).loss.item(), abs=1e-4)
    assert last < first - 0.1


@pytest.mark.parametrize(
    ("settings", "expected_text"),
    [
        ({"model.gpt2.heads": 2}, "must be a divisor of width=21, got 2"),
        ({"model.gpt2.context": 5000}, "context=5000 requires at least 5001"),
        ({"model.layers": [{"type": "relu"}]}, "set exactly one of layers and gpt2"),
        ({"data.train": {"text": FORTUNES}}, "so it must be 256"),
        ({"data.scale": 2}, "shape, scale and standardize cannot be set"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_job_is_rejected(tmp_path, settings, expected_text):
    completed = run_lockstep("validate", make_gpt2_job(tmp_path, settings).save(tmp_path))
    assert completed.returncode == 2
    assert expected_text in completed.stderr


def test_token_outside_the_vocabulary_is_reported(tmp_path):
    job = make_gpt2_job(tmp_path)
    save_array(tmp_path, "tokens", np.array([37] + [1] * 100))
    assert "holds 37 at position 0" in run_expecting_failure(job, tmp_path, status=1).log
