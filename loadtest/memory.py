#!/usr/bin/env python3
"""Puts the loads that take the most memory to a proxy in a cgroup of 256 MiB, each alone and then all at once.

Needs root, to make the cgroup. Exits 1 if the proxy is killed, gives a wrong answer, or has more than 64 MiB
resident ten seconds after a load, while the callers' connections are still open.
"""

import argparse
import asyncio
import os
import sys
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from heavy import RULES, Callers, Reply, start_webhook, update
from rig import admin_get, free_ports, prepare, resident, rig, row

LIMIT, MOST_AFTERWARDS = 256, 64
MAPS = 175_000


class Site(NamedTuple):
    callers: Callers
    reload: Callable[[str], Awaitable[None]]


class Load(NamedTuple):
    title: str
    run: Callable[[Site], Awaitable[list[Reply]]]
    expected: set[str]


def calls(count: int, path: str, body: bytes) -> Callable[[Site], Awaitable[list[Reply]]]:
    return lambda site: site.callers.many(count, path, body)


async def waivers(site: Site) -> list[Reply]:
    for turn in range(4):
        patterns = ", ".join(f"{{message: 'edit {turn}, pod \\w{{1,63}} number {n}'}}" for n in range(30))
        await site.reload(f"  - {{name: waivers, match: {{namespaces: waived}}, waive: [{patterns}]}}\n{RULES}")
    return await site.callers.many(1, "/allow", update("waived"))


def loads() -> list[Load]:
    # Past `limits.bufferBytes`, a review is deferred.
    hung = {"allowed (allow)", "HTTP 503"}
    each = [
        Load("Four 2.7 MiB updates under `remember`", calls(4, "/allow", update("remember", MAPS)), {"allowed"}),
        Load("Four under `changed`, hung webhook", calls(4, "/hang", update("changed", MAPS)), {"denied (deny)"}),
        Load("Four under `protect`", calls(4, "/patch", update("protect", MAPS)), {"allowed (protect)"}),
        Load("1,200 callers with 100 KB, hung webhook", calls(1200, "/hang", update("a", 0, 88_000)), hung),
        Load("4,000 connections, idle after 73 KB each", calls(4000, "/allow", update("a", 0, 61_000)), {"allowed"}),
        Load("30 waivers with `\\w{1,63}`, three reloads", waivers, {"allowed"}),
    ]

    async def together(site: Site) -> list[Reply]:
        # The idle connections are there first, so that all the rest comes on top of them.
        idle = await each[4].run(site)
        rest = await asyncio.gather(*(load.run(site) for load in each if load is not each[4]))
        return [*idle, *(reply for replies in rest for reply in replies)]

    return [*each, Load("All of them together", together, set().union(*(load.expected for load in each)))]


@contextmanager
def cgroup() -> Iterator[tuple[Path, str]]:
    """A limited cgroup, and its file with the peak. In version 1 it is inside this process's own."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    own = next((path for _, controllers, path in lines if controllers == "memory"), None)
    folder = Path("/sys/fs/cgroup" + (f"/memory{own}" if own else "")) / f"failopen-load-{os.getpid()}"
    limit, peak = ("memory.limit_in_bytes", "memory.max_usage_in_bytes") if own else ("memory.max", "memory.peak")
    folder.mkdir()
    try:
        (folder / limit).write_text(str(LIMIT << 20))
        (folder / ("memory.swappiness" if own else "memory.swap.max")).write_text("0")
        yield folder, peak
    finally:
        folder.rmdir()


async def measure(binary: str, load: Load) -> bool:
    with cgroup() as (group, peak), rig() as stage:
        webhook, (port, admin) = start_webhook(stage), free_ports(2)
        command = [binary, "serve", "--config", stage.configure(port, admin, webhook, RULES)]
        proxy = stage.start(port, ["sh", "-c", f'echo $$ >{group}/cgroup.procs && exec "$@"', "sh", *command])

        async def reload(rules: str) -> None:
            def in_force() -> list[str]:
                return [line for line in admin_get(admin, "/metrics").splitlines() if "config_info{" in line]

            before = await asyncio.to_thread(in_force)
            stage.configure(port, admin, webhook, rules)
            async with asyncio.timeout(30):
                while await asyncio.to_thread(in_force) == before:
                    await asyncio.sleep(0.1)

        callers = Callers(stage, port)
        answers = Counter(reply.summary for reply in await load.run(Site(callers, reload)))
        await asyncio.sleep(10)
        if proxy.poll() is not None:
            row(load.title, "", "", "", "", "KILLED")
            return False
        charged = int((group / peak).read_text()) / (1 << 20)
        top, after, anonymous = (resident(proxy.pid, key) for key in ("VmHWM", "VmRSS", "RssAnon"))
        callers.close()
        met = after <= MOST_AFTERWARDS and set(answers) <= load.expected
        listed = ", ".join(f"{count:,} {summary}" for summary, count in answers.most_common())
        row(
            load.title,
            f"{top:.0f}",
            f"{charged:.0f}",
            f"{after:.0f} ({anonymous:.0f})",
            listed,
            "met" if met else "MISSED",
        )
        return met


def main() -> bool:
    argparse.ArgumentParser(description=__doc__).parse_args()
    binary = prepare("haproxy")
    row("MiB", "Peak resident", "The cgroup's peak", "After 10 s (anonymous)", "Answers", "", is_head=True)
    results = [asyncio.run(measure(binary, load)) for load in loads()]
    return all(results)


if __name__ == "__main__":
    sys.exit(not main())
