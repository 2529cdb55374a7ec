"""From YAML and `key=value` to a resolved run. Nothing here imports torch."""
