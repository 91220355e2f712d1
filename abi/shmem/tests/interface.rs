//! The installed library, as programs that are built with `oshcc` see it.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;

use allfold_testkit::jobs::{Outputs, slurm};
use allfold_testkit::layouts::{self, LAYOUTS, Layout};
use allfold_testkit::{have, have_ucx, prefix, stdout_of};
use tempfile::TempDir;

struct Folder {
    folder: TempDir,
    home: PathBuf,
}

impl Folder {
    fn with(files: &[(&str, &str)]) -> Option<Self> {
        let (home, folder) = (prefix()?.join("lib/allfold"), TempDir::with_prefix("a space ").unwrap());
        files.iter().for_each(|(name, text)| std::fs::write(folder.path().join(name), text).unwrap());
        Some(Self { folder, home })
    }

    /// Builds `source` as the program `name`.
    fn program(name: &str, source: &str) -> Option<Self> {
        let folder = Self::with(&[(&format!("{name}.c"), source)])?;
        stdout_of(&mut folder.tool(&format!("oshcc -std=gnu11 -Wall -Werror -pthread {name}.c -o {name}")));
        Some(folder)
    }

    fn families() -> Option<Self> {
        Self::program("families", include_str!("families.c"))
    }

    /// Runs a command line in `layout`. The launcher ends no PE: each must do that itself.
    fn run_in(&self, layout: Layout, line: &str) -> Command {
        let mut run = self.tool("../../../bin/allfold run --keep-going");
        layout.place_ranks(&mut run).args(line.split(' ')).env("ALLFOLD_TIMEOUT", "60");
        run
    }

    fn tool(&self, line: &str) -> Command {
        let mut words = line.split(' ');
        let mut command = Command::new(self.home.join("bin").join(words.next().unwrap()));
        command.args(words).current_dir(&self.folder);
        command
    }
}

#[test]
fn every_family_works_on_one_node_and_over_ucx() {
    let Some(folder) = Folder::families() else { return };
    assert_eq!(stdout_of(&mut Command::new(folder.folder.path().join("families"))), "passed\n");
    for pes in [2, 5] {
        assert_eq!(
            stdout_of(&mut folder.tool(&format!("oshrun -np {pes} families"))),
            "passed\n".repeat(pes)
        );
    }
    if have_ucx() {
        assert_eq!(
            stdout_of(&mut folder.tool("oshrun -x ALLFOLD_TRANSPORT=ucx -np 3 ./families")),
            "passed\n".repeat(3)
        );
    }
}

#[test]
fn every_family_works_with_several_pes_on_several_nodes() {
    let Some(folder) = Folder::families().filter(|_| layouts::available()) else { return };
    for layout in ["2+2", "3+2+2 cyclic"].map(Layout::named) {
        assert_eq!(stdout_of(&mut folder.run_in(layout, "./families")), "passed\n".repeat(layout.size()));
    }
}

#[test]
fn barriers_teams_and_locks_wait_for_a_late_pe_in_every_layout() {
    let folder = Folder::program("late", include_str!("late.c"));
    let Some(folder) = folder.filter(|_| layouts::available()) else { return };
    for &layout in LAYOUTS {
        assert_eq!(stdout_of(&mut folder.run_in(layout, "./late")), "passed\n".repeat(layout.size()));
    }
}

#[test]
fn teams_that_carry_nothing_come_and_go_in_silence() {
    let program = "#include <shmem.h>\nint main(void) { shmem_team_t team; shmem_init();\n\
        for (int i = 0; i < 60; i++) {\n\
        shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, 3, 0, 0, &team); shmem_team_destroy(team); } }\n";
    let Some(folder) = Folder::with(&[("teams.c", program)]).filter(|_| have_ucx()) else { return };
    stdout_of(&mut folder.tool("oshcc teams.c"));
    assert_eq!(stdout_of(&mut folder.tool("oshrun -x ALLFOLD_TRANSPORT=ucx -np 3 ./a.out")), "");
}

#[test]
fn every_family_works_on_two_slurm_nodes() {
    let script = "srun --mpi=pmix -N 2 -n 4 ./families && srun --mpi=pmi2 -N 2 -n 3 -m cyclic ./families";
    let Some((folder, mut cluster)) = Folder::families().zip(slurm(2, script)) else { return };
    assert_eq!(stdout_of(cluster.current_dir(&folder.folder)), "passed\n".repeat(7));
}

#[test]
fn a_program_s_own_mpi_may_start_first() {
    let program = "#include <mpi.h>\n#include <shmem.h>\n#include <stdio.h>\n\
        int main(void) { static int rank; MPI_Init(0, 0); MPI_Comm_rank(MPI_COMM_WORLD, &rank); shmem_init();\n\
        printf(\"%d\\n\", shmem_int_g(&rank, 1)); shmem_finalize(); return MPI_Finalize(); }\n";
    let script = "salloc -Q -N 2 -n 4 mpirun.openmpi --bind-to none --mca pml ob1 --mca btl self,tcp ./a.out";
    let folder = Folder::with(&[("both.c", program)]).filter(|_| have(&["mpicc.openmpi"]));
    let Some((folder, mut cluster)) = folder.zip(slurm(2, script)) else { return };
    stdout_of(folder.tool("oshcc both.c").env("OSHMEM_CC", "mpicc.openmpi"));
    assert_eq!(stdout_of(cluster.current_dir(&folder.folder).env("WITH_SLURM_CPUS", "2")), "1\n".repeat(4));
}

#[test]
fn a_limit_on_the_size_of_files_is_kept_or_named() {
    let program = "#include <shmem.h>\nint main(void) { shmem_init(); return !shmem_malloc(1 << 20); }\n";
    let Some(folder) = Folder::with(&[("small.c", program)]) else { return };
    stdout_of(&mut folder.tool("oshcc small.c"));
    stdout_of(&mut folder.tool("oshrun -np 2 prlimit --fsize=100000000 ./a.out"));
    let ended = Outputs::of(&mut folder.tool("oshrun -np 2 prlimit --fsize=1000000 ./a.out"));
    assert!(
        ended.status == Some(1) && ended.stderr.contains("`ulimit -f` allows 1000000 bytes"),
        "{ended:?}"
    );
}

#[test]
fn a_job_that_goes_wrong_ends_on_every_pe_and_says_why() {
    let Some(folder) = Folder::families() else { return };
    let ways = [
        ("address", 1, "shmem_long_p on PE 1: the 8 bytes at 0x"),
        ("pe", 1, "shmem_long_atomic_inc on PE 1: there is no PE 3 among 3"),
        ("free", 1, "is not a block of the symmetric heap"),
        ("sizes", 1, ": PEs disagree on the size: PE 0 has 100, PE 1 has 200"),
        ("collect", 1, ": no address space holds the "),
        ("alltoalls", 1, "shmem_long_alltoalls on PE 1: no address space holds the "),
        ("exit", 5, ""),
        ("global_exit", 7, ""),
        ("killed", 137, "PE 0: rank 1 on "),
    ];
    for (way, status, words) in ways {
        // The launcher ends no PE here: each must do that itself.
        let ended = Outputs::of(
            &mut folder.tool(&format!("../../../bin/allfold run --keep-going -n 3 ./families {way}")),
        );
        assert!(ended.status == Some(status) && ended.stderr.contains(words), "{way}: {ended:?}");
        assert!(
            ended.stdout.contains("PE 0 was here") && ended.stdout.contains("PE 2 was here"),
            "{way}: {ended:?}"
        );
    }
    let ended = Outputs::of(&mut folder.tool("oshrun -np 2 -x ALLFOLD_TIMEOUT=2.5 ./families late"));
    assert!(ended.stderr.contains("has waited 2.5 s for another rank in shmem_long_wait_until"), "{ended:?}");
    for (size, words) in [
        ("200t", "219902325555200 bytes a PE cannot be had: set SHMEM_SYMMETRIC_SIZE"),
        ("lots", "SHMEM_SYMMETRIC_SIZE is \"lots\""),
    ] {
        let ended = Outputs::of(folder.tool("oshrun -np 2 ./families").env("SHMEM_SYMMETRIC_SIZE", size));
        assert!(ended.status == Some(1) && ended.stderr.contains(words), "{ended:?}");
    }
}

/// On one node, and with the last PE on another than PE 0.
fn one_node_and_two() -> impl Iterator<Item = Layout> {
    ["5", "2+2"].map(Layout::named).into_iter().filter(|_| layouts::available())
}

/// Runs the `cases` of `stuck.c` side by side, since they mostly sleep.
fn with_stuck<T: Sync>(cases: &[(&str, T)], check: impl Fn(&T, usize, &Outputs) -> bool + Sync) {
    let Some(folder) = &Folder::program("stuck", include_str!("stuck.c")) else { return };
    for layout in one_node_and_two() {
        std::thread::scope(|scope| {
            for (how, expected) in cases {
                let check = &check;
                scope.spawn(move || {
                    let ended = Outputs::of(&mut folder.run_in(layout, &format!("./stuck {how}")));
                    assert!(check(expected, layout.size() - 1, &ended), "{how} in {layout:?}: {ended:?}");
                });
            }
        });
    }
}

/// Each case must fail with all of its words, in which `LAST` is the last PE.
fn assert_stuck(cases: &[(&str, &[&str])]) {
    with_stuck(cases, |words, last, ended| {
        let is_said = |word: &&str| ended.stderr.contains(&word.replace("LAST", &last.to_string()));
        ended.status == Some(1) && words.iter().all(is_said) && !ended.stderr.contains("ALLFOLD_TIMEOUT")
    });
}

#[test]
fn a_wait_that_no_pe_can_end_is_an_error() {
    let nobody: &[&str] =
        &["rank 0 waits in shmem_long_wait_until, but every other rank has left or finalised"];
    assert_stuck(&[
        ("wait", nobody),
        ("joined", nobody),
        ("two_threads", nobody),
        ("lock", &["rank LAST on node", "finalised while rank 0 awaited it in shmem_set_lock"]),
        ("relock", &["rank 0 waits for itself in shmem_set_lock"]),
        ("team", &["rank LAST on node", "finalised while rank 0 awaited it in call 1 (shmem_team_sync)"]),
        ("active_set", &["shmem_barrier on PE 0: rank 1 on node", "finalised while rank 0 awaited it"]),
        ("exec", &["rank LAST on node"]),
    ]);
}

#[test]
fn a_wait_that_a_thread_or_a_slow_pe_can_end_goes_on() {
    with_stuck(&[("own_thread", ()), ("slow_pe", ()), ("again", ())], |(), _, ended| ended.status == Some(0));
}

#[test]
fn messages_have_the_program_s_own_names_and_numbers() {
    assert_stuck(&[
        (
            "malloc_or_barrier",
            &["operation of call 4: ", "has shmem_barrier_all", "rank LAST has shmem_malloc"],
        ),
        ("malloc_or_finalize", &["operation of call 4: rank 0 has shmem_malloc", "has shmem_finalize"]),
        ("malloc_or_free", &["operation: PE 0 has shmem_malloc, PE LAST has shmem_free"]),
        ("count", &["count of call 4 (shmem_long_fcollect): ", "has 1, rank LAST has 2"]),
    ]);
}

#[test]
fn a_thread_s_writes_to_variables_survive_start_up() {
    let Some(folder) = Folder::program("variables", include_str!("variables.c")) else { return };
    for how in ["thread", "closed", "forked"] {
        stdout_of(&mut folder.tool(&format!("oshrun -np 2 --bind-to none ./variables {how}")));
    }
    let mut build = Command::new("cc");
    build.args(["-pthread", "variables.c", "-o", "loads", "-ldl", "-I"]).arg(folder.home.join("include"));
    stdout_of(
        build.arg(format!("-DLIBRARY={:?}", folder.home.join("lib/libshmem.so"))).current_dir(&folder.folder),
    );
    stdout_of(&mut Command::new(folder.folder.path().join("loads")));
}

#[test]
fn two_builds_share_a_heap_but_no_variables() {
    let Some(folder) = Folder::with(&[("variables.c", include_str!("variables.c"))]) else { return };
    for id in ["sha1", "none"] {
        for (name, entries) in [("0", 1), ("1", 5000)] {
            let line =
                format!("oshcc -pthread -Wl,--build-id={id} -DENTRIES={entries} variables.c -o build{name}");
            stdout_of(&mut folder.tool(&line));
        }
        let run = |line: &str| Outputs::of(folder.tool("oshrun -np 2 sh -c").arg(line));
        assert_eq!(run("exec ./build1 variable").status, Some(0));
        assert_eq!(run("exec ./build$RANK heap").status, Some(0));
        let ended = run("exec ./build$RANK variable");
        assert!(ended.status == Some(1) && ended.stderr.contains("runs another executable"), "{ended:?}");
    }
}

#[test]
fn a_bad_setting_on_one_pe_ends_all_with_that_cause() {
    let program = "#include <shmem.h>\nint main(void) { shmem_init(); }\n";
    let script = r#"
        for setting in ALLFOLD_TIMEOUT=soon NCCL_SOCKET_IFNAME=none; do for mpi in pmix pmi2; do
            srun --mpi=$mpi -N 2 -n 4 sh -c "test \$SLURM_PROCID != 2 || export $setting; exec ./start" 2>&1 |
                grep -c "^allfold: .*${setting%=*}" || true
        done; done"#;
    let Some(folder) = Folder::program("start", program) else { return };
    let mut run = folder.tool("../../../bin/allfold run --keep-going -n 3 sh -c");
    let ended = Outputs::of(run.arg("test $RANK != 1 || export ALLFOLD_DEVICE=tpu; exec ./start"));
    assert_eq!(ended.stderr.matches("ALLFOLD_DEVICE is \"tpu\"").count(), 3, "{ended:?}");
    assert_eq!(ended.stderr.matches(": rank 1 on ").count(), 2, "{ended:?}");
    if let Some(mut cluster) = slurm(2, script) {
        assert_eq!(stdout_of(cluster.current_dir(&folder.folder)), "4\n".repeat(4));
    }
}

#[test]
fn the_library_exports_exactly_what_the_header_declares() {
    let Some(folder) = Folder::with(&[("all.c", "#include <pshmem.h>\n")]) else { return };
    let text = stdout_of(&mut folder.tool("oshcc -std=c99 -E -P all.c"))
        .replace("__attribute__((__noreturn__))", "");
    let name = |declaration: &str| Some(declaration.split_once('(')?.0.rsplit([' ', '*']).next()?.to_owned());
    let declared: BTreeSet<String> =
        text.split_once("shmem_ctx_session_config_t;").unwrap().1.split(';').filter_map(name).collect();
    let symbols = stdout_of(
        Command::new("nm").args(["-D", "--defined-only", "-j"]).arg(folder.home.join("lib/libshmem.so")),
    );
    let exported: BTreeSet<String> = symbols.lines().map(str::to_owned).collect();
    assert!(declared.len() > 3000);
    assert_eq!(declared.symmetric_difference(&exported).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn oshcc_serves_build_systems_old_c_and_c_plus_plus() {
    let library = "#define int64 long\n#include <mpp/shmem.h>\nint pes(void) { return shmem_n_pes(); }\n";
    let program = "#include <shmemx.h>\n#include <iostream>\nextern \"C\" int pes();\nlong count;\n\
        int main() { shmem_init(); shmem_atomic_inc(SHMEM_CTX_DEFAULT, &count, 0); shmem_barrier_all();\n\
        std::cout << shmem_g(&count, 0) * pes() << '\\n'; shmem_sync(SHMEM_TEAM_WORLD); shmem_finalize(); }\n";
    let Some(folder) = Folder::with(&[("old.c", library), ("new.cc", program)]).filter(|_| have(&["c++"]))
    else {
        return;
    };
    for line in [
        "oshcc -v",
        "oshcc -std=c89 -pedantic -Wall -Wextra -Werror -fPIC -MD -c old.c",
        "oshcc -shared old.o -o libold.so",
        "oshc++ -pedantic -Wall -Wextra -Werror -no-pie new.cc ./libold.so -o new",
    ] {
        stdout_of(&mut folder.tool(line));
    }
    assert_eq!(stdout_of(&mut folder.tool("oshrun --oversubscribe -n 3 ./new")), "9\n9\n9\n");
    assert!(stdout_of(&mut folder.tool("oshcc --showme:link")).ends_with("-lshmem\n"));
}
