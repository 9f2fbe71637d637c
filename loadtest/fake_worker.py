"""Minimal clients of the REST API and the coordinator protocol. One process runs thousands."""

from __future__ import annotations

import asyncio
import json
import re
import time
import uuid
from dataclasses import dataclass
from urllib.parse import urlsplit

from tests.harness.job import Json
from tests.harness.processes import HarnessError

_CONTENT_LENGTH = re.compile(rb"Content-Length: (\d+)")
_MIN_HEARTBEAT_INTERVAL_SECONDS = 0.1


@dataclass
class Connection:
    """A keep-alive HTTP/1.1 connection. An HTTP library would take CPU time from the server."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    base_path: str
    token: str

    @staticmethod
    async def open(url: str, token: str, client_index: int = 0) -> Connection:
        """Connects from a loopback address of its own, so each client has its own rate limit."""
        parts = urlsplit(url)
        source = (f"127.1.{client_index // 250}.{client_index % 250 + 1}", 0)
        streams = await asyncio.open_connection(
            parts.hostname, parts.port, local_addr=source, limit=1 << 20
        )
        return Connection(*streams, parts.path, token)

    async def send(self, method: str, route: str, body: Json | None = None) -> tuple[int, bytes]:
        text = "" if body is None else json.dumps(body)
        self.writer.write(
            f"{method} {self.base_path}{route} HTTP/1.1\r\nAuthorization: Bearer {self.token}\r\n"
            f"Content-Length: {len(text)}\r\n\r\n{text}".encode()
        )
        head = await self.reader.readuntil(b"\r\n\r\n")
        length = _CONTENT_LENGTH.search(head)
        return int(head.split()[1]), await self.reader.readexactly(int(length[1]) if length else 0)

    async def call(self, method: str, route: str, body: Json | None = None) -> bytes:
        status, response = await self.send(method, route, body)
        if status >= 300:
            raise HarnessError(f"{method} {route} returned {status}: {response!r}")
        return response

    def close(self) -> None:
        self.writer.close()


class FakeWorker:
    """Sends a worker's heartbeat and join requests, without training, as if on its own host.

    A generation is one membership of the process group. The worker rejoins when its generation
    ends.
    """

    def __init__(self, pod: int, url: str, secret: str) -> None:
        self.generation = 0
        self.joined_at = 0.0
        self.max_heartbeat_seconds = 0.0
        self.join_requested = asyncio.Event()
        self._connection_arguments = (url, secret, pod)
        self._worker_id = {"pod": pod, "index": 0}
        self._is_member = False
        self._report = {
            "worker": self._worker_id,
            "process": {"host": f"node-{pod}", "pid": 1, "metricsUrl": "http://10.0.0.1:9090/"},
            "epoch": {"steps": 938, "samples": 60000},
            "finished": {"step": 0, "time": 0.0, "loss": 0.0, "workers": 0, "generation": 0},
            "records": [],
            "counters": {"operations": 0, "bytesSent": 0, "phaseSeconds": [0.1, 0.2, 0.3, 0.4]},
        }

    async def run(self) -> None:
        await asyncio.gather(self._send_heartbeats(), self._join_generations())

    async def _send_heartbeats(self) -> None:
        connection = await Connection.open(*self._connection_arguments)
        while True:
            generation, started_at = self.generation * self._is_member, time.monotonic()
            heartbeat = {"generation": generation, "leaving": False, "report": self._report}
            response = json.loads(await connection.call("POST", "/heartbeat", heartbeat))
            self.max_heartbeat_seconds = max(
                self.max_heartbeat_seconds, time.monotonic() - started_at
            )
            if self._is_member and generation == self.generation:
                self._is_member = response["directive"] == "continue"
                if not self._is_member:
                    self.join_requested.set()
            await asyncio.sleep(max(response["secondsToNext"], _MIN_HEARTBEAT_INTERVAL_SECONDS))

    async def _join_generations(self) -> None:
        connection = await Connection.open(*self._connection_arguments)
        host = f"{uuid.uuid4()}/net:[4026531840]"
        sequence_number = 0
        while await self.join_requested.wait():
            sequence_number += 1
            member_info = {
                "worker": self._worker_id,
                "serial": sequence_number,
                "lastGeneration": self.generation,
                "hostIdentity": host,
                "label": {"step": 0, "generation": 1}
                if self.generation
                else {"step": -1, "generation": 0},
            }
            response = await connection.call(
                "POST", "/join", {"candidate": member_info, "report": self._report}
            )
            # Search the bytes instead of parsing the JSON member list: unlike real workers, all
            # fake workers share one CPU core.
            if response.rfind(b'"kind":"train"') >= 0:
                self.generation = int(
                    response[response.rfind(b'"number":') + 9 :].partition(b",")[0]
                )
                self.joined_at = time.monotonic()
                self._is_member = True
                self.join_requested.clear()
