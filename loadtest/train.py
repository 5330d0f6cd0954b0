#!/usr/bin/env python3
"""Gives an instrumented binary ordinary work, for `deploy/build-binary --pgo`.

It is not the benchmark's work: it has other rules, every sample review, the demo webhook's answers, and faults.
"""

import subprocess

from rig import ROOT, free_ports, prepare, rig

RULES = """\
  - {name: nodes, match: {users: ["system:node:*"], resources: [leases, nodes/status]}, timeout: 1s, fallback: allow}
  - {name: system, match: {namespaces: [kube-*]}, timeout: 1s, breaker: {}, fallback: allow}
  - {name: web, match: {paths: /mutate, objectSelector: {matchLabels: {app: web}}}, timeout: 2s, fallback: allow}
  - {name: scale, match: {resources: [deployments/scale], changed: /spec/replicas}, fallback: deny}
  - {name: secrets, match: {resources: secrets, operations: CREATE}, timeout: 2s, fallback: {remember: 1h}}
  - {name: rest, timeout: 2s, breaker: {}, fallback: {action: allow, budget: {allows: 100}}}
"""


def main() -> None:
    binary = prepare("h2load", "curl")
    with rig() as stage:
        webhook, control, port, admin = free_ports(4)
        flags = [f"--listen=127.0.0.1:{webhook}", f"--control=127.0.0.1:{control}", "--cert-file=tls.crt"]
        stage.start(webhook, [binary, "demo", "webhook", *flags, "--key-file=tls.key"])
        config = stage.configure(port, admin, webhook, RULES + "shutdown: {minDelay: 0s}\n")
        proxy = stage.start(port, [binary, "serve", "--config", config])
        for fault, count in (("none", 3000), ("error", 50)):
            switch = ["curl", "-fsS", "--noproxy", "*", "-X", "POST", f"http://127.0.0.1:{control}/?fault={fault}"]
            subprocess.run(switch, check=True, capture_output=True, timeout=10)
            for review in sorted((ROOT / "tests/reviews").iterdir()):
                for path in ("validate", "mutate"):
                    url = f"https://127.0.0.1:{port}/{path}?timeout=10s"
                    command = ["h2load", "--h1", "-c", "10", "-n", str(count), "-d", str(review), url]
                    subprocess.run(command, check=True, capture_output=True, timeout=120)
        # Only a process that exits by itself writes its profile, so the webhook's is left out.
        proxy.terminate()
        proxy.wait(timeout=30)


if __name__ == "__main__":
    main()
