"""Groups of arrays, the layouts of public collections, and data sets of several files."""

import tracemalloc

import h5py
import jax
import numpy as np
import pytest
import scipy.io
import xarray

import oracle_adv as oa

RNG = np.random.default_rng(0)
DENSITY, PRESSURE = RNG.normal(size=(2, 3, 5, 12, 10))  # (samples, time, x, y)
VELOCITY = RNG.normal(size=(3, 5, 12, 10, 2))
STRESS = RNG.normal(size=(3, 5, 12, 10, 2, 3))
TIMES = np.arange(5) / 4


def write(path, arrays, **attributes):
    with h5py.File(path, "w") as file:
        file.update(arrays)
        file.attrs.update(attributes)
    return path


def assert_equal(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


def test_complex_data_is_refused(tmp_path):
    arrays = {"a": DENSITY[:, 0, 0], "u": 1j * DENSITY[:, :, 0]}
    scipy.io.savemat(tmp_path / "a.mat", arrays)
    for path in (tmp_path / "a.mat", write(tmp_path / "a.h5", arrays)):
        with pytest.raises(ValueError, match=r"'u' .* must hold real numbers"):
            oa.load_dataset(path)


def test_packed_values_are_unpacked_under_any_suffix(tmp_path):
    counts = np.int16([[-32767, 5, -200], [1, 2, 3]])
    packing = {"scale_factor": 0.01, "add_offset": 280.0, "_FillValue": np.int16(-32767)}
    packed = xarray.Dataset({"inputs": (("sample", "x"), counts, packing)})
    for name, engine in [("a.nc", "h5netcdf"), ("a.h5", "h5netcdf"), ("classic.nc", "scipy")]:
        packed.to_netcdf(tmp_path / name, engine=engine)
        found = oa.load_dataset(tmp_path / name, inputs="inputs").inputs
        np.testing.assert_allclose(found, [[np.nan, 280.05, 278], [280.01, 280.02, 280.03]])


@pytest.mark.parametrize(
    ("stored", "expected"),
    [({"Nu": 0.5, "rho": 2}, {"diffusivity": 0.5, "rho": 2}), ({"beta": 0.4}, {"speed": 0.4})],
)
def test_other_pdebench_equations_are_not_taken_for_burgers(stored, expected, tmp_path):
    grid = {"x-coordinate": np.arange(12) / 12, "t-coordinate": TIMES}
    data = oa.load_dataset(write(tmp_path / "a.h5", {"tensor": DENSITY[..., 0]} | grid, **stored))
    assert data.attributes == pytest.approx(expected | {"length": 1, "time": 1})


def test_pdebench_with_a_group_for_each_sample(tmp_path):
    arrays = {f"{row:04}/data": VELOCITY[row] for row in range(3)}
    path = write(tmp_path / "a.h5", arrays | {f"{row:04}/grid/t": TIMES for row in range(3)})
    channels_first = np.moveaxis(VELOCITY, -1, 2)
    for rows, options in [
        ([0, 1, 2], {}),
        ([2, 0], {"inputs": "data", "samples": [2, 0]}),
        ([1], {"inputs": "0001/data", "frames": (0, -1)}),
    ]:
        data = oa.load_dataset(path, **options)
        assert_equal(data.inputs, channels_first[rows, 0])
        assert_equal(data.outputs, channels_first[rows, 4])
        assert data.attributes == {"time": 1}


def test_time_is_not_taken_for_samples(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((5, 16, 16, 2)))
    np.savez(tmp_path / "a.npz", u=DENSITY[0, :, 0], time=TIMES)
    with pytest.raises(ValueError, match="ambiguous"):
        oa.load_dataset(tmp_path / "a.npy", frames=(0, -1))
    with pytest.raises(ValueError, match="ambiguous"):
        oa.load_dataset(tmp_path / "a.npz", inputs="u")


def test_pdebench_flows(tmp_path):
    fields = {"density": DENSITY, "pressure": PRESSURE, "Vx": -DENSITY, "Vy": -PRESSURE}
    grid = {"x-coordinate": np.arange(12), "y-coordinate": np.arange(10), "t-coordinate": TIMES}
    path = write(tmp_path / "a.h5", fields | grid, eta=0.1)
    data = oa.load_dataset(path, frames=(1, 3), stride=2)
    assert_equal(data.inputs, {name: field[:, 1, ::2, ::2] for name, field in fields.items()})
    assert_equal(data.outputs, {name: field[:, 3, ::2, ::2] for name, field in fields.items()})
    assert data.attributes == {"eta": 0.1, "time": 0.5}
    with pytest.raises(ValueError, match="outputs are other arrays"):
        oa.load_dataset(path, inputs="density", outputs="pressure")

    fields = {"velocity": VELOCITY, "particles": DENSITY[..., None], "force": VELOCITY[:, 2]}
    data = oa.load_dataset(write(tmp_path / "b.h5", fields | {"t": np.tile(TIMES, (3, 1))}))
    assert_equal(data.inputs["force"], np.moveaxis(VELOCITY[:, 2], -1, 1))
    last = {"velocity": np.moveaxis(VELOCITY[:, 4], -1, 1), "particles": DENSITY[:, 4:]}
    assert_equal(data.outputs, last)


def write_well(path, rate=0.25):
    arrays = {
        "t0_fields/density": (DENSITY, "st"),
        "t0_fields/depth": (PRESSURE[0, 0, :, :1], ""),  # The same along y, and in every sample.
        "t1_fields/velocity": (VELOCITY, "st"),
        "t2_fields/stress": (STRESS, "st"),
        "scalars/rate": (rate, ""),
        "scalars/heating": (10 * TIMES, "t"),
        "dimensions/time": (TIMES, ""),
    }
    with h5py.File(path, "w") as file:
        for name, (values, varying) in arrays.items():
            file[name] = values
            file[name].attrs.update(sample_varying="s" in varying, time_varying="t" in varying)
    return path


def test_the_well(tmp_path):
    path = write_well(tmp_path / "a.hdf5")
    data = oa.load_dataset(path, frames=(range(2), 4), samples=[2, 0], stride=2)

    def state(frames):
        fields = {
            "density": DENSITY,
            "velocity": VELOCITY.transpose(0, 1, 4, 2, 3),
            "stress": STRESS.transpose(0, 1, 4, 5, 2, 3),
        }
        return {name: field[[2, 0]][:, frames, ..., ::2, ::2] for name, field in fields.items()}

    depth = np.tile(PRESSURE[0, 0, ::2, :1], (2, 1, 5))
    assert_equal(data.inputs, state(slice(2)) | {"depth": depth})
    assert_equal(data.outputs, state(4))
    assert data.attributes == {"rate": 0.25, "time": 1}
    data = oa.load_dataset(path, inputs="scalars", outputs="t0_fields/density", frames=(1, 2))
    assert_equal(data.inputs, {"rate": np.full(3, 0.25), "heating": np.full(3, 2.5)})
    assert_equal(data.outputs, DENSITY[:, 2])


def test_every_keyword_works_on_several_arrays(tmp_path):
    closed = np.concatenate([VELOCITY, VELOCITY[:, :, :1]], axis=2)[:, :, :, 0]  # (s, t, x, c)
    solid, rate = closed[:, 0, :, 0] > 0, np.arange(3.0)
    path = write(tmp_path / "a.h5", {"state/u": closed, "solid": solid, "rate": rate})
    options = {"inputs": ["state", "solid", "rate"], "frames": (1, 2), "values": (3, 12)}
    with pytest.raises(ValueError, match="drop_endpoint"):
        oa.load_dataset(path, inputs=["state/u"], axes="stxc")
    for axes in ("stxc", {"state": "stxc", "solid": "sx"}):
        data = oa.load_dataset(path, **options, axes=axes, stride=3, drop_endpoint=True, samples=2)
        frames = closed.swapaxes(2, 3)[:2, ..., :12:3]
        levels = np.float32(np.where(solid[:2, :12:3], 12, 3))
        assert_equal(data.inputs, {"state": {"u": frames[:, 1]}, "solid": levels, "rate": rate[:2]})
        assert_equal(data.outputs, {"state": {"u": frames[:, 2]}})


@pytest.mark.parametrize("first", [0, 1])
def test_frame_zero_of_a_group_is_its_initial_state(first, tmp_path):
    path = write(tmp_path / "a.h5", {"inputs/u": DENSITY[:, 0], "outputs/u": DENSITY[:, first:]})
    data = oa.load_dataset(path, axes="stxy", frames=(0, 2))
    assert_equal((data.inputs, data.outputs), ({"u": DENSITY[:, 0]}, {"u": DENSITY[:, 2]}))
    with pytest.raises(ValueError, match="must start at 0"):
        oa.load_dataset(path, axes="stxy", frames=(1, 2))


def test_axes_that_the_lengths_do_not_tell_are_refused(tmp_path):
    path = write(tmp_path / "a.h5", {"u": np.ones((5, 5, 12)), "v": np.ones((5, 12))})
    with pytest.raises(ValueError, match="for each array by its name"):
        oa.load_dataset(path, inputs=["u", "v"], axes="stx")


@pytest.mark.parametrize("name", ["a.nc", "a.zarr"])
def test_named_dimensions_in_any_order(name, tmp_path):
    dimensions = ("member", "time", "x", "y")
    stored = xarray.Dataset(
        {"rho": (dimensions, DENSITY), "p": (dimensions, PRESSURE)},
        coords={"time": ("time", 24 * TIMES, {"units": "hours since 2000-01-01"})},
    ).assign_coords(rate=("member", np.arange(3.0)))
    stored = stored.transpose("time", "y", "member", "x")
    path = tmp_path / name
    stored.to_netcdf(path) if name == "a.nc" else stored.to_zarr(path, consolidated=False)
    data = oa.load_dataset(path, frames=(1, 3), samples=[2, 0], stride=2)
    fields = {"rho": DENSITY[[2, 0], :, ::2, ::2], "p": PRESSURE[[2, 0], :, ::2, ::2]}
    assert_equal(data.inputs, {name: field[:, 1] for name, field in fields.items()})
    assert_equal(data.outputs, {name: field[:, 3] for name, field in fields.items()})
    assert data.attributes == {"time": 12}
    data = oa.load_dataset(path, inputs="rate", outputs="p")
    assert_equal((data.inputs, data.outputs), (np.arange(3.0), PRESSURE[:, -1]))


def test_a_transposed_variable_lines_up_with_the_others(tmp_path):
    square = DENSITY[:, :3, :10]
    field = xarray.DataArray(square, dims=("member", "time", "lat", "lon"))
    stored = xarray.Dataset({"u": field, "v": field.T})
    stored.to_netcdf(tmp_path / "1.nc")
    for axes in (None, "stxy"):
        data = oa.load_dataset(tmp_path / "1.nc", axes=axes)
        assert_equal(data.inputs, {"u": square[:, 0], "v": square[:, 0]})
    stored.transpose(..., "lon", "lat").to_netcdf(tmp_path / "2.nc")
    with pytest.raises(ValueError, match=r"\('lon', 'lat'\) in .*2.nc"):
        oa.load_dataset(tmp_path)


def test_unknown_dimensions_are_refused_and_large_files_read_in_part(tmp_path):
    large = np.ones((64, 2**15), np.float32)
    xarray.Dataset({"u": (("i", "j"), large)}).to_netcdf(tmp_path / "a.nc")
    with pytest.raises(ValueError, match="ambiguous"):
        oa.load_dataset(tmp_path / "a.nc")
    tracemalloc.start()
    data = oa.load_dataset(tmp_path / "a.nc", axes="sx", samples=[0, 1, 63])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert data.inputs.shape == (3, 2**15) and peak < 0.4 * large.nbytes


def test_a_folder_or_a_pattern_is_one_data_set(tmp_path):
    lines = RNG.normal(size=(7, 16))
    for name, rows in {"run1": lines[:2], "run2": lines[2:6], "run10": lines[6:]}.items():
        np.savez(tmp_path / name, a=rows, u=-rows)
    (tmp_path / "README.txt").write_text("Notes")
    assert_equal(oa.load_dataset(tmp_path).outputs, -lines)
    data = oa.load_dataset(tmp_path / "run*.npz", samples=[6, 0, 3, 3], stride=2)
    assert_equal(data.inputs, lines[[6, 0, 3, 3], ::2])
    np.savez(tmp_path / "run11", a=lines[:, :12], u=lines[:, :12])
    with pytest.raises(ValueError, match=r"do not fit together.*run11"):
        oa.load_dataset(tmp_path)
    np.save(tmp_path / "other", lines)
    with pytest.raises(ValueError, match="several kinds"):
        oa.load_dataset(tmp_path)


def test_files_of_one_sample_are_not_cut_into_rows(tmp_path):
    squares = DENSITY[:, 0, :10]
    for number, square in enumerate(squares):
        np.savez(tmp_path / f"{number}", a=square, u=-square)
    with pytest.raises(ValueError, match="one sample or several"):
        oa.load_dataset(tmp_path)
    assert_equal(oa.load_dataset(tmp_path, axes="xy").outputs, -squares)


def test_a_parameter_that_differs_between_files_can_be_an_input(tmp_path):
    write_well(tmp_path / "a.hdf5", rate=1.0)
    write_well(tmp_path / "b.hdf5", rate=2.0)
    with pytest.warns(UserWarning, match="differ in 'rate'"):
        data = oa.load_dataset(tmp_path, inputs=["t0_fields/density", "scalars/rate"])
    assert data.inputs["rate"].tolist() == [1, 1, 1, 2, 2, 2] and data.attributes == {"time": 1}
