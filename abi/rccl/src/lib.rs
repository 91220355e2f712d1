//! `librccl.so.1`: the same interface as `libnccl.so.2`, on AMD GPUs, with the calls that RCCL adds.

#[macro_use]
#[path = "../../nccl/src/interface/mod.rs"]
mod interface;
mod additions;

const VENDOR: allfold_gpu::Vendor = allfold_gpu::Vendor::Hip;
