#!/usr/bin/env bash
# The Dockerfile's install step. It keeps the image's own builds, and fails sooner than replace one.
set -euo pipefail
cd "$(dirname "$0")/.."

pins=$(mktemp)
installed=$(python3 -m pip list --format=freeze --disable-pip-version-check | tr _ -)
for package in torch transformer-engine numpy megatron-core lightning mlperf-logging; do
  grep -i "^$package==" <<<"$installed" || grep -i "^$package==" <(tr _ - <constraints.txt) || true
done >"$pins"
PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir --constraint "$pins" .
rm -rf "$pins" build src/*.egg-info
