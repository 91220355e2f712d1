//! Products and their plans.

use allfold_testkit::gpu::Hardware;
use serde_json::{Value, json};

use crate::Folder;

/// Runs a product, which passes only if each rank received what its plan says, and checks its memory.
fn multiply(arguments: &str) -> Value {
    let mut report =
        Folder::new().run(&format!("./allfold gemm --repeat 1 --json {arguments}")).ending(0).json();
    let plan = report["plan"].take();
    assert!(report["passed"] == true && report["words_counted"] == plan["words_moved"], "{report}");
    // The code becomes resident too, and huge pages round the buffers up.
    let [peak, planned] =
        [&report["peak_buffer_bytes"], &plan["buffer_bytes"]].map(|bytes| bytes.as_u64().unwrap());
    assert!(peak <= planned + (8 << 20), "{report} {plan}");
    plan
}

fn numbers(list: &Value) -> Vec<u64> {
    list.as_array().unwrap().iter().map(|number| number.as_u64().unwrap()).collect()
}

#[test]
fn many_ranks_split_every_dimension_and_take_steps_under_a_limit() {
    for (ranks, used) in [(8, 8), (12, 12), (65, 64)] {
        let product = format!("--ranks {ranks} --m 1400 --n 1400 --k 1400");
        let free = multiply(&product);
        assert!(
            numbers(&free["grid"]).iter().all(|&parts| parts > 1) && free["ranks_used"] == used,
            "{free}"
        );
        let limit = free["buffer_bytes"].as_u64().unwrap() * 2 / 3;
        let cramped = multiply(&format!("{product} --memory {limit}"));
        let steps = |plan: &Value| numbers(&plan["steps"]).iter().product::<u64>();
        assert!(
            cramped["buffer_bytes"].as_u64().unwrap() <= limit && steps(&cramped) > steps(&free),
            "{cramped}"
        );

        let tall = format!(
            "--ranks {ranks} --m 136 --n 136 --k {} --transpose TN --nb 68 --grid {ranks}x1",
            408 * ranks
        );
        assert_eq!(multiply(&tall)["grid"], json!([1, 1, ranks]));
    }
}

#[test]
fn buffers_keep_to_the_memory_that_is_free() {
    let buffers = |variable: &str| {
        let script = format!(
            "{variable} ./allfold gemm --m 2400 --n 2400 --k 2400 --ranks 4 --repeat 1 --type c64 --json"
        );
        Folder::new().run(&script).ending(0).json()["plan"]["buffer_bytes"].as_u64().unwrap()
    };
    assert!(buffers("") > 64 << 20 && buffers("SLURM_MEM_PER_NODE=512") <= 64 << 20);
}

#[test]
fn plan_shows_what_gemm_runs_with_the_same_flags() {
    // The grid of the first depends on whether messages cross a network.
    let tall = "--m 544 --n 544 --k 27136 --ranks 4 --nb 32 --grid 2x2 --transpose TN";
    let small = "--m 136 --n 136 --k 3400 --ranks 4 --nb 32 --grid 2x2 --transpose TN";
    let mut cases = vec![
        ("", tall),
        ("OMP_NUM_THREADS=3", small),
        ("", "--m 500 --n 300 --k 400"),
        ("", "--m 500 --n 300 --k 400 --ranks 1 --type c32 --transpose CT"),
        ("", "--m 700 --n 600 --k 900 --ranks 6 --transpose TN --memory 2M"),
        ("", "--m 300 --n 300 --k 300 --nb 16 --grid 1x3"),
    ];
    if allfold_testkit::have_ucx() {
        cases.push(("ALLFOLD_TRANSPORT=ucx", small));
    }
    for (variable, flags) in cases {
        let run =
            |command| Folder::new().run(&format!("{variable} ./allfold {command} {flags} --json")).ending(0);
        assert_eq!(run("plan").json(), run("gemm --repeat 1").json()["plan"], "{variable} {flags}");
    }
    let on_nodes = |nodes| Folder::new().run(&format!("./allfold plan {tall} --nodes {nodes} --json")).json();
    assert_ne!(on_nodes(1)["grid"], on_nodes(2)["grid"]);
}

#[test]
fn every_type_is_verified() {
    for (name, letters) in [("f32", "NT"), ("c32", "CN"), ("c64", "tc")] {
        multiply(&format!("--m 300 --n 170 --k 210 --type {name} --transpose {letters} --nb 16 --grid 2x2"));
    }
}

#[test]
fn a_plan_for_100000_ranks_is_near_the_bound() {
    let script = "./allfold plan --m 1000000 --n 2000000 --k 3000000 --ranks 100000";
    let plan = Folder::new().run(&format!("{script} --json")).ending(0).json();
    let figure = |key: &str| plan[key].as_f64().unwrap();
    assert!(
        figure("ranks_used") >= 95_000.0 && figure("words_touched") <= 1.1 * figure("lower_bound_touched"),
        "{plan}"
    );
    assert!((figure("lower_bound_words")..figure("summa_words")).contains(&figure("words_moved")), "{plan}");
    assert!(Folder::new().run(script).ending(0).stdout.contains("2-D SUMMA"));
}

#[test]
fn what_cannot_be_done_is_refused_with_its_cause() {
    let run = |arguments: &str| Folder::new().run(&format!("./allfold {arguments}"));
    run("plan --m 0 --n 1 --k 1 --ranks 1").ending(2).saying("--m");
    run("plan --m 9000 --n 9000 --k 9000 --ranks 8 --memory 1K").ending(1).saying("but the limit is 1024");
    run("gemm --m 9 --n 9 --k 9 --nb 2 --grid 2x2 --ranks 3").ending(2).saying("does not fit 3 ranks");
    run("gemm --m 3000000 --n 3000000 --k 3000000 --ranks 2").ending(2).saying("of memory on");
}

#[test]
fn check_has_rows_for_products_and_linpack() {
    let report =
        Folder::new().run("ALLFOLD_TEST_RATES=healthy ./allfold check --ranks 2 --json").ending(0).json();
    let row = |name: &str| report["rows"].as_array().unwrap().iter().find(|row| row["name"] == name).unwrap();
    assert!(row("gemm")["passed"] == true && row("hpl")["passed"] == true, "{report}");
    assert_eq!(report["outliers"], json!([]));
}

fn ranks_share_a_gpu(hardware: Hardware, order: usize) {
    for (flag, backend) in [("", "BLAS on "), ("--host-matrices", "streaming host matrices")] {
        let script =
            format!("./allfold gemm --ranks 2 --m {order} --n {order} --k {order} --nb 32 --json {flag}");
        let Some(ran) = Folder::new().run_on(hardware, &script) else { return };
        let report = ran.ending(0).json();
        let planned = Folder::new().run_on(hardware, &script.replace("gemm", "plan")).unwrap();
        assert_eq!(planned.ending(0).json(), report["plan"]);
        assert!(
            report["passed"] == true && report["backend"].as_str().unwrap().contains(backend),
            "{report}"
        );
    }
}

#[test]
fn simulated_gpu() {
    ranks_share_a_gpu(Hardware::Simulated, 100);
}

#[test]
fn real_gpu() {
    ranks_share_a_gpu(Hardware::Real, 3000);
}

#[test]
fn each_rank_has_a_row_which_says_whether_it_emulated() {
    let text = Folder::new()
        .run("OMP_NUM_THREADS=1 ./allfold gemm --m 300 --n 300 --k 300 --ranks 2")
        .ending(0)
        .stdout;
    assert!(text.contains("s between ranks") && text.matches("CPU, 1 thread").count() == 2, "{text}");
    let cases = [
        ("emulated", "", true),
        ("emulated", "--type c64 --host-matrices", true),
        ("emulated", "--type f32", false),
        ("native", "", false),
    ];
    for (fp64, flags, is_emulated) in cases {
        let script = format!(
            "ALLFOLD_FP64={fp64} ALLFOLD_TEST_ALWAYS_EMULATE=1 ./allfold gemm --m 40 --n 50 --k 90 --ranks 2 --repeat 1 --json {flags}"
        );
        let Some(ran) = Folder::new().run_on(Hardware::Simulated, &script) else { return };
        let report = ran.ending(0).json();
        assert!(report["passed"] == true && report["emulated"] == is_emulated, "{report}");
        assert!(report["each_rank"][1]["device"].as_str().unwrap().starts_with("GPU "), "{report}");
    }
    Folder::new()
        .run("ALLFOLD_FP64=int8 ./allfold gemm --m 9 --n 9 --k 9")
        .ending(2)
        .saying("must be native or emulated");
}
