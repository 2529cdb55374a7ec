import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.logs import edited, result_set
from support.runs import cli, cli_json, official_checker_accepts, refused, snapshot

# From mlperf_logging.result_summarizer 4.1.68.
PUBLISHED = {
    "eos-dfw_n64": ("5.0.0", 269.121572),
    "eos-dfw_n256": ("5.0.0", 70.194853),
    "eos-dfw_n1024": ("5.0.0", 20.806858),
    "tyche_ngpu512": ("5.1.0", 84.940117),
    "hpf_n8": ("5.1.0", 45.445042),
    "MI355X": ("5.1.0", 99.708544),
}


def official(tool, *arguments):
    command = [sys.executable, "-m", f"mlperf_logging.{tool}", *map(str, arguments), "--log_output", "/dev/null"]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("system", PUBLISHED)
@pytest.mark.slow
def test_published_results_get_their_published_score_and_the_official_verdicts(published, system):
    (folder,) = published.glob(f"*/*/results/{system}*/*")
    shutil.copytree(folder, "logs", ignore=shutil.ignore_patterns("scaling.json"))
    before, (ruleset, minutes) = snapshot("."), PUBLISHED[system]
    result = cli_json("score", "logs")
    assert (result["ruleset"], result["minutes"]) == (ruleset, pytest.approx(minutes, abs=1e-6))
    assert (
        cli_json("check", "logs")["passed"]
        == official_checker_accepts("logs/result_0.txt", ruleset, strict=False)
        is True
    )
    assert snapshot(".") == before
    assert result["rcp_passed"] == (official("rcp_checker", "logs", "--rcp_version", ruleset).returncode == 0) is True


def test_a_score_drops_the_extremes_and_is_scaled_for_fast_convergence():
    result = cli_json("score", result_set("llama31_405b", converges_at=294_912, minutes=[30, 10, 20]))
    assert (result["rcp_passed"], result["problems"]) == (True, [])
    assert result["minutes"] == pytest.approx(20 * 313_344 / 294_912)
    assert result["rcp"]["margin"] == pytest.approx(294_912 / result["rcp"]["least_samples"] - 1)


def test_a_stored_scaling_sets_the_score_but_is_not_packaged():
    folder = result_set("llama31_405b", converges_at=294_912, minutes=[30, 10, 20])
    (folder / "scaling.json").write_text('{"scaling_factor": 1.5}')
    result = cli_json("score", folder)
    assert (result["minutes"], result["scaling"]) == (pytest.approx(30), 1.5)
    assert "21.250000 minutes" in result["warnings"][0]
    assert "Score: 21.250000" in cli("package", folder, "--output", "Acme").stdout
    assert json.loads(next(Path("Acme").rglob("scaling.json")).read_text()) == {"scaling_factor": 1.0625}
    (folder / "scaling.json").write_text('{"scaling_factor": "1.5"}')
    refused(cli("score", folder), "scaling.json")


@pytest.mark.slow
def test_converging_too_fast_fails_the_rcp_test_as_officially():
    folder = result_set("llama31_8b", converges_at=12_288)
    result = cli("score", folder)
    assert (result.returncode, "faster than the reference" in result.stdout) == (3, True)
    assert official("rcp_checker", folder, "--rcp_version", "6.0.0").returncode == 1


def test_one_bad_run_counts_as_the_slowest_and_two_leave_no_score():
    folder = result_set("llama31_405b", converges_at=313_344, minutes=[5, 10, 20])
    for number, expected in ((0, pytest.approx(20)), (1, None)):
        edited(
            folder / f"result_{number}.txt",
            "eval_accuracy",
            lambda e: e | {"value": 9.0},
            folder / f"result_{number}.txt",
        )
        assert cli_json("score", folder)["minutes"] == expected


def test_missing_runs_and_repeated_seeds_are_counted():
    folder = result_set("llama31_405b", converges_at=313_344)
    shutil.copy(folder / "result_0.txt", folder / "result_1.txt")
    found = cli_json("score", folder)
    assert (found["repeated_seeds"], found["problems"]) == (
        ["0"],
        ["repeated seed 0: each run needs a seed of its own"],
    )
    (folder / "result_1.txt").unlink()
    result = cli("score", folder)
    assert (result.returncode, "1 missing" in result.stdout) == (3, True)
    assert cli("package", folder, "--output", "out").returncode == 3
    assert not Path("out").exists()


def test_plan_shows_the_rcp_range_or_that_there_is_none():
    assert cli_json("plan", "llama31_405b")["rcp_samples"] == [294_912, 331_776]
    assert cli_json("plan", "llama31_405b", "batch.global_size=9216")["rcp_samples"] is None
    assert "none" in cli("plan", "llama31_405b", "batch.global_size=9216").stdout


def test_the_official_package_checker_accepts_a_package_of_the_real_callbacks_logs(uninterrupted):
    folder = result_set("llama31_405b", converges_at=294_912)
    for number in range(3):  # as run folders, with a real run's record of the hardware
        (folder / f"run {number}").mkdir()
        (folder / f"result_{number}.txt").rename(folder / f"run {number}/mllog.txt")
        shutil.copy(uninterrupted / "summary.json", folder / f"run {number}")
    before = snapshot(folder)
    result = cli("package", folder, "--output", "Acme")
    assert (result.returncode, "cooling" in result.stdout, snapshot(folder)) == (0, True, before)

    results = Path("Acme/results/64x_H100/llama31_405b")
    assert (results / "result_1.txt").read_bytes() == (folder / "run 1/mllog.txt").read_bytes()
    assert json.loads((results / "scaling.json").read_text()) == {"scaling_factor": 313_344 / 294_912}
    assert Path("Acme/benchmarks/llama31_405b/implementations/64x_H100/src/llama31_bench/train.py").is_file()
    assert "FOUND NO ERRORS" in official("package_checker", "Acme", "training", "6.0.0").stderr

    description = Path("Acme/systems/64x_H100.json")
    fields = json.loads(description.read_text())
    assert (len(fields), bool(fields["host_processor_model_name"])) == (33, True)
    description.write_text(json.dumps(fields | {"cooling": "air"}))
    assert "cooling" not in cli("package", folder, "--output", "Acme").stdout
    description.write_text(json.dumps(fields | {"status": "soon"}))
    assert cli("package", folder, "--output", "Acme").returncode == 3


def test_a_demo_is_not_packaged(uninterrupted):
    refused(cli("package", uninterrupted, "--output", "out"), "demo")


@pytest.mark.slow
def test_these_commands_never_import_torch():
    folder = result_set("llama31_405b", converges_at=313_344)
    script = (
        "import sys; from llama31_bench.cli.app import app\n"
        "for words in (['check'], ['score'], ['report', '--output', 'r.html'], ['package', '--output', 'out']):\n"
        f"    assert not app([*words, {str(folder)!r}], standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
    assert sorted(path.name for path in Path().iterdir()) == sorted(["out", "r.html", folder.name])
