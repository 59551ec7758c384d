"""False alarms and misses of the status `UNDER_RESOLVED`, against a much finer float64 solve.

    python benchmarks/resolution.py [equation ...]

Each equation is solved in float32 from random inputs of many sizes and smoothnesses. The truth is
the same input solved with four or eight times the points on each axis. A false alarm is a refusal
of an error below 2.5%, and a miss is an error above 10% that passes.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from timing import print_header, print_row

import oracle_adv as oa

jax.config.update("jax_enable_x64", True)


class KuramotoSivashinsky(oa.AbstractSpectralPDE):
    num_dims = 1

    def linear(self, grid):
        return grid.k_squared - grid.k_squared**2

    def nonlinear(self, u_hat, grid):
        return -0.5 * grid.derivative() * grid.pointwise(jnp.square, u_hat)


class KortewegDeVries(oa.AbstractSpectralPDE):
    num_dims = 1

    def linear(self, grid):
        return -(grid.derivative() ** 3)

    def nonlinear(self, u_hat, grid):
        return -3 * grid.derivative() * grid.pointwise(jnp.square, u_hat)


class AllenCahn(oa.AbstractSpectralPDE):
    num_dims = 1

    def linear(self, grid):
        return 1 - 2e-4 * grid.k_squared

    def nonlinear(self, u_hat, grid):
        return -grid.pointwise(lambda u: u**3, u_hat)


class SwiftHohenberg(oa.AbstractSpectralPDE):
    num_dims = 1

    def linear(self, grid):
        return 0.7 - (1 - grid.k_squared) ** 2

    def nonlinear(self, u_hat, grid):
        return grid.pointwise(lambda u: u**2 - u**3, u_hat)


class BuckleyLeverett(oa.AbstractSpectralPDE):
    num_dims = 1

    def linear(self, grid):
        return -2e-3 * grid.k_squared

    def nonlinear(self, u_hat, grid):
        flux = grid.pointwise(lambda u: u**2 / (u**2 + (1 - u) ** 2), u_hat)
        return -grid.derivative() * flux


# Each equation with the range of its inputs' RMS, how often its grid is doubled, and the inputs.
CASES = {
    "burgers": (oa.Burgers(96, viscosity=1.5e-3, time=0.7), (0.01, 0.6), 3, 60),
    "navier-stokes": (oa.NavierStokes(24, viscosity=4e-4, time=3.0), (0.1, 5.0), 2, 30),
    "kuramoto-sivashinsky": (KuramotoSivashinsky(48, length=50.0, time=3.0), (0.2, 5.0), 2, 40),
    "korteweg-de-vries": (KortewegDeVries(48, length=30.0, time=0.3), (0.05, 1.5), 2, 40),
    "allen-cahn": (AllenCahn(64, length=1.0, time=3.0), (0.02, 1.0), 2, 40),
    "swift-hohenberg": (SwiftHohenberg(48, length=50.0, time=4.0), (0.02, 1.5), 2, 40),
    "buckley-leverett": (BuckleyLeverett(64, length=1.0, time=0.2), (0.02, 0.4), 3, 40),
}


def random_inputs(oracle, sizes, count):
    """Fields whose spectra fall as a power of 1 to 4, from a corner that is also random."""
    rng = np.random.default_rng(2027)
    axes = np.meshgrid(*[np.fft.fftfreq(n, 1 / n) for n in oracle.shape], indexing="ij")
    modes = np.linalg.norm(axes, axis=0)
    for _ in range(count):
        spectrum = (1 + (modes / rng.uniform(1, 5)) ** 2) ** (-rng.uniform(1, 4) / 2)
        field = np.fft.ifftn(spectrum * np.fft.fftn(rng.normal(size=oracle.shape))).real
        size = np.exp(rng.uniform(*np.log(sizes)))
        yield np.float32(size * (field - field.mean()) / field.std())


def estimates_and_errors(oracle, inputs, doublings):
    unchecked = fine = oracle.as_approximation()
    for _ in range(doublings):
        fine = fine.finer()
    reference = oa.Resampled(fine, oracle.num_points)
    pairs = []
    for x in inputs:
        truth = np.asarray(reference(np.float64(x)))
        error = np.linalg.norm(np.asarray(unchecked(x)) - truth) / np.linalg.norm(truth)
        pairs.append((float(oracle.grid_error(x)), error))
    return np.transpose(pairs)


def count_among(chosen, group):
    return f"{np.sum(chosen & group)} of {np.sum(group)}"


def main():
    print_header(
        "Equation",
        "Refused below 2.5%",
        "Refused from 2.5% to 10%",
        "Passed above 10%",
        "Largest error passed",
        "Smallest error refused",
    )
    for name in sys.argv[1:] or CASES:
        oracle, sizes, doublings, count = CASES[name]
        inputs = random_inputs(oracle, sizes, count)
        estimate, error = estimates_and_errors(oracle, inputs, doublings)
        assert np.isfinite(error).all()
        refused = estimate > oracle.grid_tolerance
        print_row(
            name,
            count_among(refused, error < 0.025),
            count_among(refused, (error >= 0.025) & (error <= 0.1)),
            count_among(~refused, error > 0.1),
            f"{error[~refused].max():.1%}" if not refused.all() else "",
            f"{error[refused].min():.1%}" if refused.any() else "",
        )


if __name__ == "__main__":
    main()
