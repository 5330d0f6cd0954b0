#!/usr/bin/env python3
"""Measures failopen beside nginx and HAProxy, with TLS in and out.

Each proxy has one core. h2load and a static webhook share another. Rounds are interleaved, and
every figure is the median over them; a ratio is taken within each round. Exits 1 if a target is missed.
"""

import argparse
import base64
import json
import math
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import rivals
from rig import ROOT, Rig, admin_get, free_ports, prepare, rig


class Load(NamedTuple):
    title: str
    body: str
    connections: int
    requests: int
    answer: str = "allow"


PATCH = b'[{"op":"add","path":"/metadata/labels/checked","value":"true"}]'
# What each adds to controller-runtime's allow. A warning takes an answer off failopen's short way.
ANSWERS: dict[str, dict[str, object]] = {
    "allow": {},
    "patch": {"patch": base64.b64encode(PATCH).decode(), "patchType": "JSONPatch"},
    "warning": {"warnings": ["the image has no digest"]},
}


POD = Load("6.7 KB Pod, 32 connections", "pod.json", 32, 9600)
SINGLE = Load("6.7 KB Pod, 1 connection", "pod.json", 1, 1500)
PATCHED = Load("The same, answered with a patch", "pod.json", 32, 9600, "patch")
READ = Load("The same, with its labels read, and a warning", "pod.json", 32, 9600, "warning")
FEW = Load("6.7 KB Pod, 32 connections of 60 reviews", "pod.json", 32, 1920)
CROWD = Load("6.7 KB Pod, 320 connections of 60 reviews", "pod.json", 320, 19200)
MEDIUM = Load("100 KB update, 8 connections", "medium.json", 8, 1200)
LARGE = Load("1 MB update, 8 connections", "large.json", 8, 160)


class Sample(NamedTuple):
    cpu: float
    p50: float
    p99: float


@dataclass
class Proxy:
    name: str
    port: int
    pid: int
    samples: dict[Load, list[Sample]] = field(default_factory=dict)
    memory: list[float] = field(default_factory=list)

    def cpu_microseconds(self) -> float:
        threads = Path(f"/proc/{self.pid}/task").iterdir()
        return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1000

    def note_memory(self, key: str) -> None:
        lines = Path(f"/proc/{self.pid}/status").read_text().splitlines()
        self.memory.append(next(int(line.split()[1]) for line in lines if line.startswith(key)) / 1024)

    def median(self, load: Load) -> Sample:
        return Sample(*(statistics.median(values) for values in zip(*self.samples[load], strict=True)))


def write_bodies(folder: Path) -> None:
    pod = (ROOT / "tests/reviews/pod-create.json").read_text()
    (folder / "pod.json").write_text(pod)
    uid = json.loads(pod)["request"]["uid"]
    for name, size in (("medium", 100_000), ("large", 1_000_000)):
        update = json.loads((ROOT / "tests/reviews/deployment-update.json").read_text())
        update["request"]["uid"] = uid
        for side in ("object", "oldObject"):
            update["request"][side]["metadata"]["annotations"] = {
                f"k{n:05}": "v" * 88 for n in range((size - 10_000) // 200)
            }
        (folder / f"{name}.json").write_text(json.dumps(update, separators=(",", ":")))
    for name, fields in ANSWERS.items():
        response = {"uid": uid, "allowed": True, "status": {"metadata": {}, "code": 200}, **fields}
        answer = {"kind": "AdmissionReview", "apiVersion": "admission.k8s.io/v1", "response": response}
        (folder / f"{name}.json").write_text(json.dumps(answer, separators=(",", ":")) + "\n")
    (folder / "pair.pem").write_text((folder / "tls.crt").read_text() + (folder / "tls.key").read_text())


def rules(missing: int) -> str:
    """Rules that miss on various keys, and then one that matches."""
    misses = [
        "namespaces: [team-{0}, 'team-{0}-*']",
        "operations: [CREATE, UPDATE], resources: [widget{0}s]",
        "namespaces: [shop], users: ['system:serviceaccount:ns-{0}:*']",
        "paths: [/validate-{0}]",
    ]
    matchers = [misses[n % len(misses)].format(n) for n in range(missing - 1)]
    matchers += ["paths: [/warning], objectSelector: {matchLabels: {tier: none}}", "namespaces: [shop]"]
    rest = "timeout: 5s, breaker: {}, fallback: {action: allow, budget: {allows: 100}}"
    return "".join(f"  - {{name: r{n}, match: {{{matcher}}}, {rest}}}\n" for n, matcher in enumerate(matchers))


def start_all(stage: Rig, binary: str, cores: list[str]) -> tuple[list[Proxy], list[int]]:
    """The proxies, and the admin ports of those that are failopen."""
    webhook, *ports = free_ports(8)
    admins = ports[5:]

    def start(name: str, port: int, command: list[str], config: str = "", core: str = cores[0]) -> Proxy:
        (stage.folder / f"{port}.conf").write_text(config)
        arguments = [word.replace("CONFIG", str(stage.folder / f"{port}.conf")) for word in command]
        return Proxy(name, port, stage.start(port, ["taskset", "-c", core, *arguments]).pid)

    nginx, haproxy = ["nginx", "-e", "stderr", "-p", ".", "-c", "CONFIG"], ["haproxy", "-db", "-f", "CONFIG"]
    start("webhook", webhook, haproxy, rivals.static_webhook(webhook, ANSWERS), cores[1])
    serve = [binary, "serve", "--config"]
    return [
        start("failopen", ports[0], [*serve, stage.configure(ports[0], admins[0], webhook, rules(20))]),
        start("failopen, 200 rules", ports[1], [*serve, stage.configure(ports[1], admins[1], webhook, rules(200))]),
        start("nginx, buffering", ports[2], nginx, rivals.nginx(ports[2], webhook, "on")),
        start("nginx, streaming", ports[3], nginx, rivals.nginx(ports[3], webhook, "off")),
        start("HAProxy", ports[4], haproxy, rivals.haproxy_proxy(ports[4], webhook)),
    ], admins


def drive(stage: Rig, core: str, proxy: Proxy, load: Load) -> Sample:
    # Not beside the configuration, whose folder failopen watches.
    log = stage.folder / "driver/requests.tsv"
    log.parent.mkdir(exist_ok=True)
    log.unlink(missing_ok=True)
    command = f"taskset -c {core} h2load --h1 -c {load.connections} -n {load.requests} -d {load.body} --log-file {log}"
    url = f"https://127.0.0.1:{proxy.port}/{load.answer}?timeout=10s"
    before = proxy.cpu_microseconds()
    arguments = [*command.split(), "--groups", rivals.GROUP, "-H", "content-type: application/json", url]
    subprocess.run(arguments, cwd=stage.folder, check=True, capture_output=True, timeout=30)
    cpu = (proxy.cpu_microseconds() - before) / load.requests
    rows = [line.split("\t") for line in log.read_text().splitlines()]
    times = sorted(int(row[2]) for row in rows if row[1] == "200")
    if len(times) != load.requests:
        raise SystemExit(f"{proxy.name} answered {len(times)} of {load.requests} under {load.title}")
    return Sample(cpu, times[len(times) // 2], times[len(times) * 99 // 100])


def assert_all_reviewed(admin: int, rule: int, expected: int) -> None:
    """Each request must have met the last rule and been judged, or the run measured something cheaper."""
    if f'failopen_reviews_total{{outcome="allowed",rule="r{rule}"}} {expected}\n' not in admin_get(admin, "/metrics"):
        raise SystemExit("failopen did not pass the webhook's verdict on every review")


def report(proxies: list[Proxy]) -> bool:
    def row(*cells: str) -> None:
        print("|", " | ".join(cells), "|")

    row("CPU µs per review (p50 / p99 ms)", *(proxy.name for proxy in proxies))
    print("|---" * (len(proxies) + 1) + "|")
    for load in proxies[0].samples:
        medians = [proxy.median(load) for proxy in proxies]
        row(load.title, *(f"{m.cpu:.1f} ({m.p50 / 1000:.2f} / {m.p99 / 1000:.2f})" for m in medians))
    row(
        "MiB: idle (resident, anonymous), Pod load, peak, after",
        *(", ".join(f"{mib:.1f}" for mib in proxy.memory) for proxy in proxies),
    )

    ours, many, *others = proxies

    def ratios(above: list[Sample], below: list[Sample], figure: str = "cpu") -> list[float]:
        return [getattr(a, figure) / getattr(b, figure) for a, b in zip(above, below, strict=True)]

    def over_nginx(load: Load, figure: str = "cpu") -> list[float]:
        both = (ratios(ours.samples[load], nginx.samples[load], figure) for nginx in others[:2])
        return max(both, key=statistics.median)

    def growth(proxy: Proxy, large: Load, small: Load) -> list[float]:
        return ratios(proxy.samples[large], proxy.samples[small])

    targets = [
        ("CPU per Pod review ÷ the better nginx's", over_nginx(POD), 1.0),
        ("The same, answered with a patch", over_nginx(PATCHED), math.inf),
        ("The same, with its labels read, and a warning", over_nginx(READ), math.inf),
        ("CPU at 1 MB ÷ the better nginx's", over_nginx(LARGE), 1.1),
        ("p50 on one connection ÷ the better nginx's", over_nginx(SINGLE, "p50"), 1.1),
        ("CPU with 200 rules ÷ with 20", ratios(many.samples[POD], ours.samples[POD]), 1.2),
        ("CPU per review at 320 connections ÷ at 32", growth(ours, CROWD, FEW), 1.5),
        (
            "The same, for the better nginx",
            min((growth(n, CROWD, FEW) for n in others[:2]), key=statistics.median),
            math.inf,
        ),
        ("CPU at 1 MB ÷ at 100 KB", growth(ours, LARGE, MEDIUM), 10.0),
        ("MiB resident when idle", [ours.memory[0]], math.inf),
        ("MiB of that which are anonymous", [ours.memory[1]], math.inf),
        ("MiB resident under the Pod load", [ours.memory[2]], 20.0),
        ("MiB resident after the large reviews", [ours.memory[4]], 16.0),
    ]
    print("\n| | Median | Middle half of the rounds | At most | |\n|---|---|---|---|---|")
    for title, values, limit in targets:
        median = statistics.median(values)
        spread = "{0:.2f} to {2:.2f}".format(*statistics.quantiles(values)) if len(values) > 1 else ""
        verdict = ("", "") if limit == math.inf else (f"{limit:g}", "met" if median <= limit else "MISSED")
        row(title, f"{median:.2f}", spread, *verdict)
    return all(statistics.median(values) <= limit for _, values, limit in targets)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    cores = [str(core) for core in sorted(os.sched_getaffinity(0))]
    if len(cores) < 2:
        raise SystemExit("the benchmark needs two cores")
    binary = prepare("nginx", "haproxy", "h2load")
    with rig() as stage:
        write_bodies(stage.folder)
        proxies, admins = start_all(stage, binary, cores)

        def measure(loads: list[Load], times: int = rounds) -> None:
            for _ in range(times):
                for load in loads:
                    for proxy in proxies:
                        proxy.samples.setdefault(load, []).append(drive(stage, cores[1], proxy, load))

        def note_memory(key: str) -> None:
            for proxy in proxies:
                proxy.note_memory(key)

        time.sleep(1)
        note_memory("VmRSS")
        note_memory("RssAnon")
        # The closest of the targets needs the most rounds.
        measure([POD], 5 * rounds)
        measure([PATCHED, READ, SINGLE])
        note_memory("VmHWM")
        measure([MEDIUM, LARGE])
        note_memory("VmHWM")
        time.sleep(3)
        note_memory("VmRSS")
        measure([FEW, CROWD])
        sent = sum(load.requests * len(samples) for load, samples in proxies[0].samples.items())
        for admin, rule in zip(admins, (20, 200), strict=True):
            assert_all_reviewed(admin, rule, sent)
        return report(proxies)


if __name__ == "__main__":
    sys.exit(not main())
