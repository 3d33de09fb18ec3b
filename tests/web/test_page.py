import asyncio
import json
import os
import shutil
import threading
from contextlib import contextmanager
from itertools import repeat

import numpy as np
import pytest
import runs
from aiohttp import web
from playwright.sync_api import expect, sync_playwright

import longrein
from longrein.acting.roster import Layout, PolicySpaces
from longrein.errors import StorageError
from longrein.ledger.records import EpisodeRecord, LifeRecord, Step
from longrein.reporting.log import TrialLog
from longrein.spaces import Box, Discrete
from longrein.web import inspector, routes
from longrein.web.curves import MAX_POINTS, trial_curves
from longrein.web.report import write_report

MARKUP = '</script><img src=x onerror="window.ran=1"><!-- $script'
LAYOUT = Layout(
    True, {"p": PolicySpaces(Box((2,)), Discrete(9)), MARKUP: PolicySpaces(Discrete(3), Box((2,)))}
)
FLAGS = "gpu quic background-networking component-update sync"
SIMULATOR = {"id": 1, "name": MARKUP, "connected": True, "episodes": 3, "refusals": [MARKUP]}


def play(log, length=3):
    """Agent a takes action t at step t, for a reward of 1. The other acts once, for 5."""
    n = log.next_serial
    steps = [
        Step("a", "p", bytes(8), action=np.int64(t % 9).tobytes(), life=2 * n, t=t, reward=1.0)
        for t in range(length)
    ]
    steps.append(Step(MARKUP, MARKUP, bytes(8), action=np.float32([0.5, -1]).tobytes()))
    steps[-1].life, steps[-1].reward, steps[-1].info = 2 * n + 1, 5.0, {"note": MARKUP}
    lives = [
        LifeRecord("a", "p", 2 * n, length, float(length), {"load": 2.0}),
        LifeRecord(MARKUP, MARKUP, 2 * n + 1, 1, 5.0, {"load": 3.0}),
    ]
    record = EpisodeRecord(f"{MARKUP}{n}", n, "completed", length, length + 5.0, lives)
    record.timesteps, record.metrics = log.timesteps + length, {MARKUP: 7.0}
    log.episode(record, steps)
    progress = {"timesteps_total": log.timesteps, "learner/p/lr": 0.5}
    log.write_result(log.end_iteration() | progress)


def opened(folder):
    log = TrialLog(folder, {})
    log.set_layout(LAYOUT)
    return log


def status(seconds, waited):
    counts = {"steps": 50 * seconds, "requests": 50 * seconds, "busy_seconds": 0.1 * seconds}
    totals = {"seconds": seconds, "learner_wait_seconds": waited}
    return totals | {"simulators": [SIMULATOR | counts], "warnings": [MARKUP]}


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH")
    flags = ["--no-first-run", *(f"--disable-{name}" for name in FLAGS.split())]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def page(browser):
    """Fails the test if a script errs, or a name was run as one."""
    expect.set_options(timeout=60_000)
    page, errors = browser.new_page(viewport={"width": 1300, "height": 4000}), []
    page.on("pageerror", lambda error: errors.append(error.stack))
    yield page
    assert errors == []
    assert page.evaluate("window.ran") is None
    assert page.locator("img[src=x]").count() == 0
    page.close()


@contextmanager
def serving(run, live):
    app, loop = web.Application(), asyncio.new_event_loop()
    routes.add_routes(app, run, live)
    runner, thread = web.AppRunner(app), threading.Thread(target=loop.run_forever)
    thread.start()

    def wait_for(coroutine):
        asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    try:
        wait_for(runner.setup())
        wait_for(web.TCPSite(runner, "127.0.0.1", 0).start())
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/"
    finally:
        wait_for(runner.cleanup())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def cells(page, holder):
    rows = page.locator(f"{holder} tbody tr").all()
    return [row.locator("td").all_text_contents() for row in rows]


def chart(page, title):
    caption = page.locator("figcaption").get_by_text(title, exact=True)
    return page.locator("#curves figure", has=caption)


def legend_at_the_end(page, title):
    """What a chart says under the pointer, at its right edge."""
    plot = chart(page, title).locator(".u-over")
    plot.hover(position={"x": plot.bounding_box()["width"] - 3, "y": 5})
    names, values = (chart(page, title).locator(f".u-{part}") for part in ("label", "value"))
    expect(values.first).not_to_be_empty()
    return dict(zip(names.all_text_contents(), values.all_text_contents()))


def test_a_report_shows_a_population_with_no_network_and_names_as_text(tmp_path, page):
    for index in range(3):
        log = opened(tmp_path / f"trial_{index}")
        [play(log, 3 + index) for _ in range(4)]
        log.close()
    values = [{"lr": 0.001 * 10**i, MARKUP: [i]} for i in range(3)]
    copy = {"trial": 1, "donor": 2, "timesteps": 8, "old": values[0], "new": values[1]}
    summary = {"best_trial": 1, "trials": [{"values": own, "state": "finished"} for own in values]}
    (tmp_path / "lineage.jsonl").write_text(json.dumps(copy) + "\n")
    (tmp_path / "run.json").write_text(json.dumps(summary))
    (tmp_path / "status.json").write_text(json.dumps(status(10, waited=6)))
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(address := write_report(tmp_path).as_uri())

    assert page.locator("#totals b").all_text_contents() == ["48", "12", "4", "9"]
    assert page.locator("#main-charts figcaption").all_text_contents() == [
        "Episode reward",
        "Episode length",
        "Reward by policy, trial 1",
        "Reward by agent, trial 1",
        MARKUP,
        "load by agent, trial 1",
    ]
    assert legend_at_the_end(page, "Reward by agent, trial 1") == {
        "steps": "16",
        "a": "4",
        MARKUP: "5",
    }
    assert legend_at_the_end(page, "Episode reward")["trial 2"] == "10"
    assert legend_at_the_end(page, MARKUP).keys() == {"steps", "trial 0", "trial 1", "trial 2"}
    expect(page.locator("#pace")).to_contain_text("The learner sets the pace")
    assert cells(page, "#simulator-table") == [[MARKUP, "connected", "500", "3", "50", "2", MARKUP]]
    assert page.locator("#warnings").text_content() == MARKUP
    assert cells(page, "#trial-table")[1][:2] == ["trial 1 (best)", "finished"]
    assert page.locator("#family .ancestry").count() == 2
    assert "trial 1 copied trial 2 at step 8\nlr: 0.001 → 0.01" in page.text_content("#family")

    assert cells(page, "#agent-table") == [["a", "p", "4", "4"], [MARKUP, MARKUP, "1", "5"]]
    assert [row[:3] for row in cells(page, "#step-table")] == [[t, t, "1"] for t in "0123"]
    page.locator("#agent-table tbody tr").last.click()
    ((_, action, reward, _, _, info),) = cells(page, "#step-table")
    assert (action, reward, json.loads(info)) == ("[0.5, -1]", "5", {"note": MARKUP})
    page.locator("#trial-table tbody tr").first.click()
    expect(page.locator("#step-table tbody tr")).to_have_count(3)
    assert page.locator("#family .ancestry").count() == 1

    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    light = background()
    page.click("#theme")
    assert background() != light
    assert [url for url in requests if not url.startswith("data:")] == [address]


def test_the_live_page_follows_a_run_from_nothing_to_its_end(tmp_path, page, monkeypatch):
    monkeypatch.setattr(inspector, "MAX_STEPS", 10)
    monkeypatch.setattr(routes, "DUTY", 1.0)
    now, log = [status(100, waited=90)], opened(tmp_path / "trial_0")
    page.clock.install()
    with serving(tmp_path, lambda: now[0]) as address:
        page.goto(address)
        expect(page.locator("#connection")).to_have_text("live")
        expect(page.locator("#curves-note")).to_have_text("No completed episode yet.")
        expect(page.locator("#inspector-note")).to_contain_text("record = true")

        play(log, 25)
        play(log, 2)
        log.close()
        now[0] = status(110, waited=91)
        page.clock.run_for(2000)
        expect(page.locator("#totals b")).to_have_text(["27", "2", "2", "18.5"])
        expect(page.locator("#pace")).to_contain_text("The simulators set the pace")
        expect(page.locator("#pace")).to_contain_text("10% of the time")
        expect(page.locator("#step-table tbody tr")).to_have_count(2)

        page.select_option("#episode", "0")
        page.get_by_text("Later").click()
        expect(page.locator("#inspector-note")).to_contain_text("Rows 11 to 20 of 26")
        assert cells(page, "#step-table")[0][:2] == ["10", "1"]
        page.fill("#serial", "99")
        page.press("#serial", "Enter")
        expect(page.locator("#inspector-note")).to_have_text("episode 99 is not in the recording")
        assert page.request.get(f"{address}page/episode/0/0?start=-1").status == 400
    page.clock.run_for(2000)
    expect(page.locator("#connection")).to_have_text("the trainer does not answer")
    expect(page.locator("#totals b").first).to_have_text("27")


def test_a_trainers_page_needs_its_token_and_shows_simulators_and_evaluations(tmp_path, page):
    settings = runs.ONE_AGENT | {"server": {"token": "s3cret"}, "stop": {"steps": 4}}
    settings["evaluation"] = {"every": 0, "episodes": 2, "cases": ["=easy", MARKUP]}
    with (
        runs.serving(tmp_path, settings) as trainer,
        longrein.PolicyClient(trainer.address, token="s3cret") as client,
    ):
        for path in "", "page/live", "page/results", "page/episode/0/0":
            assert page.request.get(f"{trainer.address}/{path}").status == 403
        runs.play(client, [1.0, 2.0])
        runs.until(lambda: runs.table(tmp_path, "episodes"))
        page.goto(f"{trainer.address}/?token=s3cret")
        expect(page.locator("#totals b")).to_have_text(["2", "1", "0", "3"])
        assert [row[1:4] for row in cells(page, "#simulator-table")] == [["connected", "2", "1"]]
        assert "s3cret" not in page.url

        rewards = {None: repeat(0.0), "=easy": iter([1.0, 3.0]), MARKUP: iter([7.0, 7.0])}
        with pytest.raises(longrein.TrainingFinished):
            while True:
                episode = client.start_episode()
                client.get_action(episode, runs.ZERO)
                client.log_returns(episode, next(rewards[client.assignment(episode).case]))
                client.log_media(episode, "view", np.eye(3, 5))
                client.end_episode(episode)

    report = write_report(tmp_path)
    assert "s3cret" not in report.read_text("utf-8")
    page.goto(report.as_uri())
    assert [row[:3] for row in cells(page, "#cases")] == [
        ["all episodes", "4", "4.5"],
        ["=easy", "2", "2"],
        [MARKUP, "2", "7"],
    ]
    assert cells(page, "#cases")[1][6] == "-10.71 to 14.71"
    assert (
        page.locator("#pictures img").evaluate_all("all => all.map(i => i.naturalWidth)") == [5] * 4
    )
    first, second, *_ = page.locator("#pictures .note").all_text_contents()
    assert "case =easy" in first and f"case {MARKUP}" in second
    page.select_option("#statistic", "episode_len")
    assert [row[2] for row in cells(page, "#cases")] == ["1"] * 3


def test_long_curves_are_thinned_to_means_of_completed_episodes(tmp_path):
    lines = [f"{'abandoned' if n % 2 else 'completed'},{n},{n}" for n in range(20 * MAX_POINTS)]
    (tmp_path / "episodes.csv").write_text("\n".join(["status,reward,timesteps_total", *lines, ""]))
    found = trial_curves(tmp_path, budget=10**6)
    assert (found["episodes"], found["by_episode"]["rows_a_point"]) == (10 * MAX_POINTS, 10)
    assert found["by_episode"]["x"] == [20 * point + 18 for point in range(MAX_POINTS)]
    assert found["by_episode"]["y"]["reward"] == [20 * point + 9 for point in range(MAX_POINTS)]


def test_a_report_needs_a_run(tmp_path):
    with pytest.raises(StorageError, match="not a run's folder"):
        write_report(tmp_path)
