import resource
import shutil

import numpy as np
import psutil
import pytest
from reliability.crashing import SETTINGS, check_logs, crash_and_resume, saved_version
from reliability.trainers import LEARNING, SCRIPTED, TrainerProcess
from runs import ZERO, column, play, results, serving, table, until

import longrein
from longrein.training import checkpoints

on_linux = pytest.mark.skipif(not psutil.LINUX, reason="needs /dev/full and prlimit")


def test_nothing_acknowledged_is_lost_to_kill_9_of_the_trainer(run):
    assert crash_and_resume(run, kills=3, seed=0)["episodes reported lost"] >= 1


def test_a_resume_that_fails_keeps_the_port_for_the_next(run):
    with serving(run, SCRIPTED) as trainer:
        address = trainer.address
    path = checkpoints.path_in(run / "trial_0")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(longrein.StorageError, match="latest.safetensors is damaged"):
        longrein.resume(run, quiet=True)
    shutil.copy(checkpoints.path_in(run / "trial_0", "best"), path)
    with longrein.Trainer.resume(run, quiet=True) as trainer:
        assert trainer.address == address


def test_two_trainers_cannot_share_a_folder_until_one_is_killed(run):
    with TrainerProcess(run, SCRIPTED) as first:
        address = first.address
        with pytest.raises(longrein.SettingsError, match="another trainer is using"):
            longrein.resume(run, quiet=True)
    with longrein.Trainer.resume(run, quiet=True) as second:
        assert second.address == address


@on_linux
def test_an_episode_that_cannot_be_written_is_not_acknowledged(run):
    acknowledged = {}
    with TrainerProcess(run, SCRIPTED | {"record": True}) as trainer:
        with longrein.PolicyClient(trainer.address) as client:
            psutil.Process(trainer.pid).rlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
            with pytest.raises(longrein.LongreinError, match="cannot write .*too large"):
                for number in range(1000):
                    client.get_action(client.start_episode(number), {"a": ZERO})
                    client.log_returns(number, {"a": number})
                    client.end_episode(number)
                    acknowledged[str(number)] = (1, number)
        assert trainer.wait() == 1
        assert "StorageError: cannot write" in trainer.output and "Traceback" not in trainer.output
    longrein.Trainer.resume(run, quiet=True).close()
    check_logs(run, acknowledged)
    assert len(table(run, "episodes")) == len(acknowledged) > 20


@on_linux
def test_a_full_disk_spoils_no_earlier_checkpoint(run):
    with pytest.raises(longrein.StorageError, match="latest.safetensors: No space left"):
        with serving(run, SETTINGS) as trainer, longrein.PolicyClient(trainer.address) as client:
            play(client, [1] * 64, episode_id="first")
            until(lambda: saved_version(run) == 1)
            draft = run / "trial_0" / "checkpoints" / ".latest.safetensors.tmp"
            draft.symlink_to("/dev/full")
    assert saved_version(run) == 1
    longrein.Trainer.resume(run, quiet=True).close()
    check_logs(run, {"first": (64, 64)})


def weights(run):
    return checkpoints.load(checkpoints.path_in(run / "trial_0")).policies["default_policy"].weights


@pytest.mark.parametrize("mode", ["remote", "local"])
def test_an_update_that_is_not_finite_is_discarded_and_reported(mode, run, capsys):
    with serving(run, SETTINGS) as trainer, longrein.PolicyClient(trainer.address, mode) as client:
        before, episode = weights(run), client.start_episode()
        for _ in range(64):
            client.get_action(episode, ZERO)
            for _ in range(2):  # Each is finite as a float32, and their sum is not.
                client.log_returns(episode, 3e38)
        client.end_episode(episode)
        until(lambda: saved_version(run) == 1)
        assert all(np.array_equal(array, before[name]) for name, array in weights(run).items())
        play(client, range(64))
    assert column(run, "progress", "learner/default_policy/discarded") == [1, 0]
    assert "discarded an update" in "".join(capsys.readouterr())
    assert not all(np.array_equal(array, before[name]) for name, array in weights(run).items())
    assert all(np.isfinite(array).all() for array in weights(run).values())


def test_a_run_that_has_diverged_ends_with_a_checkpoint_that_acts(run):
    settings = SETTINGS | {"algorithm": LEARNING["algorithm"] | {"lr": 1e38}}
    with pytest.raises(longrein.LongreinError, match="diverged.*algorithm.lr"):
        with serving(run, settings) as trainer, longrein.PolicyClient(trainer.address) as client:
            with pytest.raises(longrein.TrainingFinished):
                for number in range(2000):
                    episode = client.start_episode()
                    assert client.get_action(episode, [number % 3, number % 5]) in (0, 1)
                    client.log_returns(episode, number % 7)
                    client.end_episode(episode)
    assert results(run)
    assert longrein.load_policy(run).act([1, 2]) in (0, 1)
