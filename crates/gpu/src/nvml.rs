//! NVIDIA's management library, which comes with the driver. Unlike CUDA, it also knows the GPUs that
//! `CUDA_VISIBLE_DEVICES` hides.

use std::ffi::{CString, c_char, c_int, c_uint};
use std::ptr::null_mut;
use std::sync::OnceLock;

use crate::api::Handle;

allfold_core::function_table! {
    struct Nvml {
        fn nvmlInit_v2() -> c_int;
        fn nvmlDeviceGetHandleByPciBusId_v2(bus_id: *const c_char, device: *mut Handle) -> c_int;
        fn nvmlDeviceGetIndex(device: Handle, index: *mut c_uint) -> c_int;
        fn nvmlDeviceGetP2PStatus(first: Handle, second: Handle, capability: c_int, status: *mut c_int) -> c_int;
    }
}

const SUCCESS: c_int = 0;
const P2P_CAPS_INDEX_NVLINK: c_int = 2;
const P2P_STATUS_OK: c_int = 0;
const P2P_STATUS_UNKNOWN: c_int = 6;

/// The library, and its handle for the GPU at `bus_id`.
fn find(bus_id: &str) -> Option<(&'static Nvml, Handle)> {
    static LOADED: OnceLock<Option<Nvml>> = OnceLock::new();
    // SAFETY: the signatures are those of nvml.h, and initialising takes no arguments.
    let load =
        || unsafe { Nvml::load(&["libnvidia-ml.so.1"]).ok().filter(|nvml| (nvml.nvmlInit_v2)() == SUCCESS) };
    let (nvml, bus_id, mut device) =
        (LOADED.get_or_init(load).as_ref()?, CString::new(bus_id).ok()?, null_mut());
    // SAFETY: the pointers are to a C string and a local.
    let outcome = unsafe { (nvml.nvmlDeviceGetHandleByPciBusId_v2)(bus_id.as_ptr(), &mut device) };
    (outcome == SUCCESS).then_some((nvml, device))
}

/// The number that `nvidia-smi` gives the GPU at `bus_id`, if NVML can say.
pub fn nvml_index(bus_id: &str) -> Option<usize> {
    let ((nvml, device), mut index) = (find(bus_id)?, 0);
    // SAFETY: the handle is NVML's, and the pointer is to a local.
    let outcome = unsafe { (nvml.nvmlDeviceGetIndex)(device, &mut index) };
    (outcome == SUCCESS).then_some(index as usize)
}

/// Whether NVLink joins two GPUs, directly or through NVSwitch, if NVML can say.
pub(crate) fn have_nvlink(first_bus_id: &str, second_bus_id: &str) -> Option<bool> {
    let ((nvml, first), (_, second)) = (find(first_bus_id)?, find(second_bus_id)?);
    let mut status = P2P_STATUS_UNKNOWN;
    // SAFETY: the handles are NVML's, and the pointer is to a local.
    let outcome = unsafe { (nvml.nvmlDeviceGetP2PStatus)(first, second, P2P_CAPS_INDEX_NVLINK, &mut status) };
    (outcome == SUCCESS && status != P2P_STATUS_UNKNOWN).then_some(status == P2P_STATUS_OK)
}
