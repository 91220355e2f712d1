//! Under each kind of memory limit, a command runs or says what would fit. And what it names does fit.

use allfold_testkit::jobs::am_root;

use crate::{Folder, Ran};

/// Each limit, as a command that sets it, and the words by which a refusal names it.
const LIMITS: [(&str, &str); 3] = [
    ("ulimit -v 170000", "under `ulimit -v`"),
    ("ulimit -d 80000", "under `ulimit -d`"),
    ("export SLURM_MEM_PER_NODE=128", "of memory on "),
];

fn run_under(limit: &str, arguments: &str) -> Ran {
    Folder::new()
        .run(&format!("{limit}; ALLFOLD_BLAS=builtin OMP_NUM_THREADS=1 ./allfold {arguments} --ranks 2"))
}

/// What stands between `before` and `after` in the first line of a refusal.
fn advice(refusal: &Ran, before: &str, after: &str) -> String {
    let line = refusal.stderr.lines().next().unwrap();
    let advice = line.rsplit_once(before).and_then(|(_, rest)| rest.strip_suffix(after));
    advice.unwrap_or_else(|| panic!("no advice in {line}")).to_owned()
}

#[test]
fn hpl_names_an_order_that_fits_and_chooses_one() {
    for (limit, name) in LIMITS {
        let refusal = run_under(limit, "hpl --n 20000").ending(2).saying(name);
        let largest: usize = advice(&refusal, "the largest N that fits is ", "").parse().unwrap();
        assert!(largest > 1500, "{refusal:?}");
        run_under(limit, &format!("hpl --n {}", largest - 10)).ending(0);
    }
    run_under(LIMITS[0].0, "hpl").ending(0);
}

#[test]
fn bench_names_a_size_that_fits() {
    for (limit, name) in LIMITS {
        for operation in ["all-reduce", "put"] {
            let refusal = run_under(limit, &format!("bench {operation} --max 1G")).ending(2).saying(name);
            let largest = advice(&refusal, "; --max ", " would fit");
            run_under(limit, &format!("bench {operation} --min {largest} --max {largest}")).ending(0);
        }
    }
}

#[test]
fn gemm_names_a_product_that_fits() {
    for (limit, name) in LIMITS {
        let refusal = run_under(limit, "gemm --m 40000 --n 40000 --k 4000 --nb 64").ending(2).saying(name);
        let sizes = advice(&refusal, "; ", " would fit");
        run_under(limit, &format!("gemm {sizes} --nb 64 --repeat 1")).ending(0);
    }
}

#[test]
fn check_keeps_within_a_limit_or_says_what_it_needs() {
    run_under("ulimit -v 220000", "check --report page.html").ending(0);
    run_under("export SLURM_MEM_PER_NODE=112", "check --duration 1").ending(0);
    run_under("ulimit -d 40000", "check").ending(2).saying("raise the limit by at least ");
    run_under("export SLURM_MEM_PER_NODE=80", "check").ending(2).saying("the most ranks that fit there is 1");
}

#[test]
fn files_in_a_tmpfs_count_against_a_cgroup() {
    if !am_root() {
        return;
    }
    // The files of both versions, for a group that has 124 of its 1024 MiB left.
    let script = "mount -t tmpfs mock /sys/fs/cgroup; cd /sys/fs/cgroup; mkdir memory; used=$((900 << 20))
                  echo $((1 << 30)) | tee memory.max >memory/memory.limit_in_bytes
                  echo $used | tee memory.current >memory/memory.usage_in_bytes
                  printf \"%s $used\\n\" file shmem total_cache total_shmem | tee memory.stat >memory/memory.stat
                  cd - >/dev/null; ./allfold hpl --dry-run --json --memory 100% --grid 1x1";
    let folder = Folder::new();
    folder.write("script", script);
    let n = folder.run("unshare --mount sh -e script").ending(0).json()["n"][0].as_u64().unwrap();
    assert!((64..124).contains(&((8 * n * n) >> 20)), "{n}");
}
