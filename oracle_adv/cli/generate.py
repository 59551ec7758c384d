"""`oracle-adv generate`: from inputs to a file of pairs."""

import sys
from pathlib import Path

import jax
import numpy as np

from ..core.batches import batch_size
from ..data.generation import label_on_host, save_pairs, showing_solves
from ..oracles.labels import describe_failures
from .options import Data, Solver, devices_from, keys_from
from .results import claim_out
from .solves import Keeping


def generate(
    solver: Solver,
    data: Data,
    keeping: Keeping,
    out: Path,
    seed: int = 0,
    devices: int | None = None,
    overwrite: bool = False,
) -> None:
    """Solve a batch of inputs, and save the pairs. An interrupted run resumes.

    Args:
        solver: The oracle.
        data: The inputs.
        keeping: What happens to the solves of an ExternalOracle.
        out: The .npz file to write.
        seed: For inputs that are drawn.
        devices: How many to use; by default all. A CPU is split into this many.
        overwrite: Replace that file.
    """
    chosen_devices = devices_from(devices)
    keys = keys_from(seed)
    if out.suffix != ".npz":
        raise ValueError(f"--out must end in .npz, but is {out}.")
    with claim_out(out.parent, (out.name,), overwrite) as files:
        oracle = solver.build()
        xs = jax.tree.map(
            np.asarray, data.load(solver, keys.train, split="train", keep_failed=True).inputs
        )
        store = out.with_name(f".{out.name}.solves")
        with keeping.until_finished([oracle], store, overwrite=overwrite):
            with showing_solves(oracle, batch_size(xs, "inputs")):
                pairs = label_on_host(oracle, xs, chosen_devices)
            if not pairs.ok.any():
                raise RuntimeError(describe_failures(oracle, xs, pairs.status))
            if not pairs.ok.all():
                print(f"Left out: {describe_failures(oracle, xs, pairs.status)}", file=sys.stderr)
            with files.writing() as staged:
                save_pairs(staged / out.name, xs, pairs)
    print(f"Saved {np.count_nonzero(pairs.ok)} pairs in {out}")
