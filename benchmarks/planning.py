"""One rank's part of a plan, at the stated size and at a tenth of it. planning.cc does the work."""

import shutil
import subprocess
from collections.abc import Iterator

from common import Row


def measure(case: str, size: int) -> list[float]:
    """Seconds, messages and peak memory, for the slower of a sender and a receiver."""
    return list(
        map(float, subprocess.check_output(["planning_benchmark", case, str(size)]).split())
    )


def run(_slow_peers: bool) -> Iterator[Row]:
    if shutil.which("planning_benchmark") is None:
        print("skipped, planning_benchmark is not on the PATH; scripts/benchmark builds it")
        return
    for case, size, unit, goal in [
        ("all-to-all", 4096, "devices", 1),
        ("all-to-all", 131072, "devices", 50),
        ("experts", 18000, "tensors", 1000),
    ]:
        (seconds, messages, memory), tenth = measure(case, size), measure(case, size // 10)
        beside = {"messages": messages, "times a tenth's": seconds / tenth[0]}
        yield Row(f"{case}, {size} {unit}", seconds * 1e3, "ms", goal, beside=beside)
        if case == "experts":
            yield Row(
                "the same: peak memory",
                memory / 1e6,
                "MB",
                200,
                beside={"times a tenth's": memory / tenth[2]},
            )
