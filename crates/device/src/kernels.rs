//! The kernels' source, and their one loading on each GPU.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use allfold_base::{DataType, ReduceOp, Result};
use allfold_gpu::{Context, Kernel, Module, Source};

use crate::call::Signature;
use crate::layout;
use crate::plan::Protocol;

/// Threads in a block, unless the GPU allows fewer.
pub(crate) const THREADS: usize = 512;

/// Every kernel. They are loaded together at start-up, because loading can wait for running kernels.
pub(crate) struct Kernels {
    any_call: Kernel,
    lines: Kernel,
    slots: Kernel,
    direct: Kernel,
    pub staged: Kernel,
    pub transfer: Kernel,
    pub scale: Kernel,
    pub threads: u32,
    context: Context,
    _module: Module,
}

impl Kernels {
    /// Communicators on one GPU share them, so a later one starts while an earlier one's kernels wait.
    pub(crate) fn get(context: Context, max_threads: usize) -> Result<Arc<Self>> {
        static LOADED: Mutex<Vec<Weak<Kernels>>> = Mutex::new(Vec::new());
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        loaded.retain(|kernels| kernels.strong_count() > 0);
        if let Some(kernels) =
            loaded.iter().filter_map(Weak::upgrade).find(|kernels| kernels.context == context)
        {
            return Ok(kernels);
        }
        let threads = THREADS.min(max_threads);
        let module = Module::new(context, &source(threads))?;
        let kernels = Arc::new(Self {
            any_call: module.kernel(c"any_call")?,
            lines: module.kernel(c"lines")?,
            slots: module.kernel(c"slots")?,
            direct: module.kernel(c"direct")?,
            staged: module.kernel(c"staged")?,
            transfer: module.kernel(c"transfer")?,
            scale: module.kernel(c"scale")?,
            threads: threads as u32,
            context,
            _module: module,
        });
        loaded.push(Arc::downgrade(&kernels));
        Ok(kernels)
    }

    /// The leanest kernel that can run a call among `size` ranks.
    pub(crate) fn collective(&self, signature: &Signature, size: usize, protocol: Protocol) -> Kernel {
        match protocol {
            _ if !is_common(signature, size) => self.any_call,
            Protocol::Lines => self.lines,
            Protocol::Slots => self.slots,
            Protocol::Direct => self.direct,
            Protocol::Ring => self.any_call,
        }
    }
}

/// Whether a call only copies, or is a reduction that `sum_vectors` in `kernels/fold.cu` can do.
fn is_common(signature: &Signature, size: usize) -> bool {
    let sums = signature.op == ReduceOp::Sum || signature.op == ReduceOp::Average && size.is_power_of_two();
    let floats = matches!(signature.data_type, DataType::F32 | DataType::BF16 | DataType::F16);
    !signature.kind.folds() || sums && floats && size <= 8
}

fn source(threads: usize) -> Source {
    macro_rules! file {
        ($name:literal) => {
            ($name, include_str!(concat!("../kernels/", $name)).to_owned())
        };
    }
    Source(vec![
        ("definitions", layout::definitions(threads)),
        file!("layout.h"),
        ("assertions", layout::assertions()),
        file!("wait.cu"),
        file!("copy.cu"),
        file!("element.cu"),
        file!("fold.cu"),
        file!("collective.cu"),
        file!("staged.cu"),
        file!("transfer.cu"),
    ])
}

#[cfg(test)]
allfold_testkit::compiles_for_each_gpu!(
    &source(THREADS),
    ["any_call", "lines", "slots", "direct", "staged", "transfer", "scale"]
);
