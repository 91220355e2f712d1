#!/bin/sh
# The NCCL names that PyTorch's current wheel imports. Only that list is kept.
set -eu
tools=$HOME/.cache/allfold/tools
[ ! -s "$tools/pytorch-nccl-imports" ] || exit 0
mkdir -p "$tools"
scratch=$(mktemp -d -p "$tools")
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

python3 -m pip download --quiet --disable-pip-version-check --no-cache-dir --no-deps --only-binary=:all: torch
python3 -c 'import sys, zipfile
wheel = zipfile.ZipFile(sys.argv[1])
wheel.extractall(members=[name for name in wheel.namelist() if name.endswith(".so")])' torch-*.whl

# names OPTION: the wheel's dynamic symbols that have "nccl" in them.
names() {
    find torch -name '*.so' -exec nm --dynamic --just-symbols --without-symbol-versions "$1" {} + | grep nccl | sort -u
}
names --undefined-only > imported
names --defined-only > own
# ncclEp* are not libnccl's: they come from libnccl_ep.so, a library that is built on it.
comm -23 imported own | grep -v '^ncclEp[A-Z]' > list
mv list "$tools/pytorch-nccl-imports"
