"""The commands of a user whose solves run elsewhere, and come back as files."""

import csv
import json

import numpy as np
import pytest

import oracle_adv as oa
from oracle_adv import cli

USER = """
import equinox as eqx
import jax.numpy as jnp
import numpy as np

def solver(x):
    return jnp.log(x["rate"]) * x["blades"] + x["metal"]

class Model(eqx.Module):
    weight: jnp.ndarray

    def __call__(self, x):
        return self.weight * jnp.log(x["rate"]) + x["metal"]

model = Model(jnp.ones(()))
"""
BOX = """
rate = { lower = 1e-3, upper = 0.1, log = true }
blades = { lower = 2, upper = 5, integer = true }
metal = ["steel", "=zinc"]
"""
DATA = ["--inputs", "results", "--output-key", "drag", "--model", "user.py:model"]


@pytest.fixture(autouse=True)
def _results(tmp_path, monkeypatch, rng):
    """Two files of ten runs. The last run of each failed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("oracle_adv.learning.process_pool._POOL", 256)
    (tmp_path / "user.py").write_text(USER)
    (tmp_path / "box.toml").write_text(BOX)
    (tmp_path / "results").mkdir()
    for number, mark in enumerate(["", "NaN"]):
        lines = ["rate,blades,metal,drag"]
        for row in range(10):
            rate, blades = 10 ** rng.uniform(-3, -1), rng.integers(2, 6)
            drag = mark if row == 9 else np.log(rate) * blades + row % 2
            lines.append(f"{rate},{blades},{['steel', '=zinc'][row % 2]},{drag}")
        (tmp_path / "results" / f"batch{number}.csv").write_text("\n".join(lines))


def propose(out, *options):
    cli.main(["propose", *DATA, "--box", "box.toml", "--count", "4", "--out", out, *options])


def rows_of(path):
    with open(path, encoding="utf-8-sig") as file:
        return list(map(tuple, csv.reader(file)))


def test_proposals_are_written_as_a_table_that_can_be_pending():
    propose("next.csv")
    propose("later.csv", "--pending", "next.csv")
    (header, *first), (_, *second) = rows_of("next.csv"), rows_of("later.csv")
    assert header == ("rate", "blades", "metal") and len({*first, *second}) == 8
    for rate, blades, metal in first:
        assert 1e-3 <= float(rate) <= 0.1 and 2 <= int(blades) <= 5
        assert metal in ("steel", "'=zinc")
    assert first[0][1] in ("4", "5")  # The model's error grows with the blades.
    with pytest.raises(SystemExit, match="--overwrite"):
        propose("next.csv")


def test_a_ball_around_several_files_needs_to_be_told_the_clean_ones():
    with pytest.raises(SystemExit, match="--around"):
        cli.main(["propose", *DATA, "--radius", "0.1", "--out", "next.csv"])


@pytest.mark.slow
def test_proposals_are_written_as_arrays_that_can_be_pending():
    propose("next.npz")
    propose("later.npz", "--pending", "next.npz", "--around", "results/batch0.csv")
    first, second = (oa.load_dataset(name).inputs for name in ("next.npz", "later.npz"))
    assert first["rate"].shape == (4,) and not np.array_equal(first["rate"], second["rate"])


def test_training_reads_results_back_without_an_oracle(capsys):
    options = ["--categories", "metal=steel,=zinc", "--epochs", "2"]
    cli.main(["train", *DATA, *options, "--clean", "--out", "trained"])
    assert "Left out 2 of 20 runs" in capsys.readouterr().err
    with open("trained/history.json") as file:
        first, second = json.load(file)["history"]
    assert second["loss"] < first["loss"] and second["num_solves"] == 0
    with pytest.raises(SystemExit, match="needs --oracle"):
        cli.main(["train", *DATA, *options, "--out", "hardened"])


@pytest.mark.slow
def test_an_audit_and_hardening_read_results_back(capsys):
    options = [*DATA, "--box", "box.toml", "--oracle", "user.py:solver"]
    cli.main(["audit", *options, "--attacked", "2", "--steps", "3", "--skip-check"])
    cli.main(["train", *options, "--max-solves", "18", "--out", "hardened"])
    printed = capsys.readouterr()
    assert printed.err.count("Left out 2 of 20 runs") == 2
    assert "2 rounds" in printed.out and "held-out loss went from" in printed.out
