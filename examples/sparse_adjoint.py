"""A SciPy sparse solver with a hand-written adjoint: -u'' + c u = 1, from the field c to u."""

import jax
import numpy as np
from scipy import sparse

import oracle_adv as oa

N = 48
LAPLACIAN = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(N, N)) * (N + 1) ** 2


def forward(c):
    factors = sparse.linalg.splu(sparse.csc_array(LAPLACIAN + sparse.diags_array(c)))
    u = factors.solve(np.ones(N))
    return u, (factors, u)  # The output, and a state for the adjoint to reuse.


def adjoint(c, w, state):
    factors, u = state
    return -u * factors.solve(w, trans="T")


oracle = oa.ExternalOracle(forward, adjoint, has_state=True, dtype=np.float64)
key = jax.random.key(0)
xs = np.float32(np.random.default_rng(0).uniform(20, 60, (8, N)))
assert oa.check_oracle(oracle, xs[0], key=key).ok


def model(c):
    return (1 - np.cosh(6 * np.linspace(-0.48, 0.48, N)) / np.cosh(3)) / c.mean()


result = oa.attack(model, oracle, xs, oa.LpBall(10.0, rms=True, lower=0.0), key=key)
assert result.ok.all() and (result.error > 2 * result.clean_error).all()
print(result.clean_error.mean(), result.error.mean())
