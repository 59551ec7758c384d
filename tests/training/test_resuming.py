import json
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from helpers import Linear, gap

import oracle_adv as oa
from oracle_adv.core.errors import Argument
from oracle_adv.training.checkpoint import CannotResume, resume_or_replace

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
    assert len(epochs) == 3
    relative = oa.train(**arguments(loss=oa.RelativeLoss()))
    assert gap(resumed.model.matrix, relative.model.matrix) < 1e-3
    # The file now has the current format, and still records the loss that the run began with.
    assert oa.train(**arguments(directory=tmp_path)).history[-1].loss == resumed.history[-1].loss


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
    rng = np.random.default_rng(0)
    oracle = oa.ExternalOracle(lambda x: np.sin(x) * rng.normal(1, 3e-3), noise=3e-3)

    def run(divisor):
        model = oa.Adapted(arguments()["model"], pre=lambda x: x / divisor)
        return oa.train(
            **arguments(directory=tmp_path, oracle=oracle, constraint=None, model=model)
        )

    assert run(1).history == run(1).history
    with pytest.raises(ValueError, match="model's predictions"):
        run(100)


class Shifted(oa.AbstractSource):
    """A user's source, whose function belongs to no objective."""

    shift: Callable

    def draw(self, error, region, memory, key):
        x = self.shift(region.x)
        solution = error.oracle.solve(x)
        return oa.Draw(oa.Labelled(x, solution.value, solution.status), x, jnp.int32(1), None)


class Scheduled(oa.AbstractRule):
    """A user's rule, whose steps would all end at the boundary of the run's own ball."""

    size: Callable
    returns_best = False

    def step(self, region, probe, state, key):
        return region.move(probe.z, probe.gradient, self.size()), state


SOURCES_WITH_A_CLOSURE = {
    "loss": lambda number: oa.Attacked(
        oa.Discrepancy(loss=lambda y, target: jnp.sum((y - number * target) ** 2)), steps=1
    ),
    "residual": lambda number: oa.Attacked(oa.Residual(lambda x, u: u - number * x), steps=1),
    "rule": lambda number: oa.Attacked(rule=oa.OptaxRule(optax.sgd(number)), steps=1),
    "own rule": lambda number: oa.Attacked(rule=Scheduled(lambda: 10 * number), steps=1),
    "own source": lambda number: Shifted(lambda x: x + number),
}


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("name", SOURCES_WITH_A_CLOSURE)
def test_a_changed_closure_in_a_source_is_refused(name, tmp_path):
    def run(number):
        source = SOURCES_WITH_A_CLOSURE[name](number)
        return oa.train(**arguments(directory=tmp_path, source=source, epochs=1))

    assert run(0.1).history == run(0.1).history
    with pytest.raises(CannotResume, match=r"the source\..* differ"):
        run(0.11)


def test_a_job_with_its_own_directory_is_replaced_only_on_request(finished, tmp_path):
    directory = shutil.copytree(finished, tmp_path / "run")

    def job():
        return oa.train(**arguments(directory=directory, **OWN, epochs=1))

    with pytest.raises(CannotResume, match=r"`epochs` was 4.*pass another `directory`") as caught:
        job()
    assert Argument("directory") in caught.value.args
    with pytest.raises(CannotResume, match=r"`epochs` was 4.*pass `overwrite=True`"):
        resume_or_replace(job, directory, overwrite=False)
    assert len(resume_or_replace(job, directory, overwrite=True).history) == 1


def test_bad_files_are_refused_and_left_alone(finished, tmp_path):
    good = (finished / NAME).read_bytes()
    newer = {"oracle_adv.checkpoint": json.dumps({"format_version": 3})}
    for content, message in [
        (good[:-10], "cut short"),
        ((FIXTURES / "model_v1.safetensors").read_bytes(), "`train` did not write it"),
        (safetensors.numpy.save({}, newer), "format version 3"),
    ]:
        (tmp_path / NAME).write_bytes(content)
        with pytest.raises(ValueError, match=message):
            oa.train(**arguments(directory=tmp_path, **OWN))
        assert (tmp_path / NAME).read_bytes() == content
