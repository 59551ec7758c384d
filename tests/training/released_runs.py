"""Runs and settings as release 0.1.0 recorded them, which every later release must accept.

The fixtures were written by running this file as a program against that release:

    PYTHONPATH=<release 0.1.0>:tests python tests/training/released_runs.py

Do not write them again with newer code, and do not change a case: users hold such files. If a test
of them fails, teach `training/settings.py` or `training/checkpoint.py` to read what was recorded.
"""

import functools
import json
import tempfile
from pathlib import Path

import conftest  # noqa: F401  (It sets JAX's options.)
import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optax
from helpers import Linear

import oracle_adv as oa

FIXTURES = Path(__file__).parents[1] / "fixtures"
RECORD = FIXTURES / "checkpoints_0.1.0.json"
EPOCHS = 3
XS = np.float32(np.arange(48).reshape(6, 8) % 7) / 4
MATRIX = np.float32(np.arange(64).reshape(8, 8) % 5 - 2) / 8


def checkpoint_of(name):
    return FIXTURES / f"checkpoint_0.1.0_{name}.safetensors"


def with_exact_weights(model):
    """Checkpoints hold digests of the weights, and random ones differ between machines."""

    def fill(leaf):
        pattern = (np.arange(leaf.size) * 3 % 7 - 2.5) / 8
        return jnp.asarray(pattern.reshape(leaf.shape).astype(np.float32))

    return jax.tree.map(lambda leaf: fill(leaf) if eqx.is_inexact_array(leaf) else leaf, model)


def tiny_fno():
    return with_exact_weights(oa.FNO(1, 2, 2, depth=1, head_width=2, key=jax.random.key(0)))


def scaled_sine(x, scale=1.0):
    return scale * jnp.sin(x)


def tilted_loss(tilt):
    def loss(prediction, target):
        return jnp.sum((prediction - tilt * target) ** 2)

    return loss


def cubic(u, x):
    return u**3 + u - x


def tanh_vjp(x, w):
    return w / np.cosh(x) ** 2


def attacked_run():
    return {
        "model": oa.Adapted(Linear(MATRIX), pre=jnp.tanh, post=oa.Affine(np.float32(2))),
        "oracle": oa.FunctionOracle(scaled_sine, noise=1e-5),
        "constraint": oa.LpBall(0.5),
        "source": oa.Attacked(oa.Discrepancy(loss=tilted_loss(0.5)), oa.Add(0.3), steps=2),
        "optimiser": optax.adamw(optax.cosine_decay_schedule(1e-2, 10)),
        "loss": oa.SquaredLoss(),
        "replay": 1,
    }


def external_run():
    return {
        "model": Linear(MATRIX),
        "oracle": oa.ExternalOracle(np.tanh, tanh_vjp),
        "constraint": oa.BandLimitedBall(0.5, 2),
        "source": oa.RandomClean(0.25),
        "optimiser": optax.sgd(0.1, momentum=0.5),
        "schedule": oa.linear_decay,
        "max_solves": 100,
    }


def stored_run():
    return {"model": tiny_fno(), "oracle": None, "outputs": XS[::-1] / 2, "learning_rate": 1e-3}


# These are cheap enough to resume. Each was interrupted in its second epoch.
RUNS = {"attacked": attacked_run, "external": external_run, "stored": stored_run}


def arguments_of(name):
    shared = {"xs": XS, "key": jax.random.key(0), "epochs": EPOCHS, "progress": False}
    return shared | {"batch_size": 3, "attack_batch_size": 3} | RUNS[name]()


def settings():
    """Values for `train`'s arguments, of which only the recorded text is kept."""
    key = jax.random.key(0)
    mlp = with_exact_weights(eqx.nn.MLP(8, 8, 2, 1, dtype=np.float32, key=key))
    doubled = functools.partial(scaled_sine, scale=2.0)
    burgers = oa.Burgers(16, viscosity=0.125, time=0.25)
    return {
        "oracle": {
            "function": oa.FunctionOracle(scaled_sine),
            "lambda with status": oa.FunctionOracle(lambda x: (x, True), has_status=True),
            "black box": oa.FunctionOracle(jnp.sin, vjp=False, noise=1e-3),
            "twin": oa.FunctionOracle(scaled_sine, jvp=jnp.sin),
            "module": oa.FunctionOracle(mlp, jvp=False),
            "partial": oa.FunctionOracle(doubled),
            "pytree partial": oa.FunctionOracle(jax.tree_util.Partial(scaled_sine, scale=2.0)),
            "jitted function": oa.FunctionOracle(jax.jit(scaled_sine)),
            "jitted partial": oa.FunctionOracle(jax.jit(doubled)),
            "vmapped partial": oa.FunctionOracle(jax.vmap(doubled)),
            "filter_jit": oa.FunctionOracle(eqx.filter_jit(scaled_sine)),
            "filter_vmap": oa.FunctionOracle(eqx.filter_vmap(scaled_sine)),
            "checkpointed module": oa.FunctionOracle(jax.checkpoint(Linear(MATRIX))),
            "external": oa.ExternalOracle(np.tanh),
            "external with options": oa.ExternalOracle(
                np.tanh, tanh_vjp, output=(8,), dtype=np.float64, workers=2, noise=1e-6
            ),
            "burgers": burgers,
            "burgers with fixed steps": oa.Burgers(16, dt=0.125, checkpoints=2),
            "darcy": oa.Darcy(9),
            "darcy with options": oa.Darcy(9, source=2.0, tolerance=1e-4, max_steps=40),
            "navier-stokes rollout": oa.Rollout(
                oa.NavierStokes(8), 0.5, inputs=[0, 1], target=3, detach=[1]
            ),
            "approximated rollout": oa.Rollout(
                oa.FunctionOracle(jnp.sin),
                inputs=[0, 1],
                target=[2, 3],
                approximate=[1],
                approximation=scaled_sine,
            ),
            "resampled": oa.Resampled(burgers, 8),
            "borrowed": oa.BorrowedGradient(oa.ExternalOracle(np.tanh), oa.Resampled(burgers, 8)),
            "implicit": oa.ImplicitOracle(cubic, np.zeros(8, np.float32)),
            "implicit with options": oa.ImplicitOracle(
                cubic, scaled_sine, tolerance=1e-3, linear_solver=lx.LU()
            ),
        },
        "constraint": {
            "ball": oa.LpBall(0.5),
            "ball with options": oa.LpBall(
                XS[:, 0], np.inf, relative=True, scale=2.0, lower=0.0, upper=2.0, mask=XS[0] > 0
            ),
            "band": oa.BandLimitedBall(0.5, 2, rms=True),
            "flips": oa.Flips(3, low=3.0, high=12.0, mask=XS[0] > 0),
        },
        "source": {
            "reuse": oa.Reuse(0.5),
            "attacked": oa.Attacked(),
            "closure": oa.Attacked(oa.FixedTarget(loss=tilted_loss(0.5)), oa.Adaptive()),
            "model change": oa.Attacked(oa.ModelChange(q=1, relative=True), oa.Adam(0.1)),
            "stopped": oa.Attacked(oa.Discrepancy(True), oa.Accumulate(), steps=3, jitter=0.25),
            "nearest": oa.Attacked(oa.NearestTarget(XS, XS), oa.Add(0.1, steepest=False)),
            "physics": oa.Attacked(
                oa.Residual(cubic, tilted_loss(2.0), weights=(1, 2, 0)),
                oa.OptaxRule(optax.sgd(0.1)),
            ),
            "aligned": oa.Attacked(oa.Discrepancy(loss=oa.AlignedLoss())),
            "random solver": oa.RandomSolver(0.25),
            "random clean": oa.RandomClean(),
        },
        "loss": {
            "relative": oa.RelativeLoss(0.5),
            "squared": oa.SquaredLoss(),
            "closure": tilted_loss(0.5),
            "jitted partial": jax.jit(functools.partial(cubic)),
        },
        "model": {
            "normalised fno": with_exact_weights(oa.normalised(tiny_fno(), XS, XS)),
            "deeponet": with_exact_weights(
                oa.DeepONet((8,), 2, branch_depth=1, trunk_depth=1, key=key)
            ),
            "recurrent": oa.Recurrent(Linear(MATRIX), 2),
            "mlp": mlp,
        },
    }


def weights_of(model):
    leaves = jax.tree.leaves(eqx.filter(model, eqx.is_inexact_array))
    return np.concatenate([np.ravel(leaf) for leaf in leaves])


def write_fixtures():
    from oracle_adv.training import checkpoint
    from oracle_adv.training.settings import describe

    checkpoint._PAUSE = 0
    record = {"settings": {}, "finished": {}}
    for argument, cases in settings().items():
        for case, value in cases.items():
            record["settings"][f"{argument}: {case}"] = dict(describe(argument, value))
    for name in RUNS:
        with tempfile.TemporaryDirectory() as directory:
            copies = []

            def copy_checkpoint(_, path=Path(directory) / checkpoint.NAME, copies=copies):
                copies.append(path.read_bytes())
                return {}

            result = oa.train(**arguments_of(name), directory=directory, evaluate=copy_checkpoint)
        checkpoint_of(name).write_bytes(copies[1])
        record["finished"][name] = {
            "weights": [float(f"{weight:.6g}") for weight in weights_of(result.model)],
            "losses": [epoch.loss for epoch in result.history],
            "solves": [epoch.num_solves for epoch in result.history],
        }
    sections = [
        f'"{section}": {{\n'
        + ",\n".join(f'"{name}": {json.dumps(entry)}' for name, entry in entries.items())
        + "\n}"
        for section, entries in record.items()
    ]
    RECORD.write_text("{\n" + ",\n".join(sections) + "\n}\n")


if __name__ == "__main__":
    write_fixtures()
