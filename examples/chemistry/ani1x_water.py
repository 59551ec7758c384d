"""The published potential ANI-1x against PySCF on water, in kcal/mol.

ANI-1x was fitted to wB97X/6-31G(d) energies, so PySCF solves with that functional and basis, and
its forces are the adjoint. The audit asks whether the potential keeps an accuracy of 1 kcal/mol
when each coordinate moves by up to 0.1 Angstrom. It writes its report into ani1x_water/.

Use an environment of its own. The wheel of torchani 2.2.4 holds the weights, and that release
imports `pkg_resources`, which setuptools 82 removed:

    pip install ".[torch]" pyscf torchani==2.2.4 "setuptools<82"
    python examples/chemistry/ani1x_water.py
"""

import functools
from pathlib import Path

import numpy as np
import torch
import torchani
from pyscf import dft, gto
from pyscf.data.nist import BOHR
from torchani import neurochem
from torchani.units import HARTREE_TO_KCALMOL

import oracle_adv as oa

ATOMS = "OHH"
EQUILIBRIUM = np.array([[0, 0, 0.1173], [0, 0.7572, -0.4692], [0, -0.7572, -0.4692]])  # Angstrom


class Ani1x(torch.nn.Module):
    """The ensemble of eight networks: from positions to the energy above the atoms' own."""

    def __init__(self):
        super().__init__()
        folder = Path(torchani.__file__).parent / "resources" / "ani-1x_8x"
        constants = neurochem.Constants(folder / "rHCNO-5.2R_16-3.5A_a4-8.params")
        self.features = torchani.AEVComputer(**constants)
        self.networks = neurochem.load_model_ensemble(constants.species, str(folder / "train"), 8)
        self.species = constants.species_to_tensor(ATOMS)[None]
        self.atoms_energy = neurochem.load_sae(folder / "sae_linfit.dat").sae(self.species).item()

    def forward(self, positions):
        species = self.species.expand(len(positions), -1)
        return HARTREE_TO_KCALMOL * self.networks(self.features((species, positions))).energies


def solve(positions, *, offset, grid_level):
    """The energy above an offset in Hartree, and its gradient, in kcal/mol and Angstrom."""
    # The training data came from Gaussian, whose 6-31G(d) has Cartesian d functions.
    atoms = list(zip(ATOMS, positions, strict=True))
    calculation = dft.RKS(gto.M(atom=atoms, basis="6-31g*", cart=True, verbose=0), xc="wb97x")
    calculation.grids.level = grid_level
    energy = calculation.kernel()
    if not calculation.converged:
        raise RuntimeError("The self-consistent field did not converge.")
    gradient = calculation.nuc_grad_method().set(grid_response=True).kernel()
    return HARTREE_TO_KCALMOL * (energy - offset), HARTREE_TO_KCALMOL * gradient / BOHR


def quantum_oracle(offset, grid_level):
    # The total energy is 48,000 kcal/mol. Without the offset, float32 would round away the errors.
    return oa.ExternalOracle(
        functools.partial(solve, offset=offset, grid_level=grid_level),
        vjp=lambda positions, weight, gradient: weight * gradient,
        has_state=True,
        dtype=np.float64,
        noise=1e-5,
    )


if __name__ == "__main__":
    network = Ani1x()
    shaken = EQUILIBRIUM + 0.02 * np.random.default_rng(0).normal(size=(8, 3, 3))
    report = oa.audit(
        oa.TorchModel(network),
        quantum_oracle(network.atoms_energy, grid_level=1),
        np.float32(shaken),
        oa.LpBall(0.1, p=np.inf),
        measure="absolute",
        max_error=1.0,
        reference=quantum_oracle(network.atoms_energy, grid_level=4),
        samples=4,
        max_solves=400,
    )
    report.save("ani1x_water", overwrite=True)
    print(report)
