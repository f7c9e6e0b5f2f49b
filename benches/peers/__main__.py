"""Times every folder of a models directory through Burst and through its peers, side by side.

    cargo build --release -p burst-cli
    pip install -r benches/peers/requirements.txt
    python benches/peers MODELS

Burst is called from one core and computes on another; its time includes writing every input and
reading every output. A peer runs in this process, on the core where Burst computes, and the cost of
calling it from Python is taken off. Each has one thread. They take turns in short rounds, and a
ratio is the median over the rounds of the peer's p50 divided by Burst's.
"""

import argparse
import os
import re
import sys
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

# A pool of BLAS threads, started when numpy is imported, would poll on the cores being timed.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

from chart import chart
from corpus import Model, find_models
from levels import hold_peers
from loading import Load, measure_load
from ours import Burst, CommandError, measure_peak
from results import PeerResult, Row, load_table, speed_table
from runtimes import LiteRt, OnnxRuntime, OpenVino, PeerError, Runtime, Session, check_outputs
from timing import Pace, median_ns

RELEASE_BUILD = Path(__file__).absolute().parents[2] / "target/release/burst"
# On cold caches, noise can make an idle call seem to cost as much as a tiny model's.
LEAST_NET_SHARE = 0.1


class Entrant(NamedTuple):
    runtime: Runtime
    session: Session
    result: PeerResult


def parse_arguments() -> argparse.Namespace:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("peers", description=__doc__, formatter_class=layout)
    add = parser.add_argument
    add("models", type=Path, help="folders with model.tflite or model.onnx, and case0/")
    add(
        "--only",
        nargs="+",
        default=[],
        metavar="TEXT",
        help="folders whose name holds any of these",
    )
    add("--rounds", type=int, help="default: 5, or 3 with --rate")
    add("--seconds", type=float, help="each side's time in a round; default: 0.08, or 15 periods")
    add("--rate", type=float, metavar="HZ", help="pace both sides, instead of calling back to back")
    add(
        "--isa",
        metavar="LEVEL",
        help="hold Burst to this instruction level, and the peers too where the CPU can",
    )
    add("--alone", action="store_true", help="time only Burst's steps, for single operations")
    add("--openvino", action="store_true", help="time OpenVINO too")
    add("--load", action="store_true", help="also compare load time and resident memory growth")
    add("--chart", type=Path, metavar="SVG", help="draw the ratios")
    add("--pin", type=int, nargs=2, metavar=("CLIENT", "SERVER"), help="default: the last two CPUs")
    add("--burst", type=Path, default=RELEASE_BUILD, help="default: the release build")
    args = parser.parse_args()
    args.pin = args.pin or sorted(os.sched_getaffinity(0))[-2:]
    if len(set(args.pin)) < 2:
        parser.error("two CPUs are needed")
    if any(not value > 0 for value in (args.rounds, args.seconds, args.rate) if value is not None):
        parser.error("--rounds, --seconds and --rate must be above zero")
    if args.alone and (args.rate or args.load):
        parser.error("--alone goes with neither --rate nor --load")
    return args


def enter(runtime: Runtime, model: Model) -> Entrant | None:
    try:
        session = runtime.loader(model)()
        check_outputs(session, model)
    except PeerError as error:
        print(f"{runtime.name} cannot run {model.name!r}: {str(error)[:300]!r}", file=sys.stderr)
        return None
    return Entrant(runtime, session, PeerResult(runtime.name))


def line_up(burst: Burst, model: Model, runtimes: list[Runtime]) -> tuple[Row, list[Entrant]]:
    first, *others = (enter(r, model) for r in runtimes if model.path.suffix in r.suffixes)
    if first is None:
        raise PeerError(f"{model.name!r} has no peer to compare with; leave it out with --only")
    second = next(filter(None, others), None)
    row = Row(model, burst.work(model), first.result, second.result if second else None)
    return row, [first, second] if second else [first]


def run_round(
    burst: Burst, field: list[tuple[Row, list[Entrant]]], pace: Pace, alone: bool
) -> None:
    runtimes = {runtime for _, entrants in field for runtime, _, _ in entrants}
    idle_ns = {runtime: median_ns(runtime.idle, pace) for runtime in runtimes}
    for row, entrants in field:
        if alone:
            row.rounds_ns.append(burst.steps_ns(row.model))
        else:
            ours = burst.bench(row.model, pace)
            row.rounds_ns.append(ours["p50_ns"])
            sizes = ours["load_resident_bytes"], ours["load_anonymous_bytes"]
            row.loads.append(Load(ours["load_ns"], *sizes))
        for runtime, session, result in entrants:
            gross = median_ns(session.call, pace)
            result.rounds_ns.append(max(gross - idle_ns[runtime], LEAST_NET_SHARE * gross))


def describe(runtimes: list[Runtime], level: str, held: bool, rate: float | None) -> str:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = [f"{runtime.name} {metadata.version(runtime.package)}" for runtime in runtimes]
    pace = f"at {rate:g} Hz" if rate else "back to back"
    machine = cpu[1] if cpu else os.uname().machine
    peers = ", ".join(versions) + (" held to the same" if held else "")
    return f"{machine}; one thread, {pace}; Burst at {level}, {peers}."


def compare(args: argparse.Namespace, models: list[Model]) -> None:
    burst = Burst(args.burst.absolute(), *args.pin)
    os.sched_setaffinity(0, {burst.server_cpu})
    if args.isa:
        os.environ["BURST_ISA"] = args.isa
    held = bool(args.isa) and hold_peers(args.isa)
    kinds: list[type[Runtime]] = [LiteRt, OnnxRuntime]
    kinds += [OpenVino] if args.openvino else []
    suffixes = {model.path.suffix for model in models}
    runtimes = [kind() for kind in kinds if suffixes.intersection(kind.suffixes)]
    field = [line_up(burst, model, runtimes) for model in models]
    rows = [row for row, _ in field]

    period = 1 / args.rate if args.rate else 0
    pace = Pace(max(0.02, 10 * period), args.seconds or max(0.08, 15 * period), args.rate)
    for _ in range(args.rounds or (3 if args.rate else 5)):
        run_round(burst, field, pace, args.alone)

    peak = measure_peak(rows[0].work.level)
    conditions = describe(runtimes, rows[0].work.level, held, args.rate)
    print(f"{speed_table(rows, peak)}\n\n{conditions}")
    if peak:
        floats, integers = peak.floats / 1e9, peak.integers / 1e9
        print(f"The core's peak at that level: {floats:.0f} GMAC/s in f32, {integers:.0f} in int8.")
    if args.chart:
        args.chart.write_text(chart(rows, conditions), encoding="utf-8")
    if args.load:
        for row, entrants in field:
            row.peer.load = measure_load(type(entrants[0].runtime), row.model)
        print(f"\n{load_table(rows)}")


def main() -> None:
    args = parse_arguments()
    models = find_models(args.models, args.only)
    if not models:
        sys.exit(f"no model folder in {str(args.models)!r} fits")
    try:
        compare(args, models)
    except (CommandError, PeerError, OSError, ImportError) as error:
        sys.exit(str(error))


main()
