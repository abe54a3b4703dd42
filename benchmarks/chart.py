"""The README's chart."""

import matplotlib.pyplot as plt


def draw(panels, path):
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "safeckpt", "font.size": 10})
    figure, axes = plt.subplots(1, len(panels), figsize=(11, 2.4), layout="constrained")
    for axis, (title, contenders) in zip(axes, panels.items(), strict=True):
        names = list(contenders)[::-1]
        colours = ["#0b6e4f" if name == "safeckpt" else "#b8bec4" for name in names]
        bars = axis.barh(names, [contenders[name].median() for name in names], color=colours)
        axis.bar_label(bars, fmt="%.2f s", padding=3)
        axis.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axis.margins(x=0.3)
        axis.tick_params(left=False, bottom=False, labelbottom=False)
        axis.spines[:].set_visible(False)
    figure.savefig(path, metadata={"Date": None})
