#!/usr/bin/env bash
# Creates .venv-peers, where cpu.py and gpu.py look for litgpt and torchtitan. PYTHON chooses the interpreter.
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")/.."
"${PYTHON:-python3.11}" -m venv .venv-peers
.venv-peers/bin/python -m pip install --quiet --requirement benchmarks/peers.txt
.venv-peers/bin/python -c 'import litgpt, torchtitan.models.llama3'
echo "The peers are in $PWD/.venv-peers"
