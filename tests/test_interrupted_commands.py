"""Commands that are cut short, against a log that the solver keeps of its own calls."""

import collections
import os
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import oracle_adv as oa
from oracle_adv import cli
from oracle_adv.storage.folders import Results

posix_only = pytest.mark.skipif(os.name != "posix", reason="sends signals")

# The solver sends the signal itself, so each one lands at a known moment with one solve in flight.
MODULE = """
import os, pathlib, signal, time
import equinox as eqx, jax, numpy as np, oracle_adv as oa
from oracle_adv.storage import folders

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.
how, _, when = os.environ.get("STOP", "").partition(" at ")
calls = []

def stop(*_):
    if how == "raise":
        raise KeyboardInterrupt
    if how == "stuck":  # Like a long call into C, this thread will not notice the signal.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    os.kill(os.getpid(), signal.SIGKILL if how == "kill" else signal.SIGINT)
    time.sleep(600)

if when == "saving":
    folders.Results._refuse_earlier_results = lambda _: calls and stop()

def forward(x):
    calls.append(x)
    with open("calls.txt", "a") as log:
        print(x.tobytes().hex(), file=log)
    if when == str(len(calls)):
        stop()
    return np.sin(x) * np.float32(pathlib.Path("factor.txt").read_text())

def vjp(x, w):
    return np.cos(x) * w

oracle = oa.ExternalOracle(forward, vjp)
versioned = oa.ExternalOracle(forward, vjp, version=1)
own_store = oa.ExternalOracle(forward, vjp, store="mine")
model = eqx.nn.Linear(2, 2, dtype=np.float32, key=jax.random.key(0))
"""
XS = np.float32(np.random.default_rng(0).uniform(-1, 1, (12, 2)))
GENERATE = "generate --inputs xs.npy --out out/pairs.npz"
ATTACK = "--inputs xs.npy --model parts:model --radius 0.1 --out out"
TRAIN = f"train {ATTACK} --max-solves 60"
AUDIT = f"audit {ATTACK} --max-solves 60 --steps 2 --attacked 2 --skip-check"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: tmp_path / "cache")
    Path("parts.py").write_text(MODULE)
    Path("factor.txt").write_text("1")
    Path("calls.txt").touch()
    np.save("xs.npy", XS)


def in_new_process(line, stop):
    environment = os.environ | {
        "STOP": stop,
        "XDG_CACHE_HOME": str(Path("cache").absolute()),
        "JAX_ENABLE_COMPILATION_CACHE": "true",
        "JAX_ENABLE_X64": str(jax.config.jax_enable_x64),
    }
    program = [sys.executable, "-c", "from oracle_adv.cli import main; main()"]
    return subprocess.run(
        program + line.split(), env=environment, capture_output=True, text=True, timeout=300
    )


def in_this_process(line, stop=""):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STOP", stop)
        try:
            cli.main(line.split())
        finally:
            sys.modules.pop("parts", None)


def interrupt(line, at):
    with pytest.raises(SystemExit, match="130"):
        in_this_process(line, stop=f"raise at {at}")


def calls():
    return Path("calls.txt").read_text().split()


def names_in(folder):
    return {path.name for path in Path(folder).iterdir()}


@pytest.mark.slow(keep=2)
@posix_only
@pytest.mark.parametrize(
    ("line", "pairs_file", "moments"),
    [
        (GENERATE, "pairs.npz", ["kill at 1", "stuck at 6", "kill at saving"]),
        (TRAIN, "training_solves.npz", ["kill at 5", "ctrl-c at 30", "kill at saving"]),
        (AUDIT, "solved.npz", ["kill at 5", "ctrl-c at 12", "kill at 12"]),
    ],
    ids=["generate", "train", "audit"],
)
def test_a_command_that_is_stopped_repeats_only_the_solve_in_flight(line, pairs_file, moments):
    line += " --oracle parts:versioned"
    in_flight = []
    for moment in moments:
        stopped = in_new_process(line, moment)
        assert stopped.returncode == (-signal.SIGKILL if "kill" in moment else 130), stopped.stderr
        assert "Traceback" not in stopped.stderr
        if "saving" not in moment:
            in_flight.append(calls()[-1])
    in_this_process(line)
    resumed_calls = collections.Counter(calls())

    Path("calls.txt").write_text("")
    Path("out").rename("resumed")
    in_this_process(line)
    assert resumed_calls == collections.Counter(calls() + in_flight)
    assert names_in("resumed") == names_in("out")
    assert not any(name.startswith(".") for name in names_in("out"))
    resumed, whole = (oa.load_dataset(Path(folder, pairs_file)) for folder in ("resumed", "out"))
    assert np.array_equal(resumed.inputs, whole.inputs)
    assert np.array_equal(resumed.outputs, np.sin(whole.inputs))
    assert {x.tobytes().hex() for x in resumed.inputs} == set(resumed_calls)


@pytest.mark.parametrize(("option", "repeats"), [("", 2), ("--same-solver", 1), ("--no-store", 6)])
def test_one_more_solve_shows_that_a_solver_without_a_version_is_unchanged(option, repeats):
    line = f"{GENERATE} --oracle parts:oracle {option}"
    interrupt(line, at=6)
    in_this_process(line)
    assert len(calls()) == len(XS) + repeats
    assert np.array_equal(oa.load_dataset("out/pairs.npz").outputs, np.sin(XS))


@pytest.mark.parametrize(
    ("file", "text", "change"),
    [("factor.txt", "2", "results have changed"), ("parts.py", MODULE + "#", "file has changed")],
    ids=["data", "code"],
)
def test_solves_of_a_solver_that_has_changed_are_neither_used_nor_lost(file, text, change):
    line = f"{GENERATE} --oracle parts:oracle"
    interrupt(line, at=6)
    Path(file).write_text(text)
    with pytest.raises(SystemExit, match=f"holds 5 solves.*{change}.*--same-solver.*--overwrite"):
        in_this_process(line)
    in_this_process(f"{line} --overwrite")
    factor = np.float32(Path("factor.txt").read_text())
    assert np.array_equal(oa.load_dataset("out/pairs.npz").outputs, factor * np.sin(XS))
    (earlier,) = Path("out").glob(".*.old-*")
    assert np.array_equal(oa.load_dataset(earlier).outputs, np.sin(XS[:5]))


def test_training_starts_afresh_once_the_solver_has_changed():
    line = f"{TRAIN} --oracle parts:oracle --overwrite"
    interrupt(line, at=30)
    Path("factor.txt").write_text("1.0001")  # This is too little for the checkpoint to notice.
    in_this_process(line)
    solved = oa.load_dataset("out/training_solves.npz")
    assert np.array_equal(solved.outputs, np.sin(solved.inputs) * np.float32(1.0001))


def test_an_audit_without_a_folder_keeps_its_solves_in_the_cache():
    line = AUDIT.replace("--out out", "--oracle parts:versioned")
    interrupt(line, at=6)
    in_this_process(line)
    assert len(calls()) == len(set(calls())) + 1
    assert not names_in("cache/solves")


def test_a_users_own_store_is_used_and_stays():
    in_this_process(f"{GENERATE} --oracle parts:own_store")
    assert names_in("out") == {"pairs.npz"}
    assert np.array_equal(oa.load_dataset("mine").outputs, np.sin(XS))


def test_a_failed_write_prints_the_figures_and_keeps_the_solves(monkeypatch, capsys):
    def full_disk(results):
        raise OSError(28, "No space left on device")

    line = f"{TRAIN} --oracle parts:versioned"
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="No space left"):
        patch.setattr(Results, "writing", full_disk)
        in_this_process(line)
    printed = capsys.readouterr()
    assert "60 solves. The best model" in printed.out and "Kept 60 solves" in printed.err
    in_this_process(line)
    assert len(calls()) == len(oa.load_dataset("out/training_solves.npz").inputs) == 60
