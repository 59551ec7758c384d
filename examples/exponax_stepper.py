"""An Exponax stepper as the oracle, with a shorter and cruder run of it as the model."""

import exponax
import jax

import oracle_adv as oa


def kuramoto_sivashinsky(steps, order):
    stepper = exponax.stepper.KuramotoSivashinskyConservative(1, 30.0, 64, 4 / steps, order=order)
    return exponax.repeat(stepper, steps)


oracle = oa.FunctionOracle(kuramoto_sivashinsky(40, order=4))  # It is JAX, so it needs no bridge.
model = kuramoto_sivashinsky(10, order=1)

key = jax.random.key(0)
start = exponax.ic.RandomTruncatedFourierSeries(1, cutoff=4, max_one=True)
xs = jax.vmap(lambda key: start(64, key=key))(jax.random.split(key, 4))
assert oa.check_oracle(oracle, xs[0], key=key).ok
result = oa.attack(model, oracle, xs, oa.LpBall(0.2, rms=True), key=key, steps=20)
assert result.ok.all() and (result.error > result.clean_error).all()
print(result.clean_error.mean(), result.error.mean())
