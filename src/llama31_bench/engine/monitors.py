"""The callbacks and the optional loggers that only watch a run."""

import zlib

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger

from llama31_bench.callbacks.progress import ShowProgress
from llama31_bench.callbacks.ranks import is_rank_zero
from llama31_bench.callbacks.step_metrics import StepMetrics
from llama31_bench.callbacks.trace import Trace
from llama31_bench.compat.lightning import drop_anonymous_option
from llama31_bench.config.run import Run
from llama31_bench.engine.speed import peak_of
from llama31_bench.run_folder.folder import RunFolder


def monitors(run: Run, device: torch.device) -> list[Callback]:
    metrics = StepMetrics(run, RunFolder(run.output_dir).metrics, peak_of(run, device).flops)
    return [Trace(run), metrics, *([ShowProgress(run, metrics)] if is_rank_zero() else [])]


def optional_loggers(run: Run) -> list[Logger]:
    wanted = run.config.loggers
    loggers: list[Logger] = []
    if wanted.tensorboard:
        loggers.append(TensorBoardLogger(run.output_dir, name="tensorboard", version="", default_hp_metric=False))
    if wanted.wandb_project:
        wandb = WandbLogger(
            project=wanted.wandb_project,
            name=run.output_dir.name,
            id=f"seed{run.seed}-{zlib.crc32(bytes(run.output_dir)):08x}",  # a resumed job adds to the same run
            save_dir=run.output_dir,
            config=run.resolved_config().model_dump(),
        )
        drop_anonymous_option(wandb)
        loggers.append(wandb)
    return loggers


def close_loggers(trainer: Trainer) -> None:
    """wandb would upload its last data in an exit handler, which a rank does not run."""
    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger):
            logger.experiment.finish()
