"""What needs no running Ray."""

import socket
import subprocess
import sys
import threading

import pytest

import longrein


def train(address, out):
    settings = {"env": {"id": "CartPole-v1"}, "cluster": {"address": address}}
    longrein.train(settings, out, quiet=True)


@pytest.fixture(autouse=True)
def ray_is_installed_but_never_started(monkeypatch, tmp_path):
    (tmp_path / "ray.py").write_text("raise AssertionError('Ray was imported')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "ray", raising=False)


@pytest.mark.parametrize("address", ["local", "auto", "", "ray://127.0.0.1:1", "127.0.0.1", ":1"])
def test_only_a_named_head_is_joined(address, tmp_path):
    with pytest.raises(longrein.SettingsError, match="HOST:PORT.*neither starts"):
        train(address, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_closed_port_is_named(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(longrein.SettingsError, match=f"no Ray head answers at {address}"):
            train(address, tmp_path / "run")


def test_another_kind_of_server_is_not_taken_for_ray(tmp_path):
    def refuse():
        with server.accept()[0] as connection:
            connection.recv(100)
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=refuse, daemon=True).start()
        with pytest.raises(longrein.SettingsError, match="something else listens"):
            train(f"127.0.0.1:{server.getsockname()[1]}", tmp_path / "run")


def test_without_ray_settings_load_and_training_names_the_extra(tmp_path):
    script = """
import socket, sys
sys.modules["ray"] = None
import longrein
own = socket.create_server(("127.0.0.1", 0))
config = longrein.load_config({"cluster": {"address": f"127.0.0.1:{own.getsockname()[1]}"}})
longrein.train(config, "run")
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert b'SettingsError: [cluster] needs Ray: install "longrein[ray]"' in done.stderr
