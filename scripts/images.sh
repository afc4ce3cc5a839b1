#!/usr/bin/env bash
# Builds REPOSITORY:TAG for routers and controllers, and REPOSITORY-DEVICE:TAG for workers. `make images` runs it.
#   images.sh REPOSITORY TAG DEVICE...
# BUILDER is docker, podman or buildah. BASE replaces the base image. PUBLISH is run with each image's name.
set -euo pipefail
cd "$(dirname "$0")/.."
repository=${1:?give the repository} tag=${2:?give the tag}
read -ra builder <<<"${BUILDER:-docker}"
read -ra publish <<<"${PUBLISH:-}"
command -v "${builder[0]}" >/dev/null || {
  echo "error: ${builder[0]} is not on PATH; name another image builder with BUILDER=podman" >&2
  exit 1
}
staging=$(mktemp -d -p target)
trap 'rm -rf "$staging"' EXIT

build_image() {
  local name=$1 context=$2
  mkdir "$context/cache"
  # The image's user is not the one who owns its files.
  chmod -R a+rX "$context"
  "${builder[@]}" build -f deploy/Containerfile ${BASE:+--build-arg "BASE=$BASE"} -t "$name" "$context"
  [ ${#publish[@]} = 0 ] || "${publish[@]}" "$name"
}

# Both builds write target/release/weft, so the whole one is last. With --workspace they share all other crates.
cargo build --release --locked --workspace --bins --no-default-features
scripts/install.sh "$staging/small" cpu
cargo build --release --locked --workspace

build_image "$repository:$tag" "$staging/small"
for device in "${@:3}"; do
  scripts/install.sh "$staging/$device" "$device"
  build_image "$repository-$device:$tag" "$staging/$device"
done
