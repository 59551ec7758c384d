"""`load_dataset` with `every`. Each entry of a file says which trajectory and frame it is in."""

import numpy as np
import pytest

import oracle_adv as oa


def trajectories(numbers, frames):
    codes = 100 * np.array(numbers)[:, None] + np.arange(frames)
    return np.float32(codes[..., None] + np.linspace(0, 0.5, 4))


def test_every_gives_all_pairs_of_successive_states(tmp_path):
    np.save(tmp_path / "u.npy", trajectories([0, 1], frames=4))
    data = oa.load_dataset(tmp_path / "u.npy", axes="stx", every=1)
    assert data.inputs[:, 0].tolist() == [0, 1, 2, 100, 101, 102]
    np.testing.assert_allclose(data.outputs, data.inputs + 1, rtol=1e-6)

    data = oa.load_dataset(tmp_path / "u.npy", axes="stx", frames=(range(2), 2), every=1, samples=1)
    assert data.inputs[..., 0].tolist() == [[0, 1], [1, 2]]
    assert data.outputs[:, 0].tolist() == [2, 3]


def test_trajectories_of_several_lengths_keep_the_order_of_samples(tmp_path):
    np.save(tmp_path / "a.npy", trajectories([0, 1], frames=3))
    np.save(tmp_path / "b.npy", trajectories([2], frames=7))
    data = oa.load_dataset(tmp_path, axes="stx", every=2, samples=[2, 0])
    assert data.inputs[:, 0].tolist() == [200, 202, 204, 0]


def test_uneven_steps_are_refused(tmp_path):
    np.savez(tmp_path / "u.npz", u=trajectories([0], frames=3), t=[0, 0.1, 0.5])
    with pytest.raises(ValueError, match="evenly spaced"):
        oa.load_dataset(tmp_path / "u.npz", inputs="u", axes="stx", every=1)
