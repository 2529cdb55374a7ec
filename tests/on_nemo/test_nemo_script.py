import os
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from support import oracle
from support.ranks import assert_same_numbers
from support.runs import ROOT, cli, evaluations, events


def test_a_nemo_script_takes_our_callbacks_and_weights_cross_both_ways(corpus):
    oracle.save_llama("hf")
    assert cli("convert", "hf", "converted", "--to", "nemo").returncode == 0
    script = [sys.executable, "-c", "import recipe; recipe.on_cpu()", corpus.folder / "a", "out", "converted"]
    subprocess.run(
        script,
        env=os.environ | {"PYTHONPATH": f"{ROOT}:{Path(__file__).parent}", "MLPERF_LOG_FILE": "log.txt"},
        check=True,
    )

    keys = [event["key"] for event in events("log.txt")]
    evaluated = ["block_start", "block_stop", "eval_start", "eval_accuracy", "eval_stop"]
    assert keys[keys.index("init_stop") :] == [
        "init_stop",
        "run_start",
        "epoch_start",
        *evaluated * 2,
        "epoch_stop",
        "run_stop",
        "train_samples",
    ]
    assert [samples for samples, _ in evaluations("log.txt")] == [16, 32]

    assert cli("convert", "out/saved", "back", "--to", "hf").returncode == 0
    before, after = (load_file(next(Path(folder).glob("*.safetensors"))) for folder in ("hf", "back"))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    for start in ("hf", "out/saved"):
        assert cli("train", *corpus.words(f"checkpoint.initial={start}", f"output_dir=from/{start}")).returncode == 3
    assert_same_numbers("from/out/saved", "from/hf", 0)
