"""`engine=nemo`: the same run on NeMo 2, which the MLCommons reference uses."""
