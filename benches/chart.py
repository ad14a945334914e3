#!/usr/bin/env python3
"""Draw each op's share of the floor beside that of PyTorch's best, as SVG on standard output."""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

from score import best_peer, identity

LEFT, PANEL, GAP, TOP, LINE = 170, 250, 50, 54, 26
SIDES = (("opforge", "#1f6fb2"), ("PyTorch, the better of eager and compiled", "#d98e32"))


def text(x: float, y: float, words: str, anchor: str = "start", colour: str = "#222") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ours", type=Path)
    parser.add_argument("peers", type=Path)
    args = parser.parse_args()
    ours, peers = (json.loads(path.read_text()) for path in (args.ours, args.peers))
    times = {identity(row): row["opforge"] for row in ours["rows"]}
    rescale = peers["copy_gb_per_s"] / ours["copy_gb_per_s"]
    shares: dict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)
    for row in peers["rows"]:
        floor = row["floor"]
        shares[row["op"], row["pass"]].append((floor * rescale / times[identity(row)], floor / best_peer(row)))

    ops = list(dict.fromkeys(op for op, _ in shares))
    width, height = LEFT + 2 * (PANEL + GAP), TOP + LINE * len(ops) + 8
    print(f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif"'
          ' font-size="11">\n<rect width="100%" height="100%" fill="#fff"/>')
    for side, (name, colour) in enumerate(SIDES):
        print(text(LEFT + 70 * side, 18, f"■ {name}", colour=colour))
    for line, op in enumerate(ops):
        print(text(LEFT - 8, TOP + LINE * line + 14, op, "end"))
    for panel, direction in enumerate(("forward", "backward")):
        left = LEFT + panel * (PANEL + GAP)
        print(text(left, TOP - 10, f"{direction}, % of the floor"))
        for line, op in enumerate(ops):
            for side, of_rows in enumerate(zip(*shares[op, direction], strict=True)):
                share, top = geometric_mean(of_rows), TOP + LINE * line + 10 * side
                print(f'<rect x="{left}" y="{top}" width="{PANEL * share:.0f}" height="9" fill="{SIDES[side][1]}"/>')
                print(text(left + PANEL * share + 4, top + 9, f"{100 * share:.0f}"))
    print("</svg>")


if __name__ == "__main__":
    main()
