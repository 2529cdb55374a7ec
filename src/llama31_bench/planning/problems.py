"""Whether a run could pass, judged before it starts."""

from itertools import count, islice

from llama31_bench.config.logged import CONFIG_KEYS, logged_settings
from llama31_bench.config.run import Run
from llama31_bench.errors import BadInput
from llama31_bench.rules.benchmarks import Llama405B
from llama31_bench.rules.checker import Event, Finding, official_findings


def find_problems(run: Run) -> list[str]:
    """Each way in which the run would miss the rules, or fail the checker even though it reached its target."""
    problems = [str(departure) for departure in run.departures]
    if run.max_steps < run.evaluations.first_step:
        problems.append(
            f"stop.max_steps: the run ends at step {run.max_steps}, "
            f"before its first evaluation at step {run.evaluations.first_step}"
        )
    return problems + [_explain(run, finding) for finding in official_findings(_best_log(run), run.rules.ruleset)]


def refuse_hopeless_closed_run(run: Run) -> None:
    if run.division == "closed" and (problems := find_problems(run)):
        advice = "Mend these, or set submission.division=open for a trial."
        raise BadInput("submission.division: a closed run with these settings could not pass.", *problems, advice)


def _best_log(run: Run) -> list[Event]:
    """The events of this run if its first evaluation met the target exactly."""
    progress = {"samples_count": 0, "epoch_num": 0}
    return [
        Event("cache_clear", True, {}),
        Event("init_start", None, {}),
        *(Event(key, value, {}) for key, value in logged_settings(run).items()),
        *(Event(key, None, progress) for key in ("init_stop", "run_start", "block_start", "block_stop")),
        Event("eval_accuracy", run.target, progress),
        Event("run_stop", None, {"status": "success"}),
        Event("train_samples", 0, {}),
    ]


def _explain(run: Run, finding: Finding) -> str:
    size = run.global_batch_size
    if finding.key == "opt_base_learning_rate" and Llama405B.accepted_peak(size) is None:
        unit = run.layout.data * run.layout.micro_batch_size * run.layout.micro_batch_multiple
        larger = next(other for other in islice(count(size, unit), 10_000) if Llama405B.accepted_peak(other))
        return (
            f"batch.global_size: the checker compares lr × 1152 with {size} × 8e-5 exactly, "
            f"and no floating-point learning rate passes that; {larger} has one"
        )
    if finding.key == "eval_accuracy" and run.rules.name == "llama31_8b" and run.division == "open":
        return f"eval.target: the checker's open-division rule for 8B wants a log-perplexity below 1, not {run.target}"
    return f"{CONFIG_KEYS.get(finding.key, finding.key)}: the official checker would reject the log: {finding.message}"
