//! NCCL's constants and structs.

use std::ffi::{c_int, c_uint, c_void};

use allfold_core::{DataType, ReduceOp, Result, ensure, error};
use allfold_gpu::{Context, Vendor, as_chosen_for_buffers};
use allfold_gpu_coll::AsyncConfig;

/// A `cudaStream_t` or a `hipStream_t`.
pub(crate) type Stream = *mut c_void;

/// `ncclUniqueId`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Id(pub [u8; 128]);

/// The oldest release that has every function PyTorch imports.
pub(crate) const VERSION: c_int = 22809;
const UNSET: c_int = c_int::MIN;

/// The built-in operators, by number. The numbers above them are pre-multiplied sums.
pub(crate) const OPERATORS: [ReduceOp; 5] =
    [ReduceOp::Sum, ReduceOp::Product, ReduceOp::Max, ReduceOp::Min, ReduceOp::Average];

/// The type with the number `code`. With `fnuz`, the 8-bit floats are those of AMD's MI300.
#[inline]
pub(crate) fn data_type(code: c_int, fnuz: bool) -> Result<DataType> {
    use DataType::*;
    match [I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16, F8E4M3, F8E5M2].get(code as usize) {
        Some(F8E4M3) if fnuz => Ok(F8E4M3Fnuz),
        Some(F8E5M2) if fnuz => Ok(F8E5M2Fnuz),
        Some(&found) => Ok(found),
        // The first RCCL had 16-bit integers, and `rccl.h` gives them these numbers.
        None if crate::VENDOR == Vendor::Hip && matches!(code, 14 | 15) => {
            Ok(if code == 14 { I16 } else { U16 })
        }
        None => Err(error!(InvalidArgument, "{code} is not a data type")),
    }
}

/// Whether the pointers that callers pass are to device memory.
pub(crate) fn uses_gpu() -> Result<bool> {
    Ok(as_chosen_for_buffers(|| Context::count(crate::VENDOR))?.is_some())
}

/// A rank or a count.
#[inline]
pub(crate) fn natural(name: &str, value: c_int) -> Result<usize> {
    usize::try_from(value).map_err(|_| error!(InvalidArgument, "{name} is {value}, but cannot be negative"))
}

/// Where a function puts a result.
///
/// # Safety
/// `pointer` is null, or valid for as long as the result is used.
pub(crate) unsafe fn output<'a, T>(pointer: *mut T) -> Result<&'a mut std::mem::MaybeUninit<T>> {
    // SAFETY: `pointer` is null or valid for `'a`, and `MaybeUninit` assumes nothing of its contents.
    let place = unsafe { pointer.cast::<std::mem::MaybeUninit<T>>().as_mut() };
    place.ok_or_else(|| error!(InvalidArgument, "the pointer for the result is null"))
}

/// Where a job puts its result, perhaps on another thread and after the function has returned.
pub(crate) struct LateOutput<T>(*mut T);

// SAFETY: `new` requires that any thread may write to the place.
unsafe impl<T: Send> Send for LateOutput<T> {}

impl<T> LateOutput<T> {
    /// Writes `meanwhile` to the place. Fails if `pointer` is null.
    ///
    /// # Safety
    /// `pointer` is null, or any thread may write to it for as long as the result lives.
    pub(crate) unsafe fn new(pointer: *mut T, meanwhile: T) -> Result<Self> {
        // SAFETY: `pointer` is null or writable.
        unsafe { output(pointer) }?.write(meanwhile);
        Ok(Self(pointer))
    }

    pub(crate) fn write(self, value: T) {
        // SAFETY: `new` found that the pointer is not null, and requires that it is still writable.
        unsafe { self.0.write_volatile(value) }
    }
}

/// How each of NCCL's versioned structs begins.
#[repr(C)]
pub(crate) struct Header {
    size: usize,
    magic: c_uint,
    version: c_uint,
}

impl Header {
    /// Whether NCCL's initialiser made the struct, with at least `bytes`.
    pub(crate) fn holds(&self, bytes: usize) -> bool {
        self.magic == 0xcafe_beef && self.size >= bytes
    }
}

/// The start of `ncclConfig_t`, which only grows at the end.
#[repr(C)]
pub(crate) struct RawConfig {
    header: Header,
    blocking: c_int,
    cluster_size: c_int,
    min_blocks: c_int,
    max_blocks: c_int,
}

/// `ncclSimInfo_t`.
#[repr(C)]
pub(crate) struct SimInfo {
    header: Header,
    pub microseconds: f32,
}

impl SimInfo {
    pub(crate) fn check(&self) -> Result<()> {
        let made = self.header.magic == 0x7468_5283;
        ensure!(made, InvalidArgument, "the ncclSimInfo_t was not made with NCCL_SIM_INFO_INITIALIZER");
        Ok(())
    }
}

/// The options in `raw`, or `inherited` if it is null. `NCCL_COMM_BLOCKING` overrides either.
///
/// # Safety
/// `raw` is null, or points to as many bytes as its header says.
pub(crate) unsafe fn read_config(raw: *const RawConfig, inherited: AsyncConfig) -> Result<AsyncConfig> {
    let mut config = inherited;
    // SAFETY: `raw` is null or begins with a header.
    if let Some(header) = unsafe { raw.cast::<Header>().as_ref() } {
        let made = header.holds(24);
        ensure!(made, InvalidArgument, "the ncclConfig_t was not made with NCCL_CONFIG_INITIALIZER");
        let has_blocks = header.version >= 21700 && header.size >= size_of::<RawConfig>();
        // SAFETY: the header says that the struct has `blocking`, and `max_blocks` is read only if it has
        // that too.
        let (blocking, most) =
            unsafe { ((*raw).blocking, if has_blocks { (*raw).max_blocks } else { UNSET }) };
        ensure!(
            matches!(blocking, 0 | 1 | UNSET),
            InvalidArgument,
            "blocking is {blocking}, but must be 0 or 1"
        );
        ensure!(most > 0 || most == UNSET, InvalidArgument, "maxCTAs is {most}, but must be above 0");
        config = AsyncConfig { blocking: blocking != 0, max_blocks: usize::try_from(most).ok() };
    }
    match allfold_core::env::text("NCCL_COMM_BLOCKING").unwrap_or_default().trim() {
        "" => Ok(config),
        text @ ("0" | "1") => Ok(AsyncConfig { blocking: text == "1", ..config }),
        text => Err(error!(InvalidArgument, "NCCL_COMM_BLOCKING is {text:?}, but must be 0 or 1")),
    }
}

/// `ncclCollConfig_t`.
#[repr(C)]
pub(crate) struct Hints {
    header: Header,
    tuning: [u64; 6],
    /// Since NCCL 2.32.
    completion_event: usize,
}

impl Hints {
    /// Fails if `hints` asks for more than tuning.
    ///
    /// # Safety
    /// `hints` is null, or points to as many bytes as its header says.
    pub(crate) unsafe fn check(hints: *const Self) -> Result<()> {
        // SAFETY: `hints` is null or begins with a header, and the event is read only if the header's size
        // covers it.
        unsafe {
            let Some(header) = hints.cast::<Header>().as_ref() else { return Ok(()) };
            let made = header.holds(0);
            ensure!(
                made,
                InvalidArgument,
                "the ncclCollConfig_t was not made with NCCL_COLLCONFIG_INITIALIZER"
            );
            let plain = header.size < size_of::<Self>() || (*hints).completion_event == 0;
            ensure!(plain, Unsupported, "allfold does not support launchCompletionEvent");
        }
        Ok(())
    }
}
