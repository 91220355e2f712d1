//! What GPU tests share: the vendors' toolchains, and a simulated GPU for machines without one.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::jobs::this_test;
use crate::{have, simulator, skip, skip_without_gpu, stdout_of, tools};

/// The `cuda`, `hip` or `ucx/libucx` toolchain, with its `include` and `lib` folders. Records a skip if it is missing.
pub fn toolchain(name: &str) -> Option<PathBuf> {
    let folder = Some(tools().join(name)).filter(|folder| folder.join("include").is_dir());
    if folder.is_none() {
        skip(&format!("the {name} toolchain is not installed: run `cargo xtask setup`"));
    }
    folder
}

/// Unless `variable` is `value` already, runs the current test again with it so, and returns true.
pub fn rerun_with(variable: &str, value: &Path) -> bool {
    let reruns = std::env::var_os(variable).is_none_or(|current| current != value);
    if reruns {
        assert!(stdout_of(this_test().env(variable, value)).contains("1 passed"));
    }
    reruns
}

/// What a test's ranks run on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hardware {
    /// NVIDIA's driver and compiler, imitated on the CPU. `simulator/driver.cc` lists its settings.
    Simulated,
    /// AMD's runtime and compiler, likewise. `simulator/hip_runtime.cc` lists its settings.
    SimulatedHip,
    /// This machine's GPUs.
    Real,
}

impl Hardware {
    /// The variables that make a process use it. Records a skip if it is missing.
    pub fn variables(self) -> Option<Vec<(&'static str, OsString)>> {
        if self != Self::Real {
            let folder = simulator::built(self)?.into_os_string();
            // UCX's cache would take the simulator's device memory for the host's, since the CPU can read it.
            let ask_the_driver = ("UCX_MEMTYPE_CACHE", "n".into());
            let mut variables =
                vec![("LD_LIBRARY_PATH", folder.clone()), ("XDG_CACHE_HOME", folder), ask_the_driver];
            if self == Self::SimulatedHip {
                variables.push(("CUDA_VISIBLE_DEVICES", "-1".into()));
            }
            return Some(variables);
        }
        let found = ["/dev/nvidiactl", "/dev/kfd"].iter().any(|device| Path::new(device).exists());
        if !found {
            skip_without_gpu("this machine has no GPU");
        }
        found.then(Vec::new)
    }
}

/// Whether [`Hardware::Real`] has an AMD GPU. Records a skip if not.
pub fn has_amd_gpu() -> bool {
    let found = Path::new("/dev/kfd").exists();
    if !found {
        skip_without_gpu("this machine has no AMD GPU");
    }
    found
}

/// `variables`, and those that make a process load a UCX with CUDA support. Records a skip if there is none.
pub fn with_ucx_for_cuda(
    mut variables: Vec<(&'static str, OsString)>,
) -> Option<Vec<(&'static str, OsString)>> {
    const PATH: &str = "LD_LIBRARY_PATH";
    let tools =
        std::env::var_os("ALLFOLD_TEST_UCX").map(PathBuf::from).or_else(|| toolchain("ucx/libucx"))?;
    let given = variables.iter().find(|(name, _)| *name == PATH).map(|(_, folders)| folders.clone());
    let others = given.or_else(|| std::env::var_os(PATH));
    let folders = [tools.join("lib")].into_iter().chain(others.iter().flat_map(std::env::split_paths));
    variables.push((PATH, std::env::join_paths(folders).expect("no folder has a colon")));
    Some(variables)
}

/// Builds in `folder` a library to preload, with which UCX never unmaps a peer's device memory. That
/// would wait for running kernels, as no network adapter does. Our own calls go straight to the driver.
pub fn lasting_mappings(folder: &Path) -> Option<PathBuf> {
    let (source, library) = (folder.join("lasting.cc"), folder.join("lasting.so"));
    fs::write(&source, "extern \"C\" int cuIpcCloseMemHandle(void*) { return 0; }").expect("there is room");
    have(&["c++"]).then(|| {
        stdout_of(Command::new("c++").args(["-shared", "-fPIC", "-o"]).args([&library, &source]));
        library
    })
}

/// Compiles `text` as hipRTC would with `options`, but with Debian's clang, which knows newer GPUs than any
/// packaged hipRTC. Records a skip if it is missing.
pub fn compile_as_hiprtc(text: &str, headers: &[(&str, &str)], options: &[String]) -> Option<Vec<u8>> {
    const PRELUDE: &str = "#include <hip/hip_runtime.h>\n#define __HIPCC_RTC__\n";
    let hip = toolchain("hip").filter(|_| have(&["clang++-22"]))?;
    let (folder, source) = (tempfile::tempdir().expect("there is room"), [PRELUDE, text].concat());
    for (name, text) in headers.iter().copied().chain([("kernels.hip", &*source)]) {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().expect("it is in the folder")).expect("there is room");
        fs::write(path, text).expect("there is room");
    }
    let mut clang = Command::new("clang++-22");
    clang.args(["--cuda-device-only", "--no-gpu-bundle-output", "--hip-version=7.1.0"]);
    clang.arg(format!("--rocm-path={}", hip.display()));
    clang.arg(format!("--rocm-device-lib-path={}", hip.join("lib/amdgcn/bitcode").display()));
    stdout_of(clang.args(options).args(["-I.", "kernels.hip", "-o", "kernels.co"]).current_dir(&folder));
    Some(fs::read(folder.path().join("kernels.co")).expect("clang has written it"))
}

/// Asserts that `code` is a GPU's machine code with each of `names`.
pub fn assert_has_kernels(code: &[u8], names: &[&str]) {
    assert!(code.starts_with(b"\x7fELF"));
    for name in names {
        assert!(code.windows(name.len()).any(|found| found == name.as_bytes()), "{name}");
    }
}

/// Defines tests that real compilers turn `$source` into code that has each of `$names`, for each GPU that
/// clusters have.
#[macro_export]
macro_rules! compiles_for_each_gpu {
    ($source:expr, $names:expr) => {
        $crate::compiles_for_each_gpu!($source, $names, {
            compile_for_sm_80: Cuda "sm_80" "cuda" "CUDA_HOME" 13;
            compile_for_sm_90: Cuda "sm_90" "cuda" "CUDA_HOME" 13;
            compile_for_sm_100: Cuda "sm_100" "cuda" "CUDA_HOME" 13;
            compile_for_gfx90a: Hip "gfx90a:sramecc+:xnack-" "hip" "ROCM_PATH" 6;
            compile_for_gfx942: Hip "gfx942:sramecc+:xnack-" "hip" "ROCM_PATH" 6;
        });

        #[test]
        fn compile_for_gfx950() {
            let (vendor, architecture) = (allfold_gpu::Vendor::Hip, "gfx950:sramecc+:xnack-".into());
            let options = allfold_gpu::Target { vendor, architecture, runtime: 7 }.options();
            let program = allfold_gpu::Program::from($source);
            if let Some(code) = $crate::gpu::compile_as_hiprtc(&program.text, program.headers, &options) {
                $crate::gpu::assert_has_kernels(&code, &$names);
            }
        }
    };
    ($source:expr, $names:expr, { $($test:ident: $vendor:ident $gpu:literal $tools:literal $home:literal $runtime:literal;)* }) => {$(
        #[test]
        fn $test() {
            if $crate::gpu::toolchain($tools).is_none_or(|tools| $crate::gpu::rerun_with($home, &tools)) {
                return;
            }
            let vendor = allfold_gpu::Vendor::$vendor;
            let target = allfold_gpu::Target { vendor, architecture: $gpu.into(), runtime: $runtime };
            let code = allfold_gpu::compile($source, &target).unwrap_or_else(|error| panic!("{error}"));
            $crate::gpu::assert_has_kernels(&code, &$names);
        }
    )*};
}
