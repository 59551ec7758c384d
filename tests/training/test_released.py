"""Checkpoints that release 0.1.0 wrote still resume. `released_runs.py` says how they were made."""

import json
import shutil

import numpy as np
import pytest
from helpers import gap
from training import released_runs

import oracle_adv as oa
from oracle_adv.training.checkpoint import NAME
from oracle_adv.training.settings import describe, first_difference

RECORD = json.loads(released_runs.RECORD.read_text())


@pytest.mark.parametrize("name", released_runs.RUNS)
def test_an_interrupted_run_ends_where_that_release_did(name, tmp_path):
    shutil.copy(released_runs.checkpoint_of(name), tmp_path / NAME)
    trained_epochs = []

    def evaluate(model):
        trained_epochs.append(model)
        return {}

    result = oa.train(**released_runs.arguments_of(name), directory=tmp_path, evaluate=evaluate)
    expected = RECORD["finished"][name]
    assert len(trained_epochs) == released_runs.EPOCHS - 1
    assert gap(released_runs.weights_of(result.model), expected["weights"]) < 1e-4
    assert np.allclose([epoch.loss for epoch in result.history], expected["losses"], rtol=1e-4)
    assert [epoch.num_solves for epoch in result.history] == expected["solves"]


@pytest.fixture(scope="module")
def described():
    return {
        f"{argument}: {case}": describe(argument, value)
        for argument, cases in released_runs.settings().items()
        for case, value in cases.items()
    }


@pytest.mark.parametrize("case", RECORD["settings"])
def test_recorded_settings_are_accepted(case, described):
    assert first_difference(RECORD["settings"][case], described[case]) is None


@pytest.mark.parametrize(
    ("recorded", "other"),
    [
        ("oracle: function", "oracle: black box"),
        ("oracle: external with options", "oracle: external"),
        ("oracle: burgers", "oracle: burgers with fixed steps"),
        ("oracle: darcy", "oracle: darcy with options"),
        ("oracle: implicit", "oracle: implicit with options"),
        ("oracle: navier-stokes rollout", "oracle: approximated rollout"),
        ("oracle: resampled", "oracle: burgers"),
        ("constraint: ball", "constraint: ball with options"),
        ("source: closure", "source: attacked"),
    ],
)
def test_recorded_settings_still_refuse_others(recorded, other, described):
    assert first_difference(RECORD["settings"][recorded], described[other]) is not None
