#!/usr/bin/env bash
# Packs an archive that runs wherever it is unpacked, and prints its path.
#   dist.sh FOLDER cpu|cuda
set -euo pipefail
folder=${1:?give the folder to write} device=${2:?give cpu or cuda}
root=$(dirname "$0")/..
version=$("$root/target/release/weft" --version | cut -d' ' -f2)
name=weft-$version-$(uname -m)-linux-$device

mkdir -p "$folder"
staging=$(mktemp -d -p "$folder")
trap 'rm -rf "$staging"' EXIT
"$root/scripts/install.sh" "$staging/$name" "$device"
tar -czf "$folder/$name.tar.gz" --owner=0 --group=0 -C "$staging" "$name"
echo "$folder/$name.tar.gz"
