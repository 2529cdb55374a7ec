"""The older spelling of `StopPolicy` with `SaveCheckpoints`."""

from collections.abc import Callable

from llama31_bench.callbacks.mlperf import MLPerfCallback
from llama31_bench.callbacks.saving import SaveCheckpoints, Saver
from llama31_bench.callbacks.stop_policy import StopPolicy
from llama31_bench.config.run import Run


class StopsAndCheckpoints(SaveCheckpoints):
    def __init__(
        self, run: Run, mlperf: MLPerfCallback, saver: Saver, signalled: Callable[[], bool], eval_losses: list[float]
    ) -> None:
        mlperf.stops = StopPolicy(run, signalled, eval_losses)
        super().__init__(run, mlperf.stops, saver)

    @property
    def reason(self) -> str | None:
        return self._stops.reason
