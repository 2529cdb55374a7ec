"""Tells whoever watches a run in TensorBoard or Weights & Biases."""

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger


def alert(trainer: Trainer, text: str) -> None:
    for logger in trainer.loggers if trainer.is_global_zero else ():
        if isinstance(logger, WandbLogger):
            logger.experiment.alert(title="llama31-bench", text=text)
        elif isinstance(logger, TensorBoardLogger):
            logger.experiment.add_text("alert", text, trainer.global_step)
