import dataclasses
import json
import os
import pickle
import subprocess
import sys

import filelock
import jax
import matplotlib.image
import numpy as np
import pytest

import oracle_adv as oa
from oracle_adv import cli
from oracle_adv.cli import cache
from oracle_adv.cli.messages import Switch, spelled_as
from oracle_adv.cli.options import PROBLEMS
from oracle_adv.core.errors import Argument, ArgumentError
from oracle_adv.execution.stages import forget_programs
from oracle_adv.storage.folders import claim_results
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
import equinox as eqx, jax, numpy as np, oracle_adv as oa
solver = lambda x: 2 * x[::-1]
host = lambda x: np.fft.fft(x).real
log = lambda x: {"log": jax.numpy.log(x)}
def positive_only(x):
    if x.min() < 0:
        raise ValueError("negative")
    return np.log(x)
external_log = oa.ExternalOracle(positive_only)
def wordy(x):
    raise ValueError("Leave out `outputs` ,  or set\\n`max_solves=3` .")
def forgetful(x):
    x + 1
def broken(x):
    assert x.ndim == 3
network = eqx.nn.Linear(3, 3, dtype=np.float32, key=jax.random.key(0))
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "my_project.py").write_text(MODULE)
    (tmp_path / "script.py").write_text("import sys\nmodel = abs\nsys.exit(0)")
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
    with pytest.raises(SystemExit, match="--batch-size must be"):
        command(f"{training} --overwrite --batch-size 0")

    with pytest.raises(SystemExit) as stopped:
        command(f"audit {shared} --model my_project:network --max-error 0.05")
    assert stopped.value.code == 3 and "the limit is 5%" in capsys.readouterr().err
    command(
        f"audit {shared} --model run/model.safetensors --like my_project:network "
        "--max-error 0.05 --out report"
    )
    assert json.loads((project / "report/audit.json").read_text())["dataset_check"]


@pytest.mark.slow
def test_two_files_of_one_name_stay_apart(project, capsys):
    for folder, factor in (("old", 2.002), ("new", 10)):
        (project / folder).mkdir()
        (project / folder / "settings.py").write_text(f"FACTOR = {factor}")
        (project / folder / "net.py").write_text(
            "from settings import *\nf = lambda x: FACTOR * x[::-1]"
        )
    command(
        "audit --model old/net.py:f new/net.py:f --oracle my_project:solver "
        "--inputs xs.npy --radius 0 --measure relative"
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
        ("generate --oracle my_project:forgetful --inputs xs.npy --out a.npz", "lack a `return`"),
        (AUDIT, "needs --inputs"),
        ("audit --model script:model --oracle burgers", r"called `sys.exit\(0\)`"),
        (f"{AUDIT} --inputs xs.npy --measure l2", ": --measure holds 'l2'"),
        (f"{AUDIT} --inputs xs.npy --samples 5", "at least 8 inputs .* with --radius"),
        (f"{AUDIT} --inputs pairs.npz", "--input-key and --output-key.*'p'"),
        (f"{AUDIT} --inputs pairs.npz --input-key p --output-key q --radius 1", "--ignore-outputs"),
        (f"{AUDIT} --inputs xs.npy --radius -1", ": --radius must be finite"),
        (f"{AUDIT} --inputs xs.npy --radius 1 --attacked 0", ": --attacked must be"),
        (f"{AUDIT} --inputs xs.npy --radius 1 --max-solves 3", ": --max-solves 3 is too few"),
        (f"{AUDIT} --inputs xs.npy --samples 99", ": --samples 99 does not fit 16"),
        (f"{AUDIT} --inputs xs.npy --axes tx --frames 0 99", ": --frames 0 99 does not fit"),
        (f"{AUDIT} --inputs pairs.npz --output-key r", ": --output-key r names no array"),
        ("generate --oracle burgers(0) --out a.npz", ": `num_points` must be"),
        (
            "generate --oracle my_project:wordy --inputs xs.npy --out a.npz",
            r": Leave out `outputs` ,  or set `max_solves=3` \.$",
        ),
    ],
)
def test_mistakes_end_with_one_line(line, message, project):
    with pytest.raises(SystemExit, match=message) as stopped:
        command(line)
    assert "\n" not in stopped.value.code


@pytest.mark.parametrize(
    ("argument", "spelling"),
    [
        (Argument("samples"), "--attacked"),
        (Argument("samples", 3), "--attacked 3"),
        (Argument("samples", ("a b", 2)), "--attacked 'a b' 2"),
        (Argument("outputs", None), "--ignore-outputs"),
        (Argument("outputs"), "`outputs`"),
        (Argument("rule", 1), "`rule=1`"),
    ],
)
def test_an_argument_is_spelled_as_its_option(argument, spelling):
    options = spelled_as(samples="--attacked", outputs=Switch("--ignore-outputs", None))
    with pytest.raises(ValueError) as raised, options:
        raise ArgumentError("Not `samples` but ", argument)
    assert str(raised.value) == f"Not `samples` but {spelling}"


def test_errors_with_arguments_keep_their_builtin_types(project):
    with pytest.raises(FileExistsError, match=r"holds xs.npy.*`overwrite=True`\.$") as raised:
        claim_results(project, ["xs.npy"], overwrite=False).__enter__()
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)
    with pytest.raises(TypeError, match="`oracle` must be"):
        oa.label(np.sin, np.ones((2, 3), np.float32))


def test_generate_numbers_samples_across_chunks(project, capsys, caplog):
    xs = np.float32(np.random.default_rng(0).uniform(1, 2, size=(101, 3)))
    xs[[70, 100]] *= -1
    np.save("xs.npy", xs)
    solved = np.flatnonzero(xs[:, 0] > 0)
    for oracle, outputs in (("log", "outputs/log"), ("external_log", "outputs")):
        command(f"generate --oracle my_project:{oracle} --inputs xs.npy --out {oracle}.npz")
        assert "first sample 70" in capsys.readouterr().err
        with np.load(f"{oracle}.npz") as file:
            assert set(file) == {"format_version", "inputs", outputs, "sample"}
            assert np.array_equal(file["sample"], solved)
            assert np.array_equal(file["inputs"], xs[solved])
            np.testing.assert_allclose(file[outputs], np.log(xs[solved]), atol=1e-6)
    assert "sample 70" in caplog.text

    xs[80] = np.nan
    np.save("xs.npy", xs)
    with pytest.raises(SystemExit, match="NaN or infinity, in sample 80"):
        command("generate --oracle my_project:log --inputs xs.npy --out nan.npz")


PEAK_MEMORY = """
import os, pathlib
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # Each core works on its own samples.
from oracle_adv.cli import main
for samples in (2, 512):
    main(f"generate --oracle my_project:log --inputs large.npy --out {samples}.npz".split()
         + ["--samples", str(samples)])
    status = pathlib.Path("/proc/self/status").read_text()
    print(status.partition("VmHWM:")[2].split()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_generate_holds_its_data_once_even_if_a_sample_fails(project):
    xs = np.ones((512, 256, 256), np.float32)
    xs[300] = -1
    np.save("large.npy", xs)
    lines = subprocess.check_output([sys.executable, "-c", PEAK_MEMORY], text=True).splitlines()
    growth = 1024 * (int(lines[3]) - int(lines[1]))
    assert "Saved 511 pairs" in lines[2] and growth < 1.4 * (2 * xs.nbytes)


GENERATE = "generate --oracle my_project:solver --inputs xs.npy --out data.npz --overwrite"


@pytest.fixture
def cache_folder(project, monkeypatch):
    """Turns the commands' cache on, in the test's own folder."""
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: project / "cache")
    with cache._jax_settings(jax_enable_compilation_cache=True, jax_compilation_cache_dir=None):
        yield cache.cache_folder()


def generate_afresh():
    """Runs `generate` with nothing compiled in memory, and checks what it wrote."""
    jax.clear_caches()
    forget_programs()
    command(GENERATE)
    assert np.array_equal(oa.load_dataset("data.npz").outputs, 2 * np.load("xs.npy")[:, ::-1])


def read_files(folder, pattern):
    return {path.name: path.read_bytes() for path in folder.glob(pattern)}


def test_a_second_command_reads_its_programs_from_the_cache(cache_folder, capsys):
    settings = dict(jax.config.values)
    generate_afresh()
    programs, used = read_files(cache_folder, "*-cache"), read_files(cache_folder, "*-atime")
    generate_afresh()
    assert programs and read_files(cache_folder, "*-cache") == programs
    stages = [name for name in programs if "oracle_adv_stage" in name]
    stamp = max(stages, key=lambda name: len(programs[name])).replace("-cache", "-atime")
    assert (cache_folder / stamp).read_bytes() != used[stamp]
    assert not capsys.readouterr().err

    jax.jit(lambda x: x + 1)(1.0)
    assert settings.items() <= jax.config.values.items()
    assert read_files(cache_folder, "*-cache") == programs


def test_the_cache_is_bounded_in_bytes(cache_folder, monkeypatch):
    generate_afresh()
    sizes = [len(program) for program in read_files(cache_folder, "*-cache").values()]
    cache._trim(cache_folder, keep=0)
    monkeypatch.setitem(cache._SETTINGS, "jax_compilation_cache_max_size", max(sizes) + 100)
    generate_afresh()
    assert 0 < len(read_files(cache_folder, "*-cache")) < len(sizes)


def test_old_and_half_written_entries_are_dropped(cache_folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 1)
    cache_folder.mkdir(parents=True)
    for name in ("old-cache", "old-atime", "new-cache", "new-atime", "killed-cache"):
        (cache_folder / name).touch()
    os.utime(cache_folder / "old-atime", (0, 0))
    with cache.compilation_cache():
        assert set(read_files(cache_folder, "*-*")) == {"new-cache", "new-atime"}


def test_a_damaged_cache_is_reported_once_and_heals(cache_folder, capsys):
    generate_afresh()
    for path in cache_folder.glob("*-cache"):
        path.write_bytes(path.read_bytes()[:50])
    generate_afresh()
    (line,) = capsys.readouterr().err.splitlines()
    assert f"clearing the cache in {cache_folder}" in line
    generate_afresh()
    assert not capsys.readouterr().err and read_files(cache_folder, "*-cache")


def test_a_command_runs_without_an_unusable_cache(cache_folder, capsys, monkeypatch):
    cache_folder.parent.write_text("A file, where the folder should be.")
    generate_afresh()
    cache_folder.parent.unlink()
    cache_folder.mkdir(parents=True)
    monkeypatch.setattr(cache, "_LOCK_SECONDS", 0)
    with filelock.FileLock(cache_folder / ".lockfile"):
        generate_afresh()
    assert not capsys.readouterr().err and not read_files(cache_folder, "*-cache")


@pytest.mark.parametrize(
    "setting", [{"jax_enable_compilation_cache": False}, {"jax_compilation_cache_dir": "mine"}]
)
def test_the_users_cache_settings_are_left_alone(setting, cache_folder):
    with cache._jax_settings(**setting):
        settings = dict(jax.config.values)
        with cache.compilation_cache():
            assert jax.config.values == settings and not cache_folder.exists()


def test_another_cpu_has_another_folder(cache_folder, monkeypatch):
    monkeypatch.setattr(cache, "_describe_cpu", lambda: "flags: sse2")
    assert cache.cache_folder() != cache_folder


@pytest.mark.skipif(sys.platform != "linux", reason="moves the cache with XDG_CACHE_HOME")
def test_two_commands_share_the_cache_at_once(project):
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    environment["XDG_CACHE_HOME"] = str(project / "cache")
    program = [sys.executable, "-c", "from oracle_adv.cli import main; main()"]
    processes = [
        subprocess.Popen(
            program + GENERATE.replace("data", name).split(),
            env=environment,
            stderr=subprocess.PIPE,
        )
        for name in ("first", "second")
    ]
    assert [process.communicate()[1] for process in processes] == [b"", b""]
    assert (project / "first.npz").read_bytes() == (project / "second.npz").read_bytes()
    assert list(project.glob("cache/oracle-adv/*/*-cache"))
