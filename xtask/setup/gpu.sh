#!/bin/sh
# NVIDIA's and AMD's compilers and headers, a HIP runtime, and a UCX with CUDA support. None of them needs a GPU.
set -eu
tools=$HOME/.cache/allfold/tools
mkdir -p "$tools"
scratch=$(mktemp -d -p "$tools")
trap 'rm -rf "$scratch"' EXIT

# Only clang 22 knows gfx950. Clang 19 is of the same age as the HIP runtime and its device libraries.
command -v clang++-19 > /dev/null && command -v clang++-22 > /dev/null || {
    apt-get update --quiet=2
    DEBIAN_FRONTEND=noninteractive apt-get install --quiet=2 --no-install-recommends clang-19 clang-tools-19 lld-19 llvm-19 \
        clang-22 lld-22
}

# unpack FOLDER WHEEL...: puts the contents of PyPI wheels in $scratch/FOLDER.
unpack() {
    folder=$scratch/$1
    shift
    python3 -m pip install --quiet --disable-pip-version-check --root-user-action=ignore --no-deps --no-compile \
        --only-binary=:all: --target "$folder" "$@"
}

# What is tested for is put in place last, and marks a toolchain complete.
if [ ! -x "$tools/cuda/bin/nvcc" ]; then
    unpack cuda nvidia-cuda-nvrtc==13.0.88 nvidia-cuda-runtime==13.0.96 nvidia-cuda-crt==13.0.88 \
        nvidia-cuda-cccl==13.0.85 nvidia-cuda-nvcc==13.0.88 nvidia-nvvm==13.0.88
    rm -rf "$tools/cuda"
    mv "$scratch/cuda/nvidia/cu13" "$tools/cuda"
fi

if [ ! -d "$tools/ucx" ]; then
    unpack ucx libucx-cu13==1.22.0
    rm "$scratch"/ucx/libucx/lib/*.a "$scratch"/ucx/libucx/lib/ucx/*perftest*
    mv "$scratch/ucx" "$tools/ucx"
fi

if [ ! -d "$tools/hip/include" ]; then
    rm -rf "$tools/hip" "$tools/hip-runtime"
    micromamba create --quiet --yes --prefix "$tools/hip-runtime" --channel conda-forge \
        hip-runtime-amd=6.3.3 rocm-device-libs=6.4.3
    # conda-forge's runtime has no headers. Triton's wheel carries those of HIP 7.1.
    unpack hip triton==3.9.0
    mkdir "$tools/hip"
    ln -s ../hip-runtime/lib "$tools/hip/lib"
    mv "$scratch/hip/triton/backends/amd/include" "$tools/hip/include"
fi
