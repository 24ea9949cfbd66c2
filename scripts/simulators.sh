#!/usr/bin/env bash
# Trains on real simulators. Each pins versions of its own, and so gets an environment of its own.
set -euo pipefail
cd "$(dirname "$0")/.."

for package in mjlab==1.6.1 envpool==1.2.5 mani_skill==3.0.1; do
    name=${package%==*}
    folder=.venv-$name
    if [ ! -e "$folder/.ready" ]; then
        "${PYTHON:-python3}" -m venv "$folder"
        "$folder/bin/pip" install --quiet --no-compile --editable '.[onnx]' pytest tensorboard torch==2.13.0 "$package"
        touch "$folder/.ready"
    fi
    "$folder/bin/python" -c "import $name"  # the tests would skip without it
    "$folder/bin/python" -m pytest -q -rP --disable-warnings -m slow -k "$name" tests/envs/test_real_simulators.py
done
