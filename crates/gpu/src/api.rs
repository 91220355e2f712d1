//! The one table of functions and constants that serves both the CUDA driver and the HIP runtime.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::fmt;
use std::sync::OnceLock;

use allfold_core::{Error, ErrorKind, Result, error};
use libloading::Library;

use crate::library;

/// Whose runtime drives a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Vendor {
    /// NVIDIA's.
    Cuda,
    /// AMD's.
    Hip,
}

impl Vendor {
    pub(crate) fn pick<T>(self, cuda: T, hip: T) -> T {
        if self == Self::Cuda { cuda } else { hip }
    }
}

impl fmt::Display for Vendor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.pick("CUDA", "HIP"))
    }
}

/// Any opaque pointer of the runtime's.
pub(crate) type Handle = *mut c_void;
/// Passed by value.
pub(crate) type IpcHandle = ByValue<64>;

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct ByValue<const N: usize>(pub [u8; N]);

/// An entry of a table: the symbol's name, and its address unless the vendor has no such function.
#[derive(Clone, Copy)]
pub(crate) struct Function<F> {
    pub name: &'static str,
    pub address: Option<F>,
}

impl<F: Copy> Function<F> {
    /// An empty name stands for no function.
    ///
    /// # Safety
    /// `F` must be the function's type, and `library` must never be unloaded.
    pub(crate) unsafe fn resolve(library: &Library, name: &'static str) -> Result<Self> {
        // SAFETY: `F` is the function's type, which this function requires.
        let address = unsafe { library.get::<F>(name.as_bytes()) }.ok().map(|symbol| *symbol);
        if address.is_none() && !name.is_empty() {
            return Err(error!(Unsupported, "{name} is missing: allfold needs CUDA 12 or ROCm 6, or later"));
        }
        Ok(Self { name, address })
    }
}

/// Declares a struct of [`Function`]s from lines of `field: "CUDA name" "HIP name" (arguments) -> result;`.
macro_rules! functions {
    ($table:ident { $($field:ident: $cuda:literal $hip:literal ($($argument:ty),*) -> $result:ty;)* }) => {
        pub(crate) struct $table {
            $(pub $field: $crate::api::Function<unsafe extern "C" fn($($argument),*) -> $result>,)*
        }

        #[cfg(test)]
        impl $crate::api::tests::Table for $table {
            const SHAPES: &[([&str; 2], &[usize])] = &[$(([$cuda, $hip], &[$(size_of::<$argument>()),*])),*];
        }

        impl $table {
            fn resolve(library: &'static Library, vendor: Vendor) -> Result<Self> {
                // SAFETY: the types are those of the vendors' headers, and the library is static.
                unsafe { Ok(Self { $($field: $crate::api::Function::resolve(library, vendor.pick($cuda, $hip))?,)* }) }
            }
        }
    };
}
pub(crate) use functions;

functions!(Functions {
    init: "cuInit" "hipInit" (c_uint) -> c_int;
    version: "cuDriverGetVersion" "hipRuntimeGetVersion" (*mut c_int) -> c_int;
    cuda_error_text: "cuGetErrorString" "" (c_int, *mut *const c_char) -> c_int;
    hip_error_text: "" "hipGetErrorString" (c_int) -> *const c_char;
    hip_clear_error: "" "hipGetLastError" () -> c_int;
    device_count: "cuDeviceGetCount" "hipGetDeviceCount" (*mut c_int) -> c_int;
    device_name: "cuDeviceGetName" "hipDeviceGetName" (*mut u8, c_int, c_int) -> c_int;
    device_uuid: "cuDeviceGetUuid_v2" "hipDeviceGetUuid" (*mut [u8; 16], c_int) -> c_int;
    device_bus_id: "cuDeviceGetPCIBusId" "hipDeviceGetPCIBusId" (*mut u8, c_int, c_int) -> c_int;
    attribute: "cuDeviceGetAttribute" "hipDeviceGetAttribute" (*mut c_int, c_int, c_int) -> c_int;
    hip_properties: "" "hipGetDevicePropertiesR0600" (*mut c_void, c_int) -> c_int;
    current_device: "cuCtxGetDevice" "hipGetDevice" (*mut c_int) -> c_int;
    hip_set_device: "" "hipSetDevice" (c_int) -> c_int;
    synchronize: "cuCtxSynchronize" "hipDeviceSynchronize" () -> c_int;
    cuda_primary: "cuDevicePrimaryCtxRetain" "" (*mut Handle, c_int) -> c_int;
    cuda_current: "cuCtxGetCurrent" "" (*mut Handle) -> c_int;
    cuda_set_current: "cuCtxSetCurrent" "" (Handle) -> c_int;
    cuda_enable_peer: "cuCtxEnablePeerAccess" "" (Handle, c_uint) -> c_int;
    hip_enable_peer: "" "hipDeviceEnablePeerAccess" (c_int, c_uint) -> c_int;

    memory_info: "cuMemGetInfo_v2" "hipMemGetInfo" (*mut usize, *mut usize) -> c_int;
    allocate: "cuMemAlloc_v2" "hipMalloc" (*mut u64, usize) -> c_int;
    hip_allocate_with: "" "hipExtMallocWithFlags" (*mut u64, usize, c_uint) -> c_int;
    free: "cuMemFree_v2" "hipFree" (u64) -> c_int;
    address_range: "cuMemGetAddressRange_v2" "hipMemGetAddressRange" (*mut u64, *mut usize, u64) -> c_int;
    pin: "cuMemHostRegister_v2" "hipHostRegister" (*mut u8, usize, c_uint) -> c_int;
    unpin: "cuMemHostUnregister" "hipHostUnregister" (*mut u8) -> c_int;
    pinned_address: "cuMemHostGetDevicePointer_v2" "hipHostGetDevicePointer" (*mut u64, *mut u8, c_uint) -> c_int;
    export: "cuIpcGetMemHandle" "hipIpcGetMemHandle" (*mut IpcHandle, u64) -> c_int;
    import: "cuIpcOpenMemHandle_v2" "hipIpcOpenMemHandle" (*mut u64, IpcHandle, c_uint) -> c_int;
    close_import: "cuIpcCloseMemHandle" "hipIpcCloseMemHandle" (u64) -> c_int;
    cuda_copy: "cuMemcpyAsync" "" (u64, u64, usize, Handle) -> c_int;
    hip_copy: "" "hipMemcpyAsync" (u64, u64, usize, c_int, Handle) -> c_int;
    fill: "cuMemsetD8Async" "hipMemsetD8Async" (u64, u8, usize, Handle) -> c_int;

    granularity: "cuMemGetAllocationGranularity" "" (*mut usize, *const c_void, c_int) -> c_int;
    physical_create: "cuMemCreate" "" (*mut u64, usize, *const c_void, u64) -> c_int;
    pointer_attribute: "cuPointerGetAttribute" "" (*mut c_void, c_int, u64) -> c_int;
    physical_retain: "cuMemRetainAllocationHandle" "" (*mut u64, u64) -> c_int;
    physical_release: "cuMemRelease" "" (u64) -> c_int;
    physical_export: "cuMemExportToShareableHandle" "" (*mut c_int, u64, c_int, u64) -> c_int;
    physical_import: "cuMemImportFromShareableHandle" "" (*mut u64, usize, c_int) -> c_int;
    range_reserve: "cuMemAddressReserve" "" (*mut u64, usize, usize, u64, u64) -> c_int;
    range_free: "cuMemAddressFree" "" (u64, usize) -> c_int;
    range_map: "cuMemMap" "" (u64, usize, usize, u64, u64) -> c_int;
    range_unmap: "cuMemUnmap" "" (u64, usize) -> c_int;
    range_set_access: "cuMemSetAccess" "" (u64, usize, *const c_void, usize) -> c_int;

    stream_create: "cuStreamCreateWithPriority" "hipStreamCreateWithPriority" (*mut Handle, c_uint, c_int) -> c_int;
    stream_destroy: "cuStreamDestroy_v2" "hipStreamDestroy" (Handle) -> c_int;
    stream_synchronize: "cuStreamSynchronize" "hipStreamSynchronize" (Handle) -> c_int;
    stream_wait_event: "cuStreamWaitEvent" "hipStreamWaitEvent" (Handle, Handle, c_uint) -> c_int;
    write_value: "cuStreamWriteValue32_v2" "" (Handle, u64, u32, c_uint) -> c_int;
    wait_value: "cuStreamWaitValue32_v2" "" (Handle, u64, u32, c_uint) -> c_int;
    event_create: "cuEventCreate" "hipEventCreateWithFlags" (*mut Handle, c_uint) -> c_int;
    event_destroy: "cuEventDestroy_v2" "hipEventDestroy" (Handle) -> c_int;
    event_record: "cuEventRecord" "hipEventRecord" (Handle, Handle) -> c_int;
    event_record_with: "cuEventRecordWithFlags" "" (Handle, Handle, c_uint) -> c_int;
    event_query: "cuEventQuery" "hipEventQuery" (Handle) -> c_int;
    event_synchronize: "cuEventSynchronize" "hipEventSynchronize" (Handle) -> c_int;

    capture_begin: "cuStreamBeginCapture_v2" "hipStreamBeginCapture" (Handle, c_int) -> c_int;
    capture_end: "cuStreamEndCapture" "hipStreamEndCapture" (Handle, *mut Handle) -> c_int;
    exchange_capture_mode: "cuThreadExchangeStreamCaptureMode" "hipThreadExchangeStreamCaptureMode" (*mut c_int) -> c_int;
    capture_info: "cuStreamGetCaptureInfo_v2" "hipStreamGetCaptureInfo_v2"
        (Handle, *mut c_int, *mut u64, *mut Handle, *mut Handle, *mut usize) -> c_int;
    graph_instantiate: "cuGraphInstantiateWithFlags" "hipGraphInstantiateWithFlags" (*mut Handle, Handle, u64) -> c_int;
    graph_destroy: "cuGraphDestroy" "hipGraphDestroy" (Handle) -> c_int;
    graph_launch: "cuGraphLaunch" "hipGraphLaunch" (Handle, Handle) -> c_int;
    graph_instance_destroy: "cuGraphExecDestroy" "hipGraphExecDestroy" (Handle) -> c_int;

    cuda_loading_mode: "cuModuleGetLoadingMode" "" (*mut c_int) -> c_int;
    module_load: "cuModuleLoadData" "hipModuleLoadData" (*mut Handle, *const u8) -> c_int;
    module_unload: "cuModuleUnload" "hipModuleUnload" (Handle) -> c_int;
    module_kernel: "cuModuleGetFunction" "hipModuleGetFunction" (*mut Handle, Handle, *const c_char) -> c_int;
    module_variable: "cuModuleGetGlobal_v2" "hipModuleGetGlobal" (*mut u64, *mut usize, Handle, *const c_char) -> c_int;
    launch: "cuLaunchKernel" "hipModuleLaunchKernel"
        (Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, *mut Handle, *mut Handle) -> c_int;
    cuda_launch_with_attributes: "cuLaunchKernelEx" "" (*const c_void, Handle, *mut Handle, *mut Handle) -> c_int;
});

/// Declares constants from lines of `NAME: "CUDA expression" = value, "HIP expression" = value;`.
macro_rules! constants {
    ($($name:ident: $cuda:literal = $cuda_value:literal, $hip:literal = $hip_value:literal;)*) => {
        $(pub(crate) const $name: [c_int; 2] = [$cuda_value, $hip_value];)*
        #[cfg(test)]
        const CONSTANTS: &[([&str; 2], [c_int; 2])] = &[$(([$cuda, $hip], $name)),*];
    };
}

constants! {
    OUT_OF_MEMORY: "CUDA_ERROR_OUT_OF_MEMORY" = 2, "hipErrorOutOfMemory" = 2;
    NOT_READY: "CUDA_ERROR_NOT_READY" = 600, "hipErrorNotReady" = 600;
    PEER_ENABLED: "CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED" = 704, "hipErrorPeerAccessAlreadyEnabled" = 704;
    HIP_CAPTURE_ISOLATION: "" = 0, "hipErrorStreamCaptureIsolation" = 905;
    PROCESSORS: "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT" = 16, "hipDeviceAttributeMultiprocessorCount" = 63;
    MAX_THREADS: "CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK" = 1, "hipDeviceAttributeMaxThreadsPerBlock" = 56;
    CUDA_MAJOR: "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR" = 75, "" = 0;
    CUDA_MINOR: "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR" = 76, "" = 0;
    CUDA_MPS: "CU_DEVICE_ATTRIBUTE_MPS_ENABLED" = 133, "" = 0;
    CUDA_WRITE_ORDER: "CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING" = 118, "" = 0;
    CUDA_UNORDERED: "CU_GPU_DIRECT_RDMA_WRITES_ORDERING_NONE" = 0, "" = 0;
    CUDA_LAZY: "CU_MODULE_LAZY_LOADING" = 2, "" = 0;
    CUDA_SHARES_DESCRIPTORS: "CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED" = 103, "" = 0;
    CUDA_VMM_RDMA: "CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED" = 110, "" = 0;
    CUDA_PINNED: "CU_MEM_ALLOCATION_TYPE_PINNED" = 1, "" = 0;
    CUDA_HAS_IPC_HANDLE: "CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE" = 10, "" = 0;
    CUDA_DESCRIPTOR: "CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR" = 1, "" = 0;
    CUDA_ON_DEVICE: "CU_MEM_LOCATION_TYPE_DEVICE" = 1, "" = 0;
    CUDA_READ_WRITE: "CU_MEM_ACCESS_FLAGS_PROT_READWRITE" = 3, "" = 0;
    CUDA_RECOMMENDED: "CU_MEM_ALLOC_GRANULARITY_RECOMMENDED" = 1, "" = 0;
    CUDA_ALLOCATION_SIZE: "sizeof(CUmemAllocationProp)" = 32, "" = 0;
    CUDA_RDMA_OFFSET: "offsetof(CUmemAllocationProp, allocFlags.gpuDirectRDMACapable)" = 25, "" = 0;
    CUDA_ACCESS_SIZE: "sizeof(CUmemAccessDesc)" = 12, "" = 0;
    CUDA_DEPENDENT_LAUNCH: "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION" = 6, "" = 0;
    CUDA_ATTRIBUTE_SIZE: "sizeof(CUlaunchAttribute)" = 72, "" = 0;
    CUDA_ATTRIBUTE_VALUE_OFFSET: "offsetof(CUlaunchAttribute, value.programmaticStreamSerializationAllowed)" = 8, "" = 0;
    CUDA_CONFIG_SIZE: "sizeof(CUlaunchConfig)" = 56, "" = 0;
    CUDA_CONFIG_STREAM_OFFSET: "offsetof(CUlaunchConfig, hStream)" = 32, "" = 0;
    CUDA_CONFIG_COUNT_OFFSET: "offsetof(CUlaunchConfig, numAttrs)" = 48, "" = 0;
    HIP_PROPERTIES_SIZE: "" = 0, "sizeof(hipDeviceProp_tR0600)" = 1472;
    HIP_ARCHITECTURE_OFFSET: "" = 0, "offsetof(hipDeviceProp_tR0600, gcnArchName)" = 1160;
    HIP_FINE_GRAINED: "" = 0, "hipDeviceMallocFinegrained" = 1;
    HIP_UNCACHED: "" = 0, "hipDeviceMallocUncached" = 3;
    HIP_COPY_DEFAULT: "" = 0, "hipMemcpyDefault" = 4;
    PIN_EVERYWHERE: "CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP" = 3,
        "hipHostRegisterPortable | hipHostRegisterMapped" = 3;
    IMPORT_ENABLES_PEER: "CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS" = 1, "hipIpcMemLazyEnablePeerAccess" = 1;
    NON_BLOCKING: "CU_STREAM_NON_BLOCKING" = 1, "hipStreamNonBlocking" = 1;
    WAIT_EQUAL: "CU_STREAM_WAIT_VALUE_EQ" = 1, "" = 0;
    NO_TIMING: "CU_EVENT_DISABLE_TIMING" = 2, "hipEventDisableTiming" = 2;
    RECORD_EXTERNAL: "CU_EVENT_RECORD_EXTERNAL" = 1, "" = 0;
    WAIT_EXTERNAL: "CU_EVENT_WAIT_EXTERNAL" = 1, "" = 0;
    CAPTURE_THREAD_LOCAL: "CU_STREAM_CAPTURE_MODE_THREAD_LOCAL" = 1, "hipStreamCaptureModeThreadLocal" = 1;
    CAPTURE_RELAXED: "CU_STREAM_CAPTURE_MODE_RELAXED" = 2, "hipStreamCaptureModeRelaxed" = 2;
    NOT_CAPTURING: "CU_STREAM_CAPTURE_STATUS_NONE" = 0, "hipStreamCaptureStatusNone" = 0;
}

/// CUDA's value of a constant.
pub(crate) const fn cuda(constant: [c_int; 2]) -> c_int {
    constant[Vendor::Cuda as usize]
}

/// Calls a function of the table and turns its status into a `Result`. Needs an `unsafe` block.
macro_rules! call {
    ($api:expr, $field:ident($($argument:expr),* $(,)?)) => {{
        let function = $api.functions.$field;
        $api.check(function.name, function.address.expect("this vendor has the function")($($argument),*))
    }};
}
pub(crate) use call;

/// A vendor's runtime, loaded and initialised.
pub(crate) struct Api {
    pub vendor: Vendor,
    pub functions: Functions,
}

impl Api {
    /// Fails with `Unavailable` where the runtime or a GPU for it is missing.
    pub(crate) fn get(vendor: Vendor) -> Result<&'static Self> {
        static LOADED: [OnceLock<Result<Api>>; 2] = [const { OnceLock::new() }; 2];
        let start = || {
            let api = Self { vendor, functions: Functions::resolve(library::runtime(vendor)?, vendor)? };
            // SAFETY: no pointers are involved.
            let started = unsafe { call!(api, init(0)) };
            started
                .map(|()| api)
                .map_err(|cause| error!(Unavailable, "{vendor} finds no usable GPU: {cause}"))
        };
        LOADED[vendor as usize].get_or_init(start).as_ref().map_err(Error::clone)
    }

    pub(crate) fn constant(&self, values: [c_int; 2]) -> c_int {
        values[self.vendor as usize]
    }

    pub(crate) fn flag(&self, values: [c_int; 2]) -> c_uint {
        self.constant(values) as c_uint
    }

    #[inline]
    pub(crate) fn check(&self, function: &str, status: c_int) -> Result<()> {
        if status == 0 { Ok(()) } else { Err(self.failure(function, status)) }
    }

    #[cold]
    fn failure(&self, function: &str, status: c_int) -> Error {
        let mut text = std::ptr::null();
        let Functions { cuda_error_text, hip_error_text, hip_clear_error, .. } = self.functions;
        // SAFETY: each runtime gives a static string, or leaves the pointer null.
        let text = unsafe {
            if let Some(describe) = cuda_error_text.address {
                describe(status, &mut text);
            }
            if let Some(describe) = hip_error_text.address {
                text = describe(status);
            }
            // HIP would otherwise hand our error to the application's next check.
            if let Some(clear) = hip_clear_error.address {
                clear();
            }
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        let kind =
            if status == self.constant(OUT_OF_MEMORY) { ErrorKind::OutOfMemory } else { ErrorKind::Gpu };
        Error::new(kind, format!("{function} failed: {} (error {status})", text.to_string_lossy()))
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use std::fmt::Write;
    use std::process::Command;

    use allfold_testkit::gpu::toolchain;
    use allfold_testkit::stdout_of;

    use super::*;

    pub(crate) trait Table {
        /// Each function's two names, and the sizes of its arguments.
        const SHAPES: &[([&str; 2], &[usize])];
    }

    /// Has a C++ compiler compare `constants`, and the size of each argument, with the real header.
    pub(crate) fn compare_with_header<T: Table>(
        vendor: Vendor,
        preamble: &str,
        constants: &[([&str; 2], [c_int; 2])],
    ) {
        let Some(tools) = toolchain(vendor.pick("cuda", "hip")) else { return };
        let mut program = format!(
            "{preamble}\n#include <cstddef>\n\
             template <size_t...> struct Sizes {{}};\n\
             template <class R, class... A> Sizes<sizeof(A)...> sizes(R (*)(A...));\n"
        );
        for (index, (names, sizes)) in T::SHAPES.iter().enumerate() {
            let name = names[vendor as usize];
            let sizes = format!("{sizes:?}").replace('[', "<").replace(']', ">");
            if !name.is_empty() {
                writeln!(program, "Sizes{sizes} f{index} = sizes(&{name});").unwrap();
            }
        }
        for (names, values) in constants.iter().filter(|(names, _)| !names[vendor as usize].is_empty()) {
            let (name, value) = (names[vendor as usize], values[vendor as usize]);
            writeln!(program, "static_assert(({name}) == {value});").unwrap();
        }
        let file = tempfile::Builder::new().suffix(".cc").tempfile().unwrap();
        std::fs::write(&file, program).unwrap();
        let flags = ["-std=c++17", "-fsyntax-only", "-w", "-I"];
        stdout_of(Command::new("c++").args(flags).arg(tools.join("include")).arg(file.path()));
    }

    #[test]
    fn the_table_agrees_with_the_cuda_header() {
        // The macro reveals the versioned names that the library still exports.
        compare_with_header::<Functions>(
            Vendor::Cuda,
            "#define __CUDA_API_VERSION_INTERNAL\n#include <cuda.h>",
            CONSTANTS,
        );
    }

    #[test]
    fn the_table_agrees_with_the_hip_header() {
        let preamble = "#define __HIP_PLATFORM_AMD__\n#define __HIP_DISABLE_CPP_FUNCTIONS__\n\
                        #include <hip/hip_runtime_api.h>";
        compare_with_header::<Functions>(Vendor::Hip, preamble, CONSTANTS);
    }

    #[test]
    fn the_table_resolves_against_a_real_hip_runtime() {
        let Some(tools) = toolchain("hip") else { return };
        let library = library::open(&tools.join("lib/libamdhip64.so")).unwrap();
        let api = Api { vendor: Vendor::Hip, functions: Functions::resolve(library, Vendor::Hip).unwrap() };
        // SAFETY: no pointers are involved.
        let error = unsafe { call!(api, hip_set_device(-1)) }.unwrap_err().to_string();
        assert!(error.starts_with("hipSetDevice failed: ") && error.contains("device"), "{error}");
    }
}
