//! The kernels' source, which is loaded once on each GPU.

use std::sync::{Arc, Mutex, Weak};

use allfold_core::sync::lock;
use allfold_core::{DataType, ReduceOp, Result};
use allfold_gpu::{Context, Kernel, Module, Program, Source};

use crate::call::Signature;
use crate::layout;
use crate::plan::Protocol;

/// Threads in a block, unless the GPU allows fewer.
pub(crate) const THREADS: usize = 512;

/// Every kernel. They are loaded together at start-up, because loading can wait for running kernels.
/// Each begins with `await_previous_kernel`: see [`Module::dependent_kernel`].
pub(crate) struct Kernels {
    any_call: Kernel,
    ll: Kernel,
    simple: Kernel,
    direct: Kernel,
    pub staged: Kernel,
    pub worker: Kernel,
    pub transfer: Kernel,
    pub transfer_gdr: Kernel,
    pub store_list: Kernel,
    pub transfer_list: Kernel,
    pub signals: Kernel,
    pub proxy_put: Kernel,
    pub proxy_wait: Kernel,
    pub ll_group: Kernel,
    pub scale: Kernel,
    pub threads: u32,
    context: Context,
    _modules: [Module; 2],
}

impl Kernels {
    /// Communicators on one GPU share them, so a later one starts while an earlier one's kernels wait.
    pub(crate) fn get(context: Context, max_threads: usize) -> Result<Arc<Self>> {
        static LOADED: Mutex<Vec<Weak<Kernels>>> = Mutex::new(Vec::new());
        let mut loaded = lock(&LOADED);
        loaded.retain(|kernels| kernels.strong_count() > 0);
        if let Some(kernels) =
            loaded.iter().filter_map(Weak::upgrade).find(|kernels| kernels.context == context)
        {
            return Ok(kernels);
        }
        let threads = THREADS.min(max_threads);
        let [rare, common] = Module::pair(context, sources(threads).each_ref().map(Program::from))?;
        let kernels = Arc::new(Self {
            any_call: rare.dependent_kernel(c"any_call")?,
            ll: common.dependent_kernel(c"ll")?,
            simple: common.dependent_kernel(c"simple")?,
            direct: common.dependent_kernel(c"direct")?,
            staged: common.dependent_kernel(c"staged")?,
            worker: common.dependent_kernel(c"worker")?,
            transfer: common.dependent_kernel(c"transfer")?,
            transfer_gdr: rare.dependent_kernel(c"transfer")?,
            store_list: rare.dependent_kernel(c"store_list")?,
            transfer_list: rare.dependent_kernel(c"transfer_list")?,
            signals: rare.dependent_kernel(c"signals")?,
            proxy_put: rare.dependent_kernel(c"proxy_put")?,
            proxy_wait: rare.dependent_kernel(c"proxy_wait")?,
            ll_group: rare.dependent_kernel(c"ll_group")?,
            scale: common.dependent_kernel(c"scale")?,
            threads: threads as u32,
            context,
            _modules: [rare, common],
        });
        loaded.push(Arc::downgrade(&kernels));
        Ok(kernels)
    }

    /// The most specialised kernel that can run a call among `size` ranks.
    pub(crate) fn collective(&self, signature: &Signature, size: usize, protocol: Protocol) -> Kernel {
        match protocol {
            _ if !is_common(signature, size) => self.any_call,
            Protocol::LL => self.ll,
            Protocol::Simple => self.simple,
            Protocol::Direct => self.direct,
            Protocol::Ring => self.any_call,
        }
    }
}

/// Whether a call only copies, or is a reduction that `sum_vectors` in `kernels/reduce.cu` can do.
pub(crate) fn is_common(signature: &Signature, size: usize) -> bool {
    let sums = signature.op == ReduceOp::Sum || signature.op == ReduceOp::Average && size.is_power_of_two();
    let floats = matches!(signature.data_type, DataType::F32 | DataType::BF16 | DataType::F16);
    !signature.kind.reduces() || sums && floats && size <= 8
}

/// Two sources that take equally long to compile: the kernels for rare calls, and the others.
fn sources(threads: usize) -> [Source; 2] {
    macro_rules! files {
        ($($name:literal)*) => {
            vec![$(($name, include_str!(concat!("../kernels/", $name)).to_owned())),*]
        };
    }
    let source = |has_gdr: bool, kernels: &[(&str, &str)], more| {
        let definitions = format!("{}constexpr bool HAS_GDR = {has_gdr};\n", layout::definitions(threads));
        let mut all = vec![("definitions", definitions)];
        all.extend(files!("layout.h" "wait.cu" "copy.cu" "element.cu" "reduce.cu" "transfer.cu"));
        all.extend(files!("call.cu" "ll.cu" "simple.cu" "ring.cu" "direct.cu" "collective.cu"));
        let kernel = |(name, protocol): &(&str, &str)| {
            let head = format!("extern \"C\" __global__ void BOUNDS(THREADS, OCCUPANCY) {name}");
            format!(
                "{head}(PARAMETER Collective c) {{ await_previous_kernel(); run_call<{protocol}>(c); }}\n"
            )
        };
        all.extend([("assertions", layout::assertions()), ("kernels", kernels.iter().map(kernel).collect())]);
        Source([all, more].concat())
    };
    let specialised = [("ll", "PROTOCOL_LL"), ("simple", "PROTOCOL_SIMPLE"), ("direct", "PROTOCOL_DIRECT")];
    [
        source(
            true,
            &[("any_call", "ANY_CALL")],
            files!("transfer_list.cu" "signal.cu" "proxy_put.cu" "ll_group.cu"),
        ),
        source(false, &specialised, files!("staged.cu" "worker.cu" "scale.cu")),
    ]
}

#[cfg(test)]
mod rare {
    allfold_testkit::compiles_for_each_gpu!(
        &super::sources(super::THREADS)[0],
        [
            "any_call",
            "transfer",
            "store_list",
            "transfer_list",
            "signals",
            "proxy_put",
            "proxy_wait",
            "ll_group"
        ]
    );
}

#[cfg(test)]
mod common {
    allfold_testkit::compiles_for_each_gpu!(
        &super::sources(super::THREADS)[1],
        ["ll", "simple", "direct", "staged", "worker", "transfer", "scale"]
    );
}
