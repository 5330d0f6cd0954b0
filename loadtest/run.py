#!/usr/bin/env python3
"""Starts the demo webhook and the proxy on loopback, and runs the k6 scenarios against them.

PROXY_BIN names another binary for the proxy alone, such as an earlier release.
"""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import dataclass

from rig import ROOT, admin_get, free_ports, prepare, resident, rig, row

SCENARIOS = ["steady", "spike", "hang", "brownout", "busy", "storm", "flood", "rotation", "drain"]
# In these, an iteration of k6 sends five reviews.
OVERLOADS = ("storm", "flood")

RULES = """\
  - name: shop
    match: {namespaces: [shop]}
    timeout: 1s
    fallback: {action: allow, budget: {allows: 100000, per: 1m}}
  - name: payments
    timeout: 1s
    fallback: deny
"""

# The plainest rules, with no budget, so that every allow shows.
PLAINEST_RULES = """\
  - {name: shop, match: {namespaces: [shop]}, timeout: 2s, fallback: allow}
  - {name: payments, timeout: 2s, fallback: deny}
"""


@dataclass
class Result:
    passed: bool
    counts: dict[str, int]
    times: dict[str, float]
    # Once a hang is 3 s old: the 90th percentile.
    settled: float
    peak_mib: float


def run(binary: str, scenario: str, settings: dict[str, str], direct: list[str] | None = None) -> Result:
    """With `direct`, which holds more flags for the webhook, the calls go around the proxy."""
    with rig() as stage:
        webhook, control, first, first_admin, second, second_admin = free_ports(6)
        listen = [f"--listen=127.0.0.1:{webhook}", f"--control=127.0.0.1:{control}"]
        pair = ["--cert-file=tls.crt", "--key-file=tls.key"]
        stage.start(webhook, [binary, "demo", "webhook", *listen, *pair, *(direct or [])])
        rules = PLAINEST_RULES if scenario in ("busy", *OVERLOADS) else RULES
        serve = [os.environ.get("PROXY_BIN", binary), "serve", "--config"]
        proxy = stage.start(first, [*serve, stage.configure(first, first_admin, webhook, rules)])
        stage.start(second, [*serve, stage.configure(second, second_admin, webhook, rules)])
        environment = {
            **{name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")},
            **settings,
            "SCENARIO": scenario,
            "TARGET": f"https://127.0.0.1:{first if direct is None else webhook}/validate",
            "NEXT_TARGET": f"https://127.0.0.1:{second}/validate",
            "CONTROL": f"http://127.0.0.1:{control}",
            "ADMIN": f"http://127.0.0.1:{first_admin}",
            "SSL_CERT_FILE": str(stage.folder / "ca.crt"),
            "GODEBUG": "http2client=0",
            # With thousands of callers, k6's own garbage collection would make answers seem late.
            "GOGC": "400",
        }
        command = "k6 run --quiet --no-usage-report --address= --summary-export=summary.json"
        with (stage.folder / "k6.log").open("wb") as log:
            arguments = [*command.split(), str(ROOT / "loadtest/scenarios.js")]
            k6 = subprocess.Popen(arguments, cwd=stage.folder, env=environment, stdout=log, stderr=log)
        stage.stack.callback(k6.kill)
        for second_count in range(2 * int(settings["SECONDS"]) + 150):
            try:
                k6.wait(timeout=1)
                break
            except subprocess.TimeoutExpired:
                if scenario == "rotation":
                    stage.issue()
                    spare = f"  - {{name: spare-{second_count}, match: {{namespaces: [other]}}}}\n"
                    stage.configure(first, first_admin, webhook, spare + RULES)
        # 99 is k6's code for a failed threshold.
        if k6.poll() not in (0, 99):
            raise SystemExit((stage.folder / "k6.log").read_text())
        metrics = json.loads((stage.folder / "summary.json").read_text())["metrics"]
        names = ["answered", "fallbacks", "shed", "lost", "late", "wrong", "dropped_iterations"]
        counts = {name: int(metrics.get(name, {}).get("count", 0)) for name in names}
        counts["dropped_iterations"] *= 5 if scenario in OVERLOADS else 1
        happened = direct is not None or took_place(scenario, counts, first_admin)
        peak, settled = resident(proxy.pid, "VmHWM"), metrics.get("settled_time", {}).get("p(90)", 0)
        return Result(k6.returncode == 0 and happened and peak < 256, counts, metrics["answer_time"], settled, peak)


def took_place(scenario: str, counts: dict[str, int], admin: int) -> bool:
    """A scenario whose event never happened has shown nothing."""
    if scenario == "rotation":
        return 'result="success",source="certificate"} 0' not in admin_get(admin, "/metrics")
    if scenario == "drain":
        return admin_get(admin, "/drained") == "drained\n"
    is_behind = counts["dropped_iterations"] > (counts["answered"] + counts["shed"]) / 20
    if is_behind and scenario in ("spike", *OVERLOADS):
        return False
    if scenario == "flood":
        return counts["shed"] > 0 and counts["answered"] > counts["fallbacks"]
    if scenario == "busy":
        return counts["answered"] > 200
    return (counts["fallbacks"] > 0) == (scenario in ("hang", "brownout", "storm"))


def thresholds_can_fail(binary: str) -> bool:
    """Calls a faulty webhook directly, once for each threshold."""
    passed = True
    settings = {"SECONDS": "2", "RATE": "20", "VUS": "60", "TIMEOUT_SECONDS": "1"}
    for threshold, flag in (("lost", "--fault=error"), ("late", "--latency=1100ms"), ("wrong", "--fault=wrong-uid")):
        result = run(binary, "steady", settings, [flag])
        caught = not result.passed and result.counts[threshold] > 0
        print(f"a webhook with {flag}: {result.counts[threshold]} {threshold}, {'caught' if caught else 'MISSED'}")
        passed &= caught
    return passed


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", help=f"of {', '.join(SCENARIOS)}; the default is all")
    parser.add_argument("--seconds", type=int, default=30)
    parser.add_argument(
        "--rate", type=int, default=200, help="reviews a second; a spike, storm or flood is five times this"
    )
    parser.add_argument("--self-test", action="store_true", help="show that each threshold can fail")
    arguments = parser.parse_args()
    binary = prepare("k6")
    settings = {"SECONDS": str(arguments.seconds), "RATE": str(arguments.rate)}
    if arguments.self_test:
        return thresholds_can_fail(binary)
    passed = True
    columns = ["Answered", "Fallbacks", "Deferred", "Lost", "Late", "Wrong", "Not sent", "p50 ms", "p99 ms"]
    row("Scenario", *columns, "p90 ms in a hang", "Peak MiB", "", is_head=True)
    for scenario in arguments.scenarios or SCENARIOS:
        result = run(binary, scenario, settings)
        cells = [scenario, *result.counts.values(), f"{result.times['med']:.0f}", f"{result.times['p(99)']:.0f}"]
        row(*cells, f"{result.settled:.0f}", f"{result.peak_mib:.0f}", "ok" if result.passed else "FAILED")
        passed &= result.passed
    return passed


if __name__ == "__main__":
    sys.exit(not main())
