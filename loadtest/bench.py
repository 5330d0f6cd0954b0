#!/usr/bin/env python3
"""Measures failopen beside nginx and HAProxy, with TLS in and out.

Each proxy has one core. h2load and a static webhook share another. Rounds are interleaved, and
every figure is the median over them; a ratio is taken within each round. Exits 1 if a target is missed.
"""

import argparse
import base64
import http.client
import json
import math
import os
import random
import ssl
import statistics
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import rivals
from rig import ROOT, Rig, admin_get, compact, cpu_seconds, free_ports, prepare, resident, rig, row


class Load(NamedTuple):
    title: str
    body: str
    connections: int
    requests: int


PATCH = b'[{"op":"add","path":"/metadata/labels/checked","value":"true"}]'
# What an answer adds to a plain allow.
EXTRAS: dict[str, dict[str, object]] = {
    "plain": {},
    "warning": {"warnings": ["the image has no digest"]},
    "patch": {"patch": base64.b64encode(PATCH).decode(), "patchType": "JSONPatch"},
}
WRITERS = ["Go", "Python", "OPA"]
ANSWERS = [f"{writer}-{extra}" for writer in WRITERS for extra in EXTRAS]

POD = Load("6.7 KB Pod, 32 connections", "pod.json", 32, 4800)
# Nothing is tuned on these two, so they show whether the Pod's figure holds for other reviews.
DEPLOYMENT = Load("A Deployment's update, 32 connections", "deployment-update.json", 32, 4800)
SMALL = Load("A small custom resource, 32 connections", "custom-resource-create.json", 32, 4800)
LARGE = Load("1 MB update, 8 connections", "large.json", 8, 96)
DENSE = Load("1 MB update of small fields, 8 connections", "dense.json", 8, 96)
MEDIUM = Load("100 KB update, 8 connections", "medium.json", 8, 800)
SINGLE = Load("6.7 KB Pod, 1 connection", "pod.json", 1, 1500)
FEW = Load("6.7 KB Pod, 32 connections of 60 reviews", "pod.json", 32, 1920)
CROWD = Load("6.7 KB Pod, 320 connections of 60 reviews", "pod.json", 320, 19200)


class Sample(NamedTuple):
    cpu: float
    p50: float
    p99: float
    answer: str


@dataclass
class Proxy:
    name: str
    port: int
    pid: int
    samples: dict[Load, list[Sample]] = field(default_factory=dict)
    memory: list[float] = field(default_factory=list)

    def note_memory(self, key: str) -> None:
        self.memory.append(resident(self.pid, key))

    def median(self, load: Load) -> Sample:
        cpu, p50, p99 = (statistics.median(column) for column in zip(*(s[:3] for s in self.samples[load]), strict=True))
        return Sample(cpu, p50, p99, "")


def write_bodies(folder: Path) -> None:
    pod = (ROOT / "tests/reviews/pod-create.json").read_text()
    (folder / "pod.json").write_text(pod)
    request = json.loads(pod)["request"]
    for load in (DEPLOYMENT, SMALL):
        review = json.loads((ROOT / "tests/reviews" / load.body).read_text())
        review["request"]["uid"] = request["uid"]
        (folder / load.body).write_text(compact(review))

    def write_update(name: str, parent: str, key: str, value: object) -> None:
        update = json.loads((ROOT / "tests/reviews/deployment-update.json").read_text())
        update["request"]["uid"] = request["uid"]
        for side in ("object", "oldObject"):
            update["request"][side][parent][key] = value
        (folder / f"{name}.json").write_text(compact(update))

    for name, size in (("medium", 100_000), ("large", 1_000_000)):
        write_update(name, "metadata", "annotations", {f"k{n:05}": "v" * 88 for n in range((size - 10_000) // 200)})
    write_update("dense", "spec", "pods", [request["object"]] * (495_000 // len(compact(request["object"]))))
    for name in ANSWERS:
        (folder / f"{name}.json").write_text(answer(request["uid"], *name.split("-")))
    (folder / "pair.pem").write_text((folder / "tls.crt").read_text() + (folder / "tls.key").read_text())


def answer(uid: str, writer: str, extra: str) -> str:
    """An allow as controller-runtime, Python's json module or OPA writes it."""
    kind, version = {"kind": "AdmissionReview"}, {"apiVersion": "admission.k8s.io/v1"}
    response = {"uid": uid, "allowed": True, **EXTRAS[extra]}
    if writer == "Python":
        return json.dumps({**version, **kind, "response": response})
    if writer == "OPA":
        return compact({**version, **kind, "response": dict(sorted(response.items()))}) + "\n"
    status = {"uid": uid, "allowed": True, "status": {"metadata": {}, "code": 200}}
    return compact({**kind, **version, "response": status | response}) + "\n"


def rules(missing: int, last: str = "paths: [/other]") -> str:
    """Rules that miss on various keys, the `last` among them, and then one that matches."""
    misses = [
        "namespaces: [team-{0}, 'team-{0}-*']",
        "operations: [CREATE, UPDATE], resources: [widget{0}s]",
        "namespaces: [shop], users: ['system:serviceaccount:ns-{0}:*']",
        "paths: [/validate-{0}]",
    ]
    matchers = [misses[n % len(misses)].format(n) for n in range(missing - 1)]
    matchers += [last, "namespaces: [shop]"]
    rest = "timeout: 5s, breaker: {}, fallback: {action: allow, budget: {allows: 100}}"
    return "".join(f"  - {{name: r{n}, match: {{{matcher}}}, {rest}}}\n" for n, matcher in enumerate(matchers))


def start_all(stage: Rig, binary: str, cores: list[str]) -> tuple[list[Proxy], list[int]]:
    """The proxies, and the admin ports of those that are failopen."""
    webhook, *ports = free_ports(10)
    admins = ports[6:]

    def start(name: str, port: int, command: list[str], config: str = "", core: str = cores[0]) -> Proxy:
        (stage.folder / f"{port}.conf").write_text(config)
        arguments = [word.replace("CONFIG", str(stage.folder / f"{port}.conf")) for word in command]
        return Proxy(name, port, stage.start(port, ["taskset", "-c", core, *arguments]).pid)

    nginx, haproxy = ["nginx", "-e", "stderr", "-p", ".", "-c", "CONFIG"], ["haproxy", "-db", "-f", "CONFIG"]
    start("webhook", webhook, haproxy, rivals.static_webhook(webhook, ANSWERS), cores[1])
    variants = {
        "failopen": rules(20),
        "failopen, objectSelector": rules(20, "objectSelector: {matchLabels: {tier: none}}"),
        "failopen, 200 rules": rules(200),
    }
    ours = [
        start(name, port, [binary, "serve", "--config", stage.configure(port, admin, webhook, text)])
        for (name, text), port, admin in zip(variants.items(), ports[:3], admins, strict=True)
    ]
    return [
        *ours,
        start("nginx, buffering", ports[3], nginx, rivals.nginx(ports[3], webhook, "on")),
        start("nginx, streaming", ports[4], nginx, rivals.nginx(ports[4], webhook, "off")),
        start("HAProxy, json_query", ports[5], haproxy, rivals.haproxy_fallback(ports[5], webhook)),
    ], admins


def drive(stage: Rig, core: str, proxy: Proxy, load: Load, answer: str) -> Sample:
    # Not beside the configuration, whose folder failopen watches.
    log = stage.folder / "driver/requests.tsv"
    log.parent.mkdir(exist_ok=True)
    log.unlink(missing_ok=True)
    command = f"taskset -c {core} h2load --h1 -c {load.connections} -n {load.requests} -d {load.body} --log-file {log}"
    url = f"https://127.0.0.1:{proxy.port}/{answer}?timeout=10s"
    before = cpu_seconds(proxy.pid)
    arguments = [*command.split(), "--groups", rivals.GROUP, "-H", "content-type: application/json", url]
    subprocess.run(arguments, cwd=stage.folder, check=True, capture_output=True, timeout=30)
    cpu = 1e6 * (cpu_seconds(proxy.pid) - before) / load.requests
    rows = [line.split("\t") for line in log.read_text().splitlines()]
    times = sorted(int(row[2]) for row in rows if row[1] == "200")
    if len(times) != load.requests:
        raise SystemExit(f"{proxy.name} answered {len(times)} of {load.requests} under {load.title}")
    return Sample(cpu, times[len(times) // 2], times[len(times) * 99 // 100], answer)


def assert_all_reviewed(admin: int, rule: int, expected: int) -> None:
    """Each request must have met the last rule and been judged, or the run measured something cheaper."""
    if f'failopen_reviews_total{{outcome="allowed",rule="r{rule}"}} {expected}\n' not in admin_get(admin, "/metrics"):
        raise SystemExit("failopen did not pass the webhook's verdict on every review")


def assert_falls_back(stage: Rig, proxy: Proxy) -> None:
    """The webhook has no such path. A peer that did not answer for it would be doing less than failopen."""
    review = (stage.folder / "pod.json").read_text()
    context = ssl.create_default_context(cafile=stage.folder / "ca.crt")
    with closing(http.client.HTTPSConnection("127.0.0.1", proxy.port, context=context, timeout=10)) as connection:
        connection.request("POST", "/absent", review)
        reply = connection.getresponse()
        expected = {"uid": json.loads(review)["request"]["uid"], "allowed": True}
        if reply.status != 200 or json.load(reply)["response"] != expected:
            raise SystemExit(f"{proxy.name} does not fall back")


def ratios(above: Proxy, below: Proxy, load: Load, figure: str = "cpu", only: str = "") -> list[float]:
    """One for each round whose answer has `only` in its name."""
    pairs = zip(above.samples[load], below.samples[load], strict=True)
    return [getattr(a, figure) / getattr(b, figure) for a, b in pairs if only in a.answer]


def report(proxies: list[Proxy]) -> bool:
    row("CPU µs per review (p50 / p99 ms)", *(proxy.name for proxy in proxies), is_head=True)
    for load in proxies[0].samples:
        medians = [proxy.median(load) for proxy in proxies]
        row(load.title, *(f"{m.cpu:.1f} ({m.p50 / 1000:.2f} / {m.p99 / 1000:.2f})" for m in medians))
    row(
        "Memory, MiB: idle, its anonymous part, Pod load, peak, after",
        *(", ".join(f"{mib:.1f}" for mib in proxy.memory) for proxy in proxies),
    )

    ours, selecting, many, *nginxes, peer = proxies

    def over_nginx(proxy: Proxy, load: Load, figure: str = "cpu", only: str = "") -> list[float]:
        return max((ratios(proxy, nginx, load, figure, only) for nginx in nginxes), key=statistics.median)

    def growth(proxy: Proxy, large: Load, small: Load) -> list[float]:
        return [a.cpu / b.cpu for a, b in zip(proxy.samples[large], proxy.samples[small], strict=False)]

    met = True
    row("CPU ÷ the better nginx's, by answer", "All", *WRITERS, *EXTRAS, "At most", "", is_head=True)
    for load in (POD, DEPLOYMENT, SMALL, LARGE, DENSE):
        with_labels = 1.3 if load in (LARGE, DENSE) else 1.1
        for proxy, rule, limit in ((ours, "envelope rules", 1.1), (selecting, "an `objectSelector`", with_labels)):
            figures = [statistics.median(over_nginx(proxy, load, only=only)) for only in ("", *WRITERS, *EXTRAS)]
            cells = [*(f"{it:.2f}" for it in figures), f"{limit:g}", "met" if max(figures) <= limit else "MISSED"]
            row(f"{load.title.split(',')[0]}, {rule}", *cells)
            met &= max(figures) <= limit

    nginx_growth = min((growth(nginx, CROWD, FEW) for nginx in nginxes), key=statistics.median)
    targets = [
        ("CPU per Pod review ÷ HAProxy's", ratios(ours, peer, POD), 1.0),
        ("CPU per Deployment review ÷ HAProxy's", ratios(ours, peer, DEPLOYMENT), 1.0),
        ("CPU per custom resource ÷ HAProxy's", ratios(ours, peer, SMALL), 1.0),
        ("CPU at 1 MB ÷ HAProxy's", ratios(ours, peer, LARGE), 1.0),
        ("p50 on one connection ÷ the better nginx's", over_nginx(ours, SINGLE, "p50"), 1.1),
        ("CPU with 200 rules ÷ with 20", ratios(many, ours, POD), 1.2),
        ("CPU per review at 320 connections ÷ at 32", growth(ours, CROWD, FEW), 1.5),
        ("The same, for the better nginx", nginx_growth, math.inf),
        ("CPU at 1 MB ÷ at 100 KB", growth(ours, LARGE, MEDIUM), 10.0),
        ("MiB resident under the Pod load", [ours.memory[2]], 20.0),
        ("MiB resident after the large reviews", [ours.memory[4]], 16.0),
    ]
    row("", "Median", "Middle half of the rounds", "At most", "", is_head=True)
    for title, values, limit in targets:
        median = statistics.median(values)
        spread = "{0:.2f} to {2:.2f}".format(*statistics.quantiles(values)) if len(values) > 1 else ""
        verdict = ("", "") if limit == math.inf else (f"{limit:g}", "met" if median <= limit else "MISSED")
        row(title, f"{median:.2f}", spread, *verdict)
        met &= median <= limit
    return met


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="for each of the nine answers")
    rounds = parser.parse_args().rounds
    cores = [str(core) for core in sorted(os.sched_getaffinity(0))]
    if len(cores) < 2:
        raise SystemExit("the benchmark needs two cores")
    binary = prepare("nginx", "haproxy", "h2load")
    with rig() as stage:
        write_bodies(stage.folder)
        proxies, admins = start_all(stage, binary, cores)

        assert_falls_back(stage, proxies[-1])

        def measure(loads: list[Load], times: int = rounds) -> None:
            for name in ANSWERS * times:
                for load in loads:
                    # In a new order each time, so that no proxy always follows the same one.
                    for proxy in random.sample(proxies, len(proxies)):
                        proxy.samples.setdefault(load, []).append(drive(stage, cores[1], proxy, load, name))

        def note_memory(key: str) -> None:
            for proxy in proxies:
                proxy.note_memory(key)

        time.sleep(1)
        note_memory("VmRSS")
        note_memory("RssAnon")
        measure([POD])
        measure([DEPLOYMENT, SMALL], rounds // 2 + 1)
        measure([SINGLE], 1)
        note_memory("VmHWM")
        measure([MEDIUM, LARGE], 1)
        measure([LARGE], rounds - 1)
        measure([DENSE], rounds // 2 + 1)
        note_memory("VmHWM")
        time.sleep(3)
        note_memory("VmRSS")
        measure([FEW, CROWD], 1)
        sent = sum(load.requests * len(samples) for load, samples in proxies[0].samples.items())
        for admin, rule in zip(admins, (20, 20, 200), strict=True):
            assert_all_reviewed(admin, rule, sent)
        return report(proxies)


if __name__ == "__main__":
    sys.exit(not main())
