"""An energy network against a Lennard-Jones cluster, whose forces are the adjoint.

The attack follows (E_model - E) (grad E_model + forces), which is the paper's equation 67. Running
this file trains the network, hardens it and audits both into lennard_jones/. The command line can
use its parts too:

    oracle-adv audit --model lennard_jones/hardened.safetensors \\
        --like examples/lennard_jones.py:network --oracle examples/lennard_jones.py:oracle \\
        --inputs examples/lennard_jones.py:held_out --radius 0.03 --out report
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import oracle_adv as oa

FIRST, SECOND = np.triu_indices(6, 1)


def energy(positions):
    """The energy of six atoms, and their forces, which come with it."""
    gaps = positions[FIRST] - positions[SECOND]
    squares = np.sum(gaps**2, axis=1)
    pushes = (24 * (2 / squares**7 - 1 / squares**4))[:, None] * gaps
    forces = np.zeros_like(positions)
    np.add.at(forces, FIRST, pushes)
    np.add.at(forces, SECOND, -pushes)
    return np.sum(4 * (squares**-6 - squares**-3)), forces


class EnergyNetwork(eqx.Module):
    """A sum over pairs of a learned function of their distance."""

    pair: eqx.nn.MLP

    def __call__(self, positions):
        distances = jnp.linalg.norm(positions[FIRST] - positions[SECOND], axis=1)
        return jax.vmap(self.pair)(4 * (distances - 1.2)).sum()


oracle = oa.ExternalOracle(
    energy, lambda x, w, forces: -w * forces, has_state=True, dtype=np.float64
)
key = jax.random.key(0)
network = EnergyNetwork(eqx.nn.MLP("scalar", "scalar", 32, 2, jax.nn.silu, key=key))
octahedron = 0.79 * np.concatenate([np.eye(3), -np.eye(3)])
shaken = np.float32(octahedron + 0.015 * np.random.default_rng(0).normal(size=(144, 6, 3)))
xs, held_out = shaken[:128], shaken[128:]
ball = oa.LpBall(0.03, rms=True)

if __name__ == "__main__":
    base = oa.train(network, oracle, xs, key=key)
    hardened = oa.train(base.model, oracle, xs, ball, key=key)
    report = oa.audit({"base": base, "hardened": hardened}, oracle, held_out, ball)
    report.save("lennard_jones", overwrite=True)
    oa.save_model("lennard_jones/hardened.safetensors", hardened.model)
    print(report)
    errors = [figures["attacked"]["mean"] for figures in report.figures["models"].values()]
    assert errors[1] < errors[0] / 2
