import shutil
from pathlib import Path

import pytest

from llama31_bench.results.finding import read_run
from llama31_bench.results.report.series import series_of

from support.logs import edited, written
from support.runs import cli, events, needs, refused, summary


@pytest.fixture(scope="module")
def browser():
    needs(None if shutil.which("chromium") else "chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def show(browser):
    """Opens a page, and insists that it asks for nothing and reports no error."""
    page, requests, errors = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", errors.append)

    def open_file(path):
        page.goto(address := Path(path).absolute().as_uri())
        assert ([url for url in requests if not url.startswith("data:")], errors) == ([address], [])
        return page

    yield open_file
    page.close()


def test_train_leaves_a_report_with_its_own_target(show, uninterrupted):
    page = show(uninterrupted / "report.html")
    assert page.locator("svg").count() == 4
    assert all(
        phrase in page.inner_text("main") for phrase in ("Target not reached", "target 0.01", "global_batch_size")
    )


def test_published_systems_are_compared(show, published):
    assert cli("report", published / "v5.0", published / "v5.1/AMD", "--output", "all.html").returncode == 0
    text = show("all.html").inner_text("main")
    assert all(phrase in text for phrase in ("4 systems", "269.12", "20.81", "99.71", "RCP range"))
    assert text.count("Valid result") == 4


@pytest.mark.parametrize(("system", "seconds"), [("eos-dfw_n1024", 5.180), ("tyche", 17.296), ("hpf", 0.721)])
def test_tracked_stats_give_the_published_step_time(published, system, seconds):
    log = read_run(next(published.glob(f"*/*/results/{system}*/*/result_0.txt")))
    series = series_of(log)
    assert sorted(each for _, each in series.step_seconds)[len(series.step_seconds) // 2] == pytest.approx(
        seconds, rel=0.01
    )
    assert series.loss[-1][0] == pytest.approx(log.samples, rel=0.02)
    assert series.minutes["training"] + series.minutes["evaluation"] == pytest.approx(log.minutes)


def test_text_from_a_log_stays_text(show, good_logs):
    name = '</title><script>console.error(1)</script><img src="x.png"> $\\bad$ {{ 1 }} \ud83d'
    cli(
        "report", edited(good_logs["llama31_8b"], "submission_org", lambda e: e | {"value": name}), "--output", "r.html"
    )
    page = show("r.html")
    assert name[:-2] in page.inner_text("header")
    assert page.locator("script, img").count() == 0


@pytest.mark.parametrize("kept", [2, -6])
def test_a_run_in_progress_has_a_report(good_logs, kept):
    path = written(events(good_logs["llama31_8b"])[:kept])
    Path(path).write_text(Path(path).read_text() + ':::MLLOG {"cut')
    assert "cut short" in cli("report", path, "--output", "r.html").stderr
    assert "In progress" in Path("r.html").read_text()
    refused(cli("report", path, "--output", path), "--output")


def test_a_pause_shows_in_where_the_time_went(corpus):
    for _ in range(2):
        cli("train", *corpus.words("stop.on_step=2"))
    minutes = series_of(read_run(Path("run/mllog.txt"))).minutes
    paused = (
        events("run/mllog.txt", "run_resume")[0]["time_ms"] - events("run/mllog.txt", "run_pause")[0]["time_ms"]
    ) / 60_000
    assert minutes["pauses"] == pytest.approx(paused, abs=0.02)
    assert sum(minutes.values()) - minutes["initialization"] == pytest.approx(summary()["minutes"])
