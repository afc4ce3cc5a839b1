#!/usr/bin/env bash
# Copies the built binary, the libraries that it loads and its completions under a prefix, which can then be moved.
#   install.sh PREFIX cpu|cuda
set -euo pipefail
case ${2:-} in cpu | cuda) ;; *) echo "error: the device must be cpu or cuda, not '${2:-}'" >&2; exit 2 ;; esac
prefix=$1 device=$2
root=$(cd "$(dirname "$0")/.." && pwd)
weft=$root/target/release/weft
packages=$(dirname "$(realpath "$root/.libtorch")")

opened=()
if [ "$device" = cuda ]; then
  "$root/scripts/setup.sh" cuda
  # Weft and libtorch open these by name, so ldd does not find them.
  opened=("$packages"/torch/lib/lib{torch_cuda,caffe2_nvrtc}.so "$packages"/nvidia/cu13/lib/libnvrtc{,-builtins}.so.*)
fi
# The libraries find each other by relative paths, so they keep their places.
libraries=$({ ldd "$weft" "${opened[@]}" | sed -n 's/.* => \(\/.*\) (0x.*/\1/p'; printf '%s\n' "${opened[@]}"; } |
  grep . | xargs -d '\n' realpath --relative-base="$packages" | sed '/^\//d' | sort -u)

mkdir -p "$prefix"/{bin,lib,share/{doc/weft,bash-completion/completions,zsh/site-functions,fish/vendor_completions.d}}
rm -rf "$prefix/lib/weft"
for library in $libraries; do
  install -D "$packages/$library" "$prefix/lib/weft/$library"
done
if [ -n "$libraries" ]; then
  for licences in "$packages"/{torch,nvidia_*}-*.dist-info/licenses; do
    mkdir -p "$prefix/lib/weft/licences"
    cp -r "$licences" "$prefix/lib/weft/licences/$(basename "$(dirname "$licences")" .dist-info)"
  done
fi
install --strip "$weft" "$prefix/bin/weft"
# The built binary's RUNPATH ends with the builder's own libtorch, a folder that anyone might own on another machine.
# Overwriting that part with zeros ends the string early and moves nothing else in the file.
builders=:$packages/torch/lib
for offset in $(LC_ALL=C grep -aboF -- "$builders" "$prefix/bin/weft" | cut -d: -f1); do
  head -c "$(printf %s "$builders" | wc -c)" /dev/zero |
    dd of="$prefix/bin/weft" bs=1 seek="$offset" conv=notrunc status=none
done
install -m 644 "$root/LICENSE" "$prefix/share/doc/weft"
"$weft" completions bash >"$prefix/share/bash-completion/completions/weft"
"$weft" completions zsh >"$prefix/share/zsh/site-functions/_weft"
"$weft" completions fish >"$prefix/share/fish/vendor_completions.d/weft.fish"
