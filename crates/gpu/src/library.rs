//! Finds the vendors' libraries: on the loader's path, in toolkits, and in pip's NVIDIA wheels.

use std::env;
use std::path::{Path, PathBuf};

use allfold_base::{Result, error};
use libloading::Library;

use crate::Vendor;

/// The CUDA driver or the HIP runtime.
pub(crate) fn runtime(vendor: Vendor) -> Result<&'static Library> {
    let found = match vendor {
        // The driver belongs to the kernel module. What a toolkit holds under this name is a stub.
        Vendor::Cuda => open(Path::new("libcuda.so.1")).ok(),
        Vendor::Hip => find(vendor, &["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"]),
    };
    let advice =
        vendor.pick("libcuda.so.1: install NVIDIA's driver", "libamdhip64.so: install ROCm or set ROCM_PATH");
    found.ok_or_else(|| error!(Unavailable, "cannot load {advice}"))
}

/// NVRTC or hipRTC, of the runtime's major version or an older one, whose code the runtime can load.
pub(crate) fn compiler(vendor: Vendor, major: u32) -> Result<&'static Library> {
    let (stem, oldest) = vendor.pick(("libnvrtc", 12), ("libhiprtc", 6));
    let names: Vec<String> = (oldest..=major).rev().map(|major| format!("{stem}.so.{major}")).collect();
    let advice = vendor.pick(
        "install the CUDA toolkit and set CUDA_HOME, or `pip install nvidia-cuda-nvrtc`",
        "install ROCm or set ROCM_PATH",
    );
    find(vendor, &names).ok_or_else(|| error!(Unavailable, "cannot load {stem}.so.{major}: {advice}"))
}

/// Loads a library for good.
pub(crate) fn open(path: &Path) -> Result<&'static Library, String> {
    // SAFETY: the vendors' libraries have no initialisers that make demands of the caller.
    unsafe { allfold_base::library::open(&[&path.to_string_lossy()]) }
}

pub(crate) fn find(vendor: Vendor, names: &[impl AsRef<Path>]) -> Option<&'static Library> {
    let in_folder = |folder: PathBuf| {
        let library = names.iter().find_map(|name| open(&folder.join(name)).ok())?;
        // The compilers load their built-ins by bare name, which finds them only if they are loaded.
        for path in entries(&folder, vendor.pick("libnvrtc-builtins.so.", "libhiprtc-builtins.so.")) {
            let _ = open(&path);
        }
        Some(library)
    };
    // The bare names come first: they find the copy that the application has loaded.
    let bare = names.iter().find_map(|name| open(name.as_ref()).ok());
    bare.or_else(|| folders(vendor).into_iter().find_map(in_folder))
}

fn folders(vendor: Vendor) -> Vec<PathBuf> {
    let variables =
        vendor.pick(["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"], ["ROCM_PATH", "HIP_PATH", "CONDA_PREFIX"]);
    let toolkits = variables.into_iter().filter_map(env::var_os).map(PathBuf::from);
    let toolkits = toolkits.chain([vendor.pick("/usr/local/cuda", "/opt/rocm").into()]);
    let mut folders: Vec<PathBuf> =
        toolkits.flat_map(|root| [root.join("lib64"), root.join("lib")]).collect();
    if vendor == Vendor::Cuda {
        let wheels = site_packages().into_iter().flat_map(|site| entries(&site.join("nvidia"), "cu"));
        folders.extend(wheels.map(|wheel| wheel.join("lib")));
    }
    // An empty or relative entry would load code from wherever the program happens to run.
    folders.retain(|folder| folder.is_absolute());
    folders
}

/// Where pip may have put wheels: beside the modules this process has loaded, or for a Python on the path.
fn site_packages() -> Vec<PathBuf> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let loaded = maps.lines().filter_map(|line| line.get(line.find('/')?..line.find("-packages/")? + 9));
    let mut sites: Vec<PathBuf> = loaded.map(PathBuf::from).collect();
    sites.dedup();
    let listed = |name| env::split_paths(&env::var_os(name).unwrap_or_default()).collect::<Vec<_>>();
    sites.extend(listed("PYTHONPATH"));
    let pythons = listed("PATH").into_iter().flat_map(|bin| entries(&bin.join("../lib"), "python3"));
    sites.extend(pythons.map(|python| python.join("site-packages")));
    sites
}

/// What `folder` holds under names that begin with `prefix`.
fn entries(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let all = std::fs::read_dir(folder).into_iter().flatten().flatten();
    all.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
        .map(|entry| entry.path())
        .collect()
}
