"""Runs the benchmarks, and prints a table. Every result is checked before it counts."""

import argparse
import dataclasses
import importlib
import json
from pathlib import Path

import chart
import common

import shardmesh as sm

SUITES = {
    "gpu": ("gpu", "run"),
    "random-gpu": ("random_gpu", "run"),
    "first-calls": ("first_calls", "run"),
    "bus": ("bus", "run"),
    "host": ("host", "run"),
    "cpu": ("cpu", "run"),
    "planning": ("planning", "run"),
    "ranks": ("between_ranks", "run"),
    "ranks-gpu": ("between_ranks", "on_gpus"),
    "links": ("links", "run"),
    "links-gpu": ("links_gpu", "run"),
    "scale": ("scale", "run"),
    "views": ("views", "run"),
    "views-gpu": ("views_gpu", "run"),
    "quantized-gpu": ("quantized_gpu", "run"),
    "packing": ("packing", "run"),
    "values": ("values", "run"),
    "limits": ("limits", "run"),
    "creation": ("creation", "run"),
    "creation-gpu": ("creation", "on_gpus"),
    "sync": ("sync", "run"),
    "sync-gpu": ("sync", "on_gpus"),
    "publish": ("publish", "run"),
    "publish-gpu": ("publish", "on_gpu"),
    "checkpoint": ("checkpoint", "run"),
    "checkpoint-scale": ("checkpoint_scale", "run"),
    "checkpoint-gpu": ("checkpoint_gpu", "run"),
    "kernels": ("kernels", "run"),
}
NEED_GPU = {
    "gpu",
    "creation-gpu",
    "random-gpu",
    "first-calls",
    "bus",
    "host",
    "ranks-gpu",
    "links-gpu",
    "views-gpu",
    "quantized-gpu",
    "packing",
    "sync-gpu",
    "publish-gpu",
    "checkpoint-gpu",
    "kernels",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; the default is all")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    parser.add_argument("--chart", type=Path, help="also draw the gpu suite in this SVG file")
    parser.add_argument("--quick", action="store_true", help="leave out the slowest peers")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"unknown suites: {', '.join(sorted(unknown))}")

    rows: list[common.Row] = []
    for suite in arguments.suites or SUITES:
        if suite in NEED_GPU and sm.num_gpus() == 0:
            print(f"\n{suite}: skipped, there is no GPU")
            continue
        print(f"\n{suite}")
        module, function = SUITES[suite]
        for row in getattr(importlib.import_module(module), function)(not arguments.quick):
            print(row, flush=True)
            rows.append(row)
    if arguments.json:
        figures = [dataclasses.asdict(row) | {"met": row.met} for row in rows]
        arguments.json.write_text(json.dumps(figures, indent=1) + "\n")
    if arguments.chart:
        arguments.chart.write_text(chart.draw(rows))


if __name__ == "__main__":
    main()
