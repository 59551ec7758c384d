"""The solvers that ours are timed against: Exponax, and JAX's own conjugate gradients."""

import dataclasses

import exponax
import jax
import jax.numpy as jnp


def exponax_burgers(points, viscosity, steps, conservative):
    stepper = exponax.stepper.Burgers(
        num_spatial_dims=1,
        domain_extent=2.0,
        num_points=points,
        dt=1 / steps,
        diffusivity=viscosity,
        conservative=conservative,
        order=4,
    )
    return lambda x: exponax.repeat(stepper, steps)(x[None])[0]


def plain_cg(oracle):
    def solve(a):
        without_source = dataclasses.replace(oracle, source=0.0)

        def matvec(u):
            return without_source.residual(a, jnp.pad(u, 1))

        ones = jnp.ones((len(a) - 2,) * 2)
        return jnp.pad(jax.scipy.sparse.linalg.cg(matvec, ones, tol=1e-5)[0], 1)

    return solve


def exponax_flow(points, dt, time):
    derivative = exponax.spectral.build_derivative_operator(2, 1.0, points)
    advection = exponax.nonlin_fun.VorticityConvection2d(
        2, points, derivative_operator=derivative, dealiasing_fraction=2 / 3
    )
    phase = 2 * jnp.pi * exponax.make_grid(2, 1.0, points).sum(0, keepdims=True)
    forcing = exponax.fft(0.1 * (jnp.sin(phase) + jnp.cos(phase)))
    diffusion = 1e-5 * exponax.spectral.build_laplace_operator(derivative)
    scheme = exponax.etdrk.ETDRK4(dt, diffusion, lambda w: advection(w) + forcing)
    block = jax.checkpoint(exponax.repeat(scheme.step_fourier, 20))
    solve = exponax.repeat(block, round(time / dt / 20))
    # Exponax advects the other way, which transposing undoes.
    return lambda w: exponax.ifft(solve(exponax.fft(w.T[None])), num_points=points)[0].T
