"""Trains on the default engine."""

from lightning.pytorch import Trainer

from llama31_bench.data.module import PretrainingData
from llama31_bench.engine.distributed import from_all_ranks
from llama31_bench.engine.megatron import MegatronLlama, start_model_parallelism
from llama31_bench.engine.module import Pretraining
from llama31_bench.engine.strategy import MegatronStrategy
from llama31_bench.engine.trainer import Job


def fit(job: Job) -> Trainer | None:
    """None if a signal came during initialization, in which case the clock is not started."""
    run, step = job.run, job.start.step
    start_model_parallelism(run)
    llama = MegatronLlama(run, job.weights, job.device)
    llama.warm_up()
    if job.stored:
        llama.state.restore_optimizer(job.stored)
        llama.optimizer.set_steps_done(step)
    if any(from_all_ranks(job.pause.signal)):
        return None
    trainer = Trainer(strategy=MegatronStrategy(job.device, step), **job.trainer_settings(llama.state.snapshot))
    trainer.fit(Pretraining(llama), datamodule=PretrainingData(run, *job.sequences, first_step=step))
    return trainer
