"""Kills and freezes a rank at a random moment of relayouts and saves, again and again.

Each seed gives one job. It must end with no hang, no wrong value, no healthy rank blamed, a whole
checkpoint, and survivors that can still work. `scripts/chaos` runs this.
"""

import argparse
import collections
import dataclasses
import itertools
import os
import random
import re
import signal
import sys
import tempfile
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from every_link import GPU_LINKS, Group, run_on, start
from ranks import launched_rank, meet, pid_of, wake_later

import shardmesh as sm

ON_HOSTS = [*["shared_memory"] * 3, *["two hosts"] * 2, "store", "mpi", "mpi", "gloo"]
# A pause is shorter than `liveness`, and so no fault.
FATES = [*["killed"] * 4, *["frozen"] * 3, *["woken late"] * 2, "paused"]
BLAME = re.compile(r"rank (\d+) (?:has been silent|is alive, but|left the job|failed in)")


@dataclasses.dataclass
class Case:
    link: str
    size: int
    victim: int
    fate: str
    delay: float
    liveness: float

    @classmethod
    def of(cls, seed, on_gpu):
        choice = random.Random(seed)
        size = choice.randint(3, 5)
        return cls(
            link=choice.choice(GPU_LINKS if on_gpu else ON_HOSTS),
            size=size,
            victim=choice.randrange(size),
            fate=choice.choice(FATES),
            # GPUs take seconds to connect, and the fault may come then too.
            delay=choice.random() * (3 if on_gpu else 0.4),
            liveness=4 if on_gpu else 2,
        )

    def strike(self):
        if self.fate == "paused":
            wake_later(0.3 * self.liveness, [os.getpid()])
        os.kill(os.getpid(), signal.SIGKILL if self.fate == "killed" else signal.SIGSTOP)


def work(device_type, seed, folder, until):
    choice = random.Random(seed)
    groups = [Group(device_type, side=side) for side in (7, 100, 1100)]
    for step in itertools.count():
        group = choice.choice(groups)
        if choice.random() < 0.15:
            sm.save(f"{folder}/run", {"a": group.source(step), "b": group.source(step)})
        else:
            group.move(step)
        if until is not None:  # All ranks must stop at the same step.
            late = sm.distribute(np.array([time.monotonic() > until], np.int32), replicas(group))
            if sm.all_reduce(late, "x", "max").numpy()[0]:
                return


def replicas(group):
    return sm.Layout([None], group.mesh)


def one_rank(link, seed, on_gpu, folder):
    case = Case.of(seed, on_gpu)
    host = {"host": "ab"[launched_rank() % 2]} if link == "two hosts" else {}
    device_type = start(link, timeout=3600, liveness=case.liveness, **host)
    meet(case.size)
    if sm.client_id() == case.victim:
        threading.Timer(case.delay, case.strike).start()
    until = time.monotonic() + case.delay + case.liveness if case.fate == "paused" else None
    error = None
    try:
        work(device_type, seed, folder, until)
    except sm.CommunicationError as caught:
        error = str(caught)
    if case.fate == "woken late" and sm.client_id() == (case.victim + 1) % case.size:
        wake_later(case.delay, [pid_of(case.victim)])  # In the others' rescue, or after they end.
    if sm.client_id() != case.victim:
        rest = Group(device_type, [rank for rank in range(case.size) if rank != case.victim])
        rest.move(1)
        rest.save_and_load(f"{folder}/rescue", 2)
    return error


def check_checkpoint(folder):
    if not Path(folder, "shardmesh.index.json").exists():
        return
    whole = sm.Layout([None, None], sm.create_mesh({"x": 1}))
    first, second = (t.numpy() for t in sm.load(folder, dict.fromkeys("ab", whole)).values())
    np.testing.assert_array_equal(first, second)
    np.testing.assert_array_equal(first.ravel() - first[0, 0], np.arange(first.size))


def run_case(seed, on_gpu=False):
    case = Case.of(seed, on_gpu)
    returns = case.fate in ("woken late", "paused")
    with tempfile.TemporaryDirectory() as folder:
        options = {"victim": None if returns else case.victim, "timeout": 120}
        errors = run_on(case.link, one_rank, case.size, seed, on_gpu, folder, **options)
        check_checkpoint(f"{folder}/run")
    for rank, error in enumerate(errors):
        if case.fate == "paused":
            assert error is None, f"rank {rank}: {error}"
        elif rank != case.victim or returns:
            assert set(BLAME.findall(error)) == {str(case.victim)}, f"rank {rank}: {error}"
    return case


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0, help="of the first run")
    parser.add_argument("--at-once", type=int, default=2, help="how many jobs run together")
    parser.add_argument("--gpu", action="store_true", help="use the links between GPUs")
    arguments = parser.parse_args()

    def attempt(seed):
        try:
            return run_case(seed, arguments.gpu)
        except AssertionError:
            print(
                f"seed {seed}, {Case.of(seed, arguments.gpu)}:\n{traceback.format_exc()}",
                flush=True,
            )
            return None

    with ThreadPoolExecutor(arguments.at_once) as pool:
        cases = list(pool.map(attempt, range(arguments.seed, arguments.seed + arguments.runs)))
    passed = [case for case in cases if case]
    print(f"{len(passed)} of {len(cases)} runs passed")
    for field in ("fate", "link"):
        counts = collections.Counter(getattr(case, field) for case in passed)
        print(", ".join(f"{name}: {count}" for name, count in sorted(counts.items())))
    sys.exit(len(passed) < len(cases))


if __name__ == "__main__":
    main()
