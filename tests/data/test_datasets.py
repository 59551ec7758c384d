import math
import os
import tracemalloc

import h5py
import hdf5storage
import jax
import numpy as np
import pytest
import scipy.io
from helpers import gap

import oracle_adv as oa
from oracle_adv.storage.pairs import write_arrays, write_rows

RNG = np.random.default_rng(0)
LINE, SQUARE = RNG.normal(size=(5, 32)), RNG.normal(size=(5, 21, 21))
MOVIE = RNG.normal(size=(5, 12, 32))
FLOW = RNG.normal(size=(5, 16, 16, 10))


def write(path, attributes=None, **arrays):
    if path.name == "v73.mat":
        hdf5storage.savemat(str(path), arrays, store_python_metadata=False)
    elif path.suffix == ".mat":
        scipy.io.savemat(path, arrays)
    elif path.suffix == ".npz":
        np.savez(path, **arrays)
    elif path.suffix == ".pt":  # As strided views of larger tensors.
        import torch

        torch.save(
            {k: torch.from_numpy(np.stack([v, v], -1))[..., 1] for k, v in arrays.items()}, path
        )
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
            file.attrs.update(attributes or {})
    return path


@pytest.fixture(params=["v5.mat", "v73.mat", "a b.npz", "data.pt", "DATA.H5"])
def path(request, tmp_path):
    return tmp_path / request.param


def same(data, inputs, outputs):
    return np.array_equal(data.inputs, inputs) and np.array_equal(data.outputs, outputs)


def test_pairs_with_samples_and_stride(path):
    write(path, a=LINE, u=2 * LINE, a_smooth=LINE)
    assert same(oa.load_dataset(path), LINE, 2 * LINE)
    assert same(oa.load_dataset(path, samples=2, stride=4), LINE[:2, ::4], 2 * LINE[:2, ::4])
    for rows in ([4, 0, 1, 1], slice(None, None, -2)):
        assert same(oa.load_dataset(path, samples=rows), LINE[rows], 2 * LINE[rows])
    assert oa.load_dataset(path, inputs="a_smooth").outputs is None
    with pytest.raises(ValueError, match="must divide 32"):
        oa.load_dataset(path, stride=5)
    with pytest.raises(ValueError, match="does not fit 5 samples"):
        oa.load_dataset(path, samples=6)


def test_fno_darcy(path):
    write(path, coeff=SQUARE, sol=-SQUARE, Kcoeff=SQUARE)
    assert same(oa.load_dataset(path, stride=5), SQUARE[:, ::5, ::5], -SQUARE[:, ::5, ::5])
    with pytest.raises(ValueError, match="must divide 20"):
        oa.load_dataset(path, stride=3)


def test_fno_burgers_generator_whose_first_frame_is_blank(path):
    write(path, input=LINE, output=MOVIE * (np.arange(12) > 0)[:, None])
    assert same(oa.load_dataset(path), LINE, MOVIE[:, -1])
    data = oa.load_dataset(path, frames=(range(2), 3), samples=[3, 0, 1])
    assert same(data, np.stack([LINE, MOVIE[:, 1]], 1)[[3, 0, 1]], MOVIE[[3, 0, 1], 3])


def test_fno_navier_stokes_starts_after_its_initial_state(path):
    start = RNG.normal(size=(5, 16, 16))
    write(path, a=start, u=FLOW, t=np.arange(1.0, 11)[None] / 2)
    data = oa.load_dataset(path, frames=([0, 1], 4), stride=2, samples=[0, 1, 3])
    expected = np.stack([start, FLOW[..., 0]], 1)[[0, 1, 3], :, ::2, ::2]
    assert same(data, expected, FLOW[[0, 1, 3], ::2, ::2, 3]) and data.attributes == {"time": 2}


def test_booleans_and_end_points_need_their_keywords(path):
    write(path, x=SQUARE > 0, y=SQUARE)
    with pytest.raises(ValueError, match=r"boolean.*values="):
        oa.load_dataset(path)
    assert same(oa.load_dataset(path, values=(3, 12)), np.where(SQUARE > 0, 12, 3), SQUARE)
    os.remove(path)
    closed = np.c_[LINE, LINE[:, 0]]
    write(path, x=closed, y=closed)
    with pytest.raises(ValueError, match="drop_endpoint=True"):
        oa.load_dataset(path)
    assert same(oa.load_dataset(path, drop_endpoint=True, stride=2), LINE[:, ::2], LINE[:, ::2])
    assert same(oa.load_dataset(path, drop_endpoint=False), closed, closed)


def test_ambiguity_lists_the_contents_and_the_keyword(path):
    write(path, start=LINE, later=MOVIE[:, :2])
    with pytest.raises(ValueError, match=r"`inputs` and `outputs`.*'later' \(5, 2, 32\)"):
        oa.load_dataset(path)
    keys = {"inputs": "start", "outputs": "later"}
    with pytest.raises(ValueError, match=r"`axes`.*'stx' or 'scx'"):
        oa.load_dataset(path, **keys)
    assert same(oa.load_dataset(path, **keys, axes="stx"), LINE, MOVIE[:, 1])
    assert same(
        oa.load_dataset(path, **keys, axes="scx", stride=2), LINE[:, ::2], MOVIE[:, :2, ::2]
    )
    with pytest.raises(ValueError, match="names no array"):
        oa.load_dataset(path, inputs="strat")


@pytest.mark.parametrize("grid", [np.arange(21.0), SQUARE[0]])
def test_coordinates_are_not_taken_for_the_data(grid, path):
    with pytest.raises(ValueError, match="Say which arrays"):
        oa.load_dataset(write(path, x=grid, y=grid, K=SQUARE, p=SQUARE))


def test_units_do_not_change_the_frames(path):
    data = oa.load_dataset(write(path, a=1e-9 * LINE, u=1e-9 * MOVIE), axes="stx", frames=(0, 1))
    assert same(data, 1e-9 * LINE, 1e-9 * MOVIE[:, 0])


def test_channels_groups_and_scalars(tmp_path):
    path = write(tmp_path / "a.h5", **{"data/inputs": FLOW, "data/outputs": FLOW[..., 0]})
    with pytest.raises(ValueError, match="may not be space"):
        oa.load_dataset(path, stride=2)
    expected = np.moveaxis(FLOW, -1, 1)[..., ::2, ::2]
    assert same(oa.load_dataset(path, stride=2, axes="sxyc"), expected, expected[:, 0])
    assert same(oa.load_dataset(write(tmp_path / "a.mat", x=LINE, y=LINE[:, 0])), LINE, LINE[:, 0])


@pytest.mark.parametrize("inputs", [LINE[:, 0], LINE, (LINE, {"nu": LINE[:, 0]})])
def test_our_own_files_come_back_as_they_were(inputs, tmp_path):
    write_arrays(tmp_path / "a.npz", inputs=inputs, outputs=MOVIE, sample=np.arange(5))
    data = oa.load_dataset(tmp_path / "a.npz")
    assert jax.tree.all(jax.tree.map(np.array_equal, (data.inputs, data.outputs), (inputs, MOVIE)))


def test_our_own_files_are_never_guessed_at(tmp_path):
    path = tmp_path / "a.npz"
    write_arrays(path, inputs=LINE[:1], outputs=LINE[:1, :1])  # Like MATLAB's row of scalars.
    assert same(oa.load_dataset(path), LINE[:1], LINE[:1, :1])
    write_arrays(path, inputs=MOVIE)
    for data in (oa.load_dataset(path), oa.load_dataset(path, inputs="inputs")):
        assert np.array_equal(data.inputs, MOVIE) and data.outputs is None


@pytest.mark.parametrize("extra", [{"format_version": 1}, {}])
@pytest.mark.parametrize("inputs", [LINE, LINE[:, 0]])
def test_outputs_alone_replaces_the_usual_outputs(inputs, extra, tmp_path):
    path = write(tmp_path / "a.npz", inputs=inputs, outputs=LINE, other=2 * LINE, **extra)
    assert same(oa.load_dataset(path, outputs="other"), inputs, 2 * LINE)


def test_boolean_outputs_beside_a_group_are_zero_and_one(tmp_path):
    write_arrays(tmp_path / "a.npz", inputs={"u": LINE}, outputs=LINE > 0)
    assert np.array_equal(oa.load_dataset(tmp_path / "a.npz").outputs, np.float32(LINE > 0))


def test_chosen_rows_are_written_as_numpy_reads_them(tmp_path, monkeypatch):
    monkeypatch.setattr("oracle_adv.storage.pairs._BLOCK_BYTES", 2 * MOVIE[0].nbytes)
    rows = np.array([0, 2, 3])
    write_rows(tmp_path / "a.npz", {"inputs": {"u": np.asfortranarray(MOVIE)}}, rows)
    with np.load(tmp_path / "a.npz") as file:
        assert file["format_version"] == 1 and np.array_equal(file["inputs/u"], MOVIE[rows])


@pytest.mark.parametrize("name", ["a.npz", "a.h5"])
def test_reading_holds_only_what_was_chosen(name, tmp_path):
    large = np.ones((64, 2**15), np.float32)
    path = write(tmp_path / name, p=large, q=large)
    tracemalloc.start()
    data = oa.load_dataset(path, inputs="p")
    peak = tracemalloc.get_traced_memory()[1]
    data = oa.load_dataset(path, inputs="p", samples=2)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert peak < 1.2 * large.nbytes and held < 0.2 * large.nbytes and len(data.inputs) == 2


def test_a_damaged_file_is_named(path):
    content = write(path, a=LINE, u=LINE).read_bytes()
    for damaged in (content[: len(content) // 3], b"", b"<html>Not found</html>"):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=path.name):
            oa.load_dataset(path)


def test_pdebench(tmp_path):
    grid = {"x-coordinate": (np.arange(1024) + 0.5) / 1024, "t-coordinate": np.arange(202) / 100}
    path = write(tmp_path / "burgers.hdf5", {"Nu": 0.01}, **grid)
    with h5py.File(path, "a") as file:  # 8 GB, of which one sample is on the disk.
        file.create_dataset("tensor", (10000, 201, 1024), "f", chunks=(1, 201, 1024))
        file["tensor"][7] = sample = np.float32(RNG.normal(size=(201, 1024)))
    tracemalloc.start()
    data = oa.load_dataset(path, samples=[7, 9000], frames=(0, 100), stride=4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e6 and np.array_equal(data.outputs[0], sample[100, ::4])
    expected = {"viscosity": 0.01 / math.pi, "length": 1, "time": 1, "flux_factor": 1}
    assert data.attributes == pytest.approx(expected)

    data = oa.load_dataset(
        write(tmp_path / "darcy.hdf5", {"beta": 0.1}, nu=SQUARE, tensor=-SQUARE[:, None])
    )
    assert same(data, SQUARE, -SQUARE) and data.attributes == {"source": 0.1}


def test_single_arrays(tmp_path):
    def load(array, **options):
        np.save(tmp_path / "a.npy", array)
        return oa.load_dataset(tmp_path / "a.npy", **options)

    assert load(np.arange(6).reshape(3, 2)).inputs.dtype == np.float32
    assert np.array_equal(load(np.asfortranarray(SQUARE.astype(">f8"))).inputs, SQUARE)
    assert same(
        load(np.moveaxis(FLOW, -1, 1), frames=(0, -1)), FLOW[..., 0], FLOW[..., -1]
    )  # PINO's layout.
    for array in (MOVIE, LINE[0], FLOW, np.ones((2, 3, 8, 8))):
        with pytest.raises(ValueError, match="ambiguous"):
            load(array)
    assert np.array_equal(load(MOVIE, axes="sxc").inputs, MOVIE.swapaxes(1, 2))


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize("name", ["a.pt", "a.npy", "a.npz"])
def test_no_pickle_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if name == "a.pt":
        import torch

        torch.save({"x": Trap()}, name)
    np.save("a.npy", np.array([Trap()]))
    np.savez("a.npz", x=np.array([Trap()]))
    with pytest.raises(ValueError, match="objects"):
        oa.load_dataset(name)
    assert not os.path.exists("unpickled")


def test_the_public_shock_matches_its_own_viscosity_only(public_data):
    path = public_data / "burgers_shock.mat"
    with pytest.raises(ValueError, match="drop_endpoint"):
        oa.load_dataset(path)
    data = oa.load_dataset(path, drop_endpoint=True, frames=(0, 20))
    assert data.inputs.shape == (1, 255) and data.attributes == pytest.approx({"time": 0.2})

    def check(viscosity):
        solver = oa.Burgers(255, viscosity=viscosity, time=0.2)
        return oa.check_dataset(solver, data.inputs, data.outputs, tolerance=1e-3)

    assert check(0.01 / math.pi).ok and "times pi" in str(check(0.01))


def test_the_public_burgers_set_matches_a_finer_solve(public_data):
    data = oa.load_dataset(public_data / "burgers_test_16.pt")
    solver = oa.Burgers(128, viscosity=data.attributes["viscosity"], length=1.0, time=0.96)
    check = oa.check_dataset(oa.Resampled(solver, 16), data.inputs, data.outputs)
    assert data.outputs.shape == (400, 16) and check.ok and check.gaps.max() < 2e-3


@pytest.mark.parametrize("points", [16, 32])
def test_the_public_darcy_sets_are_another_problem(points, public_data, key):
    data = oa.load_dataset(public_data / f"darcy_test_{points}.pt", values=(3, 12))
    case = oa.FNO(2, 2, 2, depth=1, key=key), oa.Darcy(points), data.inputs
    for job in (oa.train, oa.audit):
        with pytest.raises(ValueError, match="another problem"):
            job(*case, oa.Flips(3, 3, 12), outputs=data.outputs, key=key, progress=False)


def test_a_wrong_factor_is_named():
    oracle, xs = oa.FunctionOracle(lambda x: x**2), np.float32(LINE)
    check = oa.check_dataset(oracle, xs, 50 * xs**2)
    assert not check.ok and "50 times" in str(check) and gap(check.gaps, [49] * 5) < 1e-5
