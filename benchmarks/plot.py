"""CER against minutes of training, from the rows that compare.py printed for one corpus.

python benchmarks/plot.py IMAGE < ROWS
"""

import sys
from collections import defaultdict

from matplotlib.figure import Figure

if __name__ == "__main__":
    curves = defaultdict(list)
    for line in sys.stdin:
        if len(cells := line.strip("| \n").split(" | ")) == 8 and cells[3][0].isdigit():
            corpus, _, system, minutes, _, _, cer, _ = cells
            curves[system].append((float(minutes), float(cer)))
    figure = Figure((6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for system, points in curves.items():
        axes.plot(*zip(*sorted(points), strict=True), "o-", label=system)
    axes.set(title=corpus, xlabel="minutes of training", ylabel="test CER (%)", xlim=0, ylim=0)
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(sys.argv[1], dpi=120)
