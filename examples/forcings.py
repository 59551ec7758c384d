"""Navier-Stokes under several forcings. Writes forcings.png."""

import jax
import jax.numpy as jnp
from matplotlib.figure import Figure

import oracle_adv as oa

x, y = jnp.meshgrid(*[jnp.arange(64) / 64 - 0.5] * 2, indexing="ij")
radius, angle = jnp.hypot(x, y), jnp.arctan2(y, x)
window = jnp.exp(-((radius / 0.35) ** 4))
forcings = {
    "rings": jnp.cos(8 * jnp.pi * radius) * window,
    "bands": jnp.sin(4 * jnp.pi * y),
    "petals": jnp.cos(5 * angle) * jnp.tanh(10 * radius) * window,
}

start = oa.random_field(jax.random.key(0), (64, 64), oa.LaplacianSpectrum(2.5, 7))
figure = Figure(figsize=(9, 6), layout="constrained")
for (name, forcing), (top, bottom) in zip(forcings.items(), figure.subplots(2, 3).T, strict=True):
    forcing = 0.2 * (forcing - forcing.mean())
    vorticity = oa.NavierStokes(64, viscosity=1e-4, time=15.0, forcing=forcing)(start)
    assert jnp.isfinite(vorticity).all()
    for axes, field, title in ((top, forcing, name), (bottom, vorticity, "vorticity at t = 15")):
        limit = abs(field).max()
        axes.imshow(field.T, origin="lower", cmap="RdBu_r", vmin=-limit, vmax=limit)
        axes.set(title=title, xticks=[], yticks=[])
figure.savefig("forcings.png")
