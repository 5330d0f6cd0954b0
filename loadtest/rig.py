"""Processes, ports and certificates for load tests on loopback."""

import json
import os
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def prepare(*tools: str, build_flags: Sequence[str] = ("--image",)) -> str:
    """Installs the tools that are missing, and returns the proxy's binary."""

    def output(*command: str | Path) -> str:
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()

    os.environ["PATH"] = output(ROOT / "tests/tools", "openssl", *tools)
    return os.path.abspath(os.environ.get("FAILOPEN_BIN") or output(ROOT / "deploy/build-binary", *build_flags))


def admin_get(port: int, route: str) -> str:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}{route}", timeout=30) as reply:
        return str(reply.read().decode())


def compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def resident(pid: int, key: str) -> float:
    """A line of the process's status, such as `VmRSS`, in MiB."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) / 1024


def cpu_seconds(pid: int) -> float:
    """From the process's CPU clock, which also counts its threads that have ended."""
    return time.clock_gettime((~pid << 3) | 2)


def row(*cells: object, is_head: bool = False) -> None:
    """Prints one row of a Markdown table."""
    line = f"| {' | '.join(map(str, cells))} |"
    print(f"\n{line}\n{'|---' * len(cells)}|" if is_head else line, flush=True)


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Rig:
    """A scratch folder with a CA and a serving pair, and the processes started in it."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.folder = folder
        self.stack = stack
        self.certify("-subj", "/CN=loadtest CA", "-keyout", "ca.key", "-out", "ca.crt")
        self.issue()

    def certify(self, *arguments: str) -> None:
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        subprocess.run([*command.split(), *arguments], cwd=self.folder, check=True, capture_output=True)

    def issue(self) -> None:
        """Writes tls.crt and tls.key."""
        self.certify(
            *("-subj", "/CN=loadtest", "-keyout", "new.key", "-out", "new.crt", "-CA", "ca.crt", "-CAkey", "ca.key"),
            *("-addext", "basicConstraints=CA:FALSE", "-addext", "subjectAltName=IP:127.0.0.1"),
        )
        for kind in ("crt", "key"):
            (self.folder / f"new.{kind}").replace(self.folder / f"tls.{kind}")

    def start(self, port: int, command: Sequence[str]) -> subprocess.Popen[bytes]:
        """Starts a server, waits until it listens on `port`, and ends it with the rig."""
        log = self.folder / f"{port}.log"
        with log.open("wb") as output:
            process = subprocess.Popen(command, cwd=self.folder, stdout=output, stderr=output)
        self.stack.callback(process.wait)
        self.stack.callback(process.kill)
        deadline = time.monotonic() + 30
        while process.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    return process
            time.sleep(0.05)
        raise SystemExit(f"{' '.join(command)} did not start:\n{log.read_text()}")

    def configure(self, port: int, admin: int, upstream: int, rules: str) -> str:
        """Writes a proxy's configuration, and returns the file's name."""
        (self.folder / "new.yaml").write_text(
            f"version: 1\nlisten: 127.0.0.1:{port}\nadmin: 127.0.0.1:{admin}\n"
            f"tls: {{certFile: tls.crt, keyFile: tls.key}}\nupstream: {{url: 'https://127.0.0.1:{upstream}'}}\n"
            f"rules:\n{rules}"
        )
        return (self.folder / "new.yaml").replace(self.folder / f"{port}.yaml").name


@contextmanager
def rig() -> Iterator[Rig]:
    with tempfile.TemporaryDirectory(prefix="failopen-load-") as folder, ExitStack() as stack:
        yield Rig(Path(folder), stack)
