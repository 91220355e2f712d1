//! Accepting a cluster: verdicts, burn-in, baselines and `doctor`, on Slurm nodes and on one machine.
//!
//! `ALLFOLD_TEST_RATES` supplies every rate, so nothing here depends on timing.

use std::process::Command;

use allfold_testkit::gpu::Hardware;
use allfold_testkit::jobs::{Outputs, slurm};
use allfold_testkit::{skip, stdout_of};
use serde_json::{Value, json};
use tempfile::TempDir;

/// `record NAME COMMAND...` keeps a command's outputs and status in files. `check NAME RATES FLAG...` does so for
/// a check on three uneven nodes.
const PRELUDE: &str = r#"
    PATH=$(dirname "$1"):$PATH tests=$2; export SLURM_MPI_TYPE=pmix ALLFOLD_TEST_RATES=healthy
    record() { status=0; "${@:2}" >$1.out 2>$1.err || status=$?; echo $status >$1.status; }
    await() { for turn in $(seq 2400); do grep -qs "$1" $2 && return; sleep 0.1; done; cat $2 >&2; false; }
    printf 'node%s\n' 1 2 3 3 >hosts
    uneven() { SLURM_HOSTFILE=hosts srun -n 4 -m arbitrary "$@"; }
    check() { ALLFOLD_TEST_RATES=$2 record $1 uneven allfold check "${@:3}"; }"#;

/// The files that a script has left.
struct Files(TempDir);

impl Files {
    fn of(command: &mut Command) -> Option<Self> {
        if !cfg!(debug_assertions) {
            skip("a release build measures its rates");
            return None;
        }
        let folder = TempDir::new().unwrap();
        command.args([env!("CARGO_BIN_EXE_allfold"), concat!(env!("CARGO_MANIFEST_DIR"), "/tests")]);
        stdout_of(command.current_dir(&folder));
        Some(Self(folder))
    }

    fn on_cluster(script: &str) -> Option<Self> {
        Self::of(&mut slurm(3, &format!("{PRELUDE}\n{script}"))?)
    }

    fn on_this_machine(script: &str, variables: Vec<(&str, std::ffi::OsString)>) -> Option<Self> {
        let mut bash = Command::new("timeout");
        bash.args(["600", "bash", "-euc", &format!("{PRELUDE}\n{script}"), "script"]);
        Self::of(bash.env("ALLFOLD_DEVICE", "cpu").envs(variables))
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    /// What the command recorded as `name` has printed. It must have ended with `status`.
    #[track_caller]
    fn outputs(&self, name: &str, status: i32) -> Outputs {
        let [stdout, stderr, ended] = ["out", "err", "status"].map(|end| self.read(&format!("{name}.{end}")));
        let outputs = Outputs { status: ended.trim().parse().ok(), stdout, stderr };
        assert_eq!(outputs.status, Some(status), "{name}: {outputs:?}");
        outputs
    }

    #[track_caller]
    fn json(&self, name: &str, status: i32) -> Value {
        let outputs = self.outputs(name, status);
        serde_json::from_str(&outputs.stdout).unwrap_or_else(|cause| panic!("{cause}: {outputs:?}"))
    }

    /// The text of a page's first heading.
    fn headline(&self, page: &str) -> String {
        let page = self.read(page);
        let heading = page.split_once("<h1>").unwrap().1.split_once("</h1>").unwrap().0.replace("<br>", ". ");
        heading.split('<').map(|piece| piece.rsplit('>').next().unwrap()).collect()
    }
}

fn row<'a>(record: &'a Value, name: &str) -> &'a Value {
    record["rows"].as_array().unwrap().iter().find(|row| row["name"] == name).unwrap()
}

#[track_caller]
fn assert_verdict(record: &Value, start: &str) {
    assert!(record["verdict"].as_str().unwrap().starts_with(start), "{record}");
}

#[test]
fn each_kind_of_slowness_is_named_and_fails_strict_and_a_healthy_cluster_passes() {
    let script = r#"
        check node gemm:node2=0.1 --strict --json --report node.html
        check memory memory:node1=0.5,memory:node3=0.9 --strict --json
        check link link_bandwidth:node3=0.3 --strict --json
        check load loaded_bandwidth:node1=0.3 --strict --json
        check throttled burn_in:node3=0.5 --strict --duration 1 --json --report throttled.html
        check healthy healthy --strict --duration 1 --baseline link.out --json --report healthy.html
        check regressed gemm:node2=0.8,gemm:node3=0.8 --strict --baseline healthy.out --json
        check lenient gemm:node2=1e-6,link_latency:node3=0.1 --baseline $tests/records/format-1.json --report lenient.html
        scontrol show hostnames $(sed -n 's/^Host list of the outliers: //p' lenient.out) >expanded"#;
    let Some(files) = Files::on_cluster(script) else { return };
    for (name, list, reason) in [
        ("node", "node2", "slow GEMM"),
        ("memory", "node1", "slow memory"),
        ("link", "node3", "slow link"),
        ("load", "node1", "slow links under load"),
        ("regressed", "node[2-3]", "GEMM slower than the baseline"),
    ] {
        let record = files.json(name, 1);
        assert_verdict(&record, &format!("FAILED: {reason} on {list}. All results were right"));
        assert!(record["passed"] == false && record["outlier_hostlist"] == list, "{record}");
    }
    let slow = files.json("node", 1);
    assert_eq!(slow["outliers"], json!(["node2.cluster.test"]));
    assert_eq!(slow["findings"][0]["reason"], "slow GEMM: 1.00 GFLOP/s per core, 10% of the median (10.0)");
    assert!(files.headline("node.html").starts_with("allfold check: failed. slow GEMM on node2."));

    let throttled = files.json("throttled", 1);
    assert_verdict(&throttled, "FAILED: GEMM slowed during burn-in on node3; memory slowed during");
    let rates = &throttled["burn_in"]["metrics"][0]["nodes"][2]["values"];
    assert!(rates[0] == 10.0 && rates[5] == 5.0 && throttled["outlier_hostlist"] == "node3", "{throttled}");
    assert!(files.read("throttled.html").contains("GEMM on each node"));

    let healthy = files.json("healthy", 0);
    assert_verdict(&healthy, "All ");
    assert_eq!(healthy["hosts"], json!(["node1.cluster.test", "node2.cluster.test", "node3.cluster.test"]));
    assert!(healthy["findings"] == json!([]) && healthy["burn_in"]["complete"] == true, "{healthy}");
    let (page, started) = (files.read("healthy.html"), healthy["started"].as_str().unwrap());
    assert!(humantime::parse_rfc3339(started).is_ok() && healthy["version"] == env!("CARGO_PKG_VERSION"));
    assert!(page.contains(started) && page.contains("<code>node[1-3]</code>"));
    assert!(files.headline("healthy.html").starts_with("allfold check: passed. All "));

    let lenient = files.outputs("lenient", 0).stdout;
    let last = lenient.lines().last().unwrap();
    for reason in
        ["OUTLIERS: ", "slow GEMM on node2", "slow link on node3", "GEMM slower than the baseline on"]
    {
        assert!(last.contains(reason), "{lenient}");
    }
    assert!(files.read("expanded").ends_with("node2\nnode3\n"));
    assert!(files.headline("lenient.html").starts_with("allfold check: passed, with outliers. "));
}

#[test]
fn a_burn_in_keeps_its_record_after_a_signal_a_lost_node_and_a_wrong_result() {
    let script = r#"
        cc -shared -fPIC -DERRS_ONCE -o faulty.so $tests/faulty_blas.c -Wl,--no-as-needed -l:libblas.so.3
        burn_in() {
            record $1 srun -N 3 sh -c "echo \$\$ >\$SLURMD_NODENAME.pid; $2 exec allfold check --duration 1h --json --report $1.html" &
            await 'burn-in: ' $1.err
        }
        burn_in cancelled 'test $SLURMD_NODENAME != node2 || export ALLFOLD_BLAS=$PWD/faulty.so OPENBLAS_NUM_THREADS=1;'
        cp cancelled.html checkpoint.html; scancel --signal=TERM --user=root; wait
        burn_in lost ''
        kill -KILL $(<node3.pid); wait
        # srun may have the status of either the killed rank or the others.
        sed -i s/137/1/ lost.status"#;
    let Some(files) = Files::on_cluster(script) else { return };
    let cancelled = files.json("cancelled", 1);
    assert_verdict(&cancelled, "FAILED: the burn-in has run for only ");
    assert!(cancelled["burn_in"]["complete"] == false && cancelled["error"].is_null(), "{cancelled}");
    assert!(cancelled["burn_in"]["seconds"][0].is_f64() && row(&cancelled, "hpl")["passed"] == true);
    assert_eq!(cancelled["findings"][0]["reason"], "wrong results from GEMM: 1 wrong result");
    assert_eq!(cancelled["outlier_hostlist"], "node2");
    for page in ["checkpoint.html", "cancelled.html"] {
        assert!(
            files.headline(page).ends_with("wrong results from GEMM on node2."),
            "{}",
            files.headline(page)
        );
    }

    let lost = files.json("lost", 1);
    assert_verdict(&lost, "FAILED: rank 2 on node3.cluster.test died; the burn-in has run for only ");
    assert!(lost["outlier_hostlist"] == "node3" && lost["burn_in"]["seconds"][0].is_f64(), "{lost}");
    assert!(files.headline("lost.html").ends_with("lost rank on node3."));
}

#[test]
fn doctor_shows_in_what_the_nodes_differ_and_hpl_s_page_says_why_it_failed() {
    let script = r#"
        record alike uneven allfold doctor
        port=class/infiniband/mlx5_0/ports/1; mkdir -p $port; echo '1: DOWN' >$port/state; echo '10 Gb/sec (4X SDR)' >$port/rate
        on-node node3 mount --bind $PWD/class /sys/class
        odd='test $SLURMD_NODENAME != node2 || ulimit -n 999; exec allfold doctor "$@"'
        record text uneven sh -c "$odd" sh; record json uneven sh -c "$odd" sh --json
        on-node node3 umount /sys/class
        record apart srun --mpi=none -N 2 allfold doctor
        record hpl uneven allfold hpl --each-node --n 100 --min-gflops 1e9 --json --report hpl.html"#;
    let Some(files) = Files::on_cluster(script) else { return };
    let alike = files.outputs("alike", 0).stdout;
    assert!(alike.ends_with("The 3 nodes are alike.\n"), "{alike}");
    let text = files.outputs("text", 0).stdout.split_whitespace().collect::<Vec<_>>().join(" ");
    for words in [
        "adapter mlx5_0:1 node[1-2] none node3 DOWN, 10 Gb/sec (4X SDR)",
        "node2 999",
        "on node2, open files",
    ] {
        assert!(text.contains(words), "{words}: {text}");
    }
    let differences = &files.json("json", 0)["differences"];
    let files_limit = differences.as_array().unwrap().iter().find(|it| it["name"] == "open files").unwrap();
    assert_eq!(
        files_limit["values"][1],
        json!({ "value": "999", "hosts": ["node2.cluster.test"], "hostlist": "node2" })
    );
    let apart = files.outputs("apart", 0);
    assert!(
        apart.stderr.contains("use `srun --mpi=pmix`") && apart.stdout.matches(" CPU ").count() >= 2,
        "{apart:?}"
    );

    assert_eq!(files.json("hpl", 1)["hosts"].as_array().unwrap().len(), 3);
    assert_eq!(
        files.headline("hpl.html"),
        "allfold hpl: failed. below --min-gflops 1000000000 on node[1-3]."
    );
    let page = files.read("hpl.html");
    assert!(page.matches(">SLOW<").count() == 3 && !page.contains("PASSED"));
}

#[test]
fn a_baseline_that_cannot_serve_is_refused_before_any_work_and_every_record_has_a_date() {
    let script = r#"
        refuse() { record $1 allfold check --ranks 2 --baseline "$2"; }
        : >empty.json; refuse empty empty.json; refuse missing no.json; refuse strangers $tests/records/format-2.json
        truncate -s 1G huge.json; refuse huge huge.json
        record duration allfold check --duration 0
        record bench allfold bench barrier --json; refuse other bench.out
        record gemm allfold gemm --m 9 --n 9 --k 9 --json; record doctor allfold doctor --json
        record hpl allfold hpl --n 50 --min-gflops 1e9 --json --report hpl.html"#;
    let Some(files) = Files::on_this_machine(script, Vec::new()) else { return };
    for (name, words) in [
        ("empty", "cannot use empty.json as a baseline: it is empty"),
        ("missing", "cannot read the baseline no.json: No such file"),
        ("strangers", "has none of this job's nodes: it has node[1-3]"),
        ("huge", "is longer than 512 MiB"),
        ("other", "it is not the record of a check"),
        ("duration", "from 1 s to 30 days"),
    ] {
        let outputs = files.outputs(name, 2);
        assert!(outputs.stderr.contains(words) && outputs.stdout.is_empty(), "{outputs:?}");
    }
    for (name, status) in [("bench", 0), ("gemm", 0), ("doctor", 0), ("hpl", 1)] {
        let record = files.json(name, status);
        assert!(humantime::parse_rfc3339(record["started"].as_str().unwrap()).is_ok(), "{record}");
        assert!(
            record["version"].is_string() && record["hosts"] == json!([allfold_sys::hostname()]),
            "{record}"
        );
    }
    assert!(files.headline("hpl.html").ends_with("which is below --min-gflops 1000000000."));
    assert!(files.read("hpl.html").contains(">SLOW<"));
}

fn each_gpu_is_tested_and_burned_in(hardware: Hardware, gpus: Option<usize>) {
    let script =
        "SIMULATED_GPUS=3 record gpu allfold check --device gpu --ranks 2 --strict --duration 1 --json";
    let Some(files) = hardware.variables().and_then(|it| Files::on_this_machine(script, it)) else { return };
    let record = files.json("gpu", 0);
    for name in ["GPU memory bandwidth", "GPU host link"] {
        let row = row(&record, name);
        assert!(row["passed"] == true && gpus.is_none_or(|gpus| row["figures"]["gpus"] == gpus), "{row}");
    }
    let plotted: Vec<_> =
        record["burn_in"]["metrics"].as_array().unwrap().iter().map(|it| &it["name"]).collect();
    assert_eq!(plotted, ["gpu_gemm", "memory", "gpu_memory", "gpu_host_link"]);
}

#[test]
fn simulated_gpu() {
    each_gpu_is_tested_and_burned_in(Hardware::Simulated, Some(3));
}
