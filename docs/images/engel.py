"""Draw engel.png, the picture in the README. Run it from the top of the checkout."""

from pathlib import Path

import matplotlib.pyplot as plt

import lossmith as ls

TABLE = "examples/engel.csv"
fits = {
    "Squared error assumes a constant spread": ls.fit("foodexp ~ income", TABLE),
    "Gamma noise, with its spread modelled": ls.fit("foodexp ~ log(income)", TABLE, "gamma", sigma="~ log(income)"),
}
figure, axes = plt.subplots(1, 2, figsize=(9.6, 3.6), sharey=True, layout="constrained")
for ax, (title, fit) in zip(axes, fits.items(), strict=True):
    fit.plot.fan(ax=ax)
    ax.set_title(title, loc="left", fontsize=11, fontweight="bold")
    # One very rich household lies beyond the right edge.
    ax.set(xlim=(300, 3000), ylim=(0, 2300), xlabel="household income", ylabel="spending on food")
    ax.label_outer()
figure.savefig(Path(__file__).with_suffix(".png"), dpi=110)
