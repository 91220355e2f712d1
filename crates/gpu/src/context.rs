//! A GPU as a thread addresses it, and what it offers.

use std::ffi::{CStr, c_int};
use std::fmt;
use std::ptr::null_mut;

use allfold_core::{Result, ensure};

use crate::api::{self, Api, Handle, call};
use crate::{Target, Vendor};

/// A CUDA context or a HIP device. Every method makes it current, and leaves the thread as it was.
#[derive(Clone, Copy)]
pub struct Context {
    pub(crate) api: &'static Api,
    /// CUDA's context, or HIP's device number.
    handle: usize,
    index: c_int,
}

/// What a GPU is and offers.
#[derive(Clone, Debug)]
pub struct Properties {
    /// The product's name.
    pub name: String,
    /// The same in every process that sees this GPU.
    pub uuid: [u8; 16],
    /// What to compile for.
    pub target: Target,
    /// Multiprocessors, or compute units.
    pub processors: usize,
    /// The most threads in a block.
    pub max_threads: usize,
    /// Whether kernels of different processes are time-sliced, as they are on NVIDIA GPUs without MPS.
    pub time_sliced: bool,
    /// Whether a running kernel sees what a network adapter has written to device memory, as soon as it sees
    /// the host's flag that the write is complete.
    pub orders_remote_writes: bool,
}

impl Properties {
    /// Whether "8-bit float" means an FNUZ format to RCCL on this GPU, rather than one of OCP's.
    pub fn has_fnuz_fp8(&self) -> bool {
        is_fnuz(&self.target.architecture)
    }
}

/// gfx942 has FNUZ instructions, and RCCL emulates them on AMD's GPUs that have neither kind.
fn is_fnuz(architecture: &str) -> bool {
    architecture.starts_with("gfx") && !["gfx95", "gfx12"].iter().any(|ocp| architecture.starts_with(ocp))
}

/// Calls a function of the table with a context current. Needs an `unsafe` block.
macro_rules! call_in {
    ($context:expr, $($call:tt)*) => {
        $context.enter().and_then(|_current| $crate::api::call!($context.api, $($call)*))
    };
}
pub(crate) use call_in;

/// The same for a function that may wait or allocate. While a graph is being captured, on this thread
/// or in global mode on any, the runtimes refuse such calls and spoil the capture, unless the calling
/// thread is in relaxed mode. Nothing that we wait for or allocate is part of the program's capture.
macro_rules! call_relaxed {
    ($context:expr, $($call:tt)*) => {
        $context.enter().and_then(|_current| {
            let _mode = $crate::context::RelaxedCapture::enter($context.api)?;
            $crate::api::call!($context.api, $($call)*)
        })
    };
}
pub(crate) use call_relaxed;

/// Keeps the calling thread in relaxed capture mode.
pub(crate) struct RelaxedCapture {
    api: &'static Api,
    previous: c_int,
}

impl RelaxedCapture {
    pub(crate) fn enter(api: &'static Api) -> Result<Self> {
        let mut mode = api.constant(api::CAPTURE_RELAXED);
        // SAFETY: the pointer is to a local.
        unsafe { call!(api, exchange_capture_mode(&mut mode)) }?;
        Ok(Self { api, previous: mode })
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        // SAFETY: the pointer is to a field that holds a mode which the runtime gave.
        let _ = unsafe { call!(self.api, exchange_capture_mode(&mut self.previous)) };
    }
}

impl Context {
    /// How many GPUs `vendor`'s runtime sees.
    pub fn count(vendor: Vendor) -> Result<usize> {
        let (api, mut count) = (Api::get(vendor)?, 0);
        // SAFETY: the pointer is to a local.
        unsafe { call!(api, device_count(&mut count)) }?;
        Ok(count as usize)
    }

    /// The primary context of GPU `index`, which the CUDA runtime uses too.
    pub fn primary(vendor: Vendor, index: usize) -> Result<Self> {
        let (api, count) = (Api::get(vendor)?, Self::count(vendor)?);
        ensure!(index < count, InvalidArgument, "there is no GPU {index}: {vendor} sees {count}");
        let mut handle = index as Handle;
        if vendor == Vendor::Cuda {
            // SAFETY: the pointer is to a local.
            unsafe { call!(api, cuda_primary(&mut handle, index as c_int)) }?;
        }
        Ok(Self { api, handle: handle as usize, index: index as c_int })
    }

    /// The calling thread's GPU: the first, if it has chosen none.
    pub fn current(vendor: Vendor) -> Result<Self> {
        let (api, mut index) = (Api::get(vendor)?, 0);
        let handle = current_handle(api)?;
        if vendor == Vendor::Cuda && handle == 0 {
            return Self::primary(vendor, 0);
        }
        // SAFETY: the pointer is to a local.
        unsafe { call!(api, current_device(&mut index)) }?;
        Ok(Self { api, handle, index })
    }

    /// Whose runtime this is.
    pub fn vendor(self) -> Vendor {
        self.api.vendor
    }

    /// The GPU's number in this process.
    pub fn index(self) -> usize {
        self.index as usize
    }

    /// Asks the runtime what this GPU is.
    pub fn properties(self) -> Result<Properties> {
        let (api, vendor) = (self.api, self.api.vendor);
        let attribute = |which| self.attribute(which);
        let (mut name, mut uuid, mut version) = ([0; 256], [0; 16], 0);
        // SAFETY: the pointers are to locals of the sizes that the calls expect.
        unsafe {
            call!(api, device_name(name.as_mut_ptr(), 255, self.index))?;
            call!(api, device_uuid(&mut uuid, self.index))?;
            call!(api, version(&mut version))?;
        }
        let architecture = match vendor {
            Vendor::Cuda => format!("sm_{}{}", attribute(api::CUDA_MAJOR)?, attribute(api::CUDA_MINOR)?),
            Vendor::Hip => {
                let mut all = vec![0u64; api.constant(api::HIP_PROPERTIES_SIZE) as usize / 8];
                // SAFETY: `all` has the struct's size and alignment.
                unsafe { call!(api, hip_properties(all.as_mut_ptr().cast(), self.index)) }?;
                text(&bytemuck::cast_slice(&all)[api.constant(api::HIP_ARCHITECTURE_OFFSET) as usize..])
            }
        };
        Ok(Properties {
            name: text(&name),
            uuid,
            target: Target { vendor, architecture, runtime: version as u32 / vendor.pick(1000, 10_000_000) },
            processors: attribute(api::PROCESSORS)?,
            max_threads: attribute(api::MAX_THREADS)?,
            // Drivers before CUDA 12.3 cannot say. Assuming time slicing is correct either way, only slower.
            time_sliced: vendor == Vendor::Cuda && attribute(api::CUDA_MPS) != Ok(1),
            // On NVIDIA's Arm machines, the host's flag has a faster link to the GPU than the data.
            orders_remote_writes: cfg!(target_arch = "x86_64")
                && vendor == Vendor::Cuda
                && attribute(api::CUDA_WRITE_ORDER)
                    .is_ok_and(|order| order != api.constant(api::CUDA_UNORDERED) as usize),
        })
    }

    pub(crate) fn attribute(self, which: [c_int; 2]) -> Result<usize> {
        let mut value = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.api, attribute(&mut value, self.api.constant(which), self.index)) }?;
        Ok(value as usize)
    }

    /// Free and total bytes of the GPU's memory.
    pub fn memory(self) -> Result<(usize, usize)> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { call_in!(self, memory_info(&mut free, &mut total)) }?;
        Ok((free, total))
    }

    /// Whether CUDA loads a kernel at its first launch. That waits for the running kernels, and
    /// meanwhile no thread can launch another.
    pub fn loads_lazily(self) -> bool {
        let mut mode = 0;
        if let Some(ask) = self.api.functions.cuda_loading_mode.address {
            // SAFETY: the pointer is to a local.
            unsafe { ask(&mut mode) };
        }
        self.vendor() == Vendor::Cuda && mode == self.api.constant(api::CUDA_LAZY)
    }

    /// Whether graphs can record and wait for events that are also used outside them. HIP has the
    /// flags for that from ROCm 6.4.2, but a captured wait with them corrupts its memory.
    pub fn has_external_events(self) -> bool {
        self.vendor() == Vendor::Cuda
    }

    /// The GPU's PCI address, as Linux spells it: `0000:3b:00.0`.
    pub fn bus_id(self) -> Result<String> {
        Self::bus_id_of(self.vendor(), self.index())
    }

    /// The PCI address of GPU `index`. This opens no context, which would take some of the GPU's memory.
    pub(crate) fn bus_id_of(vendor: Vendor, index: usize) -> Result<String> {
        let (api, mut id) = (Api::get(vendor)?, [0; 32]);
        // SAFETY: the buffer is longer than the length given.
        unsafe { call!(api, device_bus_id(id.as_mut_ptr(), 31, index as c_int)) }?;
        Ok(text(&id).to_ascii_lowercase())
    }

    /// Blocks until all work on the GPU that this process has enqueued has run.
    pub fn synchronize(self) -> Result<()> {
        // SAFETY: no pointers are involved.
        unsafe { call_in!(self, synchronize()) }
    }

    /// Lets kernels here use the memory of `peer`, a context of this process.
    pub fn enable_peer(self, peer: Self) -> Result<()> {
        if self == peer {
            return Ok(());
        }
        let (_current, functions) = (self.enter()?, &self.api.functions);
        // SAFETY: `peer` is a live context of the same runtime.
        let status = unsafe {
            let cuda = functions.cuda_enable_peer.address.map(|enable| enable(peer.handle as Handle, 0));
            cuda.or_else(|| functions.hip_enable_peer.address.map(|enable| enable(peer.index, 0)))
        };
        let status = status.expect("each vendor has one of the two");
        let outcome = self.api.check("enabling peer access", status);
        if status == self.api.constant(api::PEER_ENABLED) { Ok(()) } else { outcome }
    }

    /// Runs `action` with this context current, for another library that calls the driver.
    pub fn while_current<T>(self, action: impl FnOnce() -> Result<T>) -> Result<T> {
        let _current = self.enter()?;
        action()
    }

    /// Makes this context current until the guard is dropped.
    #[inline]
    pub(crate) fn enter(self) -> Result<Current> {
        let previous = current_handle(self.api)?;
        let restore = (previous != self.handle).then_some(previous);
        if restore.is_some() {
            set_current(self.api, self.handle)?;
        }
        Ok(Current { api: self.api, restore })
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} device {}", self.api.vendor, self.index)
    }
}

impl PartialEq for Context {
    fn eq(&self, other: &Self) -> bool {
        (self.api.vendor, self.handle) == (other.api.vendor, other.handle)
    }
}

pub(crate) struct Current {
    api: &'static Api,
    restore: Option<usize>,
}

impl Drop for Current {
    fn drop(&mut self) {
        if let Some(previous) = self.restore {
            let _ = set_current(self.api, previous);
        }
    }
}

#[inline]
fn current_handle(api: &Api) -> Result<usize> {
    let (mut context, mut device) = (null_mut(), 0);
    // SAFETY: the pointers are to locals.
    unsafe {
        match api.vendor {
            Vendor::Cuda => call!(api, cuda_current(&mut context)).map(|()| context as usize),
            Vendor::Hip => call!(api, current_device(&mut device)).map(|()| device as usize),
        }
    }
}

fn set_current(api: &Api, handle: usize) -> Result<()> {
    // SAFETY: the handle came from this runtime.
    unsafe {
        match api.vendor {
            Vendor::Cuda => call!(api, cuda_set_current(handle as Handle)),
            Vendor::Hip => call!(api, hip_set_device(handle as c_int)),
        }
    }
}

fn text(bytes: &[u8]) -> String {
    CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into_owned()
}

#[test]
fn fp8_is_fnuz_on_amd_gpus_before_mi350() {
    assert!(["gfx90a:sramecc+:xnack-", "gfx942", "gfx1100"].into_iter().all(is_fnuz));
    assert!(!["gfx950:sramecc+:xnack-", "gfx1201", "sm_90"].into_iter().any(is_fnuz));
}
