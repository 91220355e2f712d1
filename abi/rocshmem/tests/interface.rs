//! The installed headers and library, as C++ programs see them.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::OnceLock;

use allfold_gpu::{Context, Vendor, image};
use allfold_testkit::gpu::{Hardware, toolchain};
use allfold_testkit::jobs::this_test;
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

/// A folder beside the prefix that holds the sources, and in which all is built.
fn workshop() -> Option<&'static Path> {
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

/// `compiler` with `flags`, in the workshop and with the installed headers.
fn compiler(compiler: impl Into<OsString>, flags: &str) -> Option<Command> {
    let mut command = Command::new(compiler.into());
    command.current_dir(workshop()?).args(flags.split_whitespace()).arg("-I").arg(home().join("include"));
    Some(command)
}

/// Builds `NAME.cc` with plain g++, once.
fn plain(name: &'static str, built: &OnceLock<()>) -> Option<PathBuf> {
    let mut build =
        compiler("c++", &format!("-std=c++17 -Wall -Wextra -Werror {name}.cc -o {name} -lrocshmem -ldl"))?;
    build.arg("-L").arg(home().join("lib")).args(["-Xlinker", "-rpath", "-Xlinker"]).arg(home().join("lib"));
    built.get_or_init(|| _ = stdout_of(&mut build));
    Some(workshop()?.join(name))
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
            allfold_device_shmem::program(text.replace("#include \"collective_cases.hpp\"", source(2)));
        let target = Context::primary(Vendor::Cuda, 0).and_then(Context::properties).unwrap().target;
        std::fs::write(path, image(&program, &target).unwrap_or_else(|error| panic!("{error}"))).unwrap();
        return None;
    }
    let (tools, path) = (hardware.variables()?, workshop()?.join(std::thread::current().name()?));
    stdout_of(this_test().envs(tools).env(IMAGE, &path));
    let mut command = launch(&plain("device", &BUILT)?, ranks, Some(hardware), variables)?;
    command.args([case, if hardware == Hardware::Real { "2000" } else { "40" }]).arg(path);
    Some(command)
}

fn passes(command: Option<Command>) {
    command.into_iter().for_each(|mut command| _ = stdout_of(&mut command));
}

fn fails(command: Option<Command>, status: i32, words: &[&str]) {
    let Some(Output { status: got, stdout, stderr }) = command.map(|mut command| command.output().unwrap())
    else {
        return;
    };
    let said = String::from_utf8_lossy(&[stdout, stderr].concat()).into_owned();
    assert!(got.code() == Some(status) && words.iter().all(|word| said.contains(word)), "{got}: {said}");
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

on_each! { [host_cpu = None, host_simulated = Some(Hardware::Simulated), host_real = Some(Hardware::Real)] {
    every_call: passes(host("all", 3, []));
    every_call_over_ucx: passes(host("all", 3, [UCX]));
    every_call_on_a_host_heap: passes(host("all", 2, [("ALLFOLD_HEAP", "host")]));
    a_global_exit_keeps_its_status: fails(host("exit", 3, []), 7, &[]);
    a_stray_put_is_refused: fails(host("stray", 2, []), 1, &["PE 2"]);
    uneven_sizes_are_refused: fails(host("uneven", 2, []), 1, &["size", "100", "101"]);
    a_bad_size_is_named: fails(host("all", 2, [("ROCSHMEM_HEAP_SIZE", "lots")]), 1, &["ROCSHMEM_HEAP_SIZE", "lots"]);
    a_huge_heap_is_refused: fails(host("all", 2, [("ROCSHMEM_HEAP_SIZE", "900T")]), 1, &["set ROCSHMEM_HEAP_SIZE to less"]);
}}

const ENDED: &str = "the kernels have ended";

on_each! { [kernels_simulated = Hardware::Simulated, kernels_real = Hardware::Real] {
    every_call: passes(device("all", 4, []));
    every_call_over_ucx: passes(device("all", 2, [UCX]));
    a_death_ends_waits: fails(device("death", 2, []), 1, &[ENDED, "rank 1", "died"]);
    a_death_ends_waits_over_ucx: fails(device("death", 2, [UCX]), 1, &[ENDED, "rank 1"]);
    a_bad_request_ends_its_target_s_waits: fails(device("misaligned", 2, [UCX]), 1, &["rank 0 names a word that is not aligned"]);
    a_late_rank_is_named: fails(device("lateness", 2, [("ALLFOLD_TIMEOUT", "4")]), 1, &[ENDED, "gave up on rank 1"]);
    a_disagreement_is_named: fails(device("disagrees", 2, []), 1, &["reduce of 10 i32 with sum", "reduce of 11 i32"]);
    a_stray_put_is_named: fails(device("strays", 2, []), 1, &["rank 1 names PE 7, but there are 2"]);
}}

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
fn every_call_with_several_pes_on_several_nodes() {
    for layout in ["2+2", "2+2 cyclic"].map(Layout::named).into_iter().filter(|_| layouts::available()) {
        passes(device("all", 4, Hardware::Simulated, &[]).map(|command| in_layout(layout, command)));
        passes(host("all", 4, Some(Hardware::Simulated), &[]).map(|command| in_layout(layout, command)));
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
        run.args(["-n", "5"]).arg(workshop().unwrap().join(format!("host_{flavour}"))).arg("halves");
        let allowances =
            ["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "OMPI_MCA_rmaps_base_oversubscribe"];
        stdout_of(run.envs(allowances.map(|name| (name, "1"))).env("ALLFOLD_DEVICE", "cpu"));
    }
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
    let program = std::fs::read(workshop().unwrap().join("for_amd")).unwrap();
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
