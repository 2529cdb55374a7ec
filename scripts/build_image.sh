#!/usr/bin/env bash
# Builds the image llama31-bench and, where enroot is installed, llama31-bench.sqsh beside run.sub. See docs/cluster.md.
#
#   scripts/build_image.sh [options of docker build...]
set -euo pipefail
cd "$(dirname "$0")/.."

command -v docker >/dev/null || { echo "error: docker is not on PATH; build the image on a machine that has it" >&2; exit 2; }
docker build --tag llama31-bench "$@" .
command -v enroot >/dev/null || { echo "enroot is not on PATH, so there is no llama31-bench.sqsh for Slurm"; exit; }
rm -f .new.sqsh
enroot import --output .new.sqsh dockerd://llama31-bench
mv .new.sqsh llama31-bench.sqsh
