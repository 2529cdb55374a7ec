"""Whole runs, as a user starts them."""

import math
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import torch

from llama31_bench.config.loading import load_config
from llama31_bench.config.run import resolve
from llama31_bench.data.module import open_sequences

from support import oracle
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
    words = [*smol_words, "stop.max_steps=2", "optimizer.lr=8e-4", "kernels.compile=false"]
    cli("train", *words)
    assert evaluations("run/mllog.txt") == [(0, pytest.approx(3.08663, abs=1e-4))]
    training, _ = open_sequences(resolve(load_config(words[0], words[1:])))
    first, second = torch.tensor(np.stack([training[n] for n in range(4)])).long().split(2)
    theirs = oracle.LlamaForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    with torch.no_grad():
        untrained = oracle.loss_on(theirs, second).item()
    ((loss, norm),) = oracle.train(theirs, [first], [4e-4])
    with torch.no_grad():
        trained = oracle.loss_on(theirs, second).item()
    assert metrics(key="loss") == pytest.approx([loss, trained], abs=1e-4)
    assert metrics(key="grad_norm")[0] == pytest.approx(norm, rel=1e-3)
    assert abs(trained - untrained) > 3e-4, "the step changed too little to show"


def test_the_official_checker_accepts_the_rehearsal():
    assert cli("train", "rehearsal", "output_dir=run").returncode == 0
    assert official_checker_accepts("run/mllog.txt", "6.0.0")
    assert summary()["checker"] == {"passed": True, "findings": []}
    logged = {event["key"]: event["value"] for event in events("run/mllog.txt")}
    assert [logged[key] for key in ("submission_division", "eval_samples", "train_samples")] == ["open", 5760, 80]
    assert metrics(key="loss")[0] == pytest.approx(math.log(384), abs=0.05)  # so the target of 5.6 had to be learnt
    assert evaluations("run/mllog.txt") == [(80, pytest.approx(statistics.mean(metrics(key="loss")[-5:]), abs=0.5))]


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
    sooner = ["eval.every=160", "eval.samples=64", "eval.target=3.2"]  # CI's `make demo` goes all the way
    plan, result = (
        subprocess.run(command, capture_output=True, text=True, env=environment)
        for command in (["git/bin/llama31-bench", "plan", "demo"], ["wheel/bin/llama31-bench", "train", *sooner])
    )
    assert (plan.returncode, plan.stderr) == (result.returncode, result.stderr) == (0, "")
    assert "no benchmark result" in result.stdout
    samples, losses = zip(*evaluations("results/demo/mllog.txt"), strict=True)
    assert samples == tuple(range(160, summary("results/demo")["samples"] + 1, 160))
    assert math.log(256) > losses[0] >= min(losses[:-1]) > 3.2 >= losses[-1]
    assert f"({samples[-1] // 16} steps, {samples[-1]:,} samples, log-perplexity {losses[-1]:.5f})" in result.stdout
