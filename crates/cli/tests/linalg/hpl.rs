//! Linpack on one machine.

use allfold_testkit::gpu::Hardware;
use serde_json::json;

use crate::Folder;

/// The values of the reference's sample input: 864 small runs on three grids.
const SWEEP: &str = "HPL.out, 6, 4, 29 30 34 35, 4, 1 2 3 4, 0, 3, 2 1 4, 2 4 1, 16.0, 3, 0 1 2, 2, 2 4, 1, 2, \
                     3, 0 1 2, 1, 0, 1, 0, 2, 64, 0, 0, 1, 8";

/// One run on 1 x 2.
pub(crate) fn one_run(device: u8, n: &str, threshold: &str) -> String {
    format!(
        "out.txt, {device}, 1, {n}, 1, 32, 0, 1, 1, 2, {threshold}, 1, 2, 1, 4, 1, 2, 1, 1, 1, 1, 1, 1, 2, 64, 0, 0, 1, 8"
    )
}

#[test]
fn xhpl_passes_a_sweep_of_864_runs() {
    let ran = Folder::new().with_dat(SWEEP).run("./xhpl").ending(0);
    let results: Vec<Vec<&str>> = ran
        .stdout
        .lines()
        .filter(|line| line.starts_with("WR"))
        .map(|line| line.split_whitespace().collect())
        .collect();
    assert_eq!((results.len(), ran.stdout.matches("...... PASSED").count()), (864, 864));
    assert_eq!(results[0][..5], ["WR00L2L2", "29", "1", "2", "2"]);
    assert_eq!(results[863][..5], ["WR00R2R4", "35", "4", "4", "1"]);
    assert!(ran.stdout.lines().nth(1).unwrap().starts_with("allfold "));
    assert_eq!(ran.stderr.matches("no effect").count(), 1, "{}", ran.stderr);
}

#[test]
fn the_report_goes_to_the_device_that_the_file_names() {
    let ran = Folder::new().with_dat(&one_run(7, "100", "16")).run("./xhpl").ending(0).saying("PASSED");
    assert_eq!(ran.stdout, "");
    let folder = Folder::new().with_dat(&one_run(8, "100", "16"));
    let dry = folder.run("./allfold hpl HPL.dat --dry-run --json && ! test -e out.txt").ending(0).json();
    let expected = json!({ "n": [100], "nb": [32], "grids": [[1, 2]], "threshold": 16.0, "run_count": 1, "output": "file:out.txt" });
    assert_eq!(dry, expected);
    // Two of the ranks are spare.
    let run = &folder.run("./allfold hpl HPL.dat --ranks 4 --json").ending(0).json()["runs"][0];
    assert!(run["n"] == 100 && run["q"] == 2 && run["residual"].as_f64().unwrap() < 1.0, "{run}");
    assert!(folder.read("out.txt").contains("1 tests completed and passed"));
}

#[test]
fn a_failed_residual_or_a_low_rate_is_status_1() {
    let ran = Folder::new().with_dat(&one_run(6, "100", "1e-9")).run("./xhpl").ending(1);
    assert!(ran.stdout.contains("...... FAILED") && ran.stdout.contains("1 tests completed and failed"));
    let slow = Folder::new().run("./allfold hpl --n 200 --min-gflops 1e9 --json");
    assert_eq!(slow.ending(1).saying("below --min-gflops").json()["passed"], false);
}

#[test]
fn bad_input_is_status_2_and_spoils_no_report() {
    Folder::new().run("./xhpl").ending(2).saying("cannot read HPL.dat");
    let refused = |n, script| {
        let folder = Folder::new().with_dat(&one_run(8, n, "16"));
        folder.write("out.txt", "an earlier record");
        let ran = folder.run(script).ending(2);
        assert_eq!(folder.read("out.txt"), "an earlier record");
        ran
    };
    refused("1e5", "./xhpl").saying("Illegal input in file HPL.dat: line 6: ");
    refused("100", "./xhpl --ranks 1").saying("Need at least 2 processes for these tests");
    refused("3000000", "./xhpl").saying("the largest N that fits is ");
    refused("3000000", "./allfold run -n 2 ./xhpl").saying("the largest N that fits is ");
}

#[test]
fn a_chosen_problem_fits_its_budget_and_can_be_saved() {
    let folder = Folder::new();
    let ran = folder.run("./allfold hpl --ranks 2 --memory 128M --write-dat saved.dat --json").ending(0);
    let run = &ran.saying("measured for GEMM").saying("time spent on rank 0: products").json()["runs"][0];
    assert!((2000..4096).contains(&run["n"].as_u64().unwrap()), "{run}");
    assert!(run["peak_bytes"].as_u64().unwrap() <= 64 << 20, "{run}");
    let saved = folder.run("./allfold hpl saved.dat --dry-run --json").ending(0).json();
    assert_eq!(
        [&saved["n"][0], &saved["nb"][0], &saved["grids"][0]],
        [&run["n"], &run["nb"], &json!([1, 2])]
    );
}

#[test]
fn a_grid_of_two_columns_keeps_one_panel() {
    let report = Folder::new().run("./allfold hpl --n 4096 --nb 512 --grid 1x2 --json").ending(0).json();
    // A rank has 64 MiB of the matrix, and a panel has 16.
    assert!(report["runs"][0]["peak_bytes"].as_u64().unwrap() < (64 + 16 + 24) << 20, "{report}");
}

#[test]
fn lines_that_a_grid_has_no_use_for_are_named() {
    let ran = Folder::new().with_dat(&one_run(6, "100", "16")).run("./xhpl --grid 2x1").ending(0);
    assert_eq!(ran.stderr.matches("BCAST and DEPTH have no effect").count(), 1, "{}", ran.stderr);
}

#[test]
fn one_rank_fills_the_cores_with_threads() {
    let threads = |variable: &str| {
        let script = format!("{variable} ./allfold hpl --n 1200 --grid 1x1 --json");
        Folder::new().run(&script).ending(0).json()["runs"][0]["threads"].clone()
    };
    assert_eq!(threads(""), allfold_sys::cores().len());
    assert_eq!(threads("OMP_NUM_THREADS=3"), 3);
}

#[test]
fn the_blas_of_aocl_is_found_under_its_root() {
    let openblas = format!("/usr/lib/{}-linux-gnu/libopenblas.so.0", std::env::consts::ARCH);
    if !std::path::Path::new(&openblas).exists() {
        return allfold_testkit::skip("OpenBLAS is not installed: run `cargo xtask setup`");
    }
    let script =
        format!("mkdir lib; ln -s {openblas} lib/libblis.so; AOCL_ROOT=$PWD ./allfold hpl --n 900 --json");
    let report = Folder::new().run(&script).ending(0).json();
    assert!(report["runs"][0]["backend"].as_str().unwrap().contains("/lib/libblis.so"), "{report}");
}

fn grids_share_a_gpu(hardware: Hardware, n: usize, nb: usize) {
    // Without MPS, the GPU cannot wait for the pivot search of another rank.
    let shared_panels = if hardware == Hardware::Simulated { "on the GPU" } else { "on the" };
    for (setting, grid, panels) in [
        ("", "1x1", "on the GPU"),
        ("", "2x2", shared_panels),
        ("", "1x3", "on the GPU"),
        ("NCCL_P2P_DISABLE=1", "3x1", shared_panels),
        ("SIMULATED_MPS=0", "2x2", if hardware == Hardware::Simulated { "on the CPU" } else { "on the" }),
    ] {
        let script =
            format!("{setting} ALLFOLD_LOG=info ./allfold hpl --n {n} --nb {nb} --grid {grid} --json");
        let Some(ran) = Folder::new().run_on(hardware, &script) else { return };
        let report = ran.ending(0).saying(&format!("panels are factored {panels}")).json();
        assert!(
            report["passed"] == true && report["runs"][0]["backend"].as_str().unwrap().contains("BLAS on "),
            "{report}"
        );
    }
}

#[test]
fn simulated_gpu() {
    grids_share_a_gpu(Hardware::Simulated, 250, 40);
}

#[test]
fn real_gpu() {
    grids_share_a_gpu(Hardware::Real, 10_000, 512);
}
