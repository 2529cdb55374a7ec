"""Lists the public names of the packages that users may import, with their parameters.

python tests/released/names.py > tests/released/format_N/names.txt
"""

import dataclasses
import inspect
import pkgutil
import re
from importlib import import_module

PACKAGES = ("callbacks", "config", "rules", "planning", "results")


def parameters(value):
    """An optional one ends in `=`."""
    found = inspect.signature(value).parameters.values()
    named = [each for each in found if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return [each.name + "=" * (each.default is not each.empty) for each in named]


def own_names(module):
    for name in re.findall(r"^(?:def |class )?([A-Za-z]\w*)(?:\(|:| =)", inspect.getsource(module), re.MULTILINE):
        if name in vars(module):
            yield name, vars(module)[name]


def lines():
    for package in (import_module(f"llama31_bench.{name}") for name in PACKAGES):
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            for name, value in own_names(import_module(found.name)):
                path = f"{found.name.removeprefix('llama31_bench.')}:{name}"
                is_ours = getattr(value, "__module__", None) == found.name
                takes = inspect.isfunction(inspect.unwrap(value)) or (is_ours and "__init__" in vars(value))
                yield [path, *(parameters(value) if takes else [])]
                members = vars(value) if is_ours and inspect.isclass(value) else {}
                for member, each in members.items():
                    if not member.startswith(("_", "on_", "model_config")) and not is_field(value, member):
                        yield [f"{path}.{member}", *(parameters(each) if inspect.isfunction(each) else [])]


def is_field(kind, name):
    return dataclasses.is_dataclass(kind) and name in kind.__dataclass_fields__


if __name__ == "__main__":
    for line in lines():
        print(*line)
