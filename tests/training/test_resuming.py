import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from helpers import Linear, gap

import oracle_adv as oa

FIXTURES = Path(__file__).parents[1] / "fixtures"
NAME = "checkpoint.safetensors"


def arguments(**changes):
    return {
        "model": Linear(np.eye(4, dtype=np.float32)),
        "oracle": oa.FunctionOracle(jnp.sin),
        "xs": np.float32(np.arange(80).reshape(20, 4) % 7) / 4,
        "constraint": oa.LpBall(0.5),
        "key": jax.random.key(0),
        "epochs": 4,
        "batch_size": 4,
        "attack_batch_size": 8,
        "progress": False,
    } | changes


# It dies by SIGKILL in its sixth write, which falls inside the second epoch, with half of the
# bytes on the disk.
VICTIM = """
import os, signal, sys
import conftest, oracle_adv as oa
from oracle_adv.training import checkpoint
from training.test_resuming import arguments

checkpoint._PAUSE, writes = 0, []
def fsync(descriptor):
    writes.append(descriptor)
    if len(writes) == 6:
        os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)
os.fsync = fsync
oa.train(**arguments(directory=sys.argv[1]))
"""


def contents(directory):
    tensors = safetensors.numpy.load_file(directory / NAME)
    return {name: array.tobytes() for name, array in tensors.items() if "history" not in name}


def figures(history):
    return [(row.loss, row.num_solves, row.attack_gain, row.spectrum) for row in history]


def test_a_killed_process_resumes_to_the_same_state(tmp_path):
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    process = subprocess.run([sys.executable, "-c", VICTIM, killed], cwd=FIXTURES.parent)
    assert process.returncode == -signal.SIGKILL and len(list(killed.iterdir())) == 2
    epochs = []
    resumed = oa.train(**arguments(directory=killed, evaluate=lambda _: epochs.append(1) or {}))
    expected = oa.train(**arguments(directory=whole))
    assert len(epochs) == 3 and [path.name for path in killed.iterdir()] == [NAME]
    # The weights, the optimiser, the perturbations and the replayed pairs, bit for bit.
    assert contents(killed) == contents(whole)
    assert figures(resumed.history) == figures(expected.history)
    assert np.array_equal(resumed.model.matrix, oa.train(**arguments()).model.matrix)


def test_a_checkpoint_of_format_version_1_resumes(tmp_path):
    shutil.copy(FIXTURES / "checkpoint_v1.safetensors", tmp_path / NAME)
    epochs = []
    resumed = oa.train(**arguments(directory=tmp_path, evaluate=lambda _: epochs.append(1) or {}))
    assert (
        len(epochs) == 3 and gap(resumed.model.matrix, oa.train(**arguments()).model.matrix) < 1e-3
    )


OWN = {
    "optimiser": optax.adamw(optax.cosine_decay_schedule(1e-3, 100)),
    "loss": lambda a, b: jnp.sum(a - b),
}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    oa.train(**arguments(directory=directory, **OWN))
    return directory


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"epochs": 5}, "`epochs` was 4, and is now 5"),
        ({"key": jax.random.key(1)}, "`key`"),
        ({"constraint": oa.LpBall(0.6)}, "`constraint.radius` was 0.5"),
        ({"source": oa.Reuse(0.5)}, "`source.reset`"),
        ({"xs": np.ones((20, 4), np.float32)}, "`xs`"),
        ({"model": Linear(np.ones((4, 4), np.float32))}, "`model.matrix`"),
        ({"oracle": oa.FunctionOracle(jnp.cos)}, "oracle"),
        ({"loss": lambda a, b: jnp.sum(b - a)}, "loss"),
        ({"optimiser": optax.adamw(optax.cosine_decay_schedule(1e-3, 200))}, "optimiser"),
        ({"optimiser": optax.adam(optax.cosine_decay_schedule(1e-3, 100))}, "optimiser"),
        ({"optimiser": None}, "learning_rate"),
    ],
)
def test_other_settings_are_refused_and_change_nothing(changes, message, finished):
    before = (finished / NAME).read_bytes()
    with pytest.raises(ValueError, match=f"other settings.*{message}"):
        oa.train(**arguments(directory=finished, **OWN | changes))
    assert (finished / NAME).read_bytes() == before


def test_a_changed_closure_is_refused_and_a_noisy_oracle_is_not(tmp_path):
    noisy = lambda x: np.sin(x) * np.random.default_rng().normal(1, 3e-3)
    oracle, linear = oa.ExternalOracle(noisy, noise=3e-3), arguments()["model"]
    scaled = lambda by: oa.Adapted(linear, pre=lambda x: x / by)
    run = lambda by: oa.train(
        **arguments(directory=tmp_path, oracle=oracle, constraint=None, model=scaled(by))
    )
    assert run(1).history == run(1).history
    with pytest.raises(ValueError, match="model's predictions"):
        run(100)


def test_bad_files_are_refused_and_left_alone(finished, tmp_path):
    good = (finished / NAME).read_bytes()
    newer = {"oracle_adv.checkpoint": json.dumps({"format_version": 2})}
    for content, message in [
        (good[:-10], "cut short"),
        ((FIXTURES / "model_v1.safetensors").read_bytes(), "`train` did not write it"),
        (safetensors.numpy.save({}, newer), "format version 2"),
    ]:
        (tmp_path / NAME).write_bytes(content)
        with pytest.raises(ValueError, match=message):
            oa.train(**arguments(directory=tmp_path, **OWN))
        assert (tmp_path / NAME).read_bytes() == content
