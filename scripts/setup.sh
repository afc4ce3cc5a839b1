#!/usr/bin/env bash
# Installs libtorch into a Python environment outside the checkout and links it as .venv and .libtorch.
#   setup.sh build   what building and serving need; the CUDA libraries only beside an NVIDIA driver
#   setup.sh cuda    the CUDA libraries too, as for an image that is built away from its GPU
#   setup.sh test    everything, with the Python clients and oracles that the tests use
#   setup.sh env     as build, but needs no checkout: prints the variables that `cargo install` needs
set -euo pipefail

torch=2.11.0
environment=${XDG_CACHE_HOME:-$HOME/.cache}/weft/torch-$torch

# Runs pip unless the same arguments, and the same requirements, were installed before.
install_once() {
  local stamp
  stamp=$environment/installed-$({ echo "$@"; [ "$1" != -r ] || cat "$2"; } | sha256sum | cut -c1-16)
  [ -e "$stamp" ] && return
  echo "Installing $* into $environment" >&2
  "$environment/bin/python" -m pip install --disable-pip-version-check "$@" >&2
  touch "$stamp"
}

level=${1:-build}
case $level in
  build | cuda | test) cd "$(dirname "$0")/.." ;;
  env) ;;
  *) sed -n 2,6p "$0" >&2; exit 2 ;;
esac
for tool in cargo c++ python3; do
  command -v $tool >/dev/null || { echo "error: building Weft needs $tool, which is not on PATH" >&2; exit 1; }
done

[ -x "$environment/bin/pip" ] || python3 -m venv "$environment"
# libtorch_cpu.so itself links these two small CUDA libraries.
install_once --no-deps torch==$torch nvidia-cuda-runtime==13.0.96 nvidia-cuda-cupti==13.0.85
# Headers for the C++ that reaches libtorch's streams and graphs. It is built everywhere, and loaded beside a GPU.
install_once --no-deps nvidia-cuda-crt==13.0.88
# Only for its protoc, which etcd-client's build runs.
install_once grpcio-tools
if [ "$level" = cuda ] || [ "$level" = test ] || [ -e /dev/nvidiactl ] || [ -e /dev/dxg ]; then
  install_once torch==$torch
fi
if [ "$level" = test ]; then
  install_once -r tests/requirements.txt
fi

libtorch=$(echo "$environment"/lib/python3*/site-packages/torch)
if [ "$level" = env ]; then
  printf 'export LIBTORCH=%q PROTOC=%q\n' "$libtorch" "$environment/bin/python-grpc-tools-protoc"
else
  ln -sfn "$environment" .venv
  ln -sfn "$libtorch" .libtorch
fi
