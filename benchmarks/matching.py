"""Curves of error against solves, each a dictionary from the solves to the error."""

import math

import numpy as np

OURS = 256  # The solves of `propose` that the baselines must match.


def solves_to_match(curves, baselines):
    """Says how many solves the best baseline needs, by interpolating its curve in logarithms."""
    measured = [name for name in baselines if name in curves]
    if OURS not in curves.get("propose", {}) or not measured:
        return f"There is no comparison at {OURS} solves yet."
    target = curves["propose"][OURS]

    def needed(name):
        solves, errors = np.log(sorted(curves[name].items())).T
        if errors.min() > math.log(target):
            return math.inf
        first = np.argmax(errors <= math.log(target))
        around = [first, max(first - 1, 0)]
        return math.exp(np.interp(math.log(target), errors[around], solves[around]))

    best = min(measured, key=lambda name: (needed(name), min(curves[name].values())))
    if needed(best) == math.inf:
        return f"No baseline matches our {OURS} solves, not even {best} with {max(curves[best])}."
    bound = "at most" if math.isclose(needed(best), min(curves[best])) else "about"
    return (
        f"The best baseline, {best}, needs {bound} {needed(best):.0f} solves to match our {OURS}."
    )


def plot_curves(axes, curves, *, title, ylabel):
    """Draws each method in one panel, and the starting model as a level."""
    for method, curve in curves.items():
        if method == "base":
            axes.axhline(curve[0], color="grey", linestyle=":", label=method)
        else:
            width = 2.5 if method == "propose" else 1
            axes.plot(
                *zip(*sorted(curve.items()), strict=True), "o-", linewidth=width, label=method
            )
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.set(title=title, xlabel="New solves", ylabel=ylabel, ylim=(0, None))
    axes.legend(fontsize="small")
