#!/usr/bin/env bash
# Installs llama.cpp's server and a small real model, as the peer of tests/it/llama.rs.
# A step whose result is already there is skipped. Needs micromamba and python3.
set -euo pipefail

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
peer=/usr/local/lib/nacelle-peers/llama
model=HuggingFaceTB/SmolLM2-135M-Instruct
packages=(gguf huggingface_hub mypy numpy ruff)
mkdir -p "$peer"

if [[ ! -e $peer/cpp/.done ]]; then
    rm -rf "$peer/cpp"
    micromamba create --yes --quiet --prefix "$peer/cpp" --channel conda-forge 'llama.cpp=*=cpu*'
    touch "$peer/cpp/.done"
fi

if [[ $(cat "$peer/python/.done" 2>/dev/null) != "${packages[*]}" ]]; then
    python3 -m venv --clear "$peer/python"
    "$peer/python/bin/pip" install --quiet --disable-pip-version-check "${packages[@]}"
    echo "${packages[*]}" >"$peer/python/.done"
fi

"$peer/python/bin/ruff" check --no-cache --select ANN,B,E,F,I,UP "$here/to_gguf.py"
"$peer/python/bin/ruff" format --no-cache --check "$here/to_gguf.py"
"$peer/python/bin/mypy" --strict --cache-dir "$peer/mypy" "$here/to_gguf.py"

recipe="$model $(sha256sum <"$here/to_gguf.py")"
if [[ ! -e $peer/model.gguf || $(cat "$peer/model.recipe" 2>/dev/null) != "$recipe" ]]; then
    "$peer/python/bin/python" "$here/to_gguf.py" "$model" "$peer/wide.gguf"
    "$peer/cpp/bin/llama-quantize" "$peer/wide.gguf" "$peer/model.gguf" Q8_0 >"$peer/quantize.log" 2>&1 ||
        { cat "$peer/quantize.log" >&2; exit 1; }
    rm "$peer/wide.gguf"
    echo "$recipe" >"$peer/model.recipe"
fi
