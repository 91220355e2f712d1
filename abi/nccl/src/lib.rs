//! `libnccl.so.2`: NCCL's C interface on NVIDIA GPUs, or on host memory where there is none.

mod interface;

const VENDOR: allfold_gpu::Vendor = allfold_gpu::Vendor::Cuda;
