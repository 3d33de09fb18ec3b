import json

import polars as pl
import pytest

from longrein.errors import StorageError
from longrein.ledger.records import EpisodeRecord, LifeRecord
from longrein.reporting.log import TrialLog
from longrein.reporting.tables import load_run

IDS = ["007", "NA", "=1+1", "'q", "two\nlines", "-5", 'é"']


@pytest.fixture
def run(tmp_path):
    extras = {0: {"=key": 1, "odd": "text"}, 2: {"=key": 0.5, "odd": 3, "late": 7}, 10: None}
    for index, extra in extras.items():
        log = TrialLog(tmp_path / f"trial_{index}", {})
        if extra:
            for serial, name in enumerate(IDS):
                life = LifeRecord(name, "p", serial, 1, 0.1 * serial)
                log.episode(EpisodeRecord(name, serial, "completed", 1, 0.1 * serial, [life]), None)
            log.write_result(log.end_iteration() | extra)
        log.close()
    return tmp_path


def test_tables_hold_every_trial_and_the_users_own_text(run):
    loaded = load_run(str(run))
    episodes = loaded.episodes.to_pandas()
    assert episodes["episode_id"].tolist() == IDS * 2
    assert episodes["trial"].tolist() == [0] * len(IDS) + [2] * len(IDS)
    assert episodes["reward"].tolist() == [0.1 * serial for serial in range(len(IDS))] * 2
    assert pl.DataFrame(loaded.agents)["agent"].to_list() == IDS * 2
    assert loaded.results.select(["=key", "odd", "late"]).to_pydict() == {
        "=key": [1, 0.5],
        "odd": ["text", "3"],
        "late": [None, 7],
    }
    assert loaded.lineage.num_rows == 0
    assert load_run(run / "trial_2").results["trial"].to_pylist() == [2]


def test_lineage_has_a_column_for_each_value(run):
    lines = [{"trial": 1, "new": {"lr": 0.5, "x": "a"}}, {"trial": 0, "new": {"lr": 1, "x": 2}}]
    (run / "lineage.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"tr')
    expected = {"trial": [1, 0], "new/lr": [0.5, 1], "new/x": ['"a"', "2"]}
    assert load_run(run).lineage.to_pydict() == expected


@pytest.mark.parametrize("tail", ["8,1,comp", '"a\nb\n', '"a""\n""b",1'])
def test_a_row_that_is_still_being_written_is_left_out(run, tail):
    with (run / "trial_0" / "episodes.csv").open("a") as file:
        file.write(tail)
    assert load_run(run / "trial_0").episodes["episode_id"].to_pylist() == IDS


def test_what_is_not_a_run_is_refused_by_name(run):
    with pytest.raises(StorageError, match="nowhere is not a run's folder"):
        load_run(run / "nowhere")
    (run / "trial_0" / "progress.csv").write_text("a,b\n1,2,3\n")
    with pytest.raises(StorageError, match="progress.csv is damaged"):
        _ = load_run(run).results
