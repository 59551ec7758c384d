"""Real devices and processes, each resuming a run that one device began."""

import socket
import subprocess
import sys

import numpy as np
import on_devices
import pytest
from helpers import gap


@pytest.fixture(scope="module")
def expected():
    return on_devices.work(None)[0]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.mark.slow(keep=["four devices"])
@pytest.mark.parametrize("processes", [1, 2], ids=["four devices", "two processes"])
def test_results_match_one_device(processes, expected, tmp_path, monkeypatch):
    monkeypatch.setattr("oracle_adv.training.checkpoint._PAUSE", 0)
    with pytest.raises(KeyboardInterrupt):
        on_devices.work(None, tmp_path / "run", stop_at=2)
    port = free_port()
    tails = [["4"]] if processes == 1 else [["2", port, str(index)] for index in range(2)]
    started = [
        subprocess.Popen([sys.executable, on_devices.__file__, tmp_path, *tail]) for tail in tails
    ]
    try:
        assert [process.wait(timeout=120) for process in started] == [0] * processes
    finally:
        for process in started:
            process.kill()
    for index in range(processes):
        results = np.load(tmp_path / f"{index}.npz")
        assert results["epochs"] == 3
        for name, value in expected.items():
            assert gap(results[name], value) < 1e-4, name
