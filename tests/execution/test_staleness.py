"""User code is measured as it behaves at each call, and is compiled only if it has changed."""

import dataclasses
import functools
import gc
import types

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optax
import pytest
from helpers import Linear, compilations, gap

import oracle_adv as oa

KEY = jax.random.key(0)
XS = np.ones((3, 4), np.float32)
DOUBLE = oa.FunctionOracle(lambda x: 2 * x)
settings = types.ModuleType("settings")


@pytest.fixture(autouse=True)
def _reset():
    settings.gain = 2.0


def set_gain(gain):
    settings.gain = gain


# Each of these gives a function that multiplies by 2, and a way to change that factor.


def integer():
    box = [2]
    return lambda x: box[0] * x, lambda gain: box.__setitem__(0, int(gain))


def comprehension():
    layers = [jnp.float32(2)]
    return (
        lambda x: sum([layers[i] * x for i in range(1)]),
        lambda gain: layers.__setitem__(0, jnp.float32(gain)),
    )


def module_attribute():
    return lambda x: settings.gain * x, set_gain


def array_changed_in_place():
    weights = np.full(4, 2, np.float32)
    return lambda x: weights * x, weights.fill


def branch():
    return lambda x: x + x if settings.gain == 2 else 5 * x, set_gain


def unhashable_object():
    @dataclasses.dataclass
    class Net:
        gain: float

        def __call__(self, x):
            return self.gain * x

    net = Net(2.0)
    return net, functools.partial(setattr, net, "gain")


def class_attribute_in_a_method():
    class Net:
        gain = 2.0

        def predict(self, x):
            return Net.gain * x

    return Net().predict, functools.partial(setattr, Net, "gain")


def equinox_module():
    class Net(eqx.Module):
        def __call__(self, x):
            return settings.gain * x

    return Net(), set_gain


def function_inside_our_module():
    return oa.Adapted(oa.Affine(np.float32(1)), post=lambda y: settings.gain * y), set_gain


def pytree_partial():
    return jax.tree_util.Partial(lambda x: settings.gain * x), set_gain


def scan_body():
    def function(x):
        return jax.lax.scan(lambda u, _: (settings.gain * u, None), x, length=1)[0]

    return function, set_gain


def jit_made_inside():
    weights = {"w": jnp.full(4, 2, jnp.float32)}
    return (
        lambda x: jax.jit(lambda u: weights["w"] * u)(x),
        lambda gain: weights.update(w=jnp.full(4, gain, jnp.float32)),
    )


def pytorch_weights():
    import torch

    weight = torch.full((4,), 2.0)
    return lambda x: weight.numpy() * x, weight.fill_


def value_captured_by_a_callback():
    def function(x):
        scale = functools.partial(np.multiply, np.float32(settings.gain))
        return jax.pure_callback(scale, x, jax.lax.stop_gradient(x), vmap_method="sequential")

    return function, set_gain


KINDS = [
    integer,
    comprehension,
    module_attribute,
    array_changed_in_place,
    branch,
    unhashable_object,
    class_attribute_in_a_method,
    equinox_module,
    function_inside_our_module,
    pytree_partial,
    scan_body,
    jit_made_inside,
    pytorch_weights,
    value_captured_by_a_callback,
]


@pytest.mark.parametrize("kind", KINDS)
def test_a_change_shows_in_a_model_and_in_an_oracle(kind):
    function, change = kind()
    oracle = oa.FunctionOracle(function)
    for gain in (2, 5, 2):
        change(float(gain))
        errors = oa.generalisation_error(function, DOUBLE, XS)
        np.testing.assert_allclose(errors.relative, (gain - 2) / 2)
        np.testing.assert_allclose(oa.label(oracle, XS).labels, gain)
        np.testing.assert_allclose(oracle(XS[0]), gain)


def gain(x):
    return settings.gain * x


class OwnJaxOracle(oa.AbstractJaxOracle):
    has_vjp = has_jvp = True

    def evaluate(self, x, *, forward_mode):
        return oa.Solution(gain(x))


class OwnOracle(oa.AbstractOracle):
    has_vjp = has_jvp = False

    def solve(self, x):
        return oa.Solution(gain(x))


class Growth(oa.AbstractSpectralPDE):
    num_dims = 1

    def linear(self, grid):
        return float(np.log(settings.gain)) + 0 * grid.k_squared

    def nonlinear(self, u_hat, grid):
        return 0 * u_hat


ORACLES = {
    "JAX subclass": OwnJaxOracle(),
    "subclass": OwnOracle(),
    "equation": Growth(8, length=1.0, time=1.0, dt=0.5),
    "resampled equation": oa.Resampled(Growth(16, length=1.0, time=1.0, dt=0.5), 8),
    "implicit": oa.ImplicitOracle(lambda u, x: u - gain(x), guess=lambda x: x),
    "rollout": oa.Rollout(oa.FunctionOracle(gain), inputs=[0], target=1),
    "borrowed": oa.BorrowedGradient(oa.FunctionOracle(gain), DOUBLE),
}


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("name", ORACLES)
def test_a_change_shows_in_every_kind_of_oracle(name):
    oracle, xs = ORACLES[name], np.ones((3, 8), np.float32)
    for value in (2.0, 5.0):
        set_gain(value)
        np.testing.assert_allclose(oa.label(oracle, xs).labels, value, rtol=1e-5)
        np.testing.assert_allclose(oracle.split(xs[0], oracle(xs[0]))[1], value, rtol=1e-5)


class GainBall(oa.LpBall):
    def unit(self, x):
        return settings.gain * super().unit(x)


class GainStep(oa.AbstractRule):
    returns_best = False

    def step(self, region, probe, state, key):
        return region.move(probe.z, probe.gradient, settings.gain / 10), None


@pytest.mark.slow
def test_a_change_shows_in_the_parts_of_an_attack():
    attack = functools.partial(oa.attack, lambda x: 3 * x, DOUBLE, XS, key=KEY, steps=1)
    objective = oa.Discrepancy(loss=lambda a, b: settings.gain * jnp.sum(a - b))
    for value in (2.0, 5.0):
        set_gain(value)
        # The error is x itself, of norm 2, so it grows by exactly the length of a step.
        np.testing.assert_allclose(attack(GainBall(0.1)).error, 2 + value / 10, rtol=1e-5)
        stepped = attack(oa.LpBall(1.0), rule=GainStep())
        np.testing.assert_allclose(stepped.error, 2 + value / 10, rtol=1e-5)
        np.testing.assert_allclose(attack(oa.LpBall(0.0), objective=objective).objective, 4 * value)


def test_a_change_shows_in_training():
    def loss(prediction, target):
        return settings.gain * jnp.sum((prediction - target) ** 2)

    model, pairs = Linear(np.eye(4, dtype=np.float32)), oa.label(DOUBLE, XS)
    trainer = oa.Trainer(optax.sgd(0.1), loss=loss)
    for value in (2.0, 5.0):
        set_gain(value)
        _, report = oa.train_step(trainer, trainer.init(model), pairs)
        result = oa.train(model, DOUBLE, XS, key=KEY, epochs=1, loss=loss, progress=False)
        np.testing.assert_allclose([report.loss[0], result.history[0].loss], 4 * value)


def test_an_evaluation_during_training_sees_each_new_model():
    latest = {}

    def current(x):
        return latest["model"](x)

    def evaluate(model):
        latest["model"] = model
        through, direct = (oa.generalisation_error(m, DOUBLE, XS).norm[0] for m in (current, model))
        return {"through": through, "direct": direct}

    model = Linear(np.eye(4, dtype=np.float32))
    options = {"epochs": 3, "learning_rate": 0.1, "evaluate": evaluate, "progress": False}
    rows = [row.evaluation for row in oa.train(model, DOUBLE, XS, key=KEY, **options).history]
    assert len({row["direct"] for row in rows}) == 3
    assert all(row["through"] == pytest.approx(row["direct"]) for row in rows)


def test_a_change_shows_in_a_sampler():
    problem = dataclasses.replace(oa.burgers_problem(), sampler=lambda key: gain(jnp.ones(2)))
    for value in (2.0, 5.0):
        set_gain(value)
        np.testing.assert_allclose(problem.sample(KEY, 2), value)


def test_functions_with_equal_values_keep_their_own_derivative_rules():
    def with_slope(slope):
        function = jax.custom_vjp(lambda x: 2 * x)
        function.defvjp(lambda x: (2 * x, None), lambda _, w: (slope * w,))
        return oa.FunctionOracle(function)

    for slope in (2.0, -7.0, np.full(4, 3, np.float32), np.full(4, 4, np.float32)):
        np.testing.assert_allclose(with_slope(slope).vjp(XS[0])[1](XS[0]), slope)


def test_new_weights_neither_compile_nor_stay_in_memory():
    state = {}

    def model(x):
        return state["scale"] * state["weights"][:4] * x

    def error_with(value):
        state["weights"] = jax.device_put(np.full(100_003, value, np.float32))
        state["scale"] = jax.device_put(np.float32(value))
        return oa.attack(model, DOUBLE, XS, oa.LpBall(0.5), key=KEY, steps=2).clean_error

    error_with(1)
    with compilations() as compiled:
        errors = [np.asarray(error_with(value))[0] for value in (2, 3, 4)]
    assert errors == [4, 14, 28] and not compiled
    gc.collect()
    assert sum(array.size == 100_003 for array in jax.live_arrays()) == 1


def decay(x):
    term = diffrax.ODETerm(lambda t, y, args: -y)  # A new function in every trace.
    zero, one, step = np.float32([0, 1, 0.1])
    return diffrax.diffeqsolve(term, diffrax.Heun(), zero, one, step, x).ys[0]


def halve(x):
    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    operator = lx.FunctionLinearOperator(lambda v: 2 * v, like, lx.positive_semidefinite_tag)
    return lx.linear_solve(operator, x, lx.CG(1e-4, 1e-4)).value


@pytest.mark.parametrize(("solver", "factor"), [(decay, 0.905**10), (halve, 0.5)])
def test_a_solver_that_makes_new_closures_is_compiled_once(solver, factor):
    def measure():
        oracle = oa.FunctionOracle(lambda x: solver(x))
        return oa.jacobian_error(lambda x: 2 * x, oracle, XS).value

    measure()
    with compilations() as compiled:
        value = measure()
    assert not compiled and gap(value, np.full(3, 2 * (2 - factor) ** 2)) < 1e-4


def test_functions_with_equal_traces_keep_their_own_batching_rules():
    def with_weights(weights):
        function = jax.custom_batching.custom_vmap(lambda x: weights * x)
        function.def_vmap(lambda size, batched, xs: (weights[None] * xs, True))
        return oa.FunctionOracle(function)

    for value in (1, 5):
        oracle = with_weights(np.full(4, value, np.float32))
        np.testing.assert_allclose(oa.label(oracle, XS).labels, value)


def test_a_kept_trace_never_lends_its_backward_rule_to_another_function():
    def with_rule(rule):
        function = jax.custom_vjp(lambda x: 2 * x)
        function.defvjp(lambda x: (2 * x, None), rule)
        return oa.FunctionOracle(function)

    reads_gain, constant = with_rule(lambda _, w: (gain(w),)), with_rule(lambda _, w: (2.0 * w,))
    jax.vmap(reads_gain)(XS)
    set_gain(7.0)
    np.testing.assert_allclose(jax.grad(lambda xs: jax.vmap(constant)(xs).sum())(XS), 2)


def test_a_change_shows_in_a_forward_mode_branch_and_in_a_replaced_solve():
    class Branching(OwnJaxOracle):
        def evaluate(self, x, *, forward_mode):
            return oa.Solution(gain(x) if forward_mode else 2 * x)

    class Replacing(Branching):
        def solve(self, x):
            return oa.Solution(gain(x))

    for value in (2.0, 5.0):
        set_gain(value)
        np.testing.assert_allclose(Branching().jvp(XS[0], XS[0])[1], value)
        np.testing.assert_allclose(oa.label(Replacing(), XS).labels, value)


def test_new_arrays_behind_a_subclass_or_a_training_step_compile_nothing():
    class Viscous(oa.Burgers):
        pass

    model = oa.Adapted(Linear(np.eye(4, dtype=np.float32)), post=gain)
    trainer, pairs = oa.Trainer(optax.sgd(0.1), loss=oa.SquaredLoss()), oa.label(DOUBLE, XS)
    state = trainer.init(model)

    def work(value):
        set_gain(np.full(4, value, np.float32))
        assert oa.label(Viscous(8, viscosity=0.5, time=0.1), np.tile(XS, 2)).ok.all()
        loss = oa.train_step(trainer, state, pairs)[1].loss
        return [np.asarray(a).max() for a in (oa.label(OwnJaxOracle(), XS).labels, loss)]

    work(1)
    with compilations() as compiled:
        assert work(5) == [5, 9]
    assert not compiled


def test_a_setting_that_changes_the_compiled_code_is_followed():
    def noisy(x):
        return x * jax.random.normal(jax.random.key(1), x.shape, x.dtype)

    for partitionable in (True, False):
        with jax.threefry_partitionable(partitionable):
            labels = oa.label(oa.FunctionOracle(noisy), XS).labels
            np.testing.assert_allclose(labels[0], noisy(XS[0]), rtol=1e-6)
