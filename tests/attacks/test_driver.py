import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Linear, NumpyOracle, compilations, gap, linear_pair, smooth_noise

import oracle_adv as oa
from oracle_adv.core.errors import Argument, ArgumentError

TANH = oa.FunctionOracle(jnp.tanh)
XS = np.float32(np.random.default_rng(0).uniform(-1, 1, (5, 6)))
BALL = oa.LpBall(0.5)


def wavy(x):
    return jnp.tanh(x) + 0.1 * jnp.sin(5 * x + jnp.roll(x, 1))


def names(result):
    return [oa.Status(code).name for code in result.status.tolist()]


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    "rule", [None, oa.Add(0.1), oa.Add(0.1, False), oa.Replace(), oa.Adam(0.1)]
)
def test_a_perfect_model(rule, key):
    result = oa.attack(jnp.tanh, TANH, XS, BALL, key=key, rule=rule, steps=4)
    assert result.ok.all() and result.error.max() < 1e-6 and np.isfinite(result.inputs).all()
    options = {"objective": oa.ModelChange(), "rule": rule, "steps": 4}
    result = oa.attack(jnp.tanh, TANH, XS, BALL, key=key, **options)
    assert result.ok.all() and np.all(result.objective > 1e-3) and result.error.max() < 1e-6


def test_the_default_returns_each_samples_best_point(key):
    result = oa.attack(wavy, TANH, XS, oa.LpBall(2.0), key=key, steps=60, history=True)
    errors = np.asarray(result.history.error)
    np.testing.assert_allclose(result.error, errors.max(1), rtol=2e-7)  # Within the last bit.
    assert len(set(errors.argmax(1).tolist())) > 1 and np.all(result.error > result.clean_error)


def test_a_bad_warm_start_never_ends_below_the_clean_error(key):
    model, oracle, _ = linear_pair(0, 6, 6)
    result = oa.attack(model, oracle, XS, oa.LpBall(9.0), key=key, init=0 * XS, steps=1)
    assert np.all(result.error >= result.clean_error)


@pytest.mark.slow
def test_samples_do_not_affect_each_other(dtype, key):
    xs, keys = XS.astype(dtype), jax.random.split(key, 5)

    def run(xs, keys, **options):
        return oa.attack(wavy, TANH, xs, BALL, key=keys, steps=12, **options)

    alone = run(xs[:1], keys[:1])
    assert alone.inputs.dtype == alone.error.dtype == alone.labels.dtype == dtype
    xs[1] *= 1e6
    for result in (run(xs, keys), run(xs, keys, chunk_size=2), jax.jit(run)(xs, keys)):
        assert gap(result.inputs[0], alone.inputs[0]) < 1e-4


def test_one_key_is_folded_with_the_index_before_chunking(key):
    options = {"objective": oa.ModelChange(), "rule": oa.Add(0.1), "steps": 1}
    keys = jnp.stack([jax.random.fold_in(key, i) for i in range(5)])
    one = oa.attack(wavy, TANH, XS, BALL, key=key, chunk_size=2, **options)
    assert (
        gap(one.inputs - XS, oa.attack(wavy, TANH, XS, BALL, key=keys, **options).inputs - XS)
        < 1e-3
    )


def test_under_vmap_over_radii(key):
    def run(radius):
        return oa.attack(wavy, TANH, XS, oa.LpBall(radius), key=key, rule=oa.Replace(), steps=2)

    assert gap(jax.vmap(run)(jnp.array([0.1, 0.3])).error[1], run(0.3).error) < 1e-5


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("rule", [None, oa.Add(0.1), oa.Replace(), oa.Accumulate()])
def test_tiny_errors_give_the_same_perturbation(rule, key):
    def attacked(size):
        oracle = oa.FunctionOracle(lambda x: size * jnp.tanh(x))
        return oa.attack(lambda x: size * wavy(x), oracle, XS, BALL, key=key, rule=rule, steps=4)

    tiny, plain = attacked(1e-20), attacked(1.0)
    assert tiny.ok.all() and gap(tiny.inputs - XS, plain.inputs - XS) < 1e-3
    assert gap(np.float64(tiny.error) * 1e20, plain.error) < 1e-4


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("model", [jnp.round, lambda x: jax.lax.stop_gradient(wavy(x))])
@pytest.mark.parametrize("objective", [oa.Discrepancy(), oa.ModelChange()])
def test_a_model_without_a_gradient_does_not_read_as_robust(model, objective, key):
    result = oa.attack(model, TANH, XS, oa.LpBall(1e-3), key=key, objective=objective, steps=3)
    assert names(result) == ["NO_GRADIENT"] * 5


def test_a_constant_model_is_attacked_through_the_oracle(key):
    result = oa.attack(jnp.zeros_like, TANH, XS, BALL, key=key, steps=3)
    assert result.ok.all() and np.all(result.error > result.clean_error)


class Noisy(eqx.Module):
    dropout: eqx.nn.Dropout
    batch_norm: eqx.nn.BatchNorm
    state: eqx.nn.State

    def __call__(self, x):
        return self.dropout(wavy(self.batch_norm(x, self.state)[0]))


def test_dropout_and_batch_norm_run_in_inference_mode(key):
    make = eqx.nn.make_with_state(eqx.nn.BatchNorm)
    model = Noisy(eqx.nn.Dropout(0.5), *make(6, "batch", mode="ema", dtype=jnp.float32))
    with jax.numpy_dtype_promotion("standard"):
        result = oa.attack(model, TANH, XS, BALL, key=key, steps=2)
        expected = jax.vmap(eqx.nn.inference_mode(model))(result.inputs)
    assert gap(result.predictions, expected) < 1e-3 and not model.dropout.inference


def test_radii_weights_and_batch_sizes_share_one_compilation(key):
    def run(radius, xs, gain=1, step=0.1):
        model, keys = Linear(np.float32(gain * np.eye(6))), jax.random.split(key, len(xs))
        with compilations() as compiled:
            oa.attack(model, TANH, xs, oa.LpBall(radius), key=keys, rule=oa.Add(step), steps=2)
        return compiled.count("jit(oracle_adv_stage)")

    assert run(0.1, XS) == 1
    assert run(2, XS, gain=2, step=1) == run(np.linspace(0, 1, 5), XS) == 0
    assert run(0.3, XS[:2]) == run(0.3, np.tile(XS, (7, 1))) == 0


@pytest.mark.parametrize("rule", [None, oa.Add(0.4), oa.Replace()])
def test_steps_into_failure_are_rejected(rule, key):
    oracle, xs = NumpyOracle(limit=1.0), np.float32([[0.5, 0.4], [1.5, 0.0]])
    result = oa.attack(lambda x: 3 * x, oracle, xs, oa.LpBall(2.0), key=key, rule=rule, steps=12)
    assert names(result) == ["OK", "FAILED"] and result.num_rejected[0] > 0
    assert result.inputs[0].max() < 1 and result.error[0] > 1.3 * result.clean_error[0]
    assert gap(result.labels[0], np.tanh(result.inputs[0])) < 1e-6
    assert np.isnan(result.error[1]) and np.isnan(result.labels[1]).all()
    assert np.array_equal(result.inputs[1], xs[1])
    # The sample that failed at once is not solved again, and neither is the padding.
    assert result.num_solves.tolist() == [13, 1] and oracle.calls.forward == 14


def test_a_search_that_never_got_anywhere_is_no_result(key):
    xs = np.float32([[0.9999, 0.9999]])
    result = oa.attack(lambda x: 3 * x, NumpyOracle(limit=1.0), xs, BALL, key=key, steps=3)
    assert names(result) == ["FAILED"]


def test_a_search_that_failures_hold_at_its_start_is_no_result(key):
    oracle = oa.FunctionOracle(lambda x: (x, abs(x - 3).max() < 2e-4), has_status=True)
    result = oa.attack(lambda x: 2 * x, oracle, np.float32([[3, 3]]), oa.LpBall(1.0), key=key)
    assert names(result) == ["FAILED"]


def test_a_plain_callable_is_not_stuck_with_its_first_weights(key):
    @dataclasses.dataclass
    class Scaled:
        weight: float

        def __call__(self, x):
            return self.weight * x

    oracle, xs = oa.FunctionOracle(lambda x: x), np.ones((1, 4), np.float32)
    instance, weights = Scaled(2.0), jnp.float32(2)
    models = (instance, lambda x: weights * x)

    def errors():
        return [oa.generalisation_error(model, oracle, xs).norm.item() for model in models]

    assert errors() == [2, 2]
    instance.weight, weights = 10.0, jnp.float32(5)
    assert errors() == [18, 8]


def test_an_input_that_breaks_the_model_is_reported(key):
    result = oa.attack(jnp.log, TANH, np.float32([[0.2, 0.3]]), BALL, key=key, steps=5)
    assert names(result) == ["MODEL_NONFINITE"] and result.inputs.min() <= 0


def test_a_derivative_that_fails_everywhere_is_reported(key):
    oracle = oa.FunctionOracle(lambda x: jnp.where(x > 9, jnp.sqrt(x - 9), x))
    assert names(oa.attack(wavy, oracle, XS, BALL, key=key, steps=3)) == ["GRADIENT_FAILED"] * 5


def test_pytree_inputs_with_a_pinned_leaf(key):
    xs = {"field": XS, "gain": np.float32([1, 2, 3, 4, 5])}
    oracle = oa.FunctionOracle(lambda x: (x["gain"] * jnp.tanh(x["field"]), x["gain"]))

    def model(x):
        return x["gain"] * wavy(x["field"]), x["gain"] ** 2

    ball = oa.LpBall(0.5, mask={"field": True, "gain": False})
    result = oa.attack(model, oracle, xs, ball, key=key, steps=5)
    assert np.array_equal(result.inputs["gain"], xs["gain"])
    assert result.ok.all() and np.all(result.error > result.clean_error)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: run(xs=np.where(XS > 0.9, np.nan, XS)), "`xs` contains NaN.*sample"),
        (lambda run: run(xs=XS[:0]), "`xs` is an empty batch"),
        (lambda run: run(xs=XS[0, 0]), "`xs` needs a leading batch axis"),
        (lambda run: run(xs=XS[0], oracle=oa.Burgers(6)), "`xs` needs one"),
        (lambda run: run(xs=XS[0], model=Linear(np.eye(6))), "`xs`.*batch axis"),
        (lambda run: run(model=lambda x: x[:, None]), r"shape \(6, 1\).*shape \(6,\)"),
        (lambda run: oa.LpBall(-0.1), "`radius` must be finite and not negative"),
        (lambda run: oa.LpBall(1, p=0.5), "`p` must be a number from 1"),
        (lambda run: oa.Flips(0.05), "whole number"),
        (lambda run: run(constraint=oa.Flips(2)), "`xs` is not binary"),
        (lambda run: run(constraint=oa.LpBall(1, lower=0)), "`xs` has an entry below.*`lower`"),
        (lambda run: run(constraint=oa.LpBall(np.ones(3))), "`radius`.*5 samples"),
        (lambda run: run(constraint=oa.LpBall(1, mask=np.ones(4))), r"`mask` has shape \(4,\)"),
        (lambda run: run(constraint=0.5), "`constraint` must be"),
        (lambda run: run(oracle=jnp.tanh), "FunctionOracle"),
        (lambda run: run(rule="add"), "`rule` must be"),
        (lambda run: run(steps=0), "`steps` must be"),
        (lambda run: run(max_solves=1), "`max_solves=1` is too few"),
        (lambda run: run(init=XS[:2]), "`init` has shape"),
        (lambda run: run(key=0), "`key` must be"),
    ],
)
def test_bad_arguments_are_named(call, message, key):
    defaults = {"model": wavy, "oracle": TANH, "xs": XS, "constraint": BALL, "key": key}
    with pytest.raises((ValueError, TypeError), match=message):
        call(lambda **changes: oa.attack(**defaults | changes))


def test_too_few_solves_carries_its_argument(key):
    with pytest.raises(ArgumentError) as raised:
        oa.attack(wavy, TANH, XS, BALL, key=key, max_solves=1)
    assert Argument("max_solves", 1) in raised.value.args


@pytest.mark.slow
@pytest.mark.parametrize("objective", [oa.Discrepancy(), oa.ModelChange()])
def test_a_history_does_not_set_off_debug_nans(objective, key):
    def run(xs):
        options = {"objective": objective, "steps": 3, "history": True, "chunk_size": 5}
        return oa.attack(wavy, TANH, xs, BALL, key=key, **options).history

    with jax.debug_nans(True):
        history = run(XS)
    angles = np.asarray(history.step_angle)
    assert isinstance(history.step_angle, jax.Array) and angles.dtype == np.float32
    assert np.isnan(angles[:, :2]).all() and np.all(angles[:, 2:] >= 0)
    np.testing.assert_allclose(jax.jit(run)(XS).step_angle, angles, atol=0.1)


def test_a_long_search_traces_its_step_once(key):
    traces = []

    def solver(x):
        traces.append(None)
        return jnp.tanh(x)

    oa.attack(wavy, oa.FunctionOracle(solver), XS, BALL, key=key)
    assert len(traces) == 1


def test_bad_values_become_a_status_under_jit(key):
    def run(xs, radius):
        return oa.attack(wavy, TANH, xs, oa.LpBall(radius, upper=1), key=key, steps=2)

    xs, radii = XS.copy(), np.float32([0.5, 0.5, 0.5, -1, 0.5])
    xs[1, 0], xs[2, 0] = np.nan, 2
    result = jax.jit(run)(xs, radii)
    assert names(result) == ["OK", *["INVALID_INPUT"] * 3, "OK"]
    assert np.isnan(result.error[1:4]).all() and not np.any(result.num_solves[1:4])


class TestWithoutAVjp:
    def test_a_small_input_gets_the_whole_gradient(self, key):
        options = {"key": key, "rule": oa.Add(0.1), "steps": 4}
        exact = oa.attack(wavy, TANH, XS, BALL, **options)
        black_box = NumpyOracle(has_vjp=False)
        for model, oracle, solves in [
            (wavy, black_box, 4 * 7 + 1),
            (oa.FunctionOracle(wavy, vjp=False), TANH, 5),
        ]:
            result = oa.attack(model, oracle, XS, BALL, **options)
            assert result.gradient == "finite difference" and result.ok.all()
            assert gap(result.inputs - XS, exact.inputs - XS) < 0.03
            assert result.num_solves.tolist() == [solves] * 5
        assert exact.gradient == "exact" and black_box.calls.forward == 5 * (4 * 7 + 1)

    @pytest.mark.slow
    def test_data_with_a_large_mean(self, key):
        def gain(mean):
            def model(x):
                return jnp.sin(x - mean)

            oracle = oa.FunctionOracle(lambda x: model(x) + jnp.sin(4 * (x - mean)), vjp=False)
            result = oa.attack(
                model, oracle, np.full((1, 64), mean + 0.3, np.float32), BALL, key=key
            )
            return result.error[0] - result.clean_error[0]

        assert gain(1000.0) > 0.8 * gain(0.0)

    @pytest.mark.slow(keep=1)
    @pytest.mark.parametrize("limit", [12, 100])
    def test_max_solves_holds(self, limit, key):
        oracle, xs = NumpyOracle(has_vjp=False), np.float32([smooth_noise(0, 64)])
        result = oa.attack(wavy, oracle, xs, BALL, key=key, max_solves=limit)
        assert result.error[0] > result.clean_error[0]
        assert 0.7 * limit < int(result.num_solves[0]) == oracle.calls.forward <= limit

    @pytest.mark.slow
    def test_stopped_and_borrowed_gradients_say_so(self, key):
        black_box = oa.FunctionOracle(jnp.tanh, vjp=False)
        stop = oa.Discrepancy(stop_gradient=True)
        stopped = oa.attack(wavy, black_box, XS, BALL, key=key, objective=stop, steps=4)
        lent = oa.attack(wavy, oa.BorrowedGradient(black_box, TANH), XS, BALL, key=key, steps=4)
        assert (stopped.gradient, lent.gradient) == ("stopped", "borrowed")
        assert stopped.num_solves.tolist() == lent.num_solves.tolist() == [5] * 5
        assert gap(lent.error, oa.attack(wavy, TANH, XS, BALL, key=key, steps=4).error) < 1e-5


@pytest.mark.slow
def test_verification_tells_the_solvers_error_from_the_models(key):
    xs = np.float32([smooth_noise(seed, 32, 0.08) for seed in range(3)])
    oracle = oa.Burgers(32, viscosity=0.01, grid_tolerance=None)
    truth = oa.Resampled(oa.Burgers(256, viscosity=0.01), 32)
    options = {"key": key, "rule": oa.Replace(), "steps": 1}
    # Against a model that is right, all of the gap is the coarse solver's.
    result = oa.attack(truth, oracle, xs, oa.LpBall(0.1), **options)
    checked = oa.verify(oracle, result, worst=2)
    assert checked.indices.tolist() == np.argsort(-result.error)[:2].tolist()
    assert not checked.trusted.any() and np.all(checked.verified_error < 0.5 * checked.model_error)
    assert oa.verify(oracle, oa.attack(jnp.negative, oracle, xs, BALL, **options)).trusted.all()
    with pytest.raises(ValueError, match="`reference`"):
        oa.verify(TANH, result)


def test_verification_puts_failed_samples_last_also_under_jit(key):
    oracle = oa.FunctionOracle(lambda x: (x, x[0] > 0), has_status=True)
    xs = np.float32([[1], [-1], [3], [2]])
    result = oa.attack(jnp.zeros_like, oracle, xs, oa.LpBall(0.0), key=key, steps=1)

    def run(result):
        return oa.verify(oracle, result, reference=oa.FunctionOracle(lambda x: 1.5 * x))

    for checked in (run(result), jax.jit(run)(result), jax.jit(lambda: run(result))()):
        assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(checked))
        assert checked.indices.tolist() == [2, 3, 0, 1]
        np.testing.assert_allclose(checked.solver_error, [1.5, 1, 0.5, np.nan])
