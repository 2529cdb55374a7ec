"""Trains under NeMo's Trainer."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from megatron.core.models.gpt import GPTModel
from nemo import lightning as nl
from torch.utils.data import default_collate

from llama31_bench.checkpoint.shards import load_weights
from llama31_bench.data.batches import RandomSequences
from llama31_bench.engine.nemo.data import NemoData, Samples
from llama31_bench.engine.nemo.model import llama_model, precision_plugins
from llama31_bench.engine.nemo.strategy import NemoStrategy
from llama31_bench.engine.state import TrainingState
from llama31_bench.engine.trainer import Job
from llama31_bench.model import transformer_engine


def fit(job: Job) -> Trainer:
    run, prepare = job.run, _Prepare(job)
    settings = job.trainer_settings(lambda: prepare.state.snapshot())
    callbacks, loggers = settings.pop("callbacks"), settings.pop("logger")
    strategy = NemoStrategy(run, job.device, job.start.step)
    trainer: Trainer = _Trainer(strategy=strategy, plugins=precision_plugins(run), logger=False, **settings)
    trainer.loggers = loggers
    vars(trainer)["callbacks"] += [prepare, *callbacks]
    trainer.fit(llama_model(run), datamodule=NemoData(run, *job.sequences, job.start.step))
    return trainer


class _Trainer(nl.Trainer):
    def io_init(self, **kwargs: Any) -> None:
        """NeMo would copy the arguments, to pickle them into checkpoints of its own."""


class _Prepare(Callback):
    """Loads weights, warms up and restores, once NeMo has built its model, and before `run_start`."""

    state: TrainingState

    def __init__(self, job: Job) -> None:
        self._job = job

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        job, strategy = self._job, vars(trainer.strategy)
        replicas = [stage.module for stage in strategy["megatron_parallel"]]
        chunks = [next(module for module in replica.modules() if isinstance(module, GPTModel)) for replica in replicas]
        optimizer: Any = trainer.optimizers[0]
        (distributed,) = optimizer.mcore_optimizer.chained_optimizers
        self.state = TrainingState(job.run, chunks, replicas, distributed)
        if job.run.kernels.library == "transformer_engine":
            for layer in (layer for chunk in chunks for layer in chunk.decoder.layers):
                transformer_engine.finish_layer(layer, job.run)
        if job.stored or job.run.initial_weights:  # random weights are NeMo's own
            load_weights(chunks, job.weights)
            optimizer.reload_model_params()
        self._warm_up(strategy["megatron_parallel"], optimizer)
        if job.stored:
            self.state.restore_optimizer(job.stored)
        self.state.set_steps_done(job.start.step)
        schedule: Any = trainer.lr_scheduler_configs[0].scheduler
        schedule.last_epoch = job.start.step - 1
        schedule.step()

    def _warm_up(self, model: Any, optimizer: Any) -> None:
        """With no gradient and no learning rate, the update allocates its state and changes nothing."""
        run = self._job.run
        samples = Samples(run, RandomSequences(run), run.layout.micro_batch_size)
        batches = [default_collate([samples[row] for row in range(len(samples))])] * run.layout.micro_batches
        for group in optimizer.param_groups:
            group["lr"] = 0.0
        for _ in range(2):  # the second step has Adam's moments, and so the run's peak memory
            model.training_step(iter(batches))
            self.state.zero_gradients()
            optimizer.step()
        with torch.no_grad():
            model.validation_step(iter(batches))
