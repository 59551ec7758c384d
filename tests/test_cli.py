import dataclasses
import json
import sys

import jax
import matplotlib.image
import numpy as np
import pytest

import oracle_adv as oa
from oracle_adv import cli
from oracle_adv.cli.options import PROBLEMS
from oracle_adv.training.run import Run


def tiny_darcy(size):
    full = oa.darcy_problem(size)
    return dataclasses.replace(
        full,
        make_model=lambda key, data: oa.FNO(2, 2, 4, depth=1, key=key),
        shifted={"finer": full.shifted["finer"]},
        suites={},
        num_test=4,
        num_attacked=2,
    )


def interrupt_step(monkeypatch, number):
    step, calls = Run.step, []

    def interrupted(run):
        calls.append(run)
        if len(calls) == number:
            raise KeyboardInterrupt
        step(run)

    monkeypatch.setattr(Run, "step", interrupted)
    monkeypatch.setattr("oracle_adv.training.checkpoint._PAUSE", 0)
    return calls


def test_run_resumes_and_ends_with_an_audit(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(PROBLEMS, "darcy", tiny_darcy)
    out, steps = tmp_path / "a [b] & c", interrupt_step(monkeypatch, 5)
    arguments = ["run", "darcy", "--out", str(out), "--samples", "4", "--epochs", "3"]
    with pytest.raises(SystemExit, match="130"):
        cli.main([*arguments, "--hardening-epochs", "2"])
    with pytest.raises(SystemExit, match=r"other settings: `epochs`.*--overwrite"):
        cli.main([*arguments, "--hardening-epochs", "9"])
    cli.main([*arguments, "--hardening-epochs", "2"])
    assert len(steps) == 3 + 2 + 1

    results = json.loads((out / "results.json").read_text())
    printed = capsys.readouterr().out
    assert results["format_version"] == 2 and str(out / "report.html") in printed
    assert [len(results[model]["history"]) for model in ("base", "hardened")] == [3, 2]
    assert matplotlib.image.imread(out / "worst_case.png").std() > 0.05
    assert (out / "report.html").read_text(encoding="utf-8").count("<img") == 6
    bundle = tiny_darcy("reduced")
    test = bundle.sample(jax.random.split(jax.random.key(0))[1], 4)
    for name in ("base", "hardened"):
        assert f"{results[name]['attacked_mse']:.3g}" in printed
        error = oa.generalisation_error(
            oa.load_model(out / f"{name}.safetensors"), bundle.oracle, test
        )
        assert error.relative.mean() == pytest.approx(results[name]["clean_relative_error"])

    before = (out / "results.json").read_bytes()
    with pytest.raises(SystemExit, match=r"already holds.*--overwrite"):
        cli.main(arguments)
    assert (out / "results.json").read_bytes() == before


MODULE = """
import equinox as eqx, jax, numpy as np
solver = lambda x: 2 * x[::-1]
host = lambda x: np.fft.fft(x).real
def broken(x):
    assert x.ndim == 3
network = eqx.nn.Linear(3, 3, dtype=np.float32, key=jax.random.key(0))
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "my_project.py").write_text(MODULE)
    np.save("xs.npy", np.float32(np.random.default_rng(0).normal(size=(16, 3))))
    np.savez("pairs.npz", p=np.ones((4, 3), "f"), q=np.ones((4, 3), "f"))
    yield tmp_path
    sys.modules.pop("my_project", None)


def command(line):
    cli.main(line.split())


def test_generate_train_and_gate(project, capsys, monkeypatch):
    command("generate --oracle my_project:solver --inputs xs.npy --out data.npz")
    data = oa.load_dataset("data.npz")
    assert np.array_equal(data.outputs, 2 * np.load("xs.npy")[:, ::-1])

    shared = "--oracle my_project.py:solver --inputs data.npz --radius 0.1"
    training = (
        f"train {shared} --model my_project:network --out run --epochs 200 --learning-rate 0.1"
    )
    steps = interrupt_step(monkeypatch, 100)
    with pytest.raises(SystemExit, match="130"):
        command(training)
    command(training)
    assert len(steps) == 201
    with pytest.raises(SystemExit, match="already holds"):
        command(training)
    with pytest.raises(SystemExit, match="batch_size"):
        command(f"{training} --overwrite --batch-size 0")

    with pytest.raises(SystemExit) as stopped:
        command(f"audit {shared} --model my_project:network --max-error 0.05")
    assert stopped.value.code == 3 and "the limit is 5%" in capsys.readouterr().err
    command(
        f"audit {shared} --model run/model.safetensors --like my_project:network "
        "--max-error 0.05 --out report"
    )
    assert json.loads((project / "report/audit.json").read_text())["dataset_check"]


def test_two_files_of_one_name_stay_apart(project, capsys):
    for folder, factor in (("old", 2.002), ("new", 10)):
        (project / folder).mkdir()
        (project / folder / "settings.py").write_text(f"FACTOR = {factor}")
        (project / folder / "net.py").write_text(
            "from settings import *\nf = lambda x: FACTOR * x[::-1]"
        )
    command(
        "audit --model old/net.py:f new/net.py:f --oracle my_project:solver "
        "--inputs xs.npy --radius 0"
    )
    assert "0.1%" in (printed := capsys.readouterr().out) and "400%" in printed


AUDIT = "audit --model my_project:network --oracle my_project:solver"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run burgers --out xs.npy", "is a file"),
        ("run burgers --out out --epochs 0", "--epochs"),
        ("generate --oracle burger --out a.npz", "--oracle must be burgers"),
        ("generate --oracle burgers(64,nu=1) --out a.npz", "'nu'"),
        ("generate --oracle burgers(64 --out a.npz", "must read like"),
        ("generate --oracle burgers(64) --inputs xs.npy --out a.npz", r"shape \(64,\)"),
        ("generate --oracle burgers --out pairs.npz", "--overwrite"),
        ("audit --model none.safetensors --oracle burgers", "no model file"),
        ("audit --model my_project:nothing --oracle burgers", "no attribute 'nothing'"),
        (
            "audit --model my_project:broken --oracle my_project:solver --inputs xs.npy --radius 1",
            "AssertionError in .*my_project.py, line",
        ),
        ("generate --oracle my_project:host --inputs xs.npy --out a.npz", "ExternalOracle"),
        (AUDIT, "needs --inputs"),
        (f"{AUDIT} --inputs xs.npy", "needs --radius"),
        (f"{AUDIT} --inputs pairs.npz", "--input-key and --output-key.*'p'"),
        (f"{AUDIT} --inputs pairs.npz --input-key p --output-key q --radius 1", "--ignore-outputs"),
    ],
)
def test_mistakes_end_with_one_line(line, message, project):
    with pytest.raises(SystemExit, match=message) as stopped:
        command(line)
    assert "\n" not in stopped.value.code
