#!/usr/bin/env bash
# Installs vLLM, for a CPU, into the venv that $1 names.
set -euo pipefail
venv=${1:?name the venv}
project=$(cd "$(dirname "$0")/../.." && pwd)

test -d "$venv" || "${PYTHON:-python3}" -m venv "$venv"
# Most of these packages are never imported, so compiling them would only cost time.
install() { "$venv/bin/pip" install --quiet --no-compile --no-warn-conflicts "$@"; }

install torch==2.13.0 triton==3.9.0
# These would pull in CUDA builds of their own, so their dependencies are listed here instead.
install --no-deps vllm==0.36.0 compressed-tensors==0.20.1 xgrammar==0.2.9
"$venv/bin/python" -c 'from importlib.metadata import requires; print(*requires("vllm"), sep="\n")' |
    grep -v 'extra ==' |
    grep -Evi '^(torch|nvidia|nvtx|pynvvideo|flashinfer|quack|tilelang|tokenspeed|humming)' |
    grep -Evi '^(compressed-tensors|xgrammar|fastsafetensors|instanttensor)' >"$venv/vllm.txt"
install --requirement "$venv/vllm.txt" loguru pytest pytest-timeout pytest-xdist --editable "$project"
