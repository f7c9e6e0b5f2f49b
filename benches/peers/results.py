"""What was measured, and its Markdown tables."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import geometric_mean, median

from corpus import Model
from loading import Load
from ours import Peak, Work


@dataclass
class PeerResult:
    name: str
    rounds_ns: list[float] = field(default_factory=list)
    load: Load | None = None


@dataclass
class Row:
    model: Model
    work: Work
    peer: PeerResult
    """LiteRT or ONNX Runtime, whichever the format belongs to."""
    openvino: PeerResult | None = None
    rounds_ns: list[float] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)

    def ratios(self, peer: PeerResult) -> list[float]:
        return [theirs / ours for theirs, ours in zip(peer.rounds_ns, self.rounds_ns, strict=True)]

    @property
    def ratio(self) -> float:
        return median(self.ratios(self.peer))


def mean_ratio(rows: list[Row]) -> float:
    return geometric_mean(row.ratio for row in rows)


def duration(ns: float) -> str:
    scale, unit = (1e6, "ms") if ns >= 999_500 else (1e3, "us")
    return f"{ns / scale:.{2 if ns < 10 * scale else 1 if ns < 100 * scale else 0}f} {unit}"


def speed_table(rows: list[Row], peak: Peak | None) -> str:
    against_openvino = [median(row.ratios(row.openvino)) for row in rows if row.openvino]
    lines = [["Model", "Peer", "Peer p50", "Burst p50", "Ratio", "Rounds", "GMAC/s", "Of peak"]]
    lines[0] += ["OpenVINO p50", "Ratio"] if against_openvino else []
    for row in rows:
        ours, ratios = median(row.rounds_ns), row.ratios(row.peer)
        line = [row.model.name, row.peer.name, duration(median(row.peer.rounds_ns)), duration(ours)]
        line += [f"{row.ratio:.2f}x", f"{min(ratios):.2f}-{max(ratios):.2f}"]
        line += [f"{(row.work.on_floats + row.work.on_integers) / ours:.1f}"]
        line += [f"{peak.least_ns(row.work) / ours:.0%}" if peak else "-"]
        if other := row.openvino:
            line += [duration(median(other.rounds_ns)), f"{median(row.ratios(other)):.2f}x"]
        lines.append(line)
    lines.append(["Geometric mean", "", "", "", f"{mean_ratio(rows):.2f}x", "", "", ""])
    lines[-1] += ["", f"{geometric_mean(against_openvino):.2f}x"] if against_openvino else []
    return markdown(lines)


def load_table(rows: list[Row]) -> str:
    lines = [["Model", "Peer", "Peer load", "Burst load", "Peer resident", "Burst resident"]]
    lines[0] += ["Peer anonymous", "Burst anonymous"]
    for row in rows:
        if theirs := row.peer.load:
            times = theirs.ns, median(load.ns for load in row.loads)
            sizes = [theirs.resident_bytes, median(load.resident_bytes for load in row.loads)]
            sizes += [theirs.anonymous_bytes, median(load.anonymous_bytes for load in row.loads)]
            cells = [*map(duration, times), *(f"{size / 2**20:.1f} MiB" for size in sizes)]
            lines.append([row.model.name, row.peer.name, *cells])
    return markdown(lines)


def markdown(lines: list[list[str]]) -> str:
    """A heading and rows, with two columns of text and then figures. Short rows are filled out."""
    columns = range(len(lines[0]))
    lines = [[cell.replace("|", r"\|") for cell in line] + [""] * len(columns) for line in lines]
    widths = [max(len(line[column]) for line in lines) for column in columns]

    def joined(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    rule = joined("-" * (widths[c] - 1) + ("-" if c < 2 else ":") for c in columns)
    heading, *body = (
        joined(f"{line[c]:{'<' if c < 2 else '>'}{widths[c]}}" for c in columns) for line in lines
    )
    return "\n".join([heading, rule, *body])
