//! The headers that kernels include, and the library's own kernels.

use allfold_core::Result;
use allfold_gpu::{Context, Kernel, Module, Program, Target, images};

use crate::layout;

/// Threads in a block of ours, unless the GPU allows fewer.
const THREADS: usize = 256;

macro_rules! headers {
    ($($name:literal)*) => {
        &[$((concat!("rocshmem/", $name), include_str!(concat!("../include/rocshmem/", $name)))),*]
    };
}

/// `text`, which may include `<rocshmem/rocshmem.hpp>`, for compiling at run time.
pub fn program(text: String) -> Program {
    let headers = headers! {
        "rocshmem.hpp" "allfold/types.hpp" "allfold/layout.hpp" "allfold/platform.hpp" "allfold/apply.hpp"
        "allfold/access.hpp" "allfold/collectives.hpp" "allfold/families.hpp"
    };
    Program { text, headers }
}

/// Puts the library's kernels and `text` in the cache, side by side. An error is left for whoever loads them.
pub fn compile_ahead(text: &str, target: &Target) {
    let _ = images(&[library(), program(text.into())], target);
}

fn library() -> Program {
    program(format!(
        "#define THREADS {THREADS}\n{}{}",
        include_str!("../kernels/library.cu"),
        layout::assertions()
    ))
}

pub(crate) struct Kernels {
    pub operate: Kernel,
    pub deliver: Kernel,
    pub threads: u32,
    pub module: Module,
}

impl Kernels {
    pub(crate) fn load(context: Context) -> Result<Self> {
        let (module, threads) =
            (Module::new(context, library())?, THREADS.min(context.properties()?.max_threads));
        Ok(Self {
            operate: module.kernel(c"operate")?,
            deliver: module.kernel(c"deliver")?,
            threads: threads as u32,
            module,
        })
    }
}

#[cfg(test)]
allfold_testkit::compiles_for_each_gpu!(library(), ["operate", "deliver", "allfold_state"]);
