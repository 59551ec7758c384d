"""The constraint that the command line's options stand for."""

import jax
import numpy as np
import pytest

import oracle_adv as oa
from oracle_adv.cli.budget import Budget
from oracle_adv.cli.options import Data, Solver

OWN = Solver("my_project:solver")
SPACE = """
viscosity = { lower = 1e-4, upper = 0.1, log = true }
blades = { lower = 2, upper = 9, integer = true }
"""


@pytest.fixture
def space(tmp_path):
    (tmp_path / "space.toml").write_text(SPACE)
    return tmp_path / "space.toml"


def test_the_default_is_the_datas_own_unless_there_is_a_benchmark(rng):
    xs = np.float32(rng.normal(size=(10, 3)))
    assert "at most 1 standard deviation of" in Budget().build(OWN, xs, box=None).describe()
    assert isinstance(Budget().build(Solver("burgers"), xs, box=None), oa.LpBall)
    chosen = Budget(deviations=2).build(Solver("burgers"), xs, box=None)
    assert "at most 2 standard deviations of" in chosen.describe()


@pytest.mark.parametrize("budget", [Budget(), Budget(radius=0.1)])
def test_the_codes_of_texts_never_move(budget, rng):
    xs = {"alloy": np.arange(40, dtype="float32"), "speed": np.float32(rng.normal(size=40))}
    categories = {"alloy": [f"alloy {code}" for code in range(40)]}
    constraint = budget.build(OWN, xs, box=None, categories=categories)
    assert jax.tree.map(bool, getattr(constraint, "limits", constraint).mask) == {
        "alloy": False,
        "speed": True,
    }


def test_a_box_draws_named_inputs_and_takes_columns_in_the_files_order(space, key):
    xs = Data(box=space, samples=8).load(OWN, key, split="test").inputs
    assert sorted(xs["blades"].tolist()) == list(range(2, 10))
    assert jax.tree.map(bool, Budget().build(OWN, xs, box=space).log) == {
        "viscosity": True,
        "blades": False,
    }
    assert Budget().build(OWN, np.ones((5, 2)), box=space).describe() == (
        "Each input may lie anywhere in a box: entry 0 from 0.0001 to 0.1 (logarithmic) and "
        "entry 1 from 2 to 9 (whole numbers)."
    )


@pytest.mark.parametrize(
    "text, message",
    [
        ("a = [", "is not a TOML file"),
        ("", "is empty"),
        ("a = [1, 2]", "`a` must be a list of distinct texts, or a table"),
        ("a = { lower = 1, uper = 2 }", "`a` has `uper`, but can have only lower, upper"),
        ("a = { lower = 1 }", "`a` needs a number for `lower` and one for `upper`"),
        ("a = { lower = 1, upper = 2, log = 'no' }", "needs true or false for `log`"),
        ("a = { lower = 0, upper = 2, log = true }", "`a` must be positive"),
        (SPACE, r"has the parameters viscosity, blades, .* the shape \(5, 3\)"),
    ],
)
def test_a_mistake_in_the_file_is_named(text, message, space):
    space.write_text(text)
    with pytest.raises(ValueError, match=message):
        Budget().build(OWN, np.ones((5, 3)), box=space)
