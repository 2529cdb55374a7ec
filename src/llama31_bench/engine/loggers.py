"""The optional Lightning loggers."""

import zlib
from importlib.util import find_spec
from typing import TYPE_CHECKING

from llama31_bench.config.run import Run
from llama31_bench.errors import BadInput

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.loggers import Logger


def check_loggers(run: Run) -> None:
    wanted = run.config.loggers
    for key, package in (("tensorboard", "tensorboard"), ("wandb_project", "wandb")):
        if getattr(wanted, key) and find_spec(package) is None:
            raise BadInput(f"loggers.{key}: needs the {package} package; run `pip install {package}`")


def optional_loggers(run: Run) -> list["Logger"]:
    from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger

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
        wandb._wandb_init.pop("anonymous", None)  # wandb has retired it, and warns whenever it is passed
        loggers.append(wandb)
    return loggers


def close_loggers(trainer: "Trainer") -> None:
    """wandb would upload its last data in an exit handler, which a rank does not run."""
    from lightning.pytorch.loggers import WandbLogger

    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger):
            logger.experiment.finish()
