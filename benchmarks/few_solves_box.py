"""Refitting a scikit-learn model on more runs of a design space: `propose` beside Sobol points.

    python benchmarks/few_solves_box.py [--boxes ignition borehole piston] [--models process mlp]
                                        [--seeds 1 2 3] [--out runs/few_solves]

Each model starts from 64 Sobol points. `propose` adds rounds of 64, with a refit after each. The
baselines go on with the Sobol sequence, or draw random points. The RMSE is over 2048 random points.
The worst error is over those, all corners and 512 points on faces, since that is where it lies.
Both are shares of the output's spread. Results are saved as they finish, so an interrupted run can
go on. `ignition` needs Cantera.
"""

import functools
import itertools
import warnings
from pathlib import Path

import jax
import numpy as np
import tyro
from guided import saved
from guided_box import FUNCTIONS, between
from matching import OURS, plot_curves, solves_to_match
from matplotlib.figure import Figure
from scipy.stats import qmc
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from timing import print_header, print_row

import oracle_adv as oa

STORED = ROUND = 64
RANDOM_TESTS = 2048
MOST_FITTED = STORED + OURS  # A process's kernel is fitted to at most so many pairs.


def ignition(unit):
    """The logarithm of hydrogen's ignition delay. The last of six parameters is a category."""
    import cantera

    gas = cantera.Solution("h2o2.yaml", transport_model=None)

    def delay(temperature, log_pressure, log_ratio, dilution, steam, diluent):
        fuel = 2 * 10**log_ratio
        mixture = {"H2": fuel, "O2": 1, "H2O": steam, "AR" if diluent else "N2": dilution}
        gas.TPX = temperature, 1e5 * 10**log_pressure, mixture
        network = cantera.ReactorNet([reactor := cantera.IdealGasReactor(gas, clone=False)])
        network.rtol = 1e-6
        path = [(temperature, 0.0)]
        while path[-1][0] < temperature + 100:
            time = network.step()
            path.append((reactor.T, time))
        return np.interp(temperature + 100, *zip(*path[-2:], strict=True))

    parameters = between(unit, [950, 0, -0.5, 2, 0, 0], [1400, 1.5, 0.5, 10, 1, 1])
    return np.log10([delay(*row) for row in parameters.T])


BOXES = {"ignition": (ignition, 6), **FUNCTIONS}


def is_category(name, size):
    return (np.arange(size) == size - 1) & (name == "ignition")


def fit_model(kind, inputs, outputs, seed):
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        if kind == "mlp":
            network = MLPRegressor(
                hidden_layer_sizes=(32, 32),
                activation="tanh",
                solver="lbfgs",
                max_iter=1000,
                tol=0,
                random_state=seed,
            )
            pipeline = make_pipeline(StandardScaler(), network)
            scaled = TransformedTargetRegressor(pipeline, transformer=StandardScaler())
            return scaled.fit(inputs, outputs)
        kernel = kernels.ConstantKernel() * kernels.Matern(np.ones(inputs.shape[1]), nu=2.5)
        process = GaussianProcessRegressor(kernel, alpha=1e-6, normalize_y=True)
        process.fit(inputs[:MOST_FITTED], outputs[:MOST_FITTED])
        return process.set_params(kernel=process.kernel_, optimizer=None).fit(inputs, outputs)


def test_points(name, out):
    """The inputs to judge on, of which the first are uniform, and their outputs."""
    function, size = BOXES[name]
    rng = np.random.default_rng(2027)
    faces = rng.uniform(size=(512, size))
    faces = np.where(rng.uniform(size=faces.shape) < 0.5, faces.round(), faces)
    corners = list(itertools.product([0.0, 1.0], repeat=size))
    inputs = np.vstack([rng.uniform(size=(RANDOM_TESTS, size)), faces, corners])
    inputs = np.where(is_category(name, size), inputs.round(), inputs)
    return inputs, np.array(saved(out / f"{name}.json", lambda: function(inputs).tolist())["curve"])


def run(name, kind, method, seed, solves, out):
    """The errors after each number of new solves."""
    function, size = BOXES[name]
    categorical = is_category(name, size)
    tests, truth = test_points(name, out)

    def errors_of(model):
        errors = np.abs(model.predict(tests) - truth) / truth[:RANDOM_TESTS].std()
        uniform = errors[:RANDOM_TESTS]
        return {"rmse": np.sqrt(np.mean(uniform**2)), "worst": errors.max(), "inner": uniform.max()}

    points = qmc.Sobol(size, rng=seed).random(4096)[: STORED + max(solves)]
    if method == "random":
        points[STORED:] = np.random.default_rng(seed).uniform(size=points[STORED:].shape)
    points = np.where(categorical, points.round(), points)
    if method != "propose":
        outputs = function(points)
        ends = {count: STORED + count for count in solves}
        return {
            count: errors_of(fit_model(kind, points[:end], outputs[:end], seed))
            for count, end in ends.items()
        }

    box = oa.Box(np.zeros(size), np.ones(size), categorical=categorical)
    inputs, outputs = points[:STORED], function(points[:STORED])
    model = fit_model(kind, inputs, outputs, seed)
    curve = {}
    for key in jax.random.split(jax.random.key(seed), OURS // ROUND):
        wrapped = oa.ExternalModel(model.predict, batched=True, dtype=np.float64)
        new = oa.propose(wrapped, inputs, outputs, box, count=ROUND, key=key).astype(float)
        inputs, outputs = np.vstack([inputs, new]), np.append(outputs, function(new))
        model = fit_model(kind, inputs, outputs, seed)
        curve[len(inputs) - STORED] = errors_of(model)
    return curve


def main(
    boxes: tuple[str, ...] = ("ignition", "borehole", "piston"),
    models: tuple[str, ...] = ("process", "mlp"),
    seeds: tuple[int, ...] = (1, 2, 3),
    baselines: tuple[str, ...] = ("Sobol", "random"),
    solves: tuple[int, ...] = (64, 128, 256, 512, 1024),
    out: Path = Path("runs/few_solves"),
):
    """Prints a table of medians over the seeds at 256 new solves, and draws the curves.

    Args:
        boxes: The simulators. `friedman` is the one to tune on.
        models: `process` is a Gaussian process, and `mlp` a multilayer perceptron.
        seeds: They draw the stored runs. Seed 0 is the one to tune on.
        baselines: `Sobol`, which the table compares with, and `random`.
        solves: Where the baselines are measured. They must include 256.
        out: Where the results and the picture go.
    """
    figure = Figure(figsize=(3.4 * len(boxes), 2.7 * len(models)), layout="constrained")
    panels = figure.subplots(len(models), len(boxes), squeeze=False).flat
    kinds = ("worst", "inner", "rmse")
    print_header("Model", "Box", "Worst / Sobol's", "On random points", "RMSE / Sobol's", "")
    ratios = {model: [] for model in models}
    for (model, name), axes in zip(itertools.product(models, boxes), panels, strict=True):
        results = {
            method: [
                saved(
                    out / f"{name}-{model}-seed{seed}" / f"{method}.json",
                    functools.partial(run, name, model, method, seed, solves, out),
                )["curve"]
                for seed in seeds
            ]
            for method in ("propose", *baselines)
        }
        own = [
            [ours[str(OURS)][kind] / theirs[str(OURS)][kind] for kind in kinds]
            for ours, theirs in zip(results["propose"], results["Sobol"], strict=True)
        ]
        ratios[model] += own
        curves = {
            method: {int(n): np.median([curve[n]["worst"] for curve in runs]) for n in runs[0]}
            for method, runs in results.items()
        }
        medians = (f"{ratio:.2f}" for ratio in np.median(own, axis=0))
        print_row(model, name, *medians, solves_to_match(curves, baselines))
        plot_curves(axes, curves, title=f"{name}, {model}", ylabel="Worst error / spread")
    for model, own in ratios.items():
        print_row(model, "all", *(f"{ratio:.2f}" for ratio in np.median(own, axis=0)), "")
    figure.savefig(out / "boxes.png", dpi=110)


if __name__ == "__main__":
    tyro.cli(main)
