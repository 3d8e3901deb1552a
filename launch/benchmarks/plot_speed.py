"""Plots training speed against prompt length, from the output of `pib speed --peer`.

python launch/benchmarks/plot_speed.py speed.json docs/figures/speed.png
"""

import json
import sys
from pathlib import Path

from pib_jax.pages import figures

if __name__ == "__main__":
    cases = json.loads(Path(sys.argv[1]).read_text())["cases"]
    cases = [case for case in cases if case["kind"] == "train" and "peers" in case]
    cases = [case for case in cases if case["recipe"] == "paper"]
    lines = {"pib_jax": cases}
    lines |= {f"PyTorch, {form}": [c["peers"][form] for c in cases] for form in cases[0]["peers"]}
    lengths = [case["prompt_length"] for case in cases]
    with figures.new_figure(6, 3.2) as figure:
        axes = figure.add_subplot(xlabel="Prompts per layer", ylabel="Training images per second")
        for number, rows in enumerate(lines.values()):
            style = figures.series_style(number)
            median, low, high = (
                [row[f"{which}images_per_second"] for row in rows]
                for which in ("", "slowest_", "fastest_")
            )
            axes.plot(lengths, median, **style)
            axes.fill_between(lengths, low, high, color=style["color"], alpha=0.15, linewidth=0)
        axes.set(xticks=lengths, ylim=(0, None))
        figures.legend(figure, {name: figures.series_style(n) for n, name in enumerate(lines)})
        Path(sys.argv[2]).write_bytes(figures.render(figure))
