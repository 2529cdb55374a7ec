"""The time from `run_start` to the target, for a run that converges as the reference does."""

from dataclasses import dataclass

from llama31_bench.config.run import Run
from llama31_bench.planning.timing import Timing
from llama31_bench.rules.convergence import expected_samples
from llama31_bench.rules.schedules import EvaluationSchedule, whole_steps

_DECIDE_CONVERGENCE = {"model", "checkpoint.initial", "data.sequence_length", "eval.target"}


@dataclass(frozen=True)
class Course:
    """The way to the target at one batch size. Steps and evaluations are means over runs, so not whole."""

    global_batch_size: int
    steps: float
    evaluations: float
    eval_samples: int

    def evaluation_seconds(self, timing: Timing, samples_at_once: int) -> float:
        """Of one evaluation. `samples_at_once` is a micro-batch on every DP rank."""
        batches = whole_steps(self.eval_samples, self.global_batch_size)
        return batches * timing.forward_seconds(self.global_batch_size // samples_at_once)

    def minutes(self, timing: Timing, samples_at_once: int) -> float:
        training = self.steps * timing.step_seconds(self.global_batch_size // samples_at_once)
        return (training + self.evaluations * self.evaluation_seconds(timing, samples_at_once)) / 60


def converges_as_reference(run: Run) -> bool:
    return not any(departure.key in _DECIDE_CONVERGENCE for departure in run.departures)


def expected_course(run: Run, global_batch_size: int, schedule: EvaluationSchedule) -> Course | None:
    """None where the reference convergence points do not cover the batch size."""
    samples = expected_samples(run.rules.name, run.rules.ruleset, global_batch_size)
    if samples is None:
        return None
    steps = max(samples / global_batch_size, schedule.first_step)
    evaluations = 1 + (steps - schedule.first_step) / schedule.every_steps
    return Course(global_batch_size, steps, evaluations, run.eval_samples)
