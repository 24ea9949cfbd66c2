#!/usr/bin/env bash
# Tests other versions than the development set's, which `make test` covers.
#
# scripts/version_sets.sh [oldest] [middle] [recent] [newest] [peers] [runtime] [host] [compile]
set -euo pipefail
cd "$(dirname "$0")/.."
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}

MODULES=(tests/normalizers/test_{base,obs,reward,value,dicts_and_tuples,tying}.py
    tests/normalizers/test_{copies_and_casts,compile,never_learned,ranges,return_rules,everyday_calls}.py
    tests/exporting tests/kernels/test_custom_ops.py tests/tuning)
RESUME=(tests/training/test_resume{,_batches}.py)

once() {  # folder, command...: makes the folder, unless an earlier run has finished doing so
    local folder=$1
    shift
    [ -e "$folder/.ready" ] && return
    rm -rf "$folder"
    "$@"
    touch "$folder/.ready"
}

install() {  # folder, packages...
    "$1/bin/python" -m pip install --quiet --no-compile "${@:2}"
}

pinned() {  # the development set's versions of these packages
    for name in "$@"; do grep -i "^$name==" requirements-dev.txt; done
}

make_oldest() {  # CleanRL's own pins. Installing torchnorm must not move them.
    "${PYTHON_OLDEST:-python3.10}" -m venv .venv-oldest
    install .venv-oldest --editable '.[onnx]' pytest safetensors tensorboard \
        torch==2.4.1 gymnasium==0.29.1 gym==0.26.2 mujoco==2.3.3 imageio 'numpy<2'
    install .venv-oldest --no-deps cleanrl==1.2.0
}

oldest() {
    once .venv-oldest make_oldest
    .venv-oldest/bin/python -m pytest -q "${MODULES[@]}" "${RESUME[@]}" \
        tests/kernels/test_{backends,properties,compilation,launch}.py tests/envs/test_old_gymnasium.py \
        tests/installing/test_old_versions.py tests/manual/test_cleanrls_script.py \
        tests/wrappers/test_older_libraries.py \
        -k 'not (sm_100 or gfx942)'  # targets that this Triton cannot build
}

make_middle() {
    if command -v micromamba >/dev/null; then  # a CPU build, where PyPI's brings 3 GB of CUDA
        micromamba create --quiet --yes --prefix "$PWD/.venv-middle" --channel conda-forge \
            python=3.11 pip 'pytorch=2.7.1=cpu_generic*'
    else
        "${PYTHON:-python3}" -m venv .venv-middle
    fi
    install .venv-middle --editable . torch==2.7.1 'tensordict==0.8.*' \
        $(pinned numba gymnasium pytest pytest-xdist safetensors)
}

test_middle() {  # conda-forge's Inductor looks for its headers under CONDA_PREFIX
    CONDA_PREFIX=$PWD/.venv-middle .venv-middle/bin/python -m pytest -q "$@"
}

compile() {  # CI's share: Dynamo changes more between versions than anything else does.
    once .venv-middle make_middle
    test_middle -n 2 tests/normalizers/test_compile.py tests/kernels/test_custom_ops.py
}

middle() {
    once .venv-middle make_middle
    install .venv-middle $(pinned onnx onnx-ir onnxscript onnxruntime mujoco imageio tensorboard)
    test_middle "${MODULES[@]}" "${RESUME[@]}"
}

recent() {  # Only torch differs from the development set, whose CUDA libraries it borrows.
    make --silent .venv/.ready
    once .venv-recent install .venv --no-deps --target .venv-recent torch==2.11.0
    PYTHONPATH=$PWD/.venv-recent .venv/bin/python -m pytest -q "${MODULES[@]}" "${RESUME[@]}"
}

make_newest() {  # What a new user gets: the newest torch, which has dropped torch.jit.load.
    "${PYTHON_NEWEST:-python3.14}" -m venv .venv-newest
    install .venv-newest --editable '.[onnx,mujoco,tensorboard]' torch==2.16.0 \
        $(pinned pytest safetensors stable_baselines3 rsl-rl-lib skrl)
}

newest() {
    once .venv-newest make_newest
    .venv-newest/bin/python -m pytest -q "${MODULES[@]}" "${RESUME[@]}" tests/fusing tests/promises
}

peers() {  # The versions of rsl_rl that Isaac Lab and mjlab have pinned.
    make --silent .venv/.ready
    for version in 2.3.3 3.1.2 5.4.2 5.5.1; do
        local folder=.venv-rsl_rl-$version
        once "$folder" install .venv --no-deps --target "$folder" "rsl-rl-lib==$version"
        PYTHONPATH=$PWD/$folder .venv/bin/python -m pytest -q tests/adapters/test_rsl_rl_versions.py
    done
}

runtime() {  # A file from the newest torch, on a robot's onnxruntime.
    once .venv-runtime make_runtime
    .venv/bin/torchnorm export tests/data/format_2/ppo_run.pt .venv-runtime/agent.onnx
    .venv-runtime/bin/python examples/check_runtime.py .venv-runtime/agent.onnx
}

make_runtime() {
    "${PYTHON_OLDEST:-python3.10}" -m venv .venv-runtime
    install .venv-runtime onnxruntime==1.16.0 'numpy<2'
}

make_host() {  # Nothing but torch, Triton and NumPy; the GPU report brings the rest along.
    "${PYTHON_HOST:-python3.12}" -m venv .venv-host
    install .venv-host torch==2.11.0 numpy
}

host() {
    once .venv-host make_host
    .venv-host/bin/python scripts/gpu_report.py --bundle
    .venv-host/bin/python scripts/gpu_report.py
}

for set in ${@:-oldest middle recent newest peers runtime host}; do "$set"; done
