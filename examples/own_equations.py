"""Three equations of your own, each an oracle with derivatives, step control and status."""

import jax
import jax.numpy as jnp

import oracle_adv as oa


class KuramotoSivashinsky(oa.AbstractSpectralPDE):
    """u_t = -u_xx - u_xxxx - u u_x"""

    num_dims = 1

    def linear(self, grid):
        return grid.k_squared - grid.k_squared**2

    def nonlinear(self, u_hat, grid):
        return -0.5 * grid.derivative() * grid.to_spectral(grid.to_physical(u_hat) ** 2)


class KortewegDeVries(oa.AbstractSpectralPDE):
    """u_t = -u_xxx - 6 u u_x"""

    num_dims = 1

    def linear(self, grid):
        return -(grid.derivative() ** 3)

    def nonlinear(self, u_hat, grid):
        return -3 * grid.derivative() * grid.to_spectral(grid.to_physical(u_hat) ** 2)


class GrayScott(oa.AbstractSpectralPDE):
    """u_t = D_u lap u - u v^2 + feed (1 - u), and v_t = D_v lap v + u v^2 - (feed + kill) v"""

    num_dims = 3
    num_species = 2

    feed: float = 0.04
    kill: float = 0.06

    def linear(self, grid):
        return jnp.stack([-2e-5 * grid.k_squared, -1e-5 * grid.k_squared])

    def nonlinear(self, u_hat, grid):
        u, v = grid.to_physical(u_hat)
        growth = u * v**2
        rates = [self.feed * (1 - u) - growth, growth - (self.feed + self.kill) * v]
        return grid.to_spectral(jnp.stack(rates))


key = jax.random.key(0)
noise = oa.rescale(oa.random_field(key, (128,), oa.GaussianSpectrum(0.05)), -1, 1)
soliton = 2 / jnp.cosh(jnp.linspace(-15, 15, 256, endpoint=False)) ** 2
blob = oa.rescale(oa.random_field(key, (16, 16, 16), oa.GaussianSpectrum(0.15)), 0, 0.5)

for oracle, x in [
    (KuramotoSivashinsky(128, length=50.0, time=20.0), noise),
    (KortewegDeVries(256, length=30.0, time=1.0), soliton),
    (GrayScott(16, length=0.3, time=50.0), jnp.stack([1 - blob, blob])),
]:
    # How far can a change of 1% RMS push the solver away from the guess "nothing happens"?
    result = oa.attack(lambda x: x, oracle, x[None], oa.LpBall(0.01, rms=True), key=key, steps=5)
    assert result.ok.all()
    print(f"{type(oracle).__name__}: {result.clean_error[0]:.2f} -> {result.error[0]:.2f}")
