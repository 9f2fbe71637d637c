"""Network namespaces in which each pod is a separate host, for partitions and rate limits."""

from __future__ import annotations

import contextlib
import ctypes
import os
import shutil
import socket
import subprocess
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from tests.harness.processes import UnavailableError, run_command

Undo = Callable[[], None]

SERVICE_ADDRESS = "10.77.0.1"

_NAMESPACE_FLAGS = {"net": 0x40000000, "uts": 0x04000000}
_UNUSED_MAC_ADDRESS = "02:00:00:00:00:00"

# The namespaces are anonymous, so the kernel deletes each when its last process exits.
_POD_WRAPPER = """#!/bin/sh
set -e
[ "$1" = --inside ] || exec unshare --net "$0" --inside "$@"
shift
ip -batch - <<END
link set lo up
link add eth0 type veth peer name pod$LOCKSTEP_POD netns {bridge_thread}
address add 10.77.$((LOCKSTEP_POD / 250 + 1)).$((LOCKSTEP_POD % 250 + 1))/16 dev eth0
link set eth0 up
END
nsenter --target {bridge_thread} --net ip link set "pod$LOCKSTEP_POD" master eth0 up
exec "$@"
"""


@contextlib.contextmanager
def network_namespace() -> Iterator[None]:
    """Moves this thread and its future children into a network namespace with only loopback."""
    if not shutil.which("ip"):
        raise UnavailableError("network namespaces need iproute2")
    libc = ctypes.CDLL(None, use_errno=True)
    with contextlib.ExitStack() as cleanup:
        for kind, flag in _NAMESPACE_FLAGS.items():
            original_namespace = cleanup.enter_context(
                Path("/proc/thread-self/ns", kind).open("rb")
            )
            if libc.unshare(flag) != 0:
                raise UnavailableError(f"unshare({kind}) failed: {os.strerror(ctypes.get_errno())}")
            cleanup.callback(libc.setns, original_namespace.fileno(), flag)
        socket.sethostname("localhost")
        run_command(["ip", "link", "set", "lo", "up"])
        yield


class PodNetwork:
    """A Linux bridge that connects the `lockstep serve` process to its pods.

    A `sender` or `receiver` of None means that process, which is at SERVICE_ADDRESS.
    """

    def __init__(self, directory: Path) -> None:
        # Without a fixed MAC address, a bridge changes its address as ports are added and removed.
        run_command(["ip", "link", "add", "eth0", "address", "02:00:00:00:00:01", "type", "bridge"])
        run_command(["ip", "address", "add", f"{SERVICE_ADDRESS}/16", "dev", "eth0"])
        run_command(["ip", "link", "set", "eth0", "up"])
        directory.mkdir(parents=True, exist_ok=True)
        self.pod_wrapper = directory / "pod-wrapper"
        self.pod_wrapper.write_text(_POD_WRAPPER.format(bridge_thread=threading.get_native_id()))
        self.pod_wrapper.chmod(0o700)

    def make_rate_limited_wrapper(self, rate: str) -> Path:
        """Returns a pod wrapper that limits egress to the tc `rate`, such as 100mbit."""
        limit = f"tc qdisc add dev eth0 root tbf rate {rate} burst 16kb latency 500ms\n"
        wrapper = self.pod_wrapper.with_name(f"pod-wrapper-{rate}")
        wrapper.write_text(self.pod_wrapper.read_text().replace("nsenter", limit + "nsenter"))
        wrapper.chmod(0o700)
        return wrapper

    def drop_packets(self, sender: psutil.Process | None, receiver: psutil.Process | None) -> Undo:
        """Silently drops all packets from `sender` to `receiver`. Returns an undo function."""
        entry = [_get_address(receiver), "dev", "eth0"]
        _run_ip(
            sender,
            "neighbour",
            "replace",
            *entry,
            "lladdr",
            _UNUSED_MAC_ADDRESS,
            "nud",
            "permanent",
        )
        return lambda: _run_ip(sender, "neighbour", "delete", *entry)

    def isolate(self, process: psutil.Process) -> Undo:
        """Detaches the pod of `process` from the bridge. Returns an undo function."""
        port = f"pod{_get_pod_index(process)}"
        _run_ip(None, "link", "set", port, "nomaster")
        return lambda: _run_ip(None, "link", "set", port, "master", "eth0")


@contextlib.contextmanager
def pod_network(directory: Path) -> Iterator[PodNetwork]:
    with network_namespace():
        yield PodNetwork(directory)


def _get_pod_index(process: psutil.Process) -> int:
    if (index := process.environ().get("LOCKSTEP_POD")) is None:
        raise psutil.NoSuchProcess(process.pid)  # An exiting process has no environment.
    return int(index)


def _get_address(process: psutil.Process | None) -> str:
    if process is None:
        return SERVICE_ADDRESS
    high, low = divmod(_get_pod_index(process), 250)
    return f"10.77.{high + 1}.{low + 1}"


def _run_ip(host: psutil.Process | None, *arguments: str) -> None:
    """Runs `ip` in the network namespace of `host`, and ignores a pod that has exited."""
    if host is not None and not host.is_running():
        return
    nsenter_prefix = [] if host is None else ["nsenter", "--target", str(host.pid), "--net"]
    completed = subprocess.run(
        [*nsenter_prefix, "ip", *arguments], capture_output=True, text=True, check=False
    )
    ignored_errors = ("No such file", "No such process", "Cannot find device", "No such device")
    if completed.returncode != 0 and not any(
        message in completed.stderr for message in ignored_errors
    ):
        raise UnavailableError(f"ip {' '.join(arguments)}: {completed.stderr}")
