"""A whole run, as one rank sees it."""

from typing import Any

from lightning.pytorch import Callback, Trainer

from llama31_bench.callbacks import MetricsLogger, MLLogger, MLPerfCallback
from llama31_bench.callbacks.loop import FollowSchedule
from llama31_bench.callbacks.progress import ShowProgress
from llama31_bench.callbacks.step_metrics import StepMetrics
from llama31_bench.checkpoint.initial import initial_weights
from llama31_bench.config.logged import logged_settings
from llama31_bench.config.run import Run
from llama31_bench.data.module import PretrainingData, build_indices, open_sequences
from llama31_bench.engine import environment
from llama31_bench.engine.distributed import connected
from llama31_bench.engine.folder import begin_afresh
from llama31_bench.engine.loggers import optional_loggers
from llama31_bench.engine.megatron import MegatronLlama, start_model_parallelism
from llama31_bench.engine.module import Pretraining
from llama31_bench.engine.placement import Placement
from llama31_bench.engine.strategy import MegatronStrategy
from llama31_bench.results.folder import RunFolder
from llama31_bench.results.summary import write_summary


def train(run: Run, placement: Placement, started_at: float) -> dict[str, Any]:
    folder = RunFolder(run.output_dir)
    with connected(run.device, placement) as device:
        weights = initial_weights(run, device)
        begin_afresh(run)
        build_indices(run)
        start_model_parallelism(run)
        llama = MegatronLlama(run, weights, device)
        llama.warm_up()
        mlperf = MLPerfCallback(
            run.global_batch_size,
            run.layout.micro_batch_size,
            run.sequence_length,
            0,
            configs=logged_settings(run),
            mllogger=MLLogger(folder.log, echo=False),
            started_at=started_at,
        )
        metrics = StepMetrics(run, folder.metrics)
        callbacks: list[Callback] = [
            mlperf,
            FollowSchedule(run.evaluations, run.max_steps),
            metrics,
            ShowProgress(run, metrics),
        ]
        target = MetricsLogger(
            0,
            run.global_batch_size,
            run.sequence_length,
            run.target,
            train_step_time_atol=run.config.stop.max_step_seconds,
        )
        trainer = Trainer(
            accelerator=device.type,
            devices=1,
            strategy=MegatronStrategy(device),
            callbacks=callbacks,
            logger=[target, *optional_loggers(run)],
            max_steps=max(run.max_steps, 1),
            max_epochs=1,
            val_check_interval=1,
            check_val_every_n_epoch=None,
            num_sanity_val_steps=0,
            log_every_n_steps=1,
            use_distributed_sampler=False,
            inference_mode=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(Pretraining(llama), datamodule=PretrainingData(run, *open_sequences(run)))
        reason = "the loss is not a number" if mlperf.diverged else None
        return write_summary(
            run, reason, {"versions": environment.versions(), "hardware": environment.hardware(device)}
        )
