"""Kills, freezes and restarts publishers and subscribers at random moments.

Two publishing ranks serve a lone subscriber and one of two ranks. Every element of version v is v,
and a publisher overwrites its tensors as soon as `publish` returns, so a torn version shows. One
more subscriber, the witness, is never harmed. Each process writes a line for every call.
"""

import argparse
import collections
import contextlib
import ctypes
import json
import multiprocessing
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import shardmesh as sm

SHAPE = (2048, 1024)
PUBLISH_SECONDS, PULL_SECONDS = 0.5, 3
SUBSCRIBERS = {"lone": 1, "pair": 2, "witness": 1}
ROUTES = {
    "shared_memory": {},
    "tcp": {"SHARDMESH_DIRECT": "0"},
    "neighbours": {},
    "cuda_ipc": {},
    "nccl": {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"},
}


MALLINFO = ctypes.CDLL(None).mallinfo2
MALLINFO.restype = type("Info", (ctypes.Structure,), {"_fields_": [("n", ctypes.c_size_t * 10)]})


def usage():
    """Descriptors and threads; and the bytes that are resident, allocated, and kept by malloc."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    _, _, _, _, mapped, _, _, in_use, free, _ = MALLINFO().n
    handles = [len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")]
    return *handles, pages * 4096, mapped + in_use, free


def inventory(pid):
    """Its descriptors and threads, by kind."""
    kinds = collections.Counter()
    for path in [*Path(f"/proc/{pid}/fd").iterdir(), *Path(f"/proc/{pid}/task").glob("*/comm")]:
        with contextlib.suppress(OSError):
            name = f"thread {path.read_text()}" if path.name == "comm" else os.readlink(path)
            kinds[re.sub(r"\d+|(?<=/nccl-)\w+", "", name).strip()] += 1
    return kinds


def main_of(folder, route, role, rank):
    os.environ.update(ROUTES[route], SHARDMESH_ADDRESS="127.0.0.1")
    if route == "neighbours":
        os.environ["SHARDMESH_HOST"] = "trainer" if role == "publisher" else "server"
    if route == "nccl":
        os.environ["NCCL_HOSTID"] = f"{Path(folder).name}-{role}-{rank}"
    mesh = sm.create_mesh({"x": 1}, "GPU" if route in ("cuda_ipc", "nccl") else "CPU")
    layout = sm.Layout([None, None], mesh)
    with open(Path(folder, f"{role}.{rank}.log"), "a", buffering=1) as log:

        def say(**event):
            print(json.dumps(event | {"pid": os.getpid(), "usage": usage()}), file=log)

        (publish if role == "publisher" else subscribe)(folder, layout, role, rank, say)


def publish(folder, layout, _role, rank, say):
    shape = (SHAPE[0] // 2, SHAPE[1])
    weight = sm.zeros(shape, "float32", layout)
    parts = {"w": sm.Part(weight, SHAPE, (rank * shape[0], 0))}
    while True:
        with sm.Publisher(
            parts, directory=folder, rank=rank, size=2, timeout=PULL_SECONDS
        ) as publisher:
            try:
                for version in range(1, 1 << 20):
                    sm.relayout(sm.full(shape, version, "float32", layout), out=weight)
                    start = time.monotonic()
                    report = publisher.publish(
                        version, wait_for=2, timeout=PUBLISH_SECONDS, snapshot=version % 5 == 0
                    )
                    sm.relayout(sm.full(shape, -1, "float32", layout), out=weight)
                    sm.synchronize()
                    say(kind="published", seconds=time.monotonic() - start, failed=report.failed)
            except sm.CommunicationError as error:
                say(kind="broken", error=str(error))


def subscribe(folder, layout, name, rank, say):
    size = SUBSCRIBERS[name]
    weight = sm.zeros((SHAPE[0], SHAPE[1] // size), "float32", layout)
    parts = {"w": sm.Part(weight, SHAPE, (0, rank * weight.shape[1]))}
    subscriber = sm.Subscriber(parts, directory=folder, name=name, rank=rank, size=size)
    while True:
        try:
            version = subscriber.pull(timeout=PULL_SECONDS)
            is_whole = subscriber.version == version and np.all(weight.numpy() == version)
            say(kind="pulled" if is_whole else "torn", routes=subscriber.stats())
        except sm.CommunicationError as error:
            say(kind="failed" if subscriber.version is None else "torn", error=str(error))


class Chaos:
    def __init__(self, folder, route):
        self.folder, self.route = folder, route
        # Forking from a process that has only imported the library makes restarts quick.
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(["numpy", "shardmesh"])
        roles = {"publisher": 2} | SUBSCRIBERS
        self.processes = {
            (role, rank): None for role, size in roles.items() for rank in range(size)
        }
        self.logs, self.latest = {}, {}
        self.counts = collections.Counter()
        self.routes = set()

    def start(self, who):
        self.processes[who] = self.context.Process(
            target=main_of, args=(self.folder, self.route, *who)
        )
        self.processes[who].start()

    def kill(self, who):
        self.processes[who].kill()
        self.processes[who].join()

    def events(self):
        for who in self.processes:
            if who not in self.logs:
                self.logs[who] = 0
                Path(self.folder, "{}.{}.log".format(*who)).touch()
            with open(Path(self.folder, "{}.{}.log".format(*who)), "rb") as log:
                log.seek(self.logs[who])
                lines = log.read().split(b"\n")[:-1]
            self.logs[who] += sum(len(line) + 1 for line in lines)
            for event in map(json.loads, lines):
                assert event["kind"] != "torn", f"{who} has a torn version: {event}"
                self.counts[who[0], event["kind"]] += 1
                self.routes |= {name[9:] for name in event.get("routes", ()) if "bytes_by" in name}
                self.latest[who] = event
                yield who, event

    def recover(self, seconds):
        """Returns when every process has had a success."""
        list(self.events())
        waiting, deadline = set(self.processes), time.monotonic() + seconds
        while waiting:
            waiting -= {
                who for who, event in self.events() if event["kind"] in ("published", "pulled")
            }
            dead = {who: p.exitcode for who, p in self.processes.items() if p.exitcode is not None}
            assert not dead, f"these have crashed: {dead}"
            assert time.monotonic() < deadline, f"{waiting} hang: {self.latest}"
            time.sleep(0.002)

    def harm(self, rng, who):
        """Returns the kind of fault."""
        time.sleep(rng.uniform(0, 0.02))
        fault = rng.choice(["kill", "kill", "blink", "freeze", "freeze and kill"])
        if fault != "kill":
            os.kill(self.processes[who].pid, signal.SIGSTOP)
            time.sleep(rng.uniform(0, 0.05) if fault == "blink" else PUBLISH_SECONDS + 0.15)
        if "kill" in fault:
            self.kill(who)
            self.start(who)
        else:
            os.kill(self.processes[who].pid, signal.SIGCONT)
        return fault

    def least_usage(self, who):
        """Over a few calls, since each has descriptors and threads of its own for a while."""
        seen = []
        while len(seen) < 8:
            self.recover(60)
            seen.append(self.latest[who]["usage"])
            time.sleep(0.03)
        return np.min(seen, 0).tolist()


@contextlib.contextmanager
def started(route):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        chaos = Chaos(folder, route)
        for who in chaos.processes:
            chaos.start(who)
            stack.callback(chaos.kill, who)
        chaos.recover(120)
        yield chaos


def storm(route, rounds, seed):
    """Harms only the publisher, each time as soon as all have recovered."""
    rng, faults = random.Random(seed), collections.Counter()
    with started(route) as chaos:
        for _ in range(rounds):
            faults[chaos.harm(rng, ("publisher", rng.randrange(2)))] += 1
            chaos.recover(60)
        return {"faults": faults, "routes": sorted(chaos.routes)}


def run(route, rounds, seed):
    """Harms the subscribers for half the rounds, and then anybody but the witness."""
    rng = random.Random(seed)
    with started(route) as chaos:
        victims = [who for who in chaos.processes if who[0] != "witness"]
        faults, growth, gained = collections.Counter(), {}, {}
        for watched, among in [(("publisher", 0), victims[2:]), (("witness", 0), victims)]:
            before = chaos.least_usage(watched)
            had = inventory(chaos.processes[watched].pid)
            broken = chaos.counts["publisher", "broken"]
            for _ in range(rounds // 2):
                faults[chaos.harm(rng, rng.choice(among))] += 1
                chaos.recover(60)
            after = chaos.least_usage(watched)
            # NCCL's own monitor dials a dead process for a minute, and keeps the detours that it
            # opened meanwhile for another.
            deadline = time.monotonic() + 150 * (route == "nccl")
            while after[0] > before[0] + 2 and time.monotonic() < deadline:
                after = chaos.least_usage(watched)
            growth[watched[0]] = np.subtract(after, before).tolist()
            print(watched[0], "grew by", growth[watched[0]], flush=True)
            gained[watched[0]] = inventory(chaos.processes[watched].pid) - had
            if watched[0] == "publisher":
                assert chaos.counts["publisher", "broken"] == broken, (
                    "a subscriber failed the publisher"
                )
        calls = collections.Counter()
        for (_, kind), count in chaos.counts.items():
            calls[kind] += count
        return {
            "faults": faults,
            "calls": calls,
            "growth": growth,
            "gained": gained,
            "routes": sorted(chaos.routes),
        }


def run_apart(route, rounds, *flags):
    """In a process of its own, from which the others can be forked."""
    command = [sys.executable, __file__, route, f"--rounds={rounds}", *flags]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("route", choices=ROUTES)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--storm", action="store_true", help=storm.__doc__)
    args = parser.parse_args()
    print(json.dumps((storm if args.storm else run)(args.route, args.rounds, args.seed)))
