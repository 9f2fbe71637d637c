"""Downloads from a job with `spec.command`: symbolic links, and files in its working directory."""

from pathlib import Path

import pytest

from jobs import make_command_job
from lockstep import Client
from service_fixture import ServiceFixture, get_http_error


def test_symbolic_links_within_the_output_directory_are_downloaded(tmp_path):
    script = (
        'cd "$LOCKSTEP_OUTPUT_DIR"; mkdir -p runs/2; echo weights >runs/2/model; '
        'ln -s runs/2 latest; ln -s "$PWD/latest/model" runs/best; '
        f"ln -s {tmp_path}/state outside; "
        # A pod on Kubernetes uploads a link as a NAME.lockstep-symlink file that holds the target.
        "printf runs/2 >uploaded.lockstep-symlink; printf ../../../.. >parent.lockstep-symlink"
    )
    results = tmp_path / "results"
    with ServiceFixture(tmp_path) as server:
        server.submit(make_command_job(["sh", "-c", script], {"replicas": 1}), "--wait")
        log = server.run_cli("download", "script", "--output", results).stderr
        Client(server.url, server.token).download("script", tmp_path / "copies")
        for name in ("outside/token", "parent/token"):
            assert (
                get_http_error(server.request_text, "GET", f"/v1/jobs/script/files/{name}")[0]
                == 404
            )
    assert (results / "latest").readlink() == Path("runs/2")
    for name in ("latest/model", "runs/best", "uploaded/model"):
        assert (results / name).read_text() == "weights\n"
        assert (tmp_path / "copies" / name).read_text() == "weights\n"
    for name in ("outside", "parent"):
        assert f"Skipped {name}" in log
        assert not (results / name).is_symlink()


@pytest.mark.parametrize("flags", [[], ["--upload"]], ids=str)
def test_files_at_relative_paths_are_downloaded(tmp_path, flags):
    (tmp_path / "train.sh").write_text(
        "mkdir -p out/1; echo weights >out/1/model; ln -s 1 out/latest; echo hidden >.env; "
        "ln -s ../train.sh out/script; "
        'echo relative >notes; echo output >"$LOCKSTEP_OUTPUT_DIR/notes"'
    )
    results = tmp_path / "results"
    with ServiceFixture(tmp_path) as server:
        server.submit(make_command_job(["sh", "train.sh"], {"replicas": 1}), "--wait", *flags)
        log = server.run_cli("download", "script", "--output", results).stderr
        server.run_cli("download", "script", "out/latest/", "--output", tmp_path / "latest")
    assert (tmp_path / "latest/out/latest/model").read_text() == "weights\n"
    assert "Skipped workdir/out/script" in log
    assert (results / "out/latest/model").read_text() == "weights\n"
    assert (results / "notes").read_text() == "output\n"
    assert (results / "workdir/notes").read_text() == "relative\n"
    assert {file.name for file in (results / "workdir").iterdir()} - {"serve.log"} == {
        "out",
        "notes",
    }
