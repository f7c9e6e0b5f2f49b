"""Draws latency and CPU cost against the call rate, from the JSON lines of the `waiting` benchmark."""

import argparse
import json
from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure

PEERS = {
    "Burst": ("Burst", "#2f81f7"),
    "IceoryxEvents": ("iceoryx2, sleeping on events", "#d4762c"),
    "UnixSocket": ("Unix socket", "#8957e5"),
    "Bare": ("bare exchange, never sleeping", "#7d8590"),
}
PANELS = [
    ("p50_ns", 1e-3, "median round trip, µs"),
    ("server_cpu", 100.0, "server CPU, % of a core"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="what `waiting --json paced-` printed")
    parser.add_argument("chart", type=Path, help="the SVG or PNG file to write")
    args = parser.parse_args()
    rows = [json.loads(line) for line in args.results.read_text().splitlines()]
    paced = [row for row in rows if row["case"].startswith("paced-")]

    rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    for place, (field, scale, title) in enumerate(PANELS, start=1):
        axes = figure.add_subplot(1, len(PANELS), place)
        for peer, (label, colour) in PEERS.items():
            own = [row for row in paced if row["peer"] == peer]
            rates = [float(row["case"].removeprefix("paced-")) for row in own]
            axes.loglog(rates, [row[field] * scale for row in own], "o-", color=colour, label=label)
        axes.set(xlabel="calls a second", title=title)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(PEERS))
    figure.savefig(args.chart, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
