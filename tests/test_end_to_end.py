"""Whole runs, as a user starts them."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from support.runs import ROOT, cli, evaluations, events, metrics, official_checker_accepts, snapshot, summary

pytestmark = pytest.mark.slow
SMOL = "HuggingFaceTB/SmolLM2-135M"


@pytest.fixture
def smol_words(shared_data):
    for split in ("train", "validation"):
        source = shared_data / f"c4-{split}-sample.json.gz"
        result = cli("prepare", source, "--tokenizer", SMOL, "--output", split)
        assert {"train": "4,772 tokens", "validation": "3,932 tokens"}[split] in result.stdout, result.stderr
    return ["smollm2", "data.train=train", "data.validation=validation", "output_dir=run", "seed=1"]


def test_smollm2_scores_on_c4_what_transformers_gives_it_and_trains_on(smol_words):
    cli("train", *smol_words)
    (start, untrained), *later = evaluations("run/mllog.txt")
    assert (start, untrained) == (0, pytest.approx(3.08663, abs=0.001))
    assert len(metrics()) == summary()["steps"] > 0
    assert later[-1][1] != untrained


def test_the_official_checker_accepts_the_rehearsal():
    assert cli("train", "rehearsal", "output_dir=run").returncode == 0
    assert official_checker_accepts("run/mllog.txt", "6.0.0")
    assert summary()["checker"]["passed"]
    assert events("run/mllog.txt", "submission_division")[0]["value"] == "open"


def install(requirement, name):
    """The dependencies are borrowed from this environment; its editable install of the project is not."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", name], check=True)
    (packages,) = Path(name).glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    options = ["--no-deps", "--no-build-isolation", "--ignore-installed", "--no-compile"]
    subprocess.run([f"{name}/bin/python", "-m", "pip", "install", *options, requirement], check=True)
    package = packages / "llama31_bench"
    return {str(path.relative_to(package)): content for path, content in snapshot(package).items()}


def test_a_wheel_and_a_git_url_install_the_same_files_and_run_the_demo_outside_the_checkout(tmp_path):
    copy = tmp_path / "checkout"
    files = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT, text=True)
    for name in files.splitlines():
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "test"]):
        subprocess.run(["git", *arguments], cwd=copy, check=True)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", copy], check=True)
    installed = install(*Path("dist").glob("*.whl"), "wheel")
    assert "config/shipped/demo.yaml" in installed
    assert install(f"git+{copy.as_uri()}", "git") == installed
    shutil.rmtree(copy)

    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    plan, result = (
        subprocess.run(command, capture_output=True, text=True, env=environment)
        for command in (["git/bin/llama31-bench", "plan", "demo"], ["wheel/bin/llama31-bench", "train"])
    )
    assert (plan.returncode, plan.stderr) == (result.returncode, result.stderr) == (0, "")
    assert "no benchmark result" in result.stdout
    assert len(evaluations("results/demo/mllog.txt")) >= 3
