import numpy as np
import pytest
from runs import BOX, MANY_AGENTS, TWO, serving, table

import longrein

FROZEN = {
    "policies": {"größe": MANY_AGENTS["policies"]["shared"] | {"frozen": True}},
    "record": True,
}


@pytest.mark.parametrize("mode", ["remote", "local"])
def test_numbers_and_names_in_their_usual_forms(mode, run):
    forms = [
        [1, 2], (1.0, 2.0), np.array([1, 2]), np.array([1.0, 2.0]), range(1, 3),
        np.float32([1, 9, 2])[::2], [np.float16(1), np.int8(2)], np.array([1, 2], ">f4"),
    ]  # fmt: skip
    ones = [1, 1.0, True, np.float32(1), np.float64(1), np.int64(1), np.array(1.0), np.bool_(True)]
    agents = [0, np.int64(1), "仓库 robot", np.str_("é")]
    with serving(run, FROZEN) as trainer, longrein.PolicyClient(trainer.address, mode) as client:
        episode = client.start_episode('épisode, "1"', np.bool_(True))
        for form, one in zip(forms, ones, strict=True):
            actions = client.get_action(episode, dict.fromkeys(agents, form), {0: (False, True)})
            assert list(actions) == agents and actions[0] == 1
            client.log_action(episode, {9: form}, {9: one})
            client.log_returns(
                episode,
                dict.fromkeys(agents, one),
                {0: {"größe": one, 3: form[0], np.str_("k"): np.str_("é")}},
            )
            client.log_metric(episode, "队列", one, np.int64(1), "sum")
        client.end_episode(episode, {0: forms[0]}, np.bool_(True))
    (recorded,) = longrein.read_episodes(run)
    assert (recorded.id, recorded.total_reward) == ('épisode, "1"', 32)
    assert list(recorded.agents) == ["0", "1", "仓库 robot", "é", "9"]
    assert all(steps.obs.tolist() == [[1, 2]] * 8 for steps in recorded.agents.values())
    assert recorded.agents["0"].infos == [{"größe": 1, "3": 1, "k": "é"}] * 8
    assert float(table(run, "agents")[1]["custom_metrics/队列"]) == 8


def test_a_settings_file_in_utf_16_is_told_so(tmp_path):
    (tmp_path / "run.toml").write_text("seed = 1", "utf-16")
    with pytest.raises(longrein.SettingsError, match="save it as UTF-8"):
        longrein.load_config(tmp_path / "run.toml")


def test_a_settings_file_saved_on_windows(run, tmp_path):
    (folder := tmp_path / "Mein Büro").mkdir()
    (folder / "the rules.py").write_bytes(b"def act(observation):\r\n    return 1\r\n")
    text = f"""
        server.port = 0  # größe
        [policies."größe"]
        script = 'the rules.py:act'
        observation = {{ type = "box", shape = {BOX["shape"]} }}
        action = {{ type = "discrete", n = {TWO["n"]} }}
    """
    (folder / "my settings.toml").write_text(text, "utf-8-sig", newline="\r\n")
    with longrein.Trainer(folder / "my settings.toml", run, quiet=True) as trainer:
        with longrein.PolicyClient(trainer.address) as client:
            assert client.get_action(client.start_episode(), {5: [0, 0]}) == {5: 1}
    longrein.Trainer.resume(run, quiet=True).close()


def test_an_invisible_character_in_the_settings_is_shown(tmp_path):
    (tmp_path / "run.toml").write_text("record = true\nseed =\xa01", "utf-8")
    with pytest.raises(longrein.SettingsError, match=r"the line is 'seed =\\xa01'"):
        longrein.load_config(tmp_path / "run.toml")
