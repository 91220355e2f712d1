//! The installed headers and library, as C++ programs see them.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use allfold_gpu::{Gpu, image};
use allfold_testkit::gpu::{Hardware, toolchain};
use allfold_testkit::jobs::{Outputs, this_test};
use allfold_testkit::layouts::{self, Layout};
use allfold_testkit::{have, prefix, stdout_of};

const SOURCES: [(&str, &str); 6] = [
    ("arena.hpp", include_str!("arena.hpp")),
    ("cases.hpp", include_str!("cases.hpp")),
    ("collective_cases.hpp", include_str!("collective_cases.hpp")),
    ("device.cc", include_str!("device.cc")),
    ("host.cc", include_str!("host.cc")),
    ("second_unit.cc", include_str!("second_unit.cc")),
];
const UCX: (&str, &str) = ("ALLFOLD_TRANSPORT", "ucx");
const HOST_HEAP: (&str, &str) = ("ALLFOLD_HEAP", "host");
/// What a program prints once its kernels have ended, which they must not in a failed job.
const ENDED: &str = "the kernels have ended";
const FLUSHED: &str = "still in stdout's buffer";

/// A folder beside the prefix that holds the sources, and in which all is built.
fn build_folder() -> Option<&'static Path> {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    let prefix = prefix()?;
    Some(FOLDER.get_or_init(|| {
        let folder = prefix.with_extension("rocshmem");
        std::fs::create_dir_all(&folder).unwrap();
        SOURCES.iter().for_each(|(name, text)| std::fs::write(folder.join(name), text).unwrap());
        folder
    }))
}

fn home() -> PathBuf {
    prefix().unwrap().join("lib/allfold")
}

/// `compiler` with `flags`, in the build folder and with the installed headers.
fn compiler(compiler: impl Into<OsString>, flags: &str) -> Option<Command> {
    let mut command = Command::new(compiler.into());
    command.current_dir(build_folder()?).args(flags.split_whitespace()).arg("-I").arg(home().join("include"));
    Some(command)
}

/// Builds `NAME.cc` with plain g++, once.
fn plain(name: &'static str, built: &OnceLock<()>) -> Option<PathBuf> {
    let mut build = compiler(
        "c++",
        &format!("-std=c++17 -Wall -Wextra -Werror {name}.cc -o {name} -lrocshmem -ldl -pthread"),
    )?;
    build.arg("-L").arg(home().join("lib")).args(["-Xlinker", "-rpath", "-Xlinker"]).arg(home().join("lib"));
    built.get_or_init(|| _ = stdout_of(&mut build));
    Some(build_folder()?.join(name))
}

/// On ordinary memory if `hardware` is `None`.
fn launch(
    program: &Path,
    ranks: usize,
    hardware: Option<Hardware>,
    variables: &[(&str, &str)],
) -> Option<Command> {
    let mut command = Command::new(prefix()?.join("bin/allfold"));
    command.args(["run", "-n", &ranks.to_string()]).arg(program);
    command.envs(hardware.map_or(Some(Vec::new()), Hardware::variables)?).envs(variables.iter().copied());
    command.env("ALLFOLD_DEVICE", if hardware.is_some() { "gpu" } else { "cpu" });
    Some(command)
}

fn host(case: &str, ranks: usize, hardware: Option<Hardware>, variables: &[(&str, &str)]) -> Option<Command> {
    static BUILT: OnceLock<()> = OnceLock::new();
    let mut command = launch(&plain("host", &BUILT)?, ranks, hardware, variables)?;
    command.arg(case);
    Some(command)
}

/// The kernels are compiled at run time, and loaded by the program.
fn device(case: &str, ranks: usize, hardware: Hardware, variables: &[(&str, &str)]) -> Option<Command> {
    const IMAGE: &str = "ALLFOLD_TEST_IMAGE";
    static BUILT: OnceLock<()> = OnceLock::new();
    // The compiler is looked for with the hardware's variables, so this test runs again to call it.
    if let Some(path) = std::env::var_os(IMAGE) {
        let source = |index: usize| SOURCES[index].1;
        let text = source(1).replace("#include \"arena.hpp\"", source(0));
        let program =
            allfold_gpu_shmem::program(text.replace("#include \"collective_cases.hpp\"", source(2)));
        let target = Gpu::open(0).and_then(|gpu| gpu.context().properties()).unwrap().target;
        std::fs::write(path, image(&program, &target).unwrap_or_else(|error| panic!("{error}"))).unwrap();
        return None;
    }
    let (tools, path) = (hardware.variables()?, build_folder()?.join(std::thread::current().name()?));
    stdout_of(this_test().envs(tools).env(IMAGE, &path));
    let mut command = launch(&plain("device", &BUILT)?, ranks, Some(hardware), variables)?;
    command.args([case, if hardware == Hardware::Real { "2000" } else { "40" }]).arg(path);
    Some(command)
}

fn passes(command: Option<Command>) {
    if let Some(mut command) = command {
        stdout_of(&mut command);
    }
}

fn fails(command: Option<Command>, status: i32, words: &[&str]) {
    let Some(ended) = command.map(|mut command| Outputs::of(&mut command)) else { return };
    let said = [&*ended.stdout, &ended.stderr].concat();
    let says_all = words.iter().all(|word| said.contains(word));
    assert!(ended.status == Some(status) && says_all && !said.contains(ENDED), "{ended:?}");
}

macro_rules! on_each {
    ($modules:tt $tests:tt) => { on_each!(@each $modules $tests); };
    (@each [$($module:ident = $on:expr),*] $tests:tt) => { $(on_each!(@one $module = $on, $tests);)* };
    (@one $module:ident = $on:expr, { $($name:ident: $check:ident($program:ident($case:literal, $ranks:literal, $variables:expr) $(, $more:expr)*);)* }) => {
        mod $module {
            use super::*;
            $(#[test] fn $name() { $check($program($case, $ranks, $on, &$variables) $(, $more)*) })*
        }
    };
}

on_each! { [host_cpu = None, host_simulated = Some(Hardware::Simulated), host_hip = Some(Hardware::SimulatedHip), host_real = Some(Hardware::Real)] {
    every_call: passes(host("all", 3, []));
    every_call_over_ucx: passes(host("all", 3, [UCX]));
    every_call_on_a_host_heap: passes(host("all", 2, [HOST_HEAP, ("SIMULATED_HMM", "1")]));
    a_global_exit_keeps_its_status: fails(host("exit", 3, []), 7, &[]);
    a_stray_put_is_refused: fails(host("stray", 2, []), 1, &["rocshmem_putmem on PE", "PE 2"]);
    uneven_sizes_are_refused: fails(host("uneven", 2, []), 1, &["size", "100", "101"]);
    a_bad_size_is_named: fails(host("all", 2, [("ROCSHMEM_HEAP_SIZE", "lots")]), 1, &["ROCSHMEM_HEAP_SIZE", "lots"]);
    a_huge_heap_is_refused: fails(host("all", 2, [("ROCSHMEM_HEAP_SIZE", "900T")]), 1, &["set ROCSHMEM_HEAP_SIZE to less"]);
    a_death_ends_a_pe_that_makes_no_call: fails(host("dies", 2, []), 1, &["allfold: PE 0: rank 1", FLUSHED]);
    an_exit_with_an_error_ends_the_job: fails(host("fails", 2, []), 5, &[FLUSHED]);
    calls_are_named_and_counted: fails(host("malloc_or_barrier", 2, []), 1, &["call 2: ", "has rocshmem_barrier_all", "has rocshmem_malloc"]);
    a_broadcast_is_named: fails(host("count", 2, []), 1, &["rocshmem_ctx_long_broadcast on PE"]);
    a_slow_pe_can_end_a_wait: passes(host("slow_pe", 2, []));
}}

on_each! { [kernels_simulated = Hardware::Simulated, kernels_hip = Hardware::SimulatedHip, kernels_real = Hardware::Real] {
    every_call: passes(device("all", 4, []));
    every_call_over_ucx: passes(device("all", 2, [UCX]));
    a_death_ends_the_job: fails(device("death", 2, []), 1, &["rank 1", "died", FLUSHED]);
    a_death_ends_the_job_over_ucx: fails(device("death", 2, [UCX]), 1, &["rank 1", FLUSHED]);
    a_global_exit_ends_the_job: fails(device("global_exit", 2, []), 7, &[]);
    an_exit_with_an_error_ends_the_job: fails(device("exit", 2, []), 7, &[]);
    a_bad_request_ends_the_job: fails(device("misaligned", 2, [UCX]), 1, &["rank 0 names a word that is not aligned"]);
    a_late_rank_is_named: fails(device("lateness", 2, [("ALLFOLD_TIMEOUT", "4")]), 1, &["gave up on rank 1"]);
    a_disagreement_is_named: fails(device("disagrees", 2, []), 1, &["reduce of 10 i32 with sum", "reduce of 11 i32"]);
    a_stray_put_is_named: fails(device("strays", 2, []), 1, &["rank 1 names PE 7, but there are 2"]);
    a_negative_pe_is_named: fails(device("strays_below", 2, []), 1, &["rank 1 names PE -1, but there are 2"]);
}}

/// Under MPS, a process that ends in mid-kernel takes the GPU's other users with it. PE 1 vanishes with `status`,
/// and if that is not 0, the launcher soon sends PE 0 a SIGTERM.
#[test]
fn a_failed_pe_outlasts_its_kernels_under_mps() {
    for (status, job_status) in [("0", 1), ("9", 9)] {
        let Some(marker) = build_folder().map(|folder| folder.join("marker")) else { return };
        let variables = [("STATUS", status), ("MARKER", marker.to_str().unwrap())];
        let Some(command) = device("slow_end", 2, Hardware::Simulated, &variables) else { return };
        std::fs::write(&marker, [0; 4]).unwrap();
        fails(Some(command), job_status, &["rank 1"]);
        assert_eq!(std::fs::read(&marker).unwrap(), 1u32.to_ne_bytes(), "PE 1 left with status {status}");
    }
}

/// The simulator aborts on an atomic update that crosses PCIe.
#[test]
fn atomics_between_pcie_peers_are_applied_by_the_target() {
    for hardware in [Hardware::Simulated, Hardware::SimulatedHip] {
        passes(device("all", 2, hardware, &[("SIMULATED_GPUS", "2"), ("SIMULATED_LINKS", "pcie")]));
    }
}

#[test]
fn atomics_are_delegated_only_where_no_direct_link_reaches_the_heap() {
    for (variables, delegates) in [
        ([("SIMULATED_GPUS", "2"), ("ALLFOLD_HEAP", "device")], false),
        ([("SIMULATED_GPUS", "1"), HOST_HEAP], false),
        ([("SIMULATED_GPUS", "2"), HOST_HEAP], true),
    ] {
        let Some(mut command) = device("contends", 2, Hardware::Simulated, &variables) else { return };
        let ended = Outputs::of(command.env("ALLFOLD_LOG", "info"));
        let found = (ended.status, ended.stderr.contains("its own GPU applies atomics"));
        assert_eq!(found, (Some(0), delegates), "{variables:?}: {ended:?}");
    }
}

/// Neither can the kernel that applies requests start, nor can it be launched.
#[test]
fn a_grid_that_fills_the_gpu_is_still_reached() {
    for case in ["fills", "all"] {
        passes(device(case, 2, Hardware::Simulated, &[UCX, ("SIMULATED_FULL", "1")]));
    }
}

/// PEs that share the GPU must take turns, since under MPS the grid would keep the other PE out too.
#[test]
fn a_grid_that_fills_a_real_gpu_is_still_reached() {
    passes(device("fills", 2, Hardware::Real, &[UCX, ("CUDA_MPS_PIPE_DIRECTORY", "/nonexistent")]));
}

/// The simulator aborts a process that frees memory which another still maps.
#[test]
fn a_heap_outlasts_its_peers_mappings() {
    for hardware in [Hardware::Simulated, Hardware::SimulatedHip] {
        passes(host("slow_unmap", 2, Some(hardware), &[]));
    }
}

#[test]
fn a_host_heap_is_refused_where_kernels_have_other_addresses() {
    fails(
        host("all", 2, Some(Hardware::SimulatedHip), &[HOST_HEAP]),
        1,
        &["other addresses for host memory"],
    );
}

#[test]
fn a_program_for_gpus_gets_a_host_heap_only_by_asking() {
    let without_gpu = |case, device| {
        let mut command = host(case, 2, Some(Hardware::SimulatedHip), &[("SIMULATED_GPUS", "0")])?;
        command.env("ALLFOLD_DEVICE", device);
        Some(command)
    };
    fails(without_gpu("beside_a_runtime", ""), 1, &["has loaded", "libamdhip64", "ALLFOLD_DEVICE=cpu"]);
    fails(without_gpu("with_kernels", ""), 1, &["the program has kernels", "ALLFOLD_DEVICE=cpu"]);
    for (case, device) in [("beside_a_runtime", "cpu"), ("with_kernels", "cpu"), ("plain", "")] {
        passes(without_gpu(case, device));
    }
}

#[test]
fn a_wait_on_a_host_heap_that_no_pe_can_end_is_an_error() {
    let nobody = "rank 0 waits in rocshmem_long_wait_until, but every other rank has left or finalised";
    fails(host("wait", 3, None, &[]), 1, &[nobody]);
    passes(host("own_thread", 2, None, &[]));
}

#[test]
fn a_broadcast_s_count_is_in_the_program_s_elements() {
    fails(
        host("count", 2, None, &[]),
        1,
        &["count of call 2 (rocshmem_ctx_long_broadcast)", "has 1", "has 2"],
    );
}

/// Each PE gets an error back and exits with status 0, so that the launcher ends nobody.
#[test]
fn every_pe_is_told_of_one_pe_s_bad_setting() {
    for case in ["refuses", "refuses_an_id"] {
        let Some(mut command) = host(case, 3, None, &[("ALLFOLD_TIMEOUT", "30")]) else { return };
        let ended = Outputs::of(&mut command);
        let told = ended.stderr.matches(r#"ROCSHMEM_BOOTSTRAP_TIMEOUT is "soon""#).count();
        assert_eq!((ended.status, told), (Some(0), 3), "{case}: {ended:?}");
    }
}

/// Barriers take two rounds, reductions a stack, and some heaps are out of reach on the node.
#[test]
fn nine_gpus_that_reach_only_their_neighbours() {
    passes(device("all", 9, Hardware::Simulated, &[("SIMULATED_GPUS", "9"), ("SIMULATED_LINKS", "ring")]));
}

/// The same program and variables as `command`, which is from [`launch`], placed in `layout`.
fn in_layout(layout: Layout, command: Command) -> Command {
    let mut placed = Command::new(command.get_program());
    layout.place_ranks(placed.arg("run")).args(command.get_args().skip(["run", "-n", "RANKS"].len()));
    placed.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    placed
}

#[test]
fn every_call_in_kernels_with_several_pes_on_several_nodes() {
    for layout in ["2+2", "2+2 cyclic"].map(Layout::named).into_iter().filter(|_| layouts::available()) {
        passes(device("all", 4, Hardware::Simulated, &[]).map(|command| in_layout(layout, command)));
    }
}

#[test]
fn every_call_on_the_host_with_several_pes_on_several_nodes() {
    for layout in ["2+2", "2+2 cyclic"].map(Layout::named).into_iter().filter(|_| layouts::available()) {
        for hardware in [Hardware::Simulated, Hardware::SimulatedHip] {
            passes(host("all", 4, Some(hardware), &[]).map(|command| in_layout(layout, command)));
        }
    }
}

#[test]
fn a_call_before_start_up_is_refused() {
    fails(host("early", 1, None, &[]), 1, &["before rocshmem_init"]);
}

#[test]
fn start_up_gives_up_on_a_missing_rank() {
    fails(
        host("alone", 1, None, &[("ROCSHMEM_BOOTSTRAP_TIMEOUT", "1")]),
        1,
        &["rank 1", "ROCSHMEM_BOOTSTRAP_TIMEOUT"],
    );
}

#[test]
fn odd_and_even_ranks_of_one_mpirun_are_two_jobs() {
    for flavour in ["openmpi", "mpich"] {
        let (wrapper, launcher) = (format!("mpicxx.{flavour}"), format!("mpirun.{flavour}"));
        let flags = format!("-std=c++17 -Wall -Werror host.cc -o host_{flavour}");
        let Some(mut build) = compiler(&wrapper, &flags).filter(|_| have(&[&wrapper, &launcher])) else {
            return;
        };
        stdout_of(build.arg(home().join("lib/librocshmem.a")));
        let mut run = Command::new(launcher);
        run.args(["-n", "5"]).arg(build_folder().unwrap().join(format!("host_{flavour}"))).arg("halves");
        let allowances =
            ["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "OMPI_MCA_rmaps_base_oversubscribe"];
        stdout_of(run.envs(allowances.map(|name| (name, "1"))).env("ALLFOLD_DEVICE", "cpu"));
    }
}

#[test]
fn the_static_library_links_beside_libpxgemm_s() {
    let flags = "-std=c++17 host.cc -o host_static -Wl,-u,pdgemm_,--unresolved-symbols=ignore-all";
    let Some(mut build) = compiler("c++", flags) else { return };
    stdout_of(build.args(["libpxgemm.a", "librocshmem.a"].map(|name| home().join("lib").join(name))));
    let program = build_folder().unwrap().join("host_static");
    stdout_of(launch(&program, 2, None, &[]).unwrap().arg("all"));
}

/// With rocSHMEM's own link line.
#[test]
fn the_device_tests_link_for_amd() {
    let Some(hip) = toolchain("hip").filter(|_| have(&["clang++-19"])) else { return };
    let clang = |flags: &str| {
        let mut clang =
            compiler("clang++-19", "--hip-version=7.1.0 --offload-arch=gfx90a --offload-arch=gfx942")?;
        let paths =
            [("--rocm-path=", hip.clone()), ("--rocm-device-lib-path=", hip.join("lib/amdgcn/bitcode"))];
        clang
            .args(paths.map(|(flag, path)| format!("{flag}{}", path.display())))
            .args(flags.split_whitespace());
        Some(clang)
    };
    passes(clang("-O2 -Wall -Werror -x hip -c second_unit.cc -o whole.o"));
    // Nothing runs this build, so it is optimised little. At -O0, LLVM 19 links no HIP program at all.
    passes(clang("-O1 -fgpu-rdc -DRELOCATABLE -x hip -c device.cc second_unit.cc"));
    let Some(mut link) = clang("-O1 -fgpu-rdc --hip-link -no-hip-rt device.o second_unit.o -o for_amd")
    else {
        return;
    };
    for limit in ["freq-threshold=4", "size-threshold=20"] {
        link.arg("-Xoffload-linker").arg(format!("--mllvm=-large-interval-{limit}"));
    }
    link.arg(home().join("lib/librocshmem.a"))
        .arg("-L")
        .arg(hip.join("lib"))
        .args(["-lamdhip64", "-lhsa-runtime64"]);
    stdout_of(link.args(["-Xlinker", "-rpath", "-Xlinker"]).arg(hip.join("lib")));
    let program = std::fs::read(build_folder().unwrap().join("for_amd")).unwrap();
    for target in [b"amdhsa--gfx90a", b"amdhsa--gfx942"] {
        assert!(program.windows(target.len()).any(|name| name == target));
    }
}

#[test]
fn the_device_tests_link_for_nvidia() {
    let Some(cuda) = toolchain("cuda") else { return };
    let nvcc = |flags: &str| {
        let mut nvcc = compiler(cuda.join("bin/nvcc"), &format!("-arch=sm_90 -Werror all-warnings {flags}"))?;
        nvcc.arg("-I").arg(home().join("include/hip-on-cuda")).arg("-L").arg(cuda.join("lib"));
        nvcc.arg("-L").arg(home().join("lib"));
        Some(nvcc)
    };
    passes(nvcc("-x cu -c second_unit.cc -o whole_for_nvidia.o"));
    // Nothing runs this build, so its machine code need not be fast.
    passes(nvcc(
        "-x cu -Ofc max -Xptxas -O0 -rdc=true -DRELOCATABLE device.cc second_unit.cc -lrocshmem -o for_nvidia",
    ));
}
