"""Draws the worst cases of one model under each constraint, for the manual.

python benchmarks/worst_cases.py docs/constraints.png
"""

import sys

import jax
import numpy as np
from matplotlib.figure import Figure

import oracle_adv as oa
from oracle_adv.constraints.plausibility import assess_changes

POINTS = 64


def main(path: str) -> None:
    data_key, key = jax.random.split(jax.random.key(0))
    oracle = oa.Burgers(POINTS, viscosity=0.02)

    def draw(key):
        return oa.random_field(key, (POINTS,), oa.GaussianSpectrum(0.1))

    xs = np.asarray(jax.vmap(draw)(jax.random.split(data_key, 257)))
    xs = xs - xs.mean(axis=1, keepdims=True)
    xs = 0.3 * xs / xs.std()
    data, clean = xs[1:], xs[:1]
    model = oa.FNO(num_dims=1, modes=12, width=16, key=key)
    model = oa.train(model, oracle, data, key=key, epochs=60).model

    constraints = {
        "LpBall(0.1, rms=True)": oa.LpBall(0.1, rms=True),
        "LpBall(0.03, p=1, rms=True)": oa.LpBall(0.03, p=1, rms=True),
        "BandLimitedBall(0.1, 8, rms=True,\nkeep_mean=True)": oa.BandLimitedBall(
            0.1, 8, rms=True, keep_mean=True
        ),
        "DataBall(xs)": oa.DataBall(data),
    }
    figure = Figure(figsize=(12, 4.2), layout="constrained")
    columns = figure.subplots(2, len(constraints), sharex=True, sharey="row").T
    grid = np.arange(POINTS) / POINTS
    for (name, constraint), (inputs, outputs) in zip(constraints.items(), columns, strict=True):
        result = oa.attack(model, oracle, clean, constraint, key=key)
        error = float(result.error[0] / result.target_norm[0])
        inputs.plot(grid, clean[0], color="0.6", label="clean input")
        inputs.plot(grid, result.inputs[0], color="C3", label="worst case")
        inputs.set_title(name, fontsize=10, family="monospace")
        outputs.plot(grid, result.labels[0], color="k", label="solver")
        outputs.plot(grid, result.predictions[0], color="C0", linestyle="--", label="model")
        outputs.set_title(f"error {error:.1%}", fontsize=10)
        (verdict,) = assess_changes(data, clean, result.inputs) or [None]
        clean_error = float(result.clean_error[0] / result.clean_target_norm[0])
        print(f"{name!r}: {clean_error:.1%} to {error:.1%}. {verdict}")
    for axes in columns[0]:
        axes.legend(frameon=False, fontsize=9)
    figure.savefig(path, dpi=80)


if __name__ == "__main__":
    main(sys.argv[1])
