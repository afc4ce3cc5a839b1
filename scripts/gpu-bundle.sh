#!/usr/bin/env bash
# Packs the built binary and the script that checks it, for a machine that has a GPU and PyTorch but no Rust.
#   gpu-bundle.sh FOLDER
set -euo pipefail
bundle=${1:?give the folder to write}
root=$(dirname "$0")/..

mkdir -p "$bundle"
strip -o "$bundle/weft" "$root/target/release/weft"
cp "$root"/scripts/gpu_check/*.py "$bundle"
echo "Packed $(du -sm "$bundle" | cut -f1) MiB. Copy the folder to the GPU machine, and run: python3 $bundle"
