"""Reviews that are costly to read, the rules that read them, and callers that keep their connections."""

import asyncio
import base64
import json
import resource
import ssl
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import rivals
from rig import ROOT, Rig, compact, free_ports

UID = "00000000-0000-0000-0000-000000000000"
ALLOW = "timeout: 2s, fallback: allow"
# Each rule is for the namespace of its name.
RULES = f"""\
  - {{name: remember, match: {{namespaces: remember}}, timeout: 5s, fallback: {{action: allow, remember: 1h}}}}
  - {{name: changed, match: {{namespaces: changed, changed: /spec/items/*/k}}, timeout: 5s, fallback: deny}}
  - {{name: protect, match: {{namespaces: protect}}, protect: /spec/items/0/k, timeout: 5s, fallback: deny}}
  - {{name: rest, {ALLOW}}}
"""


class Reply(NamedTuple):
    """`allowed`, `denied`, `HTTP 503` or `lost` and, if the proxy decided, its action."""

    summary: str
    seconds: float


def update(namespace: str, maps: int = 0, padding: int = 0) -> bytes:
    """An update that changes the last of a list of small maps."""
    review = json.loads((ROOT / "tests/reviews/deployment-update.json").read_text())
    review["request"] |= {"uid": UID, "namespace": namespace}
    for last, side in enumerate(("object", "oldObject")):
        review["request"][side]["spec"] |= {"items": [{"k": 0}] * maps + [{"k": last}], "pad": "x" * (padding // 2)}
    return compact(review).encode()


def write_answer(stage: Rig, name: str, patch: Sequence[dict[str, Any]] = ()) -> None:
    response: dict[str, object] = {"uid": UID, "allowed": True}
    if patch:
        response |= {"patchType": "JSONPatch", "patch": base64.b64encode(compact(patch).encode()).decode()}
    answer = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
    (stage.folder / f"{name}.json").write_text(compact(answer))


def start_webhook(stage: Rig, more_answers: Sequence[str] = ()) -> int:
    """It has /allow, /patch, which touches the protected field, and /hang."""
    (port,) = free_ports(1)
    write_answer(stage, "allow")
    write_answer(stage, "patch", [{"op": "replace", "path": f"/spec/items/{n}/k", "value": 7} for n in (0, 1)])
    (stage.folder / "pair.pem").write_text("".join((stage.folder / f"tls.{it}").read_text() for it in ("crt", "key")))
    config = rivals.static_webhook(port, ["allow", "patch", *more_answers], 4 << 20)
    (stage.folder / "webhook.conf").write_text(config)
    stage.start(port, ["haproxy", "-db", "-f", "webhook.conf"])
    return port


class Callers:
    """Each call has a new connection, which stays open until `close`."""

    def __init__(self, stage: Rig, port: int) -> None:
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self.port = port
        self.context = ssl.create_default_context(cafile=stage.folder / "ca.crt")
        self.open: list[asyncio.StreamWriter] = []
        # More at once would only wait for this process.
        self.handshakes = asyncio.Semaphore(50)

    async def call(self, path: str, body: bytes, timeout: int = 10) -> Reply:
        start = time.monotonic()
        try:
            async with asyncio.timeout(60):
                async with self.handshakes:
                    reader, writer = await asyncio.open_connection("127.0.0.1", self.port, ssl=self.context)
                self.open.append(writer)
                start = time.monotonic()
                head = f"POST {path}?timeout={timeout}s HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n"
                writer.write(head.encode() + body)
                lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().splitlines()
                length = next(int(line.split()[1]) for line in lines if line.startswith("content-length"))
                response = json.loads(await reader.readexactly(length)).get("response")
        except (OSError, EOFError):
            return Reply("lost", time.monotonic() - start)
        summary = f"HTTP {lines[0].split()[1]}"
        if response:
            action = response.get("auditAnnotations", {}).get("failopen-action")
            summary = ("allowed" if response["allowed"] else "denied") + (f" ({action})" if action else "")
        return Reply(summary, time.monotonic() - start)

    async def many(self, count: int, path: str, body: bytes, timeout: int = 10) -> list[Reply]:
        return await asyncio.gather(*(self.call(path, body, timeout) for _ in range(count)))

    def close(self) -> None:
        while self.open:
            self.open.pop().transport.abort()
