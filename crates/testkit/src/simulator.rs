//! Builds the simulated GPU, whose source is in `simulator/`.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::gpu::{Hardware, toolchain};
use crate::{built_once, have, stdout_of};

macro_rules! sources {
    ($($name:literal)*) => { &[$(($name, include_str!(concat!("../simulator/", $name)))),*] };
}

const SOURCES: &[(&str, &str)] = sources! {
    "blas.cc" "compiler.cc" "driver.cc" "for_ucx.h" "hip_compiler.cc" "hip_memory.h" "hip_runtime.cc"
    "hip_streams.h" "nvml.cc" "solver.cc" "threads.h" "virtual_memory.h" "waves.h"
};

/// Each library, and what it is built from.
const NVIDIA: &[(&str, &str)] = &[
    ("libcuda.so.1", "driver.cc"),
    ("libcublas.so.13", "blas.cc -l:libcuda.so.1"),
    ("libcusolver.so.12", "solver.cc -l:libcuda.so.1"),
    ("libnvidia-ml.so.1", "nvml.cc"),
    ("libnvrtc.so.13", "compiler.cc"),
];
const AMD: &[(&str, &str)] = &[
    ("libamdhip64.so.7", "hip_runtime.cc -Wl,--version-script=hip.map"),
    ("librocblas.so.5", "blas.cc -DSIMULATED_HIP -l:libamdhip64.so.7"),
    ("librocsolver.so.0", "solver.cc -DSIMULATED_HIP -Wl,--no-as-needed -l:libamdhip64.so.7"),
    ("libhiprtc.so.7", "hip_compiler.cc -Wl,--version-script=hip.map"),
];
/// AMD's libraries are built on NVIDIA's, but must not answer to their names.
const HIP_EXPORTS: &str = "{ global: hip*; simulated_enqueue; local: *; };";

/// Builds it once, and returns the folder in which it poses as one vendor's libraries. Records a skip
/// if it cannot be built.
pub(crate) fn built(hardware: Hardware) -> Option<PathBuf> {
    let (libraries, headers) = match hardware {
        Hardware::SimulatedHip => (AMD, Some(toolchain("hip")?.join("include"))),
        _ => (NVIDIA, None),
    };
    if !have(&["c++"]) {
        return None;
    }
    Some(built_once("gpu-simulator", (SOURCES, libraries), |folder| {
        for (name, text) in SOURCES.iter().chain([&("hip.map", HIP_EXPORTS)]) {
            fs::write(folder.join(name), text).expect("there is room");
        }
        for (library, inputs) in libraries {
            let mut compile = Command::new("c++");
            compile
                .args(["-std=c++17", "-O1", "-shared", "-fPIC", "-pthread", "-L."])
                .args(inputs.split(' '));
            compile.args(["-ldl", "-o", library]).arg(format!("-Wl,-soname,{library}"));
            if let Some(headers) = &headers {
                compile.arg("-isystem").arg(headers);
            }
            stdout_of(compile.current_dir(folder));
        }
    }))
}
