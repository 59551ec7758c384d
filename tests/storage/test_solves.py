"""The store of solves: exact look-ups, claims, kills, full disks and its file format."""

import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oracle_adv as oa
from oracle_adv.storage.solves import Claim, Failed, Solved, SolveStore

FIXTURES = Path(__file__).parents[1] / "fixtures"


class Flow(NamedTuple):
    velocity: np.ndarray
    drag: np.ndarray


class Case(eqx.Module):
    field: np.ndarray
    mesh: str = eqx.field(static=True)


def open_store(path, solver="solver", version=None):
    return SolveStore(path, solver=solver, version=version)


def assert_identical(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def nested(number):
    inner = (np.full((2, 3), number, np.float32), np.array(number))
    return {"flow": inner, "wall": {"rough": np.array([number, 0.5])}}


@pytest.mark.parametrize(
    "tree",
    [
        np.array([np.nan, -0.0, 1e-310]),
        np.arange(6, dtype=">i2").reshape(2, 3).T,
        [np.ones(3, jnp.bfloat16), np.array(1j), np.array([True]), np.zeros((0, 2)), None],
        {2: np.ones(1), 10: np.zeros(2)},
        nested(3),
        Flow(np.ones(2), np.array(0.5)),
    ],
)
def test_any_tree_comes_back_bit_for_bit(tmp_path, tree, monkeypatch):
    monkeypatch.setitem(sys.modules, __name__, type(sys)(__name__))
    sys.modules[__name__].Flow = Flow
    open_store(tmp_path).record(tree, Solved(tree))
    (found,) = open_store(tmp_path).lookup([tree])
    assert_identical(found.output, tree)


def test_only_the_exact_input_is_found(tmp_path):
    store, x = open_store(tmp_path), np.zeros(4, np.float32)
    for stored in (x, {"a": x}, Case(x, "coarse")):
        store.record(stored, Solved(x))
    near = [np.nextafter(x, 1), x.view(np.int32), x.reshape(2, 2), (x,), {"b": x}, Case(x, "fine")]
    assert store.lookup(near) == [None] * 6
    assert None not in store.lookup([x, {"a": x}, Case(x, "coarse")])


def test_an_output_in_a_users_class_needs_one_example(tmp_path):
    x = np.ones(2)
    open_store(tmp_path).record(x, Solved(Case(2 * x, "fine")))
    store = open_store(tmp_path)
    assert store.lookup([x]) == [None]
    store.expect(Case(0 * x, "fine"))
    assert_identical(store.lookup([x])[0].output, Case(2 * x, "fine"))


def test_failures_keep_their_cause_and_can_be_retried(tmp_path):
    store, (a, b) = open_store(tmp_path), np.eye(2)
    store.record_all([a, b], [Failed("The mesh is tangled \udcff"), Failed("No licence")])
    assert store.lookup([a, b]) == [Failed("The mesh is tangled ?"), Failed("No licence")]
    with pytest.raises(ValueError, match=r"2 solves that failed.*No licence"):
        oa.load_dataset(tmp_path)
    for outcome in (Solved(np.array(1.0)), Solved(np.array(2.0)), Failed("Late")):
        store.record(a, outcome)
    assert store.forget_failures() == 1
    assert store.lookup([a, b]) == [Solved(1.0), None]


def test_another_solver_or_version_is_refused(tmp_path):
    open_store(tmp_path, "heat", "1")
    with pytest.raises(ValueError, match="solves of `heat`, but this solver is `wave`"):
        open_store(tmp_path, "wave", "1")
    with pytest.raises(ValueError, match=r"version='1'.*version='2'.*choose a new `store`"):
        open_store(tmp_path, "heat", "2")


def test_a_claim_lasts_as_long_as_its_block(tmp_path):
    first, second, (a, b, c) = open_store(tmp_path), open_store(tmp_path), np.eye(3)
    with first.claim([a, b, a]) as answers:
        assert answers == [Claim.MINE, Claim.MINE, Claim.TAKEN]
        first.record(a, Failed("Diverged"))
        with second.claim([a, b, c]) as answers:
            assert answers == [Failed("Diverged"), Claim.TAKEN, Claim.MINE]
    with second.claim([b, c]) as answers:
        assert answers == [Claim.MINE, Claim.MINE]
    assert not list((tmp_path / "claims").iterdir())


def test_threads_that_share_a_store_solve_each_input_once(tmp_path):
    solved = []

    def work(seed):
        store = open_store(tmp_path)
        for x in np.random.default_rng(seed).permutation(20):
            with store.claim([x]) as (answer,):
                if answer is Claim.MINE:
                    solved.append(x)
                    store.record(x, Solved(2 * x))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert sorted(solved) == list(range(20))


# It stops in the middle of a transaction that is too large for SQLite's cache, and so has
# already changed the file.
DIES_WHILE_WRITING = """
import sys, numpy as np
from oracle_adv.storage import solves
store = solves.SolveStore(sys.argv[1], solver="solver", version=None)

def write_and_hang(db):
    db.execute("UPDATE solves SET output = zeroblob(8000000)")
    print(flush=True)
    input()

with store.claim([np.array(0), np.array(1)]):
    store.record(np.array(0), solves.Solved(np.array(7)))
    print(flush=True)
    input()
    store._database.write(write_and_hang)
"""


def test_a_killed_process_keeps_its_solves_and_loses_its_claims(tmp_path):
    store, inputs = open_store(tmp_path), [np.array(0), np.array(1)]
    command = [sys.executable, "-c", DIES_WHILE_WRITING, str(tmp_path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with store.claim(inputs) as answers:
            assert answers == [Solved(7), Claim.TAKEN]
        other.stdin.write(b"\n")
        other.stdin.flush()
        other.stdout.readline()
        other.kill()
    assert (tmp_path / "solves.sqlite").stat().st_size > 1e6
    with store.claim(inputs) as answers:
        assert answers == [Solved(7), Claim.MINE]


@pytest.mark.parametrize("room", [0, 5_000, 30_000, 70_000])
def test_a_full_disk_names_the_file_and_loses_nothing(tmp_path, room):
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    limits, recorded = resource.getrlimit(resource.RLIMIT_FSIZE), []
    with pytest.raises(OSError, match=r"solves\.sqlite could not be written"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            store = open_store(tmp_path)
            for number in range(100):
                store.record(np.full(500, number), Solved(np.array(number)))
                recorded.append(number)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    open_store(tmp_path).record(np.full(500, -1), Solved(np.array(-1)))
    assert oa.load_dataset(tmp_path).outputs.tolist() == [*recorded, -1]


def test_a_solve_takes_no_more_steps_in_a_full_store(tmp_path, monkeypatch):
    """SQLite counts its own steps. A search in an index is one, and a scan takes one a row."""
    store, steps = open_store(tmp_path), []

    def connect_and_count(*args, connect=sqlite3.connect, **options):
        connection = connect(*args, **options)
        connection.set_progress_handler(lambda: steps.append(1), 1)
        return connection

    def steps_to_solve(x):
        steps.clear()
        with monkeypatch.context() as patch:
            patch.setattr(sqlite3, "connect", connect_and_count)
            with store.claim([x]):
                store.record(x, Solved(x))
            assert store.lookup([x]) == [Solved(x)]
        return len(steps)

    when_empty = steps_to_solve(np.array(-1))
    xs = list(map(np.array, range(5000)))
    store.record_all(xs, list(map(Solved, xs)))
    assert 0 < steps_to_solve(np.array(-2)) < 1.2 * when_empty


def test_a_store_of_format_1_opens(tmp_path):
    path = shutil.copytree(FIXTURES / "solves_v1", tmp_path / "solves")
    found = open_store(path, "heat", "1").lookup([nested(number) for number in range(4)])
    assert [outcome.output["q"].tolist() for outcome in found[:2]] == [[0, 0], [2, 2]]
    assert found[2:] == [Failed("Diverged"), None]
    data = oa.load_dataset(path)
    assert jax.tree.structure(data.inputs) == jax.tree.structure(nested(0))
    assert data.inputs["wall"]["rough"].tolist() == [[0, 0.5], [1, 0.5]]
    assert data.inputs["flow"][0].shape == (2, 2, 3)
    assert data.outputs["q"].tolist() == [[0, 0], [2, 2]]


def test_newer_foreign_and_damaged_files_are_refused(tmp_path):
    open_store(tmp_path)
    file = tmp_path / "solves.sqlite"
    for pragma, message in [("user_version", "Upgrade"), ("application_id", "not a store")]:
        database = sqlite3.connect(file)
        database.execute(f"PRAGMA {pragma} = 2")
        database.close()
        with pytest.raises(ValueError, match=message):
            open_store(tmp_path)
    file.write_bytes(b"?" * 4096)
    with pytest.raises(ValueError, match=r"solves\.sqlite is damaged"):
        oa.load_dataset(tmp_path)


def test_pairs_of_two_shapes_are_loaded_one_shape_at_a_time(tmp_path):
    inputs = [np.ones(4, np.float32), np.full(4, 0.1), np.ones(8)]
    open_store(tmp_path).record_all(inputs, [Solved(2 * x) for x in inputs])
    with pytest.raises(ValueError, match=r"'shape1/inputs' \(2, 4\).*'shape2/inputs' \(1, 8\)"):
        oa.load_dataset(tmp_path)
    data = oa.load_dataset(tmp_path, inputs="shape1/inputs", outputs="shape1/outputs")
    assert data.outputs.tolist() == [[2] * 4, [0.2] * 4]
