"""`oracle-adv run`: a whole experiment on a benchmark."""

import dataclasses
from pathlib import Path
from typing import Literal

from rich.console import Console

from ..problems.experiment import FILES, run_and_audit
from ..problems.problem import Size
from .messages import OVERWRITE, spelled_as
from .options import (
    PROBLEMS,
    check_count_option,
    devices_from,
)
from .results import claim_out


def run(
    problem: Literal["burgers", "darcy", "navier-stokes", "kuramoto-sivashinsky"],
    /,
    out: Path,
    size: Size = "reduced",
    seed: int = 0,
    samples: int | None = None,
    epochs: int | None = None,
    hardening_epochs: int | None = None,
    devices: int | None = None,
    overwrite: bool = False,
) -> None:
    """Train an FNO on a benchmark, harden it, and audit both. An interrupted run resumes.

    Args:
        problem: The equation.
        out: The folder for both models, the figures and the audit.
        size: The reduced size takes minutes on two cores. The paper's has its grid and data.
        seed: For the data, the weights and the attacks.
        samples: How many training inputs, instead of the size's own number.
        epochs: Epochs of clean training, instead of the size's own number.
        hardening_epochs: Epochs of adversarial training, instead of the size's own number.
        devices: How many to use; by default all. A CPU is split into this many.
        overwrite: Replace an earlier run in that folder.
    """
    chosen_devices = devices_from(devices)
    check_count_option("--samples", samples)
    check_count_option("--epochs", epochs)
    check_count_option("--hardening-epochs", hardening_epochs)
    benchmark = PROBLEMS[problem](size)
    benchmark = dataclasses.replace(
        benchmark,
        num_train=samples or benchmark.num_train,
        base_epochs=epochs or benchmark.base_epochs,
        hardening_epochs=hardening_epochs or benchmark.hardening_epochs,
    )
    with claim_out(out, FILES, overwrite) as files:
        with spelled_as(overwrite=OVERWRITE, directory="--out"):
            experiment = run_and_audit(
                benchmark, files, seed=seed, devices=chosen_devices, progress=True
            )
        try:  # Saving comes first, so that a closed pipe loses nothing.
            results = experiment.save(files)
        finally:
            Console().print(experiment.report)
    print(f"Saved the models in {out}, after {results['seconds']:.0f} s. See {out / 'report.html'}")
