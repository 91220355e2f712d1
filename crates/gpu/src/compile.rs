//! Compiles one kernel source with NVRTC or hipRTC.

use std::ffi::{CString, c_char, c_int};
use std::ptr::null_mut;

use allfold_core::{Result, ensure, error};
use libloading::Library;

use crate::api::{Handle, functions};
use crate::{Vendor, library};

/// What hides the vendors' differences from kernels. Every source is compiled after it.
const PORTABLE: &str = include_str!("../kernels/portable.h");

/// What to compile for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    /// Whose compiler.
    pub vendor: Vendor,
    /// Such as `sm_90` or `gfx942`.
    pub architecture: String,
    /// The major version of the runtime that is to load the code.
    pub runtime: u32,
}

/// C++17 for the GPU: files, each with its name and text, that are compiled as one.
#[derive(Clone, Debug, Hash)]
pub struct Source(pub Vec<(&'static str, String)>);

/// What the compiler is given: a text, and the headers that it may include, each with its name.
#[derive(Clone, Debug, Hash)]
pub struct Program {
    /// C++17.
    pub text: String,
    /// No others can be included.
    pub headers: &'static [(&'static str, &'static str)],
}

impl From<&Source> for Program {
    fn from(source: &Source) -> Self {
        let files = source.0.iter().map(|(name, text)| format!("#line 1 \"{name}\"\n{text}\n"));
        Self { text: [PORTABLE.to_owned()].into_iter().chain(files).collect(), headers: &[] }
    }
}

functions!(Compiler {
    create: "nvrtcCreateProgram" "hiprtcCreateProgram"
        (*mut Handle, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char) -> c_int;
    compile: "nvrtcCompileProgram" "hiprtcCompileProgram" (Handle, c_int, *const *const c_char) -> c_int;
    log_size: "nvrtcGetProgramLogSize" "hiprtcGetProgramLogSize" (Handle, *mut usize) -> c_int;
    log: "nvrtcGetProgramLog" "hiprtcGetProgramLog" (Handle, *mut u8) -> c_int;
    code_size: "nvrtcGetCUBINSize" "hiprtcGetCodeSize" (Handle, *mut usize) -> c_int;
    code: "nvrtcGetCUBIN" "hiprtcGetCode" (Handle, *mut u8) -> c_int;
    destroy: "nvrtcDestroyProgram" "hiprtcDestroyProgram" (*mut Handle) -> c_int;
    architecture_count: "nvrtcGetNumSupportedArchs" "" (*mut c_int) -> c_int;
    architectures: "nvrtcGetSupportedArchs" "" (*mut c_int) -> c_int;
});

impl Compiler {
    /// An NVRTC or a hipRTC that knows the target's GPU. It is of the runtime's major version or an older
    /// one, so that the runtime can load its code.
    fn for_target(target: &Target) -> Result<Self> {
        let Target { vendor, architecture, runtime } = target;
        let (stem, oldest) = vendor.pick(("libnvrtc", 12), ("libhiprtc", 6));
        let mut names: Vec<String> =
            (oldest..=*runtime).rev().map(|major| format!("{stem}.so.{major}")).collect();
        // PyTorch's wheels drop the number.
        names.extend(vendor.pick(None, Some("libhiprtc.so".into())));
        let mut found_any = false;
        for library in library::candidates(*vendor, &names) {
            let compiler = Self::resolve(library, *vendor)?;
            if compiler.knows(architecture) {
                return Ok(compiler);
            }
            found_any = true;
        }
        ensure!(
            !found_any,
            Gpu,
            "no NVRTC that was found knows {architecture}: set CUDA_HOME to a toolkit that does, or install \
             nvidia-cuda-nvrtc-cu12 with pip for a GPU before sm_75, and nvidia-cuda-nvrtc for a new one"
        );
        let advice = vendor.pick(
            "install the CUDA toolkit and set CUDA_HOME, or `pip install nvidia-cuda-nvrtc`",
            "install ROCm or set ROCM_PATH",
        );
        Err(error!(Unavailable, "cannot load {stem}.so.{runtime}: {advice}"))
    }

    /// hipRTC cannot be asked, but comes with a runtime, which knows the same GPUs.
    fn knows(&self, architecture: &str) -> bool {
        let (Some(count_of), Some(list_of)) = (self.architecture_count.address, self.architectures.address)
        else {
            return true;
        };
        let mut count = 0;
        // SAFETY: the pointer is to a local.
        unsafe { count_of(&mut count) };
        let mut known = vec![0; count as usize];
        // SAFETY: the list has the length that the compiler gave.
        unsafe { list_of(known.as_mut_ptr()) };
        known.iter().any(|number| architecture == format!("sm_{number}"))
    }
}

impl Target {
    /// The compiler's options. They keep the host's arithmetic: no fused multiply-add, no flush to zero.
    /// Division is exact by default.
    pub fn options(&self) -> Vec<String> {
        let (architecture, rest) = self.vendor.pick(
            ("--gpu-architecture", ["-default-device", "--fmad=false", "--ftz=false"]),
            ("--offload-arch", ["-O3", "-ffp-contract=off", "-fno-gpu-flush-denormals-to-zero"]),
        );
        let first = [format!("{architecture}={}", self.architecture), "-std=c++17".into()];
        first.into_iter().chain(rest.map(String::from)).collect()
    }
}

/// Compiles `source` to machine code. It needs no GPU.
pub fn compile(source: impl Into<Program>, target: &Target) -> Result<Vec<u8>> {
    let compiler = Compiler::for_target(target)?;
    let Program { text, headers } = source.into();
    let strings = [
        c_strings([text])?,
        c_strings(target.options())?,
        c_strings(headers.iter().map(|header| header.0))?,
        c_strings(headers.iter().map(|header| header.1))?,
    ];
    let [text, options, names, contents] =
        strings.each_ref().map(|list| list.iter().map(|string| string.as_ptr()).collect::<Vec<_>>());

    macro_rules! call {
        ($field:ident $arguments:tt) => {
            compiler.$field.address.expect("both compilers have these functions") $arguments
        };
    }
    let (mut program, mut log_size, mut code_size) = (null_mut(), 0, 0);
    // SAFETY: the strings outlive the calls, and each buffer has the size that the compiler gave.
    let (status, log, code) = unsafe {
        let status = call!(create(
            &mut program,
            text[0],
            c"allfold".as_ptr(),
            names.len() as c_int,
            contents.as_ptr(),
            names.as_ptr()
        ));
        ensure!(status == 0, Gpu, "{} failed (error {status})", compiler.create.name);
        let mut status = call!(compile(program, options.len() as c_int, options.as_ptr()));
        call!(log_size(program, &mut log_size));
        let mut log = vec![0; log_size + 1];
        call!(log(program, log.as_mut_ptr()));
        call!(code_size(program, &mut code_size));
        let mut code = vec![0; code_size];
        if status == 0 {
            status = call!(code(program, code.as_mut_ptr()));
        }
        call!(destroy(&mut program));
        (status, log, code)
    };
    let log = String::from_utf8_lossy(&log);
    let log = log.trim_end_matches(['\0', '\n']);
    ensure!(status == 0, Gpu, "cannot compile kernels for {} (error {status}):\n{log}", target.architecture);
    Ok(code)
}

fn c_strings(texts: impl IntoIterator<Item = impl Into<Vec<u8>>>) -> Result<Vec<CString>> {
    let convert = |text| CString::new(text).map_err(|_| error!(InvalidArgument, "a kernel holds a NUL"));
    texts.into_iter().map(convert).collect()
}

#[test]
fn the_table_agrees_with_the_nvrtc_header() {
    crate::api::tests::compare_with_header::<Compiler>(Vendor::Cuda, "#include <nvrtc.h>", &[]);
}
