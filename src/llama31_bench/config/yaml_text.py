"""YAML whose values stay as they were written, for the schema to convert, and whose size is bounded."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import yaml

MAX_BYTES = 256 * 1024
MAX_DEPTH = 8
MAX_EXPANSION = 4096  # characters in one value, with all that its `${…}` stand for
# Whether it is relative, the key, and what ends that. Without an end, the key is computed or is none of ours.
_REFERENCE = re.compile(r"""(?<!\\)\$\{\s*(?:oc\.(?!env|decode)[\w.]+\s*:[\s'"]*)?(\.?)\.*([\w.]*)(?=\s*([:,}'"]?))""")


class _Loader(yaml.SafeLoader):
    """Guesses no type but null. YAML's own guesses make 83 of `0123`, 1.1 of `1.10` and False of `No`."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in guesses if tag.endswith((":null", ":merge"))]
        for first, guesses in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"found duplicate key {key.value}", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def parse(text: str) -> Any:
    """Refuses deep nesting, and aliases that could expand without bound, before anything is built from them."""
    depth, collections = 0, set()
    for event in yaml.parse(text):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
            collections.add(event.anchor)
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_DEPTH:
            raise ValueError(f"nested more than {MAX_DEPTH} levels deep")
        if isinstance(event, yaml.AliasEvent) and event.anchor in collections:
            raise ValueError(f"*{event.anchor} should stand for a single value; share more through `extends`")
    return yaml.load(text, _Loader)


def check_interpolations(layers: list[dict[str, Any]]) -> None:
    """Measures what each `${…}` would grow to, without resolving any. A later layer overrides an earlier one."""
    texts = {key: text for layer in layers for key, text in _leaves(layer, "")}
    named: dict[str, list[str]] = {}
    for key in texts:  # by its own name and its sections', and by the ends of those, as `${.root}` uses them
        parts = key.split(".")
        for stop in range(2, len(parts) + 1):
            for start in range(1, stop):
                named.setdefault("." * (start > 1) + ".".join(parts[start:stop]), []).append(key)

    @cache
    def size_of(name: str, depth: int) -> int:
        keys = [*named.get(name, ()), *(named.get(name[1:], ()) if name.startswith(".") else ())]
        return sum(size(texts[key], depth) for key in keys)

    def size(text: str, depth: int) -> int:
        found = _REFERENCE.findall(re.sub(r"(\$\{\s*)?\[(\w+)\]", lambda part: (part[1] or ".") + part[2], text))
        if found and (depth > MAX_DEPTH or len(found) > 4 * MAX_DEPTH or not all(end for *_, end in found)):
            return MAX_BYTES
        return len(text) + sum(size_of(dot + name, depth + 1) for dot, name, _ in found)

    total = 0
    for key, text in texts.items():
        if re.search(r"(?<!\\)\$\{", text):
            total += (own := size(text, 0))
            if own > MAX_EXPANSION or total > MAX_BYTES:
                raise ValueError(
                    f"{key[1:]}: its ${{…}} go in a circle, compute a key's name, nest more than {MAX_DEPTH} deep, "
                    f"or grow past {MAX_EXPANSION:,} characters"
                )


def _leaves(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict | list):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(inner, f"{key}.{name}")
    else:
        yield key, str(value)
