"""A job's results are claimed by one job at a time, and replaced together."""

import itertools
import os
import pathlib
import resource

import pytest

from oracle_adv.storage.atomic import write_atomically
from oracle_adv.storage.folders import claim_results

NAMES = ("a.json", "b.npz", "c.html")
OLD = dict.fromkeys(NAMES, "old")
NEW = {"a.json": "new", "b.npz": "new"}
MINE = {"notes.txt": "mine"}


def fill(folder, files):
    for name, text in files.items():
        write_atomically(folder / name, text.encode())


def visible(folder):
    return {path.name: path.read_text() for path in folder.glob("[!.]*")}


def replace(folder, files, overwrite=True):
    with claim_results(folder, NAMES, overwrite) as results, results.writing() as staged:
        fill(staged, files)


def test_all_earlier_results_go_and_other_files_stay(tmp_path):
    fill(tmp_path, OLD | MINE)
    with pytest.raises(FileExistsError, match=r"already holds a\.json"):
        replace(tmp_path, NEW, overwrite=False)
    replace(tmp_path, NEW)
    assert visible(tmp_path) == NEW | MINE and len(os.listdir(tmp_path)) == 3


def test_a_second_job_is_refused_only_for_the_same_names(tmp_path):
    with claim_results(tmp_path, ["b.npz"], overwrite=False):
        with pytest.raises(FileExistsError, match=r"Another run is at work on .*b\.npz"):
            replace(tmp_path, NEW)
        with claim_results(tmp_path, ["d.npz"], False) as other, other.writing() as staged:
            fill(staged, {"d.npz": "other"})
    assert os.listdir(tmp_path) == ["d.npz"]


def test_a_file_that_appeared_during_the_work_is_not_replaced(tmp_path):
    with claim_results(tmp_path, NAMES, overwrite=False) as results:
        fill(tmp_path, {"b.npz": "copied in"})
        with pytest.raises(FileExistsError), results.writing() as staged:
            fill(staged, NEW)
    assert visible(tmp_path) == {"b.npz": "copied in"}


def test_a_full_disk_names_the_file_and_keeps_the_old_results(tmp_path):
    fill(tmp_path, OLD)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError) as raised:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            replace(tmp_path, NEW | {"c.html": 2000 * "?"})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert str(tmp_path / "c.html") in str(raised.value)
    assert visible(tmp_path) == OLD and len(os.listdir(tmp_path)) == 3


class Killed(BaseException):
    pass


def test_a_kill_at_any_step_never_leaves_files_of_two_runs(tmp_path, monkeypatch):
    def dying(method):
        def call(*args, **kwargs):
            if next(steps) >= last_step:
                raise Killed
            return method(*args, **kwargs)

        return call

    outcomes = []
    for last_step in itertools.count():
        folder, steps = tmp_path / str(last_step), itertools.count()
        fill(folder, OLD)
        with claim_results(folder, NAMES, overwrite=True) as results, monkeypatch.context() as dead:
            for name in ("replace", "unlink", "touch"):
                dead.setattr(pathlib.Path, name, dying(getattr(pathlib.Path, name)))
            dead.setattr("shutil.rmtree", dying(lambda *_, **__: None))
            try:
                with results.writing() as staged:
                    fill(staged, NEW)
                break
            except Killed:
                assert len(set(visible(folder).values())) <= 1
        with claim_results(folder, NAMES, overwrite=True):
            outcomes.append(visible(folder))
        assert len(os.listdir(folder)) == len(outcomes[-1])
    assert outcomes == outcomes.count(OLD) * [OLD] + outcomes.count(NEW) * [NEW]
    assert OLD in outcomes and outcomes.count(NEW) > 5
