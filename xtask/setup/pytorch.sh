#!/bin/sh
# What the tests of the Python package import, and the NCCL names that PyTorch's current wheel imports.
set -eu
tools=$HOME/.cache/allfold/tools
[ ! -d "$tools/pytorch" ] || exit 0
scratch=$(mktemp -d -p "$tools")
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# package.sh has installed uv, which is several times as fast as pip on these gigabytes.
# Triton only serves torch.compile on a GPU.
echo triton > excluded
install() {
    "$tools/python/bin/uv" pip install --quiet --no-cache --only-binary :all: --excludes excluded \
        --python "$tools/python/bin/python" --target "$@"
}
mkdir pytorch
install pytorch/current torch numpy mpi4py pytest mypy
# The oldest release that the back end supports. On CPUs, any release of NVIDIA's libraries will do for it.
install pytorch/oldest --no-deps torch==2.11.0
install pytorch/current --no-deps nvidia-curand
ln -s ../current/nvidia pytorch/oldest/nvidia

# names OPTION: PyTorch's dynamic symbols that have "nccl" in them.
names() {
    find pytorch/current/torch -name '*.so' -exec nm --dynamic --just-symbols --without-symbol-versions "$1" {} + |
        grep nccl | sort -u
}
names --undefined-only > imported
names --defined-only > own
# ncclEp* are not libnccl's: they come from libnccl_ep.so, a library that is built on it.
comm -23 imported own | grep -v '^ncclEp[A-Z]' > "$tools/pytorch-nccl-imports"
mv pytorch "$tools"
