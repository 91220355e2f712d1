#!/bin/sh
# An emulated machine with Soft-RoCE, for the tests of RDMA. Its first start downloads a kernel.
set -eu
export DEBIAN_FRONTEND=noninteractive
apt-get install --quiet=2 --no-install-recommends \
    qemu-system-x86 busybox-static ibverbs-providers ibverbs-utils kmod cpio xz-utils
"$(dirname "$0")/../../tools/with-soft-roce" -- true
