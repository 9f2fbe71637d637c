"""Command jobs in an image without Lockstep, and MPI jobs in Lockstep's image."""

import json
import sys

from cluster_jobs import make_quick_job
from jobs import make_command_job

BARE_IMAGE = "localhost/bare:test"

# Rank 1 fails once. The files that rank 0 then writes must survive the deletion of all pods.
RESTARTING_SCRIPT = """
cd "$LOCKSTEP_OUTPUT_DIR"
command -v lockstep && exit 9
echo "rank $RANK of $WORLD_SIZE has master $MASTER_ADDR"
[ -e kept/first ] && [ ! -e dropped ] && [ "$TORCHELASTIC_RESTART_COUNT" != 1 ] &&
  { touch "end-$RANK"; exit; }
[ "$RANK$TORCHELASTIC_RESTART_COUNT" = 10 ] && exit 3
[ "$RANK$TORCHELASTIC_RESTART_COUNT" = 01 ] && mkdir kept && echo 42 >kept/first && touch dropped &&
  sleep 3 && rm dropped && touch ready
exec sleep 600
"""


def test_a_command_restarts_in_its_pods_and_keeps_its_files(namespace):
    job = make_command_job(["sh", "-c", RESTARTING_SCRIPT], {"image": BARE_IMAGE})
    namespace.apply(job)

    def has_written(_):
        return b'"ready"' in namespace.request("GET", "/v1/jobs/script/files")

    namespace.wait_for("script", lambda status: status["restarts"] == 1 and has_written(status))
    assert {pod["metadata"]["name"][-2:] for pod in namespace.get_pods("script")} == {"-0", "-1"}
    namespace.patch("script", suspend=True)
    namespace.wait_for("script", lambda status: status["phase"] == "Suspended")
    namespace.patch("script", suspend=False)
    assert namespace.wait_until_finished("script")["phase"] == "Succeeded"
    results = namespace.download("script").path
    assert (results / "kept/first").read_text() == "42\n"
    assert (results / "end-1").exists()
    assert "[rank 1] rank 1 of 2 has master 10." in namespace.run_cli("logs", "script")


def test_replacement_rank_0_gets_the_saved_files(namespace):
    script = """
    cd "$LOCKSTEP_OUTPUT_DIR"
    [ "$TORCHELASTIC_RESTART_COUNT" = 0 ] || exec cp .saved "seen-$RANK"
    [ "$RANK" = 0 ] && echo 42 >.saved
    exec sleep 600
    """
    namespace.apply(make_command_job(["sh", "-c", script], {"image": BARE_IMAGE}))
    namespace.wait_for(
        "script", lambda _: b'".saved"' in namespace.request("GET", "/v1/jobs/script/files")
    )
    namespace.kubectl(
        "delete", "pod", min(pod["metadata"]["name"] for pod in namespace.get_pods("script"))
    )
    assert namespace.wait_until_finished("script")["phase"] == "Succeeded"
    results = namespace.download("script").path
    assert [(results / f"seen-{rank}").read_text() for rank in "01"] == ["42\n", "42\n"]


def test_uploaded_ddp_script_runs_in_an_image_without_lockstep(namespace, tmp_path):
    # Mount Python from the node, because importing an image with PyTorch would take minutes.
    directory = namespace.make_pvc("python", "ReadOnlyMany")
    directory.rmdir()
    directory.symlink_to(sys.prefix)
    (tmp_path / "train.py").write_text(
        "import os, torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))\n"
        "model(torch.tensor([1.0 + 2 * dist.get_rank()])).backward()\n"
        "with open(os.environ['LOCKSTEP_OUTPUT_DIR'] + f'/{dist.get_rank()}', 'w') as file:\n"
        "    print(model.module.weight.grad.item(), file=file)\n"
        "dist.destroy_process_group()\n"
    )
    template = {
        "containers": [{"volumeMounts": [{"name": "python", "mountPath": "/python"}]}],
        "volumes": [{"name": "python", "persistentVolumeClaim": {"claimName": "python"}}],
    }
    settings = {"image": BARE_IMAGE, "template.spec": template, "backoffLimit": 0}
    job = make_command_job(["/python/bin/python", "train.py"], settings)
    namespace.run_cli("submit", job.save(tmp_path), "--upload", "--wait")
    results = namespace.download("script").path
    assert [(results / rank).read_text() for rank in "01"] == ["2.0\n", "2.0\n"]


def test_mpi_job_uses_one_pod_and_the_crd_accepts_nested_residuals(namespace):
    branch = {"type": "residual", "layers": [{"type": "residual", "layers": [{"type": "tanh"}]}]}
    layers = [{"type": "flatten"}, {"type": "linear", "units": 10}, branch]
    namespace.apply(
        make_quick_job(settings={"replicas": 3, "sync.preset": "cpuMpi", "model.layers": layers})
    )
    status = namespace.wait_until_finished("quick")
    assert status["phase"] == "Succeeded", json.dumps(status)
    assert [worker["pod"] for worker in status["workers"]] == [0, 0, 0]
