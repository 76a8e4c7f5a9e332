#!/usr/bin/env bash
# Installs rknn-toolkit2 into an environment of its own, and prints the path of its Python.
#
#     scripts/install-toolkit.sh [VERSION] [FOLDER]
#
# It is `rknn-legalize --install-toolkit` for a checkout in which nothing is installed yet.
set -euo pipefail
version=2.5.0 folder=
for argument; do
  if [[ $argument =~ ^[0-9]+\.[0-9]+\.[0-9]+$ ]]; then version=$argument; else folder=$argument; fi
done
exec "${PYTHON:-python3}" "$(dirname "$0")/../rknn_legalize/toolkit/install.py" "$version" "$folder"
