#!/usr/bin/env bash
# Installs rknn-toolkit2 into an environment of its own, and prints the path of its Python.
#
#     scripts/install-toolkit.sh [FOLDER]
#
# The toolkit needs older numpy, onnx and protobuf than most projects use. Its own pin on torch
# would fetch gigabytes of CUDA that converting ONNX never runs, so its dependencies are listed here.
set -euo pipefail
folder=${1:-${XDG_CACHE_HOME:-$HOME/.cache}/rknn-legalize/toolkit-2.5.0}
python=$folder/bin/python

if ! "$python" -c 'import rknn.api' 2>/dev/null; then
  requirements=(
    numpy==1.26.4 onnx==1.18.0 protobuf==4.25.4 torch==2.13.0 'setuptools<80'
    'opencv-python-headless<4.12' fast-histogram onnxruntime psutil ruamel.yaml scipy tqdm
  )
  "${PYTHON:-python3}" -m venv "$folder"
  "$python" -m pip install --quiet "${requirements[@]}" >&2
  "$python" -m pip install --quiet --no-deps rknn-toolkit2==2.5.0 >&2
  "$python" -c 'import rknn.api' >&2
fi
realpath --no-symlinks "$python"
