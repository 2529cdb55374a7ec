"""These tests need NeMo, and so an environment of their own: `make test-nemo`."""

from importlib.util import find_spec

collect_ignore_glob = [] if find_spec("nemo") else ["test_*.py"]
