"""Hardening with a `horizon`, beside the usual ways to train a model that is rolled out.

    python benchmarks/rollouts.py [--equations ks kdv kolmogorov] [--networks fno conv]
        [--budgets time solves] [--seeds 0 1 2] [--tune] [--out runs/rollouts]

Every method goes on from one base model, which was trained on single steps of 256 states. It gets
the same CPU time, compilation apart, or the same number of further solver steps, on which the
baselines make as many updates as `horizon` does. An entry is the mean over the seeds of the median
valid time from 48 clean starts, then that from the same starts with white noise of the constraint's
radius, and the blow-ups of all of those in 1000 steps.

With `--tune`, each baseline first tries its settings on a seed of its own, and keeps the best. A
cell that was not tuned uses the first setting. The methods with a `horizon` are never tuned.
Results are saved as they finish, so an interrupted run can go on. It needs Exponax and pdequinox.
"""

import dataclasses
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar, Literal
from unittest import mock

import equinox as eqx
import exponax
import jax
import jax.numpy as jnp
import numpy as np
import pdequinox
import tyro
from guided import saved
from timing import print_header, print_row

import oracle_adv as oa

TUNING_SEED = 100
TRAINING_RUNS, STATES_PER_RUN, TEST_RUNS = 32, 8, 48
BASE_EPOCHS = 80
LONG_RUN = 1000
SOLVES = 2048
TRAINING_HORIZON = 50


@dataclasses.dataclass(frozen=True)
class Equation:
    """A stepper, with the steps that noise takes to settle and the steps that are compared."""

    step: Callable
    shape: tuple[int, ...]
    settling: int
    horizon: int
    seconds: float  # The CPU time of each method, for the FNO. The slower ResNet gets twice that.


@functools.cache
def equation_named(name):
    if name == "ks":
        step = exponax.stepper.KuramotoSivashinskyConservative(1, 22.0, 32, 0.25)
        return Equation(exponax.repeat(step, 2), (1, 32), settling=200, horizon=300, seconds=6)
    if name == "kdv":
        step = exponax.stepper.KortewegDeVries(1, 20.0, 32, 0.01)
        return Equation(exponax.repeat(step, 5), (1, 32), settling=20, horizon=1000, seconds=6)
    step = exponax.stepper.KolmogorovFlowVorticity(
        2, 2 * np.pi, 24, 0.05, diffusivity=0.03, injection_mode=2
    )
    return Equation(exponax.repeat(step, 2), (1, 24, 24), settling=300, horizon=200, seconds=30)


def new_model(network, shape, key):
    dims = len(shape) - 1
    if network == "conv":
        return pdequinox.arch.ClassicResNet(dims, 1, 1, hidden_channels=16, num_blocks=3, key=key)
    channels = {"in_channels": 1, "out_channels": 1}
    modes, width = (10, 16) if dims == 1 else (6, 8)
    return oa.FNO(dims, modes, width, depth=3, coordinates=dims > 1, key=key, **channels)


@eqx.filter_jit
def roll_out(step, starts, steps):
    return jax.vmap(oa.Recurrent(step, steps, all_frames=True))(starts)


class Cell:
    """The data and the base model of one equation, network and seed, made when first needed."""

    def __init__(self, equation, network, seed, out):
        self.equation, self.network, self.seed = equation_named(equation), network, seed
        self.folder = out / f"{equation}-{network}" / str(seed)
        self.key = jax.random.key(seed)
        self.oracle = oa.FunctionOracle(self.equation.step)

    def states(self, runs, stream):
        """Typical states: several from each of so many runs of the solver."""
        shape, settling = self.equation.shape, self.equation.settling
        noise = exponax.ic.RandomTruncatedFourierSeries(len(shape) - 1, cutoff=3, max_one=True)
        keys = jax.random.split(jax.random.fold_in(self.key, stream), runs)
        starts = jax.vmap(lambda key: noise(shape[-1], key=key))(keys)
        frames = roll_out(self.equation.step, starts, settling + 25 * STATES_PER_RUN)
        return np.asarray(frames)[:, settling::25]

    @functools.cached_property
    def xs(self):
        return self.states(TEST_RUNS, stream=0)[:TRAINING_RUNS].reshape(-1, *self.equation.shape)

    @functools.cached_property
    def frames(self):
        """The five states after each training input."""
        return np.asarray(roll_out(self.equation.step, self.xs, 5))

    @functools.cached_property
    def radius(self):
        return 0.04 * float(self.xs.std())

    def ball(self, share=1.0):
        return oa.LpBall(share * self.radius, rms=True)

    @functools.cached_property
    def base(self):
        model = new_model(self.network, self.equation.shape, self.key)
        model = oa.normalised(model, self.xs, self.xs)
        file = self.folder / "base.safetensors"
        if not file.exists():
            options = {"key": self.key, "epochs": BASE_EPOCHS, "progress": False}
            trained = oa.train(model, None, self.xs, outputs=self.frames[:, 0], **options)
            oa.save_model(file, trained.model)
        return oa.load_model(file, like=model)

    @functools.cached_property
    def test(self):
        """The clean and then the noisy starts, and the solver's rollouts from them."""
        clean = self.states(TEST_RUNS, stream=1)[:, 0]
        noise = np.random.default_rng(self.seed).normal(0, self.radius, clean.shape)
        starts = np.concatenate([clean, clean + np.float32(noise)])
        return starts, np.asarray(roll_out(self.equation.step, starts, self.equation.horizon))

    def score(self, model):
        """It uses nothing of the audit, so that a fault in that could not flatter a method."""
        starts, truth = self.test
        frames = np.asarray(roll_out(model, starts, LONG_RUN), float)
        frames, truth = (a.reshape(*a.shape[:2], -1) for a in (frames, truth))
        with np.errstate(all="ignore"):
            has_blown_up = ~(np.abs(frames).max(axis=(1, 2)) < 100 * np.abs(truth).max())
            ours, theirs = (
                (a - a.mean(-1, keepdims=True)) / a.std(-1, keepdims=True)
                for a in (frames[:, : truth.shape[1]], truth)
            )
            valid = np.cumprod((ours * theirs).mean(-1) >= 0.8, axis=1).sum(axis=1)
        return {
            "clean": float(np.median(valid[:TEST_RUNS])),
            "noisy": float(np.median(valid[TEST_RUNS:])),
            "blow_ups": int(has_blown_up.sum()),
        }


class DivertedChain(eqx.Module):
    """APEBench's diverted chain: the solver takes one step from each state of the model's rollout.

    It returns the differences of two such steps, whose gradient goes through the solver too.
    """

    model: Callable
    solver: Callable = eqx.field(static=True)

    def __call__(self, x):
        first = self.model(x)
        return jnp.stack([first - self.solver(x), self.model(first) - self.solver(first)])


def size_of(difference, _):
    return jnp.mean(jnp.sqrt(jnp.mean(difference.reshape(2, -1) ** 2, axis=1)))


class InputNoise(oa.AbstractSource):
    """Adds white noise to the input, and keeps the clean input's label."""

    keeps_label: ClassVar[bool] = True

    def draw(self, error, region, memory, key):
        x = region.input(region.boundary(jax.random.normal(key, region.origin.shape)))
        pair = oa.Labelled(x, x, jnp.int32(0))
        return oa.Draw(pair=pair, input=x, num_solves=jnp.int32(0), memory=None)


# Each method takes a cell, `oa.train` with the budget filled in, and a setting.
def one_step(cell, train, rate):
    return train(cell.base, None, cell.xs, outputs=cell.frames[:, 0], learning_rate=rate)


def unrolled(cell, train, rate):
    model = oa.Recurrent(cell.base, 5, all_frames=True)
    options = {"loss": oa.RelativeLoss(), "learning_rate": rate}
    return train(model, None, cell.xs, outputs=cell.frames, **options).model


def diverted_chain(cell, train, rate):
    model, zeros = DivertedChain(cell.base, cell.equation.step), np.zeros_like(cell.frames[:, :2])
    return train(model, None, cell.xs, outputs=zeros, loss=size_of, learning_rate=rate).model


def input_noise(cell, train, share):
    return train(cell.base, cell.oracle, cell.xs, cell.ball(share), source=InputNoise())


def random_source(cell, train, share, replay=3):
    source = oa.RandomSolver()
    return train(cell.base, cell.oracle, cell.xs, cell.ball(share), source=source, replay=replay)


def more_states(cell, _, rate):
    """Spends the solves on new states. Those that only let the runs settle are not counted."""
    starts = cell.states(TEST_RUNS, stream=2)[: SOLVES // (STATES_PER_RUN * 8)]
    starts = starts.reshape(-1, *cell.equation.shape)
    frames = np.concatenate([starts[:, None], roll_out(cell.equation.step, starts, 8)], axis=1)
    xs = np.concatenate([cell.xs, frames[:, :-1].reshape(-1, *cell.equation.shape)])
    ys = np.concatenate([cell.frames[:, 0], frames[:, 1:].reshape(-1, *cell.equation.shape)])
    options = {"key": cell.key, "epochs": 57, "learning_rate": rate, "progress": False}
    return oa.train(cell.base, None, xs, outputs=ys, **options).model


def hardening(cell, train, _):
    return train(cell.base, cell.oracle, cell.xs, cell.ball(), outputs=cell.frames[:, 0])


def with_horizon(cell, train, _, vjp=True):
    oracle = oa.FunctionOracle(cell.equation.step, vjp=vjp)
    return train(cell.base, oracle, cell.xs, cell.ball(), horizon=TRAINING_HORIZON)


RATES = (1e-3, 4e-3)
OURS = {
    "hardening of one step": (hardening, (None,)),
    "horizon, random changes": (functools.partial(with_horizon, vjp=False), (None,)),
    "horizon": (with_horizon, (None,)),
}
METHODS = {
    "time": {
        "base model": (lambda cell, *_: cell.base, (None,)),
        "one step": (one_step, RATES),
        "five steps unrolled": (unrolled, RATES),
        "diverted chain": (diverted_chain, RATES),
        "input noise": (input_noise, (0.02, 0.2)),
        "random source": (random_source, (0.3, 1.0)),
        **OURS,
    },
    "solves": {
        "more states": (more_states, RATES),
        "random source": (functools.partial(random_source, replay=63), (0.3, 1.0)),
        **OURS,
    },
}


def train_within(cell, budget, *arguments, **options):
    train = functools.partial(oa.train, *arguments, key=cell.key, progress=False, **options)
    if budget == "solves":
        return train(max_solves=SOLVES).model
    train(epochs=1)  # This compiles.
    seconds = cell.equation.seconds * (2 if cell.network == "conv" else 1)
    with mock.patch("time.perf_counter", time.process_time):
        return train(max_seconds=seconds).model


def file_of(cell, budget, name, setting):
    return cell.folder / f"{budget}, {name}, {setting}.json"


def result_of(cell, budget, name, setting):
    method, _ = METHODS[budget][name]
    train = functools.partial(train_within, cell, budget)
    file = file_of(cell, budget, name, setting)
    return saved(file, lambda: cell.score(method(cell, train, setting)))["curve"]


def setting_for(tuning_cell, budget, name, *, tune):
    """The setting that did best on the tuning seed, or the first if they were not all tried."""
    _, settings = METHODS[budget][name]
    is_tuned = all(file_of(tuning_cell, budget, name, setting).exists() for setting in settings)
    if len(settings) == 1 or not (tune or is_tuned):
        return settings[0]

    def valid_time(setting):
        result = result_of(tuning_cell, budget, name, setting)
        return result["clean"] + result["noisy"]

    return max(settings, key=valid_time)


def main(
    equations: tuple[Literal["ks", "kdv", "kolmogorov"], ...] = ("ks", "kdv", "kolmogorov"),
    networks: tuple[Literal["fno", "conv"], ...] = ("fno", "conv"),
    budgets: tuple[Literal["time", "solves"], ...] = ("time", "solves"),
    seeds: tuple[int, ...] = (0, 1, 2),
    methods: tuple[str, ...] = (),
    tune: bool = False,
    out: Path = Path("runs/rollouts"),
):
    """Prints a table for each equation, network and budget, of all methods or the named ones."""
    for equation in equations:
        for network in networks:
            tuning_cell = Cell(equation, network, TUNING_SEED, out)
            cells = [Cell(equation, network, seed, out) for seed in seeds]
            for budget in budgets:
                title = f"{equation}, {network}, equal {budget}"
                print_header(title, "Setting", "Clean", "Noisy", "Blow-ups")
                for name in [name for name in METHODS[budget] if name in methods or not methods]:
                    setting = setting_for(tuning_cell, budget, name, tune=tune)
                    results = [result_of(cell, budget, name, setting) for cell in cells]
                    clean, noisy = (np.mean([r[k] for r in results]) for k in ("clean", "noisy"))
                    blow_ups = sum(result["blow_ups"] for result in results)
                    count = f"{blow_ups} of {2 * TEST_RUNS * len(cells)}"
                    print_row(name, str(setting or ""), f"{clean:.0f}", f"{noisy:.0f}", count)


if __name__ == "__main__":
    tyro.cli(main)
