#!/usr/bin/env python3
"""Measures what ten times the input costs, and how long small reviews take beside large ones on one core.

Exits 1 if a cost grows more than twelvefold, or a small review misses its caller's timeout.
"""

import argparse
import asyncio
import os
import resource
import statistics
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from heavy import ALLOW, RULES, Callers, Reply, start_webhook, update, write_answer
from rig import ROOT, Rig, compact, cpu_seconds, free_ports, prepare, rig, row

ROUNDS, MOST_GROWTH = 7, 12
# Takes a size, and returns what runs it once and gives the CPU seconds.
Job = Callable[[int], Callable[[], float]]


def start_proxy(stage: Rig, binary: str, webhook: int, rules: str) -> tuple[int, Callers]:
    """On one core."""
    (port, admin), core = free_ports(2), str(min(os.sched_getaffinity(0)))
    config = stage.configure(port, admin, webhook, rules)
    return stage.start(port, ["taskset", "-c", core, binary, "serve", "--config", config]).pid, Callers(stage, port)


def jobs(stage: Rig, binary: str) -> list[tuple[str, int, Job]]:
    def command(words: str, text: Callable[[int], str]) -> Job:
        def run(given: bytes) -> float:
            before = resource.getrusage(resource.RUSAGE_CHILDREN)
            subprocess.run([binary, *words.split(), "-"], input=given, check=True, capture_output=True, timeout=120)
            after = resource.getrusage(resource.RUSAGE_CHILDREN)
            return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

        return lambda size: lambda: run(text(size).encode())

    def config(matcher: str) -> Callable[[int], str]:
        head = "version: 1\nupstream: {url: 'http://127.0.0.1:1'}\nrules:\n"
        return lambda size: (
            head
            + "".join(f"  - {{name: r{n}, match: {{{matcher.replace('N', str(n))}}}, {ALLOW}}}\n" for n in range(size))
        )

    def manifests(size: int) -> str:
        def pair(name: str) -> list[dict[str, Any]]:
            spec = {"selector": {"app": name}, "ports": [{"port": 80}]}
            pod = {"metadata": {"labels": {"app": name}}, "spec": {"containers": [{"name": "a", "image": "a"}]}}
            return [
                {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec},
                {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": {"template": pod}},
            ]

        others = "".join(f"---\n{compact(it)}\n" for n in range(size) for it in pair(f"other-{n}"))
        return (ROOT / "tests/manifests/numbered.yaml").read_text() + others

    def review(rules: Callable[[int], str], path: str, body: bytes, expected: str) -> Job:
        def prepare_for(size: int) -> Callable[[], float]:
            pid, callers = start_proxy(stage, binary, webhook, rules(size))

            async def run() -> float:
                callers.handshakes, before = asyncio.Semaphore(), cpu_seconds(pid)
                summary = (await callers.call(path.replace("N", str(size)), body)).summary
                callers.close()
                if summary != expected:
                    raise SystemExit(f"{path}: {summary}, and not {expected}")
                return cpu_seconds(pid) - before

            return lambda: asyncio.run(run())

        return prepare_for

    def changed_rules(size: int) -> str:
        return "".join(f"  - {{name: r{n}, match: {{changed: /spec/items/*/f{n}}}}}\n" for n in range(size))

    def listed(template: str) -> Callable[[int], str]:
        return lambda size: template.replace("LIST", ", ".join(f"/spec/items/{n}/k" for n in range(size))) + "\n"

    there_and_back = [("/spec/items", "/spec/template/items"), ("/spec/template/items", "/spec/items")]
    steps = {
        "move": [{"op": "move", "from": source, "path": path} for source, path in there_and_back],
        "copy": [{"op": "copy", "from": "/spec/selector", "path": f"/spec/{key}"} for key in "ab"],
    }
    answers = {f"{op}{size}": pair * (size // 2) for op, pair in steps.items() for size in (2000, 20_000)}
    for name, patch in answers.items():
        write_answer(stage, name, [*patch, {"op": "replace", "path": "/spec/items/0/k", "value": 7}])
    webhook = start_webhook(stage, list(answers))
    large, trimmed = update("protect", 175_000), "allowed (protect)"
    return [
        ("`check`: rules", 400, command("check", config("namespaces: [team-N, 'team-N-*']"))),
        ("`check`: rules that each get a warning", 400, command("check", config("names: pod-N-a"))),
        ("`inject --standby`: Services and Deployments", 500, command("inject --image i --standby", manifests)),
        ("`changed`: rules", 5, review(changed_rules, "/allow", large, "allowed")),
        (
            "`changed`: pointers",
            500,
            review(listed("  - {name: r, match: {changed: [LIST]}}"), "/allow", large, "allowed"),
        ),
        ("`protect`: pointers", 500, review(listed("  - {name: r, protect: [LIST]}"), "/patch", large, trimmed)),
        ("`protect`: `move` operations", 2000, review(lambda _: RULES, "/moveN", large, trimmed)),
        ("`protect`: `copy` operations", 2000, review(lambda _: RULES, "/copyN", large, trimmed)),
    ]


async def beside_large_ones(stage: Rig, binary: str) -> bool:
    _, callers = start_proxy(stage, binary, start_webhook(stage), RULES)
    body = update("a")

    async def small(number: int) -> Reply:
        await asyncio.sleep(0.02 * number)
        return await callers.call("/hang" if number % 2 else "/allow", body, 3)

    heavy = asyncio.ensure_future(callers.many(30, "/allow", update("remember", 87_000)))
    replies, large = await asyncio.gather(*map(small, range(20))), await heavy
    callers.close()
    late = sum(reply.seconds > 3 or not reply.summary.startswith("allowed") for reply in replies)
    answered, fell_back = (max(reply.seconds for reply in replies[start::2]) for start in (0, 1))
    print(
        f"\nBeside thirty 1.4 MB reviews under `remember` (the slowest took {max(it.seconds for it in large):.2f} s), "
        f"{late} of 20 small ones were late. The slowest verdict took {answered:.2f} s, "
        f"and the slowest fallback, due at 2 s, {fell_back:.2f} s."
    )
    return late == 0 and all(reply.summary == "allowed" for reply in large)


def main() -> bool:
    argparse.ArgumentParser(description=__doc__).parse_args()
    binary, met = prepare("haproxy", build_flags=()), True
    row("CPU time", "Count", "ms", "ms at ten times the count", "Ratio", "", is_head=True)
    with rig() as stage:
        for title, size, job in jobs(stage, binary):
            few, many = job(size), job(10 * size)
            rounds = [(few(), many()) for _ in range(ROUNDS)]
            growth = statistics.median(more / less for less, more in rounds)
            times = (f"{1000 * statistics.median(column):.0f}" for column in zip(*rounds, strict=True))
            row(title, f"{size:,}", *times, f"{growth:.1f}", "met" if growth <= MOST_GROWTH else "MISSED")
            met &= growth <= MOST_GROWTH
    with rig() as stage:
        return asyncio.run(beside_large_ones(stage, binary)) and met


if __name__ == "__main__":
    sys.exit(not main())
