"""`precision: bf16`, which stores activations in bf16 on every device."""

import numpy as np
import pytest

import oracle
from jobs import CLASS_COUNT, make_layers, make_small_job, with_initial_weights
from test_images import SGD, SMOOTH_IMAGE_LAYERS, make_image_job
from test_language_models import make_gpt2_job
from test_parity import SMOOTH_LAYERS
from tests.harness.lockstep_process import run_to_completion
from tests.harness.weights import MAX_RELATIVE_ERROR, compute_relative_error

BF16 = {"training.precision": "bf16"}
JOB_FACTORIES = {
    "mlp": lambda path: make_small_job(path, {"model.layers": SMOOTH_LAYERS, "optimizer": SGD}),
    "conv2d": lambda path: make_image_job(path, SMOOTH_IMAGE_LAYERS["conv2d"]),
    "batchNorm": lambda path: make_image_job(path, SMOOTH_IMAGE_LAYERS["batchNorm"]),
    "gpt2": make_gpt2_job,
    # A head size of 16 selects cuDNN's fused attention on a GPU.
    "gpt2-fused": lambda path: make_gpt2_job(path, {"model.gpt2.width": 48}),
}


@pytest.mark.parametrize("model", JOB_FACTORIES)
def test_bf16_is_about_as_close_to_fp32_as_pytorch_autocast(tmp_path, model):
    job = with_initial_weights(JOB_FACTORIES[model](tmp_path), tmp_path)
    job = job.with_settings({"replicas": 1})
    exact = oracle.train(job)
    autocast = oracle.train(job.with_settings(BF16)).weights
    autocast_error = compute_relative_error(
        autocast, expected=exact.weights, initial=exact.initial_weights
    )
    output = run_to_completion(job.with_settings(BF16), tmp_path)
    assert MAX_RELATIVE_ERROR < exact.compute_relative_error(output) < 3 * autocast_error
    # The saved weights are the fp32 master weights, so their low 16 bits are not all zero.
    assert all((value.view(np.uint32) & 0xFFFF).any() for value in output.read_weights().values())


@pytest.mark.parametrize(
    "settings",
    [{"replicas": 3}, {"sync.strategy": "reduceScatter"}, {"pipelineStages": 2}],
    ids=["allReduce", "reduceScatter", "pipeline"],
)
def test_reproducible_bf16_has_the_same_bits_at_any_worker_count(tmp_path, settings):
    """The multi-worker run also resumes at step 13, which rebuilds its bf16 weights from fp32."""
    layer_list = make_layers(24, "layerNorm", "gelu", 17, "tanh", CLASS_COUNT)
    common = {"training.reproducible": True, "training.microBatchSize": 4, **BF16}
    job = make_small_job(tmp_path, {"model.layers": layer_list, **common})
    expected = run_to_completion(job.with_settings({"replicas": 1}), tmp_path / "single")
    for steps in (13, 30):
        output = run_to_completion(
            job.with_settings({**settings, "training.steps": steps}), tmp_path / "several"
        )
    assert output.model_file.read_bytes() == expected.model_file.read_bytes()


def test_gpt2_in_bf16_is_bitwise_reproducible(tmp_path):
    job = make_gpt2_job(tmp_path, {"replicas": 1, "model.gpt2.width": 192, **BF16})
    first, second = (run_to_completion(job, tmp_path / name) for name in ("first", "second"))
    assert first.model_file.read_bytes() == second.model_file.read_bytes()
