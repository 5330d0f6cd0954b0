#!/usr/bin/env python3
"""Rewrites deploy/layout.ld from the functions that the proxy runs under the benchmark's loads."""

import fnmatch
import os
import re
import subprocess
from collections import Counter

import bench
import rivals
from rig import ROOT, admin_get, free_ports, prepare, rig

# More than any loop at start goes round.
REVIEWS = 12_000
LOADS = [load._replace(connections=4, requests=REVIEWS) for load in (bench.POD, bench.PATCHED)] + [
    load._replace(connections=2, requests=8) for load in (bench.READ, bench.LARGE)
]

SCRIPT = """\
/* Written by loadtest/layout.py; docs/performance.md says why. It only orders functions, so one
 * that is stale costs memory and speed, and nothing else. */
SECTIONS {{
  .text.used : {{
    /* For every review. */
{}
    *aesni-gcm-x86_64.o(.text) *aesni-x86_64.o(.text) *ghash-x86_64.o(.text)
    *libc.a:malloc.o(.text) *libc.a:mem*(.text.avx .text.evex) *libc.a:cancellation.o(.text)
    *libc.a:send.o(.text) *libc.a:recv.o(.text) *libc.a:epoll_wait.o(.text) *libc.a:clock_gettime.o(.text)
    /* At start, and now and then. */
{}
  }}
}} INSERT AFTER .text;
"""


def count_calls(binary: str, cores: str) -> Counter[str]:
    """How often each function is called in the life of a proxy that has these cores."""
    with rig() as stage:
        bench.write_bodies(stage.folder)
        webhook, port, admin = free_ports(3)
        (stage.folder / "webhook.conf").write_text(rivals.static_webhook(webhook, bench.ANSWERS))
        stage.start(webhook, ["haproxy", "-db", "-f", "webhook.conf"])
        tracer = "valgrind --tool=callgrind --demangle=no --separate-recs=1 --compress-strings=no"
        command = [*f"taskset -c {cores} {tracer} --callgrind-out-file=calls".split(), binary, "serve", "--config"]
        process = stage.start(port, [*command, stage.configure(port, admin, webhook, bench.rules(20))])
        for load in LOADS:
            bench.drive(stage, cores, bench.Proxy("failopen", port, process.pid), load)
        for route in ("/healthz", "/readyz", "/metrics"):
            admin_get(admin, route)
        process.terminate()
        process.wait(timeout=60)
        calls: Counter[str] = Counter()
        for name, count in re.findall(r"^cfn=(.*)\ncalls=(\d+)", (stage.folder / "calls").read_text(), re.MULTILINE):
            calls[name] += int(count)
        return calls


def paths(symbol: str) -> list[str]:
    """The paths in a v0 symbol, such as `6rustls4conn`, without the hashes that change with each build."""
    symbol = symbol.partition(".")[0]
    if not symbol.startswith("_R"):
        return [re.sub(r"^aws_lc_[0-9_]+", "", symbol)]
    text, at = "", 0
    # A hash or a back-reference, or else the length of the name that follows.
    while token := re.compile(r"[Bs][0-9a-zA-Z]*_|(\d+)_?").search(symbol, at):
        size = int(token[1] or 0)
        text += " " * (token.start() > at) + (symbol[token.start() : token.end() + size] if size else " ")
        at = token.end() + size
    return text.split()


def patterns(wanted: set[str], unplaced: dict[str, int]) -> str:
    """The shortest patterns that take `wanted`, and little else, out of `unplaced`, which has their sizes."""
    lines = []
    for symbol in sorted(wanted, key=lambda symbol: (paths(symbol), symbol)):
        if symbol not in unplaced:
            continue
        pattern, taken = "*", list(unplaced)
        for path in paths(symbol):
            pattern += f"{path}*"
            taken = fnmatch.filter([name for name in taken if path in name], pattern)
            unwanted = sum(unplaced[name] for name in taken if name not in wanted)
            if unwanted <= 512 + sum(unplaced[name] for name in taken) / 5:
                break
        lines.append(f"    *(.text.{pattern})")
        for name in taken:
            del unplaced[name]
    return "\n".join(lines)


def main() -> None:
    binary = prepare("haproxy", "h2load", "valgrind", symbols=True)
    cores = [str(core) for core in sorted(os.sched_getaffinity(0))]
    # One core and several get different schedulers.
    calls = count_calls(binary, cores[0]) | count_calls(binary, ",".join(cores))
    table = subprocess.run(["nm", "--print-size", binary], check=True, capture_output=True, text=True).stdout
    # Assembly and the C library have no section for each function, so SCRIPT names their files.
    movable = re.findall(r"^\w+ (\w+) [tT] (_R.*|aws_lc_.*|aead_.*)", table, re.MULTILINE)
    unplaced = {name: int(size, 16) for size, name in movable}
    if len(unplaced.keys() & calls.keys()) < 500:
        raise SystemExit(f"{binary} lacks its symbols; unset FAILOPEN_BIN to have one built")
    often = {name for name, count in calls.items() if count >= REVIEWS / 2}
    script = SCRIPT.format(patterns(often, unplaced), patterns(set(calls), unplaced))
    (ROOT / "deploy/layout.ld").write_text(script)


if __name__ == "__main__":
    main()
