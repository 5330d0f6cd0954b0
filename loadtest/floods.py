#!/usr/bin/env python3
"""Floods a proxy with more connections and bytes than it can hold, in both versions of HTTP, and shows its peak memory.

Exits 1 if that passes 230 MiB, or if a review from another address does not get its verdict meanwhile.
"""

import argparse
import http.client
import json
import resource
import ssl
import subprocess
import sys
from contextlib import closing

from heavy import RULES, start_webhook, update
from rig import Rig, free_ports, prepare, resident, rig, row

MOST_MIB, SECONDS = 230, 25
# Connections, streams on each, and the size of a review.
FLOODS = [
    (1000, 4, 200_000),
    (4000, 4, 200_000),
    (10_000, 4, 200_000),
    (1000, 40, 200_000),
    (1000, 4, 2_000_000),
    (4000, 4, 20_000),
]


def gets_verdict(stage: Rig, port: int) -> bool:
    context = ssl.create_default_context(cafile=stage.folder / "ca.crt")
    other = http.client.HTTPSConnection("127.0.0.1", port, context=context, timeout=10, source_address=("127.0.0.2", 0))
    try:
        with closing(other):
            other.request("POST", "/allow?timeout=10s", update("a"))
            response = json.load(other.getresponse()).get("response", {})
    except (OSError, http.client.HTTPException):
        return False
    return bool(response.get("allowed")) and "auditAnnotations" not in response


def measure(binary: str, version: str, connections: int, streams: int, size: int) -> bool:
    with rig() as stage:
        webhook, (port, admin) = start_webhook(stage), free_ports(2)
        # Under a rule that denies, each review waits for as long as it may.
        rules = RULES.replace("fallback: allow}", "fallback: {action: deny, causes: unavailable}}")
        proxy = stage.start(port, [binary, "serve", "--config", stage.configure(port, admin, webhook, rules)])
        (stage.folder / "driver").mkdir()
        (stage.folder / "driver/body").write_bytes(update("a", 0, size - 12_000))
        flags = "--h1" if version == "HTTP/1.1" else f"-m {streams}"
        command = f"h2load {flags} -c {connections} -D {SECONDS} -d driver/body https://127.0.0.1:{port}/hang"
        flood = subprocess.Popen(
            command.split(), cwd=stage.folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        stage.stack.callback(flood.wait)
        stage.stack.callback(flood.kill)
        verdicts = []
        for _ in range(SECONDS):
            try:
                flood.wait(timeout=1)
                break
            except subprocess.TimeoutExpired:
                verdicts.append(gets_verdict(stage, port))
        peak = resident(proxy.pid, "VmHWM")
    met = peak < MOST_MIB and all(verdicts) and len(verdicts) > 0
    cells = [f"{connections:,}", streams if version == "HTTP/2" else 1, f"{size // 1000:,}", f"{peak:.0f}"]
    row(version, *cells, f"{sum(verdicts)} of {len(verdicts)}", "met" if met else "MISSED")
    return met


def main() -> bool:
    argparse.ArgumentParser(description=__doc__).parse_args()
    binary, most = prepare("haproxy", "h2load"), resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    row("Offered", "Connections", "Streams", "KB", "Peak MiB", "Another caller's verdicts", "", is_head=True)
    floods = [("HTTP/2", *it) for it in FLOODS] + [("HTTP/1.1", *it) for it in FLOODS if it[1] == 4]
    results = [measure(binary, *flood) for flood in floods]
    return all(results)


if __name__ == "__main__":
    sys.exit(not main())
