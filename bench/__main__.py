"""Time the operator against a copy and its peers, on this machine's GPU, NPU or CPU."""

import argparse
import math
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from moe_finalize import backends
from moe_finalize.cli.flags import positive
from moe_finalize.cli.output import print_facts
from moe_finalize.cli.tune import OUT_OF_TIME

from . import records, report
from .cases import MERGES, SHAPES, SUITES, VARIANTS, Case, Suite
from .contender import Call, Contender, Refused, Run
from .measure import Bench
from .ours import INTERFACES
from .peers import PEERS


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=["quick"])
    parser.add_argument("--models", nargs="+", choices=SHAPES, help="in place of the suites' own")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, help="likewise")
    parser.add_argument("--tokens", nargs="+", type=positive, help="likewise")
    parser.add_argument("--peers", nargs="*", choices=[peer.name for peer in PEERS], help="default: all")
    parser.add_argument("--results", type=Path, metavar="FILE", help="save each case there, and skip those it has")
    parser.add_argument("--budget", type=float, default=math.inf, metavar="SECONDS", help="start no case after that")
    return parser.parse_args(argv)


def _barred(reason: str, case: Case, call: Call) -> Run:
    raise Refused(reason)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    deadline = time.monotonic() + arguments.budget
    given = {name: value for name in Suite._fields if (value := getattr(arguments, name))}
    cases = dict.fromkeys(case for name in arguments.suites for case in SUITES[name]._replace(**given).cases())
    if not cases:
        sys.exit(f"Only {', '.join(MERGES)} have a merge.")
    bench = Bench(backends.local_device())
    print_facts({**bench.setup, "copy_bandwidth": f"{bench.copy_bandwidth:.1f} GB/s"})

    earlier = [r for r in records.history(arguments.results) if r.setup == bench.setup] if arguments.results else []
    crashes = {
        name: f"crashed in {r.case}: {r.results[name].reason}" for r in earlier for name in r.with_status("crashed")
    }
    contenders: list[Contender] = [
        contender._replace(bind=partial(_barred, crashes[contender.name])) if contender.name in crashes else contender
        for contender in (*INTERFACES, *(p for p in PEERS if arguments.peers is None or p.name in arguments.peers))
        if bench.device.type in contender.devices
    ]
    entrants = {case: [contender for contender in contenders if case.kind in contender.kinds] for case in cases}
    done = {r.case: r for r in earlier if r.case in cases and all(c.name in r.results for c in entrants[r.case])}
    done = {case: record for case, record in done.items() if not record.with_status("crashed")}
    for case in [case for case in cases if case not in done]:
        if time.monotonic() > deadline:
            break
        with torch.no_grad():
            record = bench.measure(case, entrants[case])
        if arguments.results:
            records.append(arguments.results, record)
        for name in record.with_status("crashed"):
            print(f"{name} crashed in {case}: {record.results[name].reason}", file=sys.stderr)
            return 1 if "ours" in record.results[name].tags else OUT_OF_TIME  # the next run goes on without the peer
        print(report.case_line(record), flush=True)
        done[case] = record

    for table in report.tables(list(done.values())):
        table.show()
    if len(done) < len(cases):
        print(f"The budget ran out after {len(done)} of {len(cases)} cases.")
        return OUT_OF_TIME
    ours = [result for record in done.values() for result in record.results.values() if "ours" in result.tags]
    return int(any(result.status in ("wrong", "failed") for result in ours))


if __name__ == "__main__":
    sys.exit(main())
