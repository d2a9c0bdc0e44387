import argparse
import os
import platform
import sys
from pathlib import Path

from . import (  # noqa: F401 - importing registers the benchmarks
    builds,
    checkpoints,
    commands,
    docker_api,
    growth,
    images,
    integrations,
    networks,
    operations,
    projects,
    real_work,
    scale,
    stacks,
    wide,
)
from .chart import draw
from .harness import BENCHMARKS, open_bench


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Measure capsuled beside its peers.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(BENCHMARKS)}; by default all")
    parser.add_argument("--chart", metavar="FILE.svg", type=Path, help="draw the round trips there")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"no benchmark {unknown.pop()!r}")
    print(f"{os.cpu_count()} cores, Linux {platform.release()}, Python {platform.python_version()}\n")
    print("| Work | capsuled | Beside | Ratio | Target |\n|---|---|---|---|---|")
    missed = 0
    with open_bench() as bench:
        for name in arguments.names or BENCHMARKS:
            for row in BENCHMARKS[name](bench):
                print(row, flush=True)
                missed += not row.met
            bench.clear()
        if arguments.chart and bench.round_trips:
            arguments.chart.write_text(draw(bench.round_trips))
    return int(missed > 0)


sys.exit(main())
