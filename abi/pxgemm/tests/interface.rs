//! The installed library, under Debian's ScaLAPACK and its testers, and in programs of our own.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;

use allfold_testkit::gpu::Hardware;
use allfold_testkit::jobs::{am_root, slurm};
use allfold_testkit::{have, have_ucx, prefix, skip, stdout_of};

const SOURCES: [(&str, &str); 9] = [
    ("calls.c", include_str!("calls.c")),
    ("eigen.c", include_str!("eigen.c")),
    ("forked_blacs.c", include_str!("forked_blacs.c")),
    ("inner.c", include_str!("inner.c")),
    ("lacon.c", include_str!("lacon.c")),
    ("layouts.cc", include_str!("layouts.cc")),
    ("matrices.h", include_str!("matrices.h")),
    ("solvers.c", include_str!("solvers.c")),
    ("water.inp", include_str!("water.inp")),
];
const OPEN_MPI: &str = "mpirun.openmpi --oversubscribe --bind-to none";
/// The tests' matrices are small, and would all be handed over.
const ALWAYS: (&str, &str) = ("ALLFOLD_PXGEMM", "always");
const BUILD: &str = "cc -O1 -Wall -Werror calls.c -o calls";
const SHARED: &str = "-I$OURS/include -L$OURS/lib -Wl,-rpath,$OURS/lib -lpxgemm -lm";

/// A folder with our sources, in which shell commands find the installed files under `$OURS`.
struct Bench {
    folder: tempfile::TempDir,
    prefix: PathBuf,
}

/// Where Debian has ScaLAPACK's testers.
fn testers() -> PathBuf {
    format!("/usr/lib/{}-linux-gnu/scalapack/openmpi-tests", std::env::consts::ARCH).into()
}

/// Whether ScaLAPACK and OpenBLAS are installed. Records a skip if not.
fn have_scalapack() -> bool {
    if !testers().exists() {
        skip("ScaLAPACK is not installed: run `cargo xtask setup`");
    }
    testers().exists()
}

impl Bench {
    fn new() -> Option<Self> {
        let bench = Self { prefix: prefix()?, folder: tempfile::tempdir().unwrap() };
        for (name, text) in SOURCES {
            std::fs::write(bench.folder.path().join(name), text).unwrap();
        }
        have(&["cc"]).then_some(bench)
    }

    /// With `calls` built for Open MPI's ScaLAPACK.
    fn with_scalapack() -> Option<Self> {
        let bench = Self::new().filter(|_| have_scalapack());
        bench.inspect(|bench| drop(bench.run(&format!("{BUILD} {SHARED} -lscalapack-openmpi"))))
    }

    fn command(&self, script: &str) -> Command {
        let mut command = Command::new("timeout");
        command.args(["--kill-after=5", "240", "sh", "-ec", script]).current_dir(&self.folder);
        command
            .env("OURS", self.prefix.join("lib/allfold"))
            .env("PKG_CONFIG_PATH", self.prefix.join("lib/pkgconfig"));
        command.envs([("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")]);
        command.envs([("OMPI_MCA_pml", "ob1"), ("OMPI_MCA_btl", "self,vader")]);
        command.envs([("OMP_NUM_THREADS", "1"), ("ALLFOLD_DEVICE", "cpu"), ALWAYS]);
        command
    }

    /// Both outputs of a script that succeeds.
    fn run(&self, script: &str) -> String {
        stdout_of(&mut self.command(&format!("exec 2>&1\n{script}")))
    }

    /// Both outputs of one of our programs, which has found nothing wrong.
    fn passes(&self, script: &str) -> String {
        let text = self.run(script);
        assert!(text.contains("all right"), "{text}");
        text
    }

    fn fails(&self, script: &str) -> String {
        self.run(&format!("if {script}; then exit 1; fi"))
    }
}

/// Runs a tester on 4 ranks, with the library preloaded in this `mode`. Returns its output, and then the rows of
/// the table of calls.
fn preloaded(bench: &Bench, tester: &str, mode: &str) -> (String, Vec<String>) {
    let tester = testers().join(tester);
    let (data, tester) = (tester.parent().unwrap().display(), tester.display());
    bench.run("cc -shared -fPIC -Wall -Werror lacon.c -o lacon.so -ldl");
    let preload = "$OURS/lib/libpxgemm.so:$PWD/lacon.so";
    let options = format!("-n 4 -x LD_PRELOAD={preload} -x ALLFOLD_LOG=info -x ALLFOLD_PXGEMM={mode}");
    let text = bench.run(&format!(
        "cp --update {data}/*.dat .; {OPEN_MPI} {options} {tester} 2> log; grep ^P.*[UK]$ log || true"
    ));
    let rows = text
        .lines()
        .filter(|line| line.ends_with("  CPU") || line.ends_with("ScaLAPACK") && line.starts_with('P'));
    let rows = rows.map(str::to_owned).collect();
    (text, rows)
}

/// Asserts that the table has each of `routines` for the type `letter`, and that no call was handed over.
#[track_caller]
fn assert_ours(table: &[String], letter: &str, routines: &str) {
    for routine in routines.split(' ').map(|routine| format!("P{}{routine} ", letter.to_uppercase())) {
        assert!(
            table.iter().any(|row| row.starts_with(&routine) && row.ends_with("  CPU")),
            "{routine}in {table:#?}"
        );
    }
}

#[test]
fn the_pblas_testers_pass_with_their_error_exits() {
    let Some(bench) = Bench::new().filter(|_| have_scalapack()) else { return };
    for (letter, mode) in [("s", "always"), ("d", "always"), ("c", "always"), ("z", "always"), ("d", "on")] {
        let (text, table) = preloaded(&bench, &format!("PBLAS/{letter}pb3tst"), mode);
        // A row of the summary is a routine, and its tests in all, passed, failed and skipped.
        let rows = text.lines().filter_map(|line| line.trim().strip_prefix('|'));
        let counts: Vec<Vec<&str>> = rows.map(|row| row.split_whitespace().skip(1).collect()).collect();
        assert!(counts.len() >= 8 && counts.iter().all(|row| row == &["16", "16", "0", "0"]), "{text}");
        assert!(text.contains("Error-exit tests completed") && !text.contains("ERROR"), "{text}");
        if mode == "always" {
            assert_ours(&table, letter, "GEMM SYMM SYRK SYR2K TRMM TRSM");
        }
        if ["c", "z"].contains(&letter) {
            assert_ours(&table, letter, "HEMM HERK HER2K");
        }
    }
}

#[test]
fn scalapacks_testers_count_the_same_with_the_library_as_without() {
    let Some(bench) = Bench::new().filter(|_| have_scalapack()) else { return };
    let testers =
        [("llt", "POTRF POTRS"), ("inv", "POTRI TRTRI GETRF TRSM"), ("lu", "GETRF GETRS"), ("trd", "")];
    for (letter, (tester, routines)) in
        ["d", "c"].into_iter().flat_map(|letter| testers.map(|tester| (letter, tester)))
    {
        let summary = |mode| {
            let (text, table) = preloaded(&bench, &format!("x{letter}{tester}"), mode);
            let counts: Vec<String> =
                text.lines().filter(|line| line.contains(" tests ")).map(str::to_owned).collect();
            assert!(text.contains(" 0 tests completed and failed"), "{text}");
            (counts, table)
        };
        let ((expected, _), (counts, table)) = (summary("off"), summary("always"));
        assert_eq!(counts, expected);
        let reduction = if letter == "d" { "SYTRD" } else { "HETRD" };
        assert_ours(&table, letter, if tester == "trd" { reduction } else { routines });
        if letter == "d" {
            assert_eq!(summary("on").0, expected);
        }
    }
}

#[test]
fn the_eigenvalue_testers_count_the_same_too() {
    let Some(bench) = Bench::new().filter(|_| have_scalapack()) else { return };
    for tester in ["xdsep", "xdgsep", "xcsep"] {
        let counts = |mode| {
            let (text, _) = preloaded(&bench, tester, mode);
            assert!(text.contains(" 0 tests completed and failed"), "{text}");
            Vec::from_iter(text.lines().filter(|line| line.contains(" tests ")).map(str::to_owned))
        };
        let expected = counts("off");
        assert_eq!([counts("always"), counts("on")], [expected.clone(), expected]);
    }
}

#[test]
fn cp2k_finds_the_same_energy() {
    let Some(bench) = Bench::new().filter(|_| have(&["cp2k.psmp"])) else { return };
    let run = |options: &str| {
        let text = bench
            .run(&format!("CP2K_DATA_DIR=/usr/share/cp2k {OPEN_MPI} -n 2 {options} cp2k.psmp -i water.inp"));
        let energy =
            text.lines().find(|line| line.contains("ENERGY| Total")).and_then(|line| line.rsplit(' ').next());
        (energy.unwrap_or_else(|| panic!("{text}")).parse::<f64>().unwrap(), text)
    };
    let (energy, text) = run("-x LD_PRELOAD=$OURS/lib/libpxgemm.so -x ALLFOLD_LOG=info");
    assert!((energy - run("").0).abs() < 1e-9, "{text}");
    assert_ours(&Vec::from_iter(text.lines().map(str::to_owned)), "d", "GEMM POTRF SYMM SYTRD TRSM");
}

#[test]
fn factorisations_take_any_offset_and_report_through_info() {
    let Some(bench) = Bench::new().filter(|_| have_scalapack()) else { return };
    bench.run(&format!("cc -O1 -Wall -Werror solvers.c -o solvers {SHARED} -lscalapack-openmpi"));
    bench.passes(&format!("ALLFOLD_PXGEMM=on {OPEN_MPI} -n 4 ./solvers"));
    bench.passes(&format!("ALLFOLD_TRACE=trace.json {OPEN_MPI} -n 6 ./solvers; grep -q PDPOTRF trace.json"));
    // Without ScaLAPACK, as in a static link.
    bench.run(&format!("cc -O1 solvers.c forked_blacs.c -o solvers {SHARED}"));
    assert!(bench.passes("ALLFOLD_PXGEMM=on RANKS=3 ./solvers").contains("UPLO is 'X', but must be U or L"));
}

#[test]
fn any_descriptors_on_grids_that_come_and_go() {
    let Some(bench) = Bench::with_scalapack() else { return };
    for ranks in [1, 4, 9] {
        bench.passes(&format!("{OPEN_MPI} -n {ranks} ./calls products redistributions"));
    }
}

#[test]
fn the_same_library_serves_mpich() {
    let Some(bench) = Bench::new().filter(|_| have_scalapack() && have(&["mpirun.mpich", "pkg-config"]))
    else {
        return;
    };
    bench.run(&format!(
        "{BUILD} $(pkg-config --cflags --libs allfold-pxgemm) -l:libscalapack-mpich.so.2.2 -lm"
    ));
    bench.passes("UCX_TLS=sm,self mpirun.mpich -n 2 ./calls products 300");
}

#[test]
fn two_slurm_nodes_multiply() {
    // Slurm 22.05's default fence lets a node through early, and a message that overtakes `MPI_Init`
    // crashes Open MPI.
    let job = "SLURM_PMIX_FENCE=ring srun --mpi=pmix -N 2 -n 4 ./calls 500 redistributions 2>&1";
    let Some((bench, mut cluster)) = Bench::with_scalapack().zip(slurm(2, job)) else { return };
    cluster.envs([
        ("OMPI_MCA_pml", "ob1"),
        ("OMPI_MCA_btl", "self,tcp"),
        ("ALLFOLD_LOG", "allfold=debug"),
        ALWAYS,
    ]);
    let text = stdout_of(cluster.env("OMP_NUM_THREADS", "1").current_dir(&bench.folder));
    assert!(
        text.contains("PZGEMM of [501, 498, 503]") && text.contains("all right") && !text.contains("left to"),
        "{text}"
    );
}

#[test]
fn the_manuals_srun_line_works_as_typed() {
    let manual = include_str!("../../../docs/from-scalapack.md");
    let line = manual.lines().find(|line| line.starts_with("srun ")).unwrap();
    let job = format!("salloc -N 2 -n 4 sh -ec '{line} 300' 2>&1");
    let Some((bench, mut cluster)) = Bench::new().filter(|_| have_scalapack()).zip(slurm(2, &job)) else {
        return;
    };
    bench.run(&format!("{BUILD} -I$OURS/include -lscalapack-openmpi -lm; mv calls app"));
    cluster.envs([("OMPI_MCA_pml", "ob1"), ("OMPI_MCA_btl", "self,tcp"), ("SLURM_PMIX_FENCE", "ring")]);
    cluster.envs([("ALLFOLD_LOG", "allfold=debug"), ("OMP_NUM_THREADS", "1")]).env("DIR", &bench.prefix);
    let text = stdout_of(cluster.current_dir(&bench.folder));
    assert!(text.matches("all right").count() == 1 && text.contains("PDGEMM of"), "{text}");
}

#[test]
fn cosmas_names_link_but_never_stand_in_for_its_libraries_at_run_time() {
    let Some(bench) = Bench::new().filter(|_| have_scalapack()) else { return };
    let names =
        "cosma cosma_pxgemm cosma_prefixed_pxgemm costa costa_scalapack costa_prefixed_scalapack Tiled-MM";
    // A program that needs something of the real library, which is later on the loader's path.
    bench.run(&format!(
        "echo 'int real(void) {{ return 0; }}' >real.c; echo 'int real(void); int main() {{ return real(); }}' >user.c
         echo 'void pdgemm_(void); int main(int n, char** v) {{ if (n > 1) pdgemm_(); }}' >ours.c; mkdir real
         for name in {names}; do
             cc -shared -fPIC real.c -Wl,-soname,lib$name.so -o real/lib$name.so; cc user.c -Lreal -l$name -o user
             LD_LIBRARY_PATH=$OURS/lib:real ./user
             cc ours.c -L$OURS/lib -l$name -o ours; LD_LIBRARY_PATH=$OURS/lib ./ours
         done"
    ));
    bench.run(&format!(
        "{BUILD} forked_blacs.c -static -I$OURS/include -L$OURS/lib -lcosma -lcosta -lopenblas -lm"
    ));
    assert!(bench.passes("RANKS=2 ALLFOLD_LOG=allfold=debug ./calls 100").contains("PDGEMM of"));
}

#[test]
fn a_product_keeps_its_buffers_within_ulimit() {
    let Some(bench) = Bench::new() else { return };
    bench.run(&format!("{BUILD} forked_blacs.c {SHARED}"));
    let steps = |limit: &str| {
        let text = bench.passes(&format!("ulimit -d {limit}; RANKS=4 ALLFOLD_LOG=allfold=debug ./calls 900"));
        text.lines().find(|line| line.contains("PZGEMM of")).unwrap().to_owned()
    };
    assert_ne!(steps("unlimited"), steps("50000"));
}

#[test]
fn without_a_network_path_scalapack_takes_over_and_that_is_said_once() {
    let Some(bench) = Bench::with_scalapack() else { return };
    let text = bench.passes(&format!("ALLFOLD_TRANSPORT=ucx UCX_TLS=none {OPEN_MPI} -n 2 ./calls 100 110"));
    assert_eq!(text.matches("falling back to ScaLAPACK").count(), 1, "{text}");
}

#[test]
fn tcp_beside_a_faster_network_is_left_to_scalapack() {
    let Some(bench) = Bench::with_scalapack().filter(|_| am_root() && have_ucx() && have(&["unshare", "ip"]))
    else {
        return;
    };
    // A machine of its own, which has only loopback and claims to have Slingshot.
    let machine = "ip link set lo up; mount -t sysfs none /sys; mkdir -p class/cxi/cxi0; cp -a /sys/class/net class; \
                   mount --bind class /sys/class";
    let job = format!("ALLFOLD_TRANSPORT=ucx UCX_TLS=tcp {OPEN_MPI} -n 2 ./calls 100");
    let text = bench.passes(&format!("unshare --mount --net sh -ec '{machine}; {job}'"));
    assert!(
        text.contains("falling back to ScaLAPACK")
            && text.contains("only TCP, though this machine has a faster network"),
        "{text}"
    );
}

#[test]
fn variables_take_effect() {
    let Some(bench) = Bench::with_scalapack() else { return };
    let with = |variable: &str, order: usize| {
        format!("ALLFOLD_LOG=allfold=debug {variable} {OPEN_MPI} -n 4 ./calls {order}")
    };
    assert!(!bench.passes(&with("ALLFOLD_PXGEMM=off", 100)).contains("GEMM of"));
    assert!(!bench.passes(&with("ALLFOLD_PXGEMM=on", 100)).contains("GEMM of"));
    assert!(bench.passes(&with("ALLFOLD_PXGEMM=on", 300)).contains("GEMM of"));
    assert!(!bench.passes(&with("COSMA_DIM_THRESHOLD=99", 100)).contains("GEMM of"));
    assert!(bench.passes(&with("COSMA_DIM_THRESHOLD=98 ALLFOLD_BLAS=builtin", 100)).contains("by builtin"));
    let usual = bench.passes(&with("", 600));
    assert!(
        usual.contains(" stationary")
            && !bench.passes(&with("COSMA_ADAPT_STRATEGY=OFF", 600)).contains(" stationary")
    );
    assert_ne!(bench.passes(&with("COSMA_CPU_MAX_MEMORY=2", 600)), usual);

    let text = bench.fails(&with("COSMA_CPU_MAX_MEMORY=0", 100));
    for rank in 0..4 {
        let line = text.lines().find(|line| line.contains(&format!("PDGEMM on rank {rank}: ")));
        assert!(
            line.is_some_and(|line| line.contains("bytes of buffers on each rank, but the limit is 0")),
            "{text}"
        );
    }
    assert!(bench.fails(&with("COSMA_CPU_MAX_MEMORY=1G", 100)).contains("COSMA_CPU_MAX_MEMORY is \"1G\""));
    assert!(bench.fails(&with("ALLFOLD_LOG=verbose", 100)).contains("ALLFOLD_LOG is \"verbose\""));
}

#[test]
fn a_bad_argument_is_reported_as_pblas_does() {
    let Some(bench) = Bench::with_scalapack() else { return };
    for switch in ["always", "off"] {
        let text = bench.fails(&format!("ALLFOLD_PXGEMM={switch} {OPEN_MPI} -n 1 ./calls bad-argument"));
        assert!(text.contains("PBLAS ERROR 'Parameter number 1905 had an illegal value'"), "{text}");
    }
}

/// The manual's link line, with MKL's archives for the integers of `interface`.
#[cfg(target_arch = "x86_64")]
fn static_mkl(interface: &str) -> Option<String> {
    let folder = allfold_testkit::tools().join("mkl/lib");
    if !folder.exists() {
        skip("MKL is not installed: run `cargo xtask setup`");
        return None;
    }
    Some(format!(
        "-I$OURS/include -Wl,-u,pdgemm_,-z,muldefs $OURS/lib/libpxgemm.a -L{} -lmkl_scalapack_{interface} \
         -Wl,--start-group -lmkl_intel_{interface} -lmkl_sequential -lmkl_core -lmkl_blacs_openmpi_{interface} \
         -Wl,--end-group -ldl -lpthread -lm",
        folder.display()
    ))
}

#[test]
#[cfg(target_arch = "x86_64")]
fn the_archive_serves_a_static_scalapack_with_either_integers() {
    let Some(bench) = Bench::new().filter(|_| have(&["mpicc.openmpi"])) else { return };
    for (interface, integer) in [("lp64", "int"), ("ilp64", "long")] {
        let Some(libraries) = static_mkl(interface) else { return };
        bench.run(&format!("mpicc.openmpi -O1 -DPXGEMM_INT={integer} calls.c -o calls {libraries}"));
        let script = format!("ALLFOLD_LOG=allfold=debug {OPEN_MPI} -n 3 ./calls products redistributions");
        assert!(bench.passes(&script).contains("by the application's BLAS"));
        bench.run(&format!("mpicc.openmpi -O1 -DPXGEMM_INT={integer} solvers.c -o solvers {libraries}"));
        bench.passes(&format!("ALLFOLD_PXGEMM=on {OPEN_MPI} -n 3 ./solvers"));
    }
}

/// A linker drops a library of which the program itself calls nothing. And MKL has all names without an
/// underscore, ours among them, in one object.
#[test]
#[cfg(target_arch = "x86_64")]
fn the_manuals_link_lines_catch_scalapacks_own_products() {
    let Some(bench) = Bench::new().filter(|_| have(&["mpicc.openmpi", "pkg-config"])) else { return };
    let Some(archives) = static_mkl("lp64") else { return };
    let shared = "-Wl,--no-as-needed $(pkg-config --libs allfold-pxgemm) -lscalapack-openmpi";
    for flags in [format!("-Dnumroc_=numroc {archives}"), shared.into()] {
        let script =
            format!("mpicc.openmpi inner.c {flags}; ALLFOLD_LOG=allfold=debug {OPEN_MPI} -n 2 ./a.out");
        assert!(bench.passes(&script).contains("PDGEMM of"));
    }
}

#[test]
fn a_program_without_any_shared_library_passes() {
    let Some(bench) = Bench::new().filter(|_| have_scalapack()) else { return };
    bench.run(&format!("{BUILD} forked_blacs.c -static -I$OURS/include -L$OURS/lib -lpxgemm -lopenblas -lm"));
    assert!(bench.passes("RANKS=2 ALLFOLD_LOG=allfold=debug ./calls 200").contains("application's BLAS"));
    assert!(bench.fails("RANKS=2 ./calls bad-argument").contains("1905"));
}

fn four_ranks_share_a_gpu(hardware: Hardware, device: &str, order: usize) {
    let Some((bench, variables)) = Bench::new().zip(hardware.variables()) else { return };
    bench.run(&format!("{BUILD} forked_blacs.c {SHARED}"));
    let script = format!("RANKS=4 ALLFOLD_DEVICE={device} ALLFOLD_LOG=allfold=debug ./calls {order} 2>&1");
    let text = stdout_of(bench.command(&script).envs(variables));
    assert!(text.contains("all right") && text.matches("streaming host matrices").count() == 2, "{text}");
}

/// Five or six ranks share two simulated GPUs, or one real one.
fn solvers_run_on_gpus(hardware: Hardware) {
    let Some((bench, variables)) = Bench::new().filter(|_| have_scalapack()).zip(hardware.variables()) else {
        return;
    };
    for (program, ranks, routines) in
        [("solvers", 5, "PDGETRF PDGETRS PDPOTRS PDTRTRI"), ("eigen", 6, "PSSYEVD PDSYEVD PCHEEVD PZHEEVD")]
    {
        bench.run(&format!("cc -O1 -Wall -Werror {program}.c -o {program} {SHARED} -lscalapack-openmpi"));
        let script = format!(
            "SIMULATED_GPUS=2 ALLFOLD_DEVICE=gpu ALLFOLD_LOG=info {OPEN_MPI} -n {ranks} ./{program} 50 2>&1"
        );
        let text = stdout_of(bench.command(&script).envs(variables.clone()));
        let is_on_gpu = |routine| text.lines().any(|row| row.starts_with(routine) && row.contains("  GPU"));
        assert!(text.contains("all right") && routines.split(' ').all(is_on_gpu), "{text}");
    }
}

#[test]
fn solvers_on_simulated_gpus() {
    solvers_run_on_gpus(Hardware::Simulated);
    solvers_run_on_gpus(Hardware::SimulatedHip);
}

#[test]
fn solvers_on_a_real_gpu() {
    solvers_run_on_gpus(Hardware::Real);
}

#[test]
fn without_a_gpu_scalapacks_eigensolver_runs_on_our_reduction() {
    let Some(bench) = Bench::new().filter(|_| have_scalapack() && have(&["nm"])) else { return };
    bench.run(&format!("cc -O1 eigen.c -o eigen {SHARED} -lscalapack-openmpi"));
    let text = bench.passes(&format!("ALLFOLD_PXGEMM=on ALLFOLD_LOG=info {OPEN_MPI} -n 2 ./eigen 270"));
    let is_ours = |routine| text.lines().any(|row| row.starts_with(routine) && row.ends_with("  CPU"));
    assert!(["PSSYTRD", "PDSYTRD", "PCHETRD", "PZHETRD"].into_iter().all(is_ours), "{text}");
    let defined =
        bench.run("nm --extern-only --defined-only $OURS/lib/libpxgemm.a 2>/dev/null | grep -i ' T p[sdcz]'");
    assert!(defined.contains("pdpotrf_") && !defined.to_lowercase().contains("evd"), "{defined}");
}

#[test]
fn simulated_gpu() {
    four_ranks_share_a_gpu(Hardware::Simulated, "gpu", 150);
}

#[test]
fn real_gpu() {
    four_ranks_share_a_gpu(Hardware::Real, "auto", 1700);
}

#[test]
fn cosmas_layouts_work_under_both_mpis() {
    let Some(bench) = Bench::new().filter(|_| have(&["mpicxx.openmpi", "mpicxx.mpich", "cmake"])) else {
        return;
    };
    let project = "cmake_minimum_required(VERSION 3.18)\nproject(user CXX)\nfind_package(cosma 2.6 REQUIRED)\n\
                   add_executable(layouts layouts.cc)\ntarget_link_libraries(layouts cosma::cosma)\n";
    std::fs::write(bench.folder.path().join("CMakeLists.txt"), project).unwrap();
    bench.run("CXX=mpicxx.openmpi cmake -B build -DCMAKE_PREFIX_PATH=$OURS; cmake --build build");
    bench.passes(&format!("{OPEN_MPI} -n 5 build/layouts"));
    bench.run("mpicxx.mpich layouts.cc -o layouts -I$OURS/include -L$OURS/lib -Wl,-rpath,$OURS/lib -lcosma");
    bench.passes("UCX_TLS=sm,self mpirun.mpich -n 3 ./layouts");
}

#[test]
fn the_library_exports_what_the_header_declares() {
    let Some(bench) = Bench::new().filter(|_| have(&["nm"])) else { return };
    let header = bench.run("cc -E -P -DMPI_VERSION -DPXGEMM_ALL_ROUTINES $OURS/include/pxgemm.h");
    let declared = header.split("void ").skip(1).filter_map(|rest| Some(rest.split_once('(')?.0.to_owned()));
    let by_value = ["i", "s", "d", "c", "z"].map(|letter| format!("Cp{letter}gemr2d"));
    let exported = bench.run("nm --dynamic --defined-only --format=just-symbols $OURS/lib/libpxgemm.so");
    assert_eq!(
        exported.lines().map(String::from).collect::<BTreeSet<_>>(),
        declared.chain(by_value).collect()
    );
}
