"""What the audit learns about a solver and a model before it searches."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oracle_adv as oa
from oracle_adv.checking.model import examine_model, most_solves_to_examine_model
from oracle_adv.checking.solver import examine_solver, most_solves_to_examine

KEY = jax.random.key(0)
XS = np.random.default_rng(0).uniform(-1, 1, (3, 16)).astype(np.float32)
BALL = oa.LpBall(0.5)
SINE = oa.ExternalOracle(np.sin)


def radii_of(constraint):
    return np.full(3, constraint.radius, np.float32)


def solver_examined(oracle, xs=XS, constraint=BALL, derivatives=False):
    radii = radii_of(constraint)
    found = examine_solver(
        oracle, xs, constraint, radii, key=KEY, chunk_size=16, derivatives=derivatives
    )
    assert found.num_solves <= 3 * most_solves_to_examine(oracle, xs, derivatives=derivatives)
    return found


def model_examined(model, oracle=SINE, xs=XS, constraint=BALL):
    return examine_model(
        model, oracle, xs, constraint, radii_of(constraint), key=KEY, chunk_size=16
    )


def random_noise(level):
    rng = np.random.default_rng(1)
    return lambda x: np.sin(x) * (1 + level * rng.normal(size=x.shape))


def loosely_converged(x):
    y = np.zeros_like(x)
    while np.any(unsettled := np.abs(0.5 * np.cos(y) + x - y) > 1e-3):
        y = np.where(unsettled, 0.5 * np.cos(y) + x, y)
    return y


@pytest.mark.parametrize(
    ("forward", "least", "most"),
    [
        (random_noise(1e-3), 7e-4, 2e-3),
        (lambda x: np.sin(x).round(4), 3e-5, 1e-4),
        (lambda x: np.sin(x).round(2), 2e-3, 1e-2),
        (loosely_converged, 5e-6, 1e-3),
        (lambda x, f=random_noise(1e-3): np.stack([101325 + x, f(x)]), 7e-4, 2e-3),  # noqa: B008
        (np.sin, 0, 0),
        (lambda x: np.sin(40 * x), 0, 0),
        (lambda x: 101325 + np.sin(x), 0, 0),
        (lambda x: np.abs(x - XS[0] - 0.01), 0, 3e-5),
    ],
    ids=[
        "random",
        "4 digits",
        "2 digits",
        "loose",
        "beside an offset",
        "smooth",
        "wiggly",
        "offset",
        "kinks",
    ],
)
def test_noise_is_measured(forward, least, most):
    oracle = oa.ExternalOracle(forward, dtype=np.float64)
    found = solver_examined(oracle)
    assert least <= found.noise == found.oracle.noise <= most
    assert (found.oracle is oracle) == (found.noise == 0)
    assert found.check is None and not found.undecided


def test_a_logarithm_over_a_wide_range_is_no_noise():
    oracle, ball = oa.ExternalOracle(np.log), oa.LpBall(1e7, lower=1e3, upper=1e6)
    assert solver_examined(oracle, np.float32([[2e5], [7e5], [4e5]]), ball).noise < 1e-4


def test_no_solve_is_spent_on_noise_where_no_difference_is_taken():
    assert solver_examined(oa.FunctionOracle(jnp.sin)).num_solves == 0


def test_measured_noise_does_not_excuse_a_random_solver():
    found = solver_examined(oa.ExternalOracle(random_noise(0.05)), derivatives=True)
    assert [check.name for check in found.check.failures] == ["determinism"]


@pytest.mark.parametrize("sign", [1, -1])
def test_an_adjoint_is_judged_inside_the_bounds_and_the_mask(sign):
    seen = []

    def forward(x):
        seen.append(x)
        return np.sin(x[1:])

    xs = XS.clip(0, 0.5)
    xs[:, 0] = 0.25
    ball = oa.LpBall(1.0, lower=0.0, upper=0.5, mask=np.arange(16) > 0)
    oracle = oa.ExternalOracle(forward, lambda x, w: np.r_[np.nan, sign * np.cos(x[1:]) * w])
    found = solver_examined(oracle, xs, ball, derivatives=True)
    assert found.check.ok == (sign == 1) and not found.undecided
    assert sign == 1 or "wrong sign" in found.check.failures[0].detail
    seen = np.array(seen)
    assert seen.min() >= 0 and seen.max() <= 0.5 and np.all(seen[:, 0] == 0.25)
    assert len(seen) == found.num_solves + 1  # One more finds the shape of the output.


@pytest.mark.parametrize("isolated", [1, 3])
def test_an_undecided_test_is_tried_at_the_next_input(isolated):
    def forward(x):
        distance = np.abs(x - XS[:isolated]).max(axis=1).min()
        return np.sin(x) * (np.nan if 0 < distance < 0.7 else 1)

    found = solver_examined(
        oa.ExternalOracle(forward, lambda x, w: np.cos(x) * w), derivatives=True
    )
    assert not found.check.failures and found.undecided == (isolated == 3)
    assert found.check.ok == (not found.undecided)


def doubling(x):
    return jax.lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, 2 * s[1]), (0, x))[1]


def called_back(x):
    return jax.pure_callback(
        np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x, vmap_method="expand_dims"
    )


FAULTY = {
    "stop_gradient": lambda x: jnp.sin(x) + 0.2 * jax.lax.stop_gradient(x * x),
    "a small channel": lambda x: jnp.stack([101325 + 1e3 * x, 1e-3 * jax.lax.stop_gradient(x)]),
    "round": lambda x: jnp.sin(x) + 0.2 * jnp.round(10 * x) / 10,
    "flat": lambda x: jnp.where(x[0] > 9, 1, 0 * x),
    "while_loop": doubling,
    "callback": called_back,
    "NaN": lambda x: jnp.where(x > 0, jnp.sqrt(x), 0),
}


@pytest.mark.parametrize("name", FAULTY)
def test_a_model_that_lacks_part_of_its_derivative_is_declared_to_have_none(name):
    found = model_examined(FAULTY[name])
    assert found.lacks_derivative and not found.model.has_vjp and found.num_solves == 0


def good_models():
    mlp = eqx.nn.MLP(16, 16, 32, 3, key=KEY, dtype=np.float32)
    return {
        "FNO": lambda: oa.FNO(1, 4, 8, depth=2, key=KEY),
        "ReLU": lambda: mlp,
        "scalar": lambda: lambda x: mlp(x)[0],
        "offset": lambda: lambda x: 101325 + mlp(x),
        "wiggly": lambda: lambda x: jnp.sin(60 * x),
        "bfloat16": lambda: lambda x: jnp.tanh(x.astype(jnp.bfloat16)).astype(x.dtype),
    }


@pytest.mark.parametrize("name", good_models())
def test_a_good_model_keeps_its_derivative(name):
    model = good_models()[name]()
    for radius in (0.5, 5.0) if name == "bfloat16" else (1e-3, 0.5, 5.0):
        found = model_examined(model, constraint=oa.LpBall(radius))
        assert found.model is model and not found.lacks_derivative, (radius, found.detail)


def test_a_detached_branch_in_pytorch_is_found():
    import torch

    assert not model_examined(oa.TorchModel(lambda x: torch.relu(x) + x * x)).lacks_derivative
    assert model_examined(oa.TorchModel(lambda x: torch.relu(x) + x.detach() * x)).lacks_derivative


def test_each_free_leaf_is_examined_and_no_pinned_one():
    def model(x):
        return x["u"] * jax.lax.stop_gradient(x["gain"]) + jnp.sqrt(x["pinned"])

    xs = {"u": XS, "gain": np.ones(3, np.float32), "pinned": np.zeros(3, np.float32)}
    for free in (True, False):
        ball = oa.LpBall(0.5, mask={"u": True, "gain": free, "pinned": False})
        found = model_examined(model, xs=xs, constraint=ball)
        assert found.lacks_derivative == free == ("gain" in found.detail)


def test_a_model_that_reads_frames_is_examined_on_frames():
    calls = []
    oracle = oa.Rollout(
        oa.ExternalOracle(lambda x: calls.append(x) or np.sin(x), output=16),
        inputs=[0, 1],
        target=3,
    )
    found = model_examined(lambda frames: frames[0] * frames[1], oracle)
    assert not found.lacks_derivative
    assert found.num_solves == len(calls) == most_solves_to_examine_model(oracle, XS)
    detached = model_examined(lambda frames: frames[0] * jax.lax.stop_gradient(frames[1]), oracle)
    assert detached.lacks_derivative
