import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import gap

import oracle_adv as oa

XS = np.float32(np.arange(12).reshape(4, 3) / 10)
KEY = jax.random.key(0)


class Sine:
    """A solver with a state, which notes what it is given."""

    def __init__(self, **options):
        self.seen, self.adjoints = [], 0
        self.oracle = oa.ExternalOracle(
            self.forward, self.scale, self.scale, has_state=True, **options
        )

    def forward(self, x):
        self.seen.append((x.shape, x.dtype))
        y, slope = np.sin(x), np.cos(x)
        x[...] = 0  # Solvers may overwrite their input.
        return y, slope

    def scale(self, x, v, slope):
        self.adjoints += 1
        return slope * v


@pytest.mark.parametrize("batched", [False, True])
def test_it_composes_with_every_transformation(batched, dtype):
    oracle, xs = Sine(output=(3,), batched=batched).oracle, XS.astype(dtype)
    nested = jax.jit(jax.vmap(jax.vmap(oracle)))(xs.reshape(2, 2, 3))
    assert nested.dtype == dtype and gap(nested.reshape(4, 3), np.sin(xs)) < 1e-6
    assert gap(jax.vmap(jax.grad(lambda x: oracle(x).sum()))(xs), np.cos(xs)) < 1e-6
    for jacobian in (jax.jacfwd, jax.jacrev):
        assert gap(jax.jit(jacobian(oracle))(xs[1]), np.diag(np.cos(xs[1]))) < 1e-6


def test_one_solve_serves_the_shape_the_value_and_the_gradient():
    solver = Sine(dtype=np.float64)
    y, pullback = solver.oracle.vjp(XS[1])
    assert gap(pullback(XS[2]), np.cos(XS[1]) * XS[2]) < 1e-6 and y.dtype == np.float32
    assert solver.seen == [((3,), np.float64)]


@pytest.mark.parametrize("batched", [False, True])
def test_an_attack_makes_only_the_calls_that_it_reports(batched):
    solver = Sine(output=3, batched=batched)
    result = oa.attack(lambda x: x, solver.oracle, XS, oa.LpBall(0.5), key=KEY, steps=5)
    rows = sum(shape[0] if batched else 1 for shape, _ in solver.seen)
    assert rows == result.num_solves.sum() == 4 * 6 and solver.adjoints == (5 if batched else 20)


def test_a_pullback_outlives_later_solves():
    oracle = Sine().oracle
    pullbacks = [oracle.vjp(x)[1] for x in XS]
    assert gap([pullback(np.ones(3, np.float32)) for pullback in pullbacks], np.cos(XS)) < 1e-6


def test_samples_run_at_once_even_on_large_grids():
    meeting = threading.Barrier(3, timeout=20)
    oracle = oa.ExternalOracle(lambda x: meeting.wait() * 0 + x.sum(), output=(), workers=3)
    assert oa.label(oracle, np.ones((6, 200, 200), np.float32)).ok.all()


def raising(x):
    raise KeyError("no such mesh")


def program(x):
    subprocess.run(
        [sys.executable, "-c", "exit('licence expired')"], check=True, capture_output=True
    )


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (raising, "KeyError: 'no such mesh'"),
        (lambda x: x[..., :2], "shape"),
        (lambda x: None, "real numbers"),
        (lambda x: sys.exit(2), "sys.exit(2)"),
        (lambda x: threading.Event().wait(30), "timeout=0.5"),
        (program, "licence expired"),
    ],
    ids=["raises", "shape", "nothing", "exits", "hangs", "program"],
)
def test_a_failure_stays_with_its_sample(fault, message, batched, caplog):
    def forward(x):
        return fault(x) if XS[2, 0] in x else 2 * x

    oracle = oa.ExternalOracle(forward, batched=batched, timeout=0.5 if "time" in message else None)
    pairs = oa.label(oracle, XS)
    assert pairs.status.tolist() == [0, 0, oa.Status.FAILED, 0] and np.isnan(pairs.labels[2]).all()
    assert np.array_equal(pairs.labels[3], 2 * XS[3])
    assert "At sample 2" in caplog.text and message in caplog.text
    assert message in oracle.explain(XS[2])


def test_the_shape_is_found_past_a_failing_first_sample():
    oracle = oa.ExternalOracle(lambda x: x[:2] if x[0] else raising(x))
    assert oa.label(oracle, XS).ok.tolist() == [False, True, True, True]
    with pytest.raises(RuntimeError, match="no such mesh"):
        oa.label(oa.ExternalOracle(raising), XS)
    with pytest.raises(ValueError, match="output=shape"):
        jax.jit(oa.ExternalOracle(np.sin))(XS[0])


@pytest.mark.parametrize("free", [("field",), ("viscosity",), ("field", "viscosity")])
def test_pytrees_with_a_choice_of_leaves(free):
    def forward(x):
        return {"mean": x["field"].mean() * x["viscosity"], "copy": x["field"]}

    def model(x):
        return {"mean": jnp.zeros((), np.float32), "copy": x["field"]}

    xs = {"field": 1 + XS, "viscosity": np.full(4, 0.01, np.float32)}
    mask = {name: name in free for name in xs}
    ball = oa.LpBall(1.0, np.inf, scale={"field": 0.1, "viscosity": 0.005}, mask=mask)
    result = oa.attack(model, oa.ExternalOracle(forward), xs, ball, key=KEY, steps=4)
    for name, step in (("field", 0.1), ("viscosity", 0.005)):
        assert gap(result.inputs[name], xs[name] + step * mask[name]) < 1e-5


def test_it_trains_and_rolls_out():
    from helpers import Linear

    step = oa.ExternalOracle(lambda x: (0.5 * x + 1, None), lambda x, w, _: 0.5 * w, has_state=True)
    oracle, model = oa.Rollout(step, inputs=[0, 1], target=2), Linear(np.zeros(2, np.float32))
    options = {"key": KEY, "epochs": 80, "learning_rate": 0.1, "progress": False}
    assert (
        gap(oa.train(model, oracle, XS, oa.LpBall(1.0), **options).model.matrix, [-0.5, 1.5]) < 0.02
    )
