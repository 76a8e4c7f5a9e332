#!/usr/bin/env bash
# From a stock Ultralytics model to an .rknn file, in the current folder.
#
#     examples/yolo.sh yolov8n.pt rv1103b [DATASET.txt]
#
# A .pt file needs `pip install ultralytics`. An .onnx file that it exported works too.
set -euo pipefail
model=$1 platform=$2 dataset=${3:-}
here=$(dirname "$0") stem=${model%.*}

[[ $model == *.onnx ]] || yolo export model="$model" format=onnx

# In int8, boxes and scores in one output would share a scale, and every score would become 0.
rknn-legalize "$stem.onnx" "$stem.$platform.onnx" --platform "$platform" --split-outputs

python=${RKNN_TOOLKIT_PYTHON:-$("$here/../scripts/install-toolkit.sh")}
"$python" "$here/to_rknn.py" "$stem.$platform.onnx" "$stem.rknn" --platform "$platform" --pixels \
  ${dataset:+--dataset "$dataset"}
