"""Takes the place of the MLCommons reference's callbacks.py beside an existing training script."""

from llama31_bench.callbacks import MetricsLogger, MLLogger, MLPerfCallback, PreemptiveStop

__all__ = ["MLLogger", "MLPerfCallback", "MetricsLogger", "PreemptiveStop", "mllogger"]

mllogger = MLLogger()
