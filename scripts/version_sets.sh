#!/usr/bin/env bash
# Tests the oldest supported versions and a typical GPU host's. `make test` covers the current ones.
set -euo pipefail
cd "$(dirname "$0")/.."

prepare() {  # name, python, packages...
    local folder=".venv-$1" python=$2
    shift 2
    [ -e "$folder/.ready" ] && return
    "$python" -m venv "$folder"
    "$folder/bin/pip" install --quiet --no-compile "$@"
    touch "$folder/.ready"
}

oldest() {  # CleanRL's own pins. Installing torchnorm must not move them.
    prepare oldest "${PYTHON_OLDEST:-python3.10}" --editable . pytest safetensors tensorboard \
        torch==2.4.1 gymnasium==0.29.1 mujoco==2.3.3 imageio 'numpy<2'
    .venv-oldest/bin/python -m pytest -q tests/test_{normalizer,obs,reward,nested}.py \
        tests/kernels/test_{backends,properties,compilation}.py tests/stories/test_old_versions.py \
        -k 'not (sm_100 or gfx942)'  # targets that this Triton cannot build
}

host() {  # Nothing but torch, Triton and NumPy; the GPU report brings the rest along.
    prepare host "${PYTHON_HOST:-python3.12}" torch==2.11.0 numpy
    .venv-host/bin/python scripts/gpu_report.py --bundle
    .venv-host/bin/python scripts/gpu_report.py
}

for set in ${@:-oldest host}; do "$set"; done
