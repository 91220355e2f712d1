//! What GPU tests share: the vendors' toolchains, and a simulated GPU for machines without one.

use std::ffi::OsString;
use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::jobs::this_test;
use crate::{skip, skip_without_gpu, stdout_of, tools, workspace};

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
    /// This machine's GPUs.
    Real,
}

impl Hardware {
    /// The variables that make a process use it. Records a skip if it is missing.
    pub fn variables(self) -> Option<Vec<(&'static str, OsString)>> {
        if self == Self::Simulated {
            let folder = simulator()?.into_os_string();
            // UCX's cache would take the simulator's device memory for the host's, since the CPU can read it.
            let ask_the_driver = ("UCX_MEMTYPE_CACHE", "n".into());
            return Some(vec![
                ("LD_LIBRARY_PATH", folder.clone()),
                ("XDG_CACHE_HOME", folder),
                ask_the_driver,
            ]);
        }
        let found = ["/dev/nvidiactl", "/dev/kfd"].iter().any(|device| Path::new(device).exists());
        if !found {
            skip_without_gpu("this machine has no GPU");
        }
        found.then(Vec::new)
    }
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
    crate::have(&["c++"]).then(|| {
        stdout_of(Command::new("c++").args(["-shared", "-fPIC", "-o"]).args([&library, &source]));
        library
    })
}

/// Builds the simulator once, and returns the folder in which it poses as NVIDIA's libraries.
fn simulator() -> Option<PathBuf> {
    const SOURCES: [(&str, &str); 8] = [
        ("blas.cc", include_str!("../simulator/blas.cc")),
        ("driver.cc", include_str!("../simulator/driver.cc")),
        ("compiler.cc", include_str!("../simulator/compiler.cc")),
        ("for_ucx.h", include_str!("../simulator/for_ucx.h")),
        ("nvml.cc", include_str!("../simulator/nvml.cc")),
        ("threads.h", include_str!("../simulator/threads.h")),
        ("virtual_memory.h", include_str!("../simulator/virtual_memory.h")),
        ("waves.h", include_str!("../simulator/waves.h")),
    ];
    if !crate::have(&["c++"]) {
        return None;
    }
    let version = BuildHasherDefault::<DefaultHasher>::new().hash_one(SOURCES);
    let folder = workspace().join(format!("target/tmp/gpu-simulator-{version:016x}"));
    fs::create_dir_all(&folder).expect("the build folder is writable");
    let lock = File::create(folder.join("lock")).expect("the build folder is writable");
    lock.lock().expect("files can be locked");
    if !folder.join("libnvrtc.so.13").exists() {
        SOURCES.iter().for_each(|(name, text)| fs::write(folder.join(name), text).expect("there is room"));
        for (source, library) in [
            ("driver.cc", "libcuda.so.1"),
            ("blas.cc", "libcublas.so.13"),
            ("nvml.cc", "libnvidia-ml.so.1"),
            ("compiler.cc", "libnvrtc.so.13"),
        ] {
            let flags =
                ["-xc++", "-std=c++17", "-O1", "-shared", "-fPIC", "-pthread", source, "-ldl", "-o", library];
            stdout_of(Command::new("c++").args(flags).current_dir(&folder));
        }
    }
    Some(folder)
}

/// Defines tests that the vendors' real compilers turn `$source` into code that has each of `$names`.
#[macro_export]
macro_rules! compiles_for_each_gpu {
    ($source:expr, $names:expr) => {
        $crate::compiles_for_each_gpu!($source, $names, {
            compile_for_sm_90: Cuda "sm_90" "cuda" "CUDA_HOME" 13;
            compile_for_gfx90a: Hip "gfx90a" "hip" "ROCM_PATH" 6;
            compile_for_gfx942: Hip "gfx942" "hip" "ROCM_PATH" 6;
        });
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
            assert!(code.starts_with(b"\x7fELF"));
            for name in $names {
                assert!(code.windows(name.len()).any(|found| found == name.as_bytes()), "{name}");
            }
        }
    )*};
}
