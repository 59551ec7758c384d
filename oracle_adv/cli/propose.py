"""`oracle-adv propose`: from the runs so far to a file of the inputs to simulate next."""

import dataclasses
import sys
from pathlib import Path

import jax
import numpy as np
from jaxtyping import PyTree

from ..constraints.box import Box
from ..constraints.data_ball import DataBall
from ..constraints.protocol import AbstractConstraint
from ..core import trees
from ..core.batches import batch_size
from ..data.dataset import Dataset, load_dataset
from ..data.folders import find_files
from ..learning import proposing
from ..storage.pairs import write_arrays
from ..storage.tables import category_text, write_table
from .box import BoxFile
from .budget import Budget
from .imports import is_import, load_array, model_from
from .messages import Switch, spelled_as
from .options import Data, Solver, check_count_option, keys_from
from .results import claim_out


def propose(
    model: str,
    data: Data,
    budget: Budget,
    out: Path,
    count: int = 32,
    pending: list[str] | None = None,
    around: str | None = None,
    like: str | None = None,
    add_channel: bool = False,
    output_mask: str | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> None:
    """Choose the inputs to simulate next, and write them for a batch system. It solves nothing.

    Args:
        model: A saved file, or module:name for a JAX callable, PyTorch module or ExternalModel.
        data: The runs so far. An output that is blank or NaN marks a run that failed.
        budget: How far an input may move, unless there is a --box.
        out: The file to write: .csv for the rows of a table, or .npz for any inputs.
        count: How many inputs to propose.
        pending: Earlier files of proposals whose results have not all come back.
        around: The clean inputs, in a file or pattern like --inputs. By default they are the runs
            that lie in the allowed set of no earlier clean one. Several files of runs need
            this option, unless there is a --box.
        like: module:name of a model with the same structure, for files of your own classes.
        add_channel: Give a PyTorch module a channel axis that the inputs lack.
        output_mask: A .npy file or module:name, which is true for the entries that count.
        seed: For the search.
        overwrite: Replace that file.
    """
    check_count_option("--count", count)
    if out.suffix not in (".csv", ".npz"):
        raise ValueError(f"--out must end in .csv or .npz, but is {out}.")
    if data.inputs is None or is_import(data.inputs):
        raise ValueError("This needs --inputs, with a file of the runs so far.")
    keys, no_solver = keys_from(seed), Solver()
    runs = data.load(no_solver, keys.train, split="train", keep_failed=True)
    if runs.outputs is None:
        raise ValueError(f"Found no outputs in {data.inputs}. Name them with --output-key.")
    names = _column_names(data, runs.inputs)
    if out.suffix == ".csv" and names is None:
        raise ValueError("The inputs are not the named columns of a table, so --out must be .npz.")
    clean = None
    if around is not None:
        clean_data = dataclasses.replace(data, inputs=around, samples=None)
        clean = clean_data.load(no_solver, keys.train, split="train", keep_failed=True)
        if clean.categories != runs.categories:
            raise ValueError("--around has other texts than --inputs. List all in --categories.")
    centres = runs.inputs if clean is None else clean.inputs
    constraint = budget.build(no_solver, centres, box=data.box, categories=runs.categories)
    if around is None:
        _guard_against_widening(data.inputs, constraint, is_learned=budget.constraint is None)

    spelling = spelled_as(
        outputs="--output-key",
        pending="--pending",
        around="--around",
        output_mask="--output-mask",
        add_channel=Switch("--add-channel", True),
    )
    with claim_out(out.parent, (out.name,), overwrite) as files, spelling:
        proposals = proposing.propose(
            model_from(model, like, add_channel),
            runs.inputs,
            runs.outputs,
            constraint,
            count=count,
            key=keys.search,
            pending=_read_pending(pending or [], runs, names),
            around=None if clean is None else clean.inputs,
            output_mask=load_array(output_mask),
        )
        size = batch_size(proposals, "proposals")
        with files.writing() as staged:
            if out.suffix == ".npz":
                write_arrays(staged / out.name, inputs=proposals)
            else:
                write_table(staged / out.name, _columns(proposals, names or [], runs))
    print(f"Saved {size} inputs in {out}, the most useful first.")


def _guard_against_widening(
    inputs: str, constraint: AbstractConstraint, *, is_learned: bool
) -> None:
    """Earlier proposals that pass for clean inputs would widen the allowed set in each round."""
    if isinstance(constraint, Box) and np.all(constraint.radius >= 1):
        return
    if len(find_files(Path(inputs))) > 1:
        raise ValueError(
            f"The files of {inputs} do not tell clean inputs from earlier proposals. Name the "
            "files of the clean ones with --around, or give a --box."
        )
    if is_learned and isinstance(constraint, DataBall):
        print(
            f"The allowed changes are learned from all runs in {inputs}. Once it holds earlier "
            "proposals, name the clean inputs with --around, or each round will reach further.",
            file=sys.stderr,
        )


def _column_names(data: Data, inputs: PyTree) -> list[str] | None:
    """The inputs' names in the user's order, or `None` unless each is one number with a name."""
    if any(leaf.ndim != 1 for leaf in jax.tree.leaves(inputs)):
        return None
    if data.input_key or not isinstance(inputs, dict):
        return data.input_key
    in_box = [] if data.box is None else list(BoxFile.read(data.box).parameters)
    return in_box if set(in_box) == set(inputs) else list(inputs)


def _read_pending(paths: list[str], runs: Dataset, names: list[str] | None) -> PyTree:
    def read(path: str) -> PyTree:
        if names is None or path.endswith(".npz"):
            return load_dataset(path).inputs
        categories = {name: texts for name, texts in runs.categories.items() if name in names}
        columns = names if isinstance(runs.inputs, dict) else names[0]
        return load_dataset(path, inputs=columns, categories=categories).inputs

    return trees.concatenate(list(map(read, paths))) if paths else None


def _columns(proposals: PyTree, names: list[str], runs: Dataset) -> dict[str, list]:
    def cells(name: str, values: np.ndarray) -> list:
        if name in runs.categories:
            return [category_text(code, runs.categories[name]) for code in values]
        if np.all((values % 1 == 0) & (np.abs(values) < 2**24)):
            return [int(value) for value in values]
        # The shortest digits for its own precision, so that a limit of 0.1 stays 0.1.
        return [float(str(value)) for value in values]

    by_name = proposals if isinstance(proposals, dict) else {names[0]: proposals}
    return {name: cells(name, by_name[name]) for name in names}
