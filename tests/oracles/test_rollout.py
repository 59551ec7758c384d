import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import NumpyOracle, gap, smooth_noise

import oracle_adv as oa

WEIGHTS = np.linspace(0.5, 1.5, 10, dtype=np.float32)
X = np.float32([0.3, -0.2, 0.9, 0.5])
EARLY, LATE, ALL = range(1, 6), range(6, 10), range(1, 10)


def step(x):
    return x + 0.2 * jnp.sin(jnp.roll(x, 1) * x + 1)


def model(frames):
    return jnp.sin(WEIGHTS @ frames)


def plain_frames(x):
    frames = [x]
    for _ in range(19):
        frames.append(step(frames[-1]))
    return frames


# The L3 gradient paths of the paper's Tables 16 and 24: detached, approximated, target stopped.
PATHS = {
    "full": ((), (), False),
    "approximate inputs": ((), ALL, False),
    "stop everything": ((*ALL, 19), (), False),
    "stop everything, by the objective": (ALL, (), True),
    **{f"D1-{last}": (range(1, last + 1), (), False) for last in (5, 6, 7, 8, 9)},
    "odd": (range(1, 10, 2), (), False),
    "even": (range(2, 10, 2), (), False),
    "D5-9": (range(5, 10), (), False),
    "W1-5 D6-9": (LATE, (), False),
    "A1-5 D6-9": (LATE, EARLY, False),
    "stop target": ((), (), True),
}


@pytest.mark.slow
@pytest.mark.parametrize(("detach", "approximate", "stop"), PATHS.values(), ids=PATHS)
def test_each_gradient_path_matches_a_plain_composition(detach, approximate, stop, key):
    clean, start = plain_frames(X), X + np.float32(0.05)

    def loss(x):
        frames = plain_frames(x)
        frames = [jax.lax.stop_gradient(f) if i in detach else f for i, f in enumerate(frames)]
        inputs = jnp.stack([clean[i] if i in approximate else frames[i] for i in range(10)])
        target = jax.lax.stop_gradient(frames[19]) if stop else frames[19]
        return jnp.sum((model(inputs) - target) ** 2) / 2

    oracle = oa.Rollout(
        oa.FunctionOracle(step), inputs=range(10), target=19, detach=detach, approximate=approximate
    )
    result = oa.attack(
        *(model, oracle, X[None], oa.LpBall(100.0)),
        key=key,
        objective=oa.Discrepancy(stop_gradient=stop),
        rule=oa.Add(0.01, steepest=False),
        steps=1,
        init=start[None],
    )
    assert gap((result.inputs[0] - start) / 0.01, jax.grad(loss)(start)) < 1e-3
    true = plain_frames(result.inputs[0])
    assert gap(result.model_inputs[0], true[:10]) < 1e-5 and gap(result.labels[0], true[19]) < 1e-5
    assert gap(result.error[0], jnp.linalg.norm(model(jnp.stack(true[:10])) - true[19])) < 1e-5


def test_a_users_approximation(key):
    oracle = oa.Rollout(
        oa.FunctionOracle(step),
        inputs=range(10),
        target=19,
        approximate=ALL,
        approximation=lambda x: jnp.stack([2 * x] * 9),
    )
    result = oa.attack(model, oracle, X[None], oa.LpBall(0.1), key=key, steps=1, history=True)
    seen = model(jnp.stack([X, *[2 * X] * 9])) - plain_frames(X)[19]
    assert gap(result.history.objective[0, 0], jnp.linalg.norm(seen)) < 1e-5
    assert gap(result.history.error[0, 0], result.clean_error[0]) < 1e-6


def test_both_derivative_modes_with_several_targets():
    oracle = oa.Rollout(oa.FunctionOracle(step), inputs=[2, 0], target=[3, 5], detach=[5])

    def plain(x):
        f = plain_frames(x)
        return oa.Frames(jnp.stack([f[2], f[0]]), jnp.stack([f[3], jax.lax.stop_gradient(f[5])]))

    (value, tangent), (expected, expected_tangent) = oracle.jvp(X, -X), jax.jvp(plain, (X,), (-X,))
    assert gap(value, expected) < 1e-6 and gap(tangent, expected_tangent) < 1e-5
    assert gap(oracle.vjp(X)[1](value), jax.vjp(plain, X)[1](value)[0]) < 1e-5

    def only_inputs(fn):
        return jax.grad(lambda x: fn(x).inputs.sum())(X)

    assert gap(only_inputs(oracle), only_inputs(plain)) < 1e-5


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize(
    ("objective", "detach", "forward", "adjoint"),
    [
        (oa.Discrepancy(), (), 2 * 19, 19),
        (oa.Discrepancy(stop_gradient=True), (), 2 * 19, 9),
        (oa.Discrepancy(), (*LATE, 19), 2 * 19, 5),
        (oa.Discrepancy(), (*ALL, 19), 2 * 19, 0),
        (oa.FixedTarget(), (), 2 * 19 + 9, 9),
    ],
)
def test_work_that_no_frame_needs_is_skipped(objective, detach, forward, adjoint, key):
    stepper = NumpyOracle()
    oracle = oa.Rollout(stepper, inputs=range(10), target=19, detach=detach)
    result = oa.attack(
        model, oracle, X[None], oa.LpBall(0.1), key=key, objective=objective, steps=1
    )
    assert result.ok.all() and (stepper.calls.forward, stepper.calls.adjoint) == (forward, adjoint)


def test_a_time_oracle_is_cut_into_intervals():
    burgers, x = oa.Burgers(64, viscosity=0.02, dt=0.025), np.float32(smooth_noise(0, 64))
    rollout = oa.Rollout(burgers, interval=0.25, inputs=[0, 1], target=4)

    def target(x):
        return rollout(x).target

    assert gap(target(x), burgers(x)) < 1e-5
    assert gap(jax.vjp(target, x)[1](x)[0], burgers.vjp(x)[1](x)) < 1e-5


def test_a_failed_frame_fails_the_rollout():
    oracle = oa.Rollout(oa.FunctionOracle(lambda x: jnp.sqrt(x) - 1), inputs=[0], target=5)
    assert oracle.explain(np.float32([2.0])) == "NONFINITE. The step from frame 2 failed."


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": [], "target": 1}, "at least one frame"),
        ({"inputs": [-1], "target": 1}, "`inputs`"),
        ({"inputs": [0], "target": 2, "detach": [1]}, "`detach` names frame 1"),
        ({"inputs": [0], "target": 2, "approximate": [2]}, "`approximate` names frame 2"),
    ],
)
def test_bad_frames(options, message):
    with pytest.raises(ValueError, match=message):
        oa.Rollout(oa.FunctionOracle(step), **options)


def test_an_attack_counts_each_step_of_an_external_rollout(key):
    calls = []

    def halve(x):
        calls.append(x)
        return 0.5 * x

    stepper = oa.ExternalOracle(halve, lambda x, w: 0.5 * w)
    task, xs = oa.Rollout(stepper, inputs=[0], target=5), np.float32([[1, 2, 3]])
    case = (lambda frames: frames[0], task, xs, oa.LpBall(0.1))
    result = oa.attack(*case, key=key, max_solves=24)
    assert result.ok.all() and len(calls) == result.num_solves[0] == 20
    with pytest.raises(ValueError, match="at least 10 solves"):
        oa.attack(*case, key=key, max_solves=9)
