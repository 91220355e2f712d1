//! Finds the vendors' libraries: on the loader's path, in toolkits, and in pip's NVIDIA wheels.

use std::env;
use std::path::{Path, PathBuf};

use allfold_core::{Context, Result, error};
use libloading::Library;
use libloading::os::unix;

use crate::Vendor;

/// Newest first.
const HIP_RUNTIMES: [&str; 4] =
    ["libamdhip64.so.8", "libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"];

/// The CUDA driver or the HIP runtime. If the program has loaded one, it is that one: a second would
/// know neither the program's streams nor its choice of GPU.
pub(crate) fn runtime(vendor: Vendor) -> Result<&'static Library> {
    let found = match vendor {
        // The driver belongs to the kernel module. What a toolkit holds under this name is a stub.
        Vendor::Cuda => open(Path::new("libcuda.so.1")).ok(),
        Vendor::Hip => {
            let mapped = hip_runtime_path().and_then(|path| already_loaded(&path));
            mapped.or_else(|| candidates(vendor, &HIP_RUNTIMES).next())
        }
    };
    let advice =
        vendor.pick("libcuda.so.1: install NVIDIA's driver", "libamdhip64.so: install ROCm or set ROCM_PATH");
    if let Some(library) = found {
        return Ok(library);
    }
    if vendor == Vendor::Hip
        && let Some(cause) = why_hip_does_not_load()
    {
        return Err(error!(Unavailable, "HIP is installed, but {cause}"));
    }
    Err(error!(Unavailable, "cannot load {advice}"))
}

/// What the loader says of the first HIP runtime in a toolkit.
fn why_hip_does_not_load() -> Option<String> {
    let mut files = folders(Vendor::Hip).into_iter().flat_map(|folder| entries(&folder, "libamdhip64.so"));
    open(&files.next()?).err()
}

/// Whether the process has loaded `vendor`'s runtime.
pub(crate) fn has_runtime(vendor: Vendor) -> bool {
    mapped(&[vendor.pick("libcuda.so", "libamdhip64")]).is_ok_and(|paths| !paths.is_empty())
}

fn hip_runtime_path() -> Option<PathBuf> {
    mapped(&["libamdhip64"]).ok()?.into_iter().next()
}

/// The files mapped in this process whose names begin with one of `prefixes`. Wheels add a hash to a
/// library's name, so the loader cannot be asked.
pub(crate) fn mapped(prefixes: &[&str]) -> Result<Vec<PathBuf>> {
    let maps = std::fs::read("/proc/self/maps").context("list the loaded libraries")?;
    let maps = String::from_utf8_lossy(&maps);
    let is_wanted = |path: &&str| {
        path.rsplit_once('/').is_some_and(|(_, name)| prefixes.iter().any(|prefix| name.starts_with(prefix)))
    };
    let paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    let mut paths: Vec<PathBuf> = paths.filter(is_wanted).map(PathBuf::from).collect();
    paths.dedup();
    Ok(paths)
}

/// Loads a library for good.
pub(crate) fn open(path: &Path) -> Result<&'static Library, String> {
    // SAFETY: the vendors' libraries have no initialisers that make demands of the caller.
    unsafe { allfold_core::library::open(&[&path.to_string_lossy()]) }
}

fn already_loaded(name: &Path) -> Option<&'static Library> {
    // SAFETY: with RTLD_NOLOAD, no initialiser runs.
    let library = unsafe { unix::Library::open(Some(name), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }.ok()?;
    Some(Box::leak(Box::new(library.into())))
}

/// Loads the libraries with these `names`, one at each step, the most fitting first: those that the program
/// has loaded, those beside its HIP runtime, those on the loader's path, and then those of toolkits.
pub(crate) fn candidates(
    vendor: Vendor,
    names: &[impl AsRef<Path>],
) -> impl Iterator<Item = &'static Library> {
    let in_folder = move |folder: PathBuf| {
        names.iter().filter_map(move |name| {
            let library = open(&folder.join(name)).ok()?;
            // The compilers load their built-ins by bare name, which finds them only if they are loaded.
            for path in entries(&folder, vendor.pick("libnvrtc-builtins.so.", "libhiprtc-builtins.so.")) {
                let _ = open(&path);
            }
            Some(library)
        })
    };
    let runtime_folder = vendor.pick(None, hip_runtime_path()).and_then(|path| Some(path.parent()?.into()));
    let loaded = names.iter().filter_map(|name| already_loaded(name.as_ref()));
    let on_path = names.iter().filter_map(|name| open(name.as_ref()).ok());
    let toolkits = std::iter::once_with(move || folders(vendor)).flatten();
    loaded
        .chain(runtime_folder.into_iter().flat_map(in_folder))
        .chain(on_path)
        .chain(toolkits.flat_map(in_folder))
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
