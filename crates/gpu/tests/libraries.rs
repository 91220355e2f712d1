//! Which of the vendors' libraries are taken where there are several. Each test runs again in a process
//! that has the simulator.

use std::ffi::c_int;
use std::path::{Path, PathBuf};
use std::process::Command;

use allfold_gpu::{Allocation, Blas, Context, Export, Gpu, Mapping, Source, Stream, Target, Vendor, compile};
use allfold_testkit::gpu::{Hardware, assert_has_kernels, toolchain};
use allfold_testkit::{jobs, stdout_of};
use libloading::Library;

/// Where `hardware` has its libraries.
fn folder_of(hardware: Hardware) -> Option<PathBuf> {
    let (_, folder) = hardware.variables()?.into_iter().find(|(name, _)| *name == "LD_LIBRARY_PATH")?;
    Some(folder.into())
}

/// A command that runs the current test again on `hardware`, with `role`.
fn on(hardware: Hardware, role: &str) -> Option<Command> {
    let mut command = jobs::copy(role);
    command.envs(hardware.variables()?);
    Some(command)
}

fn passes(command: &mut Command) {
    assert!(stdout_of(command).contains("1 passed"));
}

/// Builds a HIP runtime of its own, and a rocBLAS for it, as a wheel bundles them: under other names.
fn bundle(simulator: &Path, folder: &Path) {
    const RUNTIME: &str = "libamdhip64-1a2b3c.so.6";
    let hip = toolchain("hip").unwrap();
    for (library, inputs) in [
        (RUNTIME, vec!["hip_runtime.cc".into(), "-Wl,--version-script=hip.map".into()]),
        ("librocblas.so", vec!["blas.cc".into(), "-DSIMULATED_HIP".into(), folder.join(RUNTIME)]),
    ] {
        let mut compile = Command::new("c++");
        compile.args(["-std=c++17", "-shared", "-fPIC", "-isystem"]).arg(hip.join("include")).args(inputs);
        stdout_of(compile.arg("-o").arg(folder.join(library)).current_dir(simulator));
    }
}

/// The loader's path has a newer HIP with its rocBLAS, and a working CUDA driver too.
#[test]
fn the_runtime_that_the_program_has_loaded_is_taken_with_its_own_blas() {
    let Some(role) = jobs::role() else {
        let (Some(amd), Some(nvidia)) = (folder_of(Hardware::SimulatedHip), folder_of(Hardware::Simulated))
        else {
            return;
        };
        let wheel = tempfile::tempdir().unwrap();
        bundle(&amd, wheel.path());
        let mut copy = jobs::copy(wheel.path().join("libamdhip64-1a2b3c.so.6").to_str().unwrap());
        copy.env("LD_LIBRARY_PATH", std::env::join_paths([amd, nvidia]).unwrap());
        return passes(copy.env("SIMULATED_GPUS", "3"));
    };
    // SAFETY: the simulator's initialisers make no demands.
    let runtime = unsafe { Library::new(role) }.unwrap();
    // SAFETY: this is the function's type in HIP's header.
    let set_device = unsafe { runtime.get::<extern "C" fn(c_int) -> c_int>(b"hipSetDevice") }.unwrap();
    assert_eq!(set_device(2), 0);
    let gpu = Gpu::current().unwrap();
    assert_eq!((gpu.context().vendor(), gpu.context().index()), (Vendor::Hip, 2));

    let stream = Stream::new(&gpu).unwrap();
    // SAFETY: the stream outlives the BLAS.
    drop(unsafe { Blas::new(stream.raw()) }.unwrap());
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    assert!(!maps.contains("libamdhip64.so.7") && !maps.contains("librocblas.so.5"), "{maps}");
}

/// It would work on streams that its own runtime has never made.
#[test]
fn a_blas_of_another_runtime_is_refused() {
    let Some(role) = jobs::role() else {
        let (Some(amd), folder) = (folder_of(Hardware::SimulatedHip), tempfile::tempdir().unwrap()) else {
            return;
        };
        // The loader tells this copy from the one that rocBLAS needs by its soname.
        let mut runtime = std::fs::read(amd.join("libamdhip64.so.7")).unwrap();
        let soname = runtime.windows(16).position(|name| name == b"libamdhip64.so.7").unwrap();
        runtime[soname + 15] = b'6';
        let path = folder.path().join("libamdhip64.so.6");
        std::fs::write(&path, runtime).unwrap();
        return passes(&mut on(Hardware::SimulatedHip, path.to_str().unwrap()).unwrap());
    };
    // SAFETY: the simulator's initialisers make no demands.
    let _runtime = unsafe { Library::new(role) }.unwrap();
    let stream = Stream::new(&Gpu::open(0).unwrap()).unwrap();
    // SAFETY: the stream outlives the result.
    let refusal = unsafe { Blas::new(stream.raw()) }.err().unwrap().to_string();
    assert!(refusal.contains("librocblas.so.5 for the HIP 7 in use"), "{refusal}");
}

/// The simulator's NVRTC comes first, and knows sm_70 to sm_90. The real one knows sm_75 and later.
#[test]
fn the_nvrtc_that_knows_the_gpu_is_taken() {
    if jobs::role().is_none() {
        let (Some(nvidia), Some(cuda)) = (folder_of(Hardware::Simulated), toolchain("cuda")) else { return };
        // The real NVRTC would take the simulator's driver for a real one, so that stays off the path.
        let folder = tempfile::tempdir().unwrap();
        for name in ["libnvrtc.so.13", "threads.h"] {
            std::fs::copy(nvidia.join(name), folder.path().join(name)).unwrap();
        }
        return passes(
            jobs::copy("two compilers").env("LD_LIBRARY_PATH", folder.path()).env("CUDA_HOME", cuda),
        );
    }
    let source = Source(vec![("test", "\nextern \"C\" __global__ void mark(int* at) { *at = 1; }".into())]);
    let compile_for =
        |gpu: &str| compile(&source, &Target { vendor: Vendor::Cuda, architecture: gpu.into(), runtime: 13 });
    assert_has_kernels(&compile_for("sm_100").unwrap(), &[".nv.info.mark"]);
    assert_has_kernels(&compile_for("sm_70").unwrap(), &["mark_entry"]);
    let refusal = compile_for("sm_20").unwrap_err().to_string();
    assert!(refusal.contains("no NVRTC that was found knows sm_20"), "{refusal}");
}

/// The simulator aborts a process that maps memory which is coherent only between kernels.
#[test]
fn memory_for_peers_is_coherent_on_gpus_with_no_uncached_pool() {
    let Some(role) = jobs::role() else {
        let Some(mut copy) = on(Hardware::SimulatedHip, "exporter") else { return };
        return passes(copy.env("SIMULATED_ARCHITECTURE", "gfx1201"));
    };
    let context = Context::primary(Vendor::Hip, 0).unwrap();
    if role == "exporter" {
        let memory = Allocation::coherent(context, 4096).unwrap();
        let export = Export::new(context, memory.address()).unwrap();
        return passes(&mut jobs::copy(&serde_json::to_string(&export).unwrap()));
    }
    assert_ne!(Mapping::new(context, &serde_json::from_str(&role).unwrap()).unwrap().address(), 0);
}

#[test]
fn a_runtime_that_does_not_load_is_explained() {
    if jobs::role().is_none() {
        let rocm = tempfile::tempdir().unwrap();
        std::fs::create_dir(rocm.path().join("lib")).unwrap();
        std::fs::write(rocm.path().join("lib/libamdhip64.so.7"), "cut short").unwrap();
        return passes(jobs::copy("a damaged ROCm").env("ROCM_PATH", rocm.path()));
    }
    // A machine with a working ROCm falls back on that.
    if let Err(cause) = Context::count(Vendor::Hip) {
        let cause = cause.to_string();
        assert!(
            cause.contains("libamdhip64.so.7: file too short") || cause.contains("no usable GPU"),
            "{cause}"
        );
    }
}
