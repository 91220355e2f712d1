//! `run`, `check`, `bench`, `doctor` and `status` on one machine.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use allfold_testkit::jobs::{Outputs, am_root};
use allfold_testkit::layouts::{self, Layout};
use allfold_testkit::{have_ucx, stdout_of};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

const ALLFOLD: &str = env!("CARGO_BIN_EXE_allfold");

fn allfold(words: &str) -> Command {
    let mut command = Command::new(ALLFOLD);
    command.args(words.split(' ')).env("ALLFOLD_DEVICE", "cpu");
    command
}

fn json(command: &mut Command) -> Value {
    serde_json::from_str(&stdout_of(command.arg("--json"))).unwrap()
}

fn shell(ranks: usize, script: &str) -> Command {
    let mut command = allfold(&format!("run -n {ranks} sh -c"));
    command.arg(script);
    command
}

/// Ends the launcher, and so its ranks, also when a test fails.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

fn eventually<T>(mut look: impl FnMut() -> Option<T>) -> T {
    (0..1200)
        .find_map(|_| look().or_else(|| (std::thread::sleep(Duration::from_millis(50)), None).1))
        .expect("it never happened")
}

#[test]
fn run_numbers_and_binds_ranks_and_keeps_their_lines_whole() {
    let script = "printf $ALLFOLD_RANK; sleep 0.1; echo \" $OMPI_COMM_WORLD_LOCAL_RANK $RANK $WORLD_SIZE\"";
    let text = stdout_of(&mut shell(3, script));
    let mut lines: Vec<&str> = text.lines().collect();
    lines.sort_unstable();
    assert_eq!(lines, ["0 0 0 3", "1 1 1 3", "2 2 2 3"]);
    let masks = stdout_of(&mut shell(2, "grep Cpus_allowed_list /proc/self/status"));
    assert_eq!(masks.lines().next() != masks.lines().nth(1), allfold_sys::cores().len() > 1, "{masks}");
}

#[test]
fn run_ends_the_others_and_returns_the_status_of_the_rank_that_failed() {
    let ended = Outputs::of(&mut shell(3, "trap '' TERM; test $RANK = 1 && exit 42; sleep 600"));
    assert!(
        ended.status == Some(42) && ended.stderr.contains("rank 1 ended with exit status: 42"),
        "{ended:?}"
    );
    assert_eq!(Outputs::of(&mut shell(2, "test $RANK = 0 && kill -SEGV $$; sleep 600")).status, Some(139));
}

#[test]
fn run_forwards_signals_and_its_ranks_do_not_outlive_it() {
    for signal in [Signal::USR1, Signal::KILL] {
        let script = "trap 'echo heard; exit' USR1; echo ready; for i in $(seq 6000); do sleep 0.1; done";
        let mut launcher = Running(shell(2, script).stdout(Stdio::piped()).spawn().unwrap());
        let mut lines = BufReader::new(launcher.0.stdout.take().unwrap()).lines().map(Result::unwrap);
        assert_eq!(lines.by_ref().take(2).collect::<Vec<_>>(), ["ready"; 2]);
        let id = launcher.0.id();
        let ranks = std::fs::read_to_string(format!("/proc/{id}/task/{id}/children")).unwrap();
        kill_process(Pid::from_child(&launcher.0), signal).unwrap();
        assert_eq!(lines.count(), if signal == Signal::KILL { 0 } else { 2 });
        let lives = |rank: &str| {
            std::fs::read_to_string(format!("/proc/{rank}/stat")).is_ok_and(|stat| !stat.contains(") Z"))
        };
        eventually(|| (!ranks.split_whitespace().any(lives)).then_some(()));
    }
}

/// As under a profiler or compute-sanitizer. Such a thread blocks no signal.
#[test]
fn run_ends_when_a_tool_has_put_a_thread_into_it() {
    let folder = tempfile::tempdir().unwrap();
    let (source, tool) = (folder.path().join("tool.c"), folder.path().join("tool.so"));
    let text = "#include <pthread.h>\n#include <unistd.h>\nstatic void* idle(void* none) { for (;;) pause(); }\n\
        __attribute__((constructor)) static void start(void) { pthread_t t; pthread_create(&t, 0, idle, 0); }";
    std::fs::write(&source, text).unwrap();
    stdout_of(Command::new("cc").args(["-shared", "-fPIC", "-pthread", "-o"]).args([&tool, &source]));
    for _ in 0..10 {
        let script = "trap 'exit 7' USR1; kill -USR1 $PPID; for i in $(seq 6000); do sleep 0.01; done";
        let mut command = allfold("run -n 1 env -u LD_PRELOAD sh -c");
        let mut launcher = Running(command.arg(script).env("LD_PRELOAD", &tool).spawn().unwrap());
        assert_eq!(eventually(|| launcher.0.try_wait().unwrap()).code(), Some(7));
    }
}

#[test]
fn bad_usage_is_named_with_status_2() {
    for (line, variable, words) in [
        ("run -n 0 true", ("", ""), "cannot start 0 ranks"),
        ("run -n 2 /no/such/program", ("", ""), "cannot start /no/such/program"),
        ("bench all-reduce --op xor", ("", ""), "xor is not defined for f32"),
        ("bench get --min 1M --max 1K", ("", ""), "above --max"),
        ("bench put --max 900T", ("", ""), "--max needs"),
        ("check --report /no/such/folder/page.html", ("", ""), "cannot write /no/such/folder/page.html"),
        ("check", ("ALLFOLD_TIMEOUT", "soon"), "ALLFOLD_TIMEOUT is \"soon\""),
        ("check", ("ALLFOLD_LOG", "verbose"), "ALLFOLD_LOG is \"verbose\""),
        ("doctor", ("ALLFOLD_LOG", "verbose"), "ALLFOLD_LOG is \"verbose\""),
        ("plan --m 1 --n 1 --k 1", ("ALLFOLD_LOG", "verbose"), "ALLFOLD_LOG is \"verbose\""),
        ("gemm --m 1 --n 1 --k 1", ("OMP_NUM_THREADS", "all"), "OMP_NUM_THREADS is \"all\""),
        ("hpl --dry-run", ("OMP_NUM_THREADS", "0"), "OMP_NUM_THREADS is \"0\""),
        ("check", ("WORLD_SIZE", "4"), "launcher offers neither"),
    ] {
        let ended = Outputs::of(allfold(line).envs(Some(variable).filter(|variable| !variable.0.is_empty())));
        assert!(ended.status == Some(2) && ended.stderr.contains(words), "{line}: {ended:?}");
    }
}

#[test]
fn one_ranks_bad_setting_is_named_by_every_rank() {
    let script = format!("test $RANK = 1 && export ALLFOLD_LOG=verbose; exec {ALLFOLD} bench barrier");
    let ended = Outputs::of(allfold("run --keep-going -n 3 sh -c").arg(script).env("ALLFOLD_TIMEOUT", "60"));
    assert_eq!(ended.stderr.matches("ALLFOLD_LOG is \"verbose\"").count(), 3, "{ended:?}");
}

#[test]
fn check_passes_and_writes_a_timeline_and_a_page_on_which_outside_text_stays_text() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = allfold("check --ranks 3 --report page.html");
    command
        .current_dir(&folder)
        .envs([("ALLFOLD_TRACE", "trace.json"), ("NCCL_NOTE", "<script>alert(1)</script>")])
        .env("ALLFOLD_SECRET", "not-for-the-page-0123456789");
    let checked = json(&mut command);
    let names: Vec<&str> =
        checked["rows"].as_array().unwrap().iter().map(|row| row["name"].as_str().unwrap()).collect();
    assert!(
        checked["passed"] == true
            && ["all-reduce", "put", "atomic", "memory bandwidth", "gemm", "hpl"]
                .iter()
                .all(|name| names.contains(name))
    );

    let read = |name| std::fs::read_to_string(folder.path().join(name)).unwrap();
    let page = read("page.html");
    assert!(
        page.contains("&lt;script&gt;alert") && !page.contains("<script") && !page.contains("ALLFOLD_JOB")
    );
    assert!(page.matches("<svg").count() == 2 && page.contains("<h2>Nodes</h2>"));
    assert!(!page.contains("not-for-the-page"));
    // The row and the table of nodes show one measurement.
    let gemm = checked["metrics"].as_array().unwrap().iter().find(|metric| metric["name"] == "gemm").unwrap();
    let gemm = gemm["readings"][0]["value"].as_f64().unwrap();
    let tip = page.split_once("title=\"GEMM, ").unwrap().1.split(' ').next().unwrap();
    assert!((tip.parse::<f64>().unwrap() - gemm).abs() <= 0.01 * gemm + 0.001, "{tip} {gemm}");
    assert!(page.contains(&format!("{gemm:.1} GFLOP&#x2F;s per core, ")));
    let trace: Value = serde_json::from_str(&read("trace.json")).unwrap();
    let firsts = trace["traceEvents"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|event| event["args"]["call"] == 1 && event["tid"] == 1 && event["name"] == "all-reduce");
    assert_eq!(firsts.map(|event| event["ph"].as_str().unwrap()).collect::<Vec<_>>(), ["X"; 3]);
}

#[test]
fn check_tests_its_barrier_with_late_ranks_on_several_nodes() {
    if !layouts::available() {
        return;
    }
    let mut run = allfold("run");
    let report = json(Layout::named("2+2").place_ranks(&mut run).args([ALLFOLD, "check"]));
    let row = |name: &str| report["rows"].as_array().unwrap().iter().find(|row| row["name"] == name);
    assert!(report["nodes"] == 2 && row("barrier").is_some_and(|row| row["passed"] == true), "{report}");
    let puts = row("put and barrier").expect("check has this row");
    assert!(
        puts["passed"] == true && puts["figures"]["late_ranks"] == serde_json::json!([0, 1, 2, 3]),
        "{puts}"
    );
}

#[test]
fn bench_verifies_each_size_and_reports() {
    let folder = tempfile::tempdir().unwrap();
    for (operation, sizes) in [
        ("all-gather", &[24, 504, 32760][..]),
        ("barrier", &[0]),
        ("put", &[8, 512, 32768]),
        ("get", &[8, 512, 32768]),
        ("atomic", &[8]),
    ] {
        let line = format!("bench {operation} --ranks 3 --max 32K --factor 64 --report page.html");
        let swept = json(allfold(&line).current_dir(&folder));
        let got: Vec<_> =
            swept["samples"].as_array().unwrap().iter().map(|row| row["bytes"].as_u64().unwrap()).collect();
        assert!(swept["passed"] == true && sizes.ends_with(&got) && got.len() + 1 >= sizes.len(), "{swept}");
        assert!(
            std::fs::read_to_string(folder.path().join("page.html"))
                .unwrap()
                .contains(&format!("bench {operation}:"))
        );
    }
    stdout_of(allfold("hpl --n 200 --grid 1x2 --report page.html").current_dir(&folder));
    assert!(std::fs::read_to_string(folder.path().join("page.html")).unwrap().contains("<td>PASSED</td>"));
}

#[test]
fn what_ucx_logs_stays_out_of_the_report() {
    let mut bench = allfold("bench all-reduce --max 8");
    bench.envs([("ALLFOLD_TRANSPORT", "ucx"), ("UCX_LOG_LEVEL", "info")]);
    assert!(!have_ucx() || json(&mut bench)["passed"] == true);
}

#[test]
fn doctor_says_what_to_do_about_each_gap() {
    let report = json(allfold("doctor").env("ALLFOLD_PMIX", "/no/libpmix.so").env("ALLFOLD_BLAS", "builtin"));
    let finding = |name: &str| {
        report["findings"].as_array().unwrap().iter().find(|finding| finding["name"] == name).unwrap()
    };
    assert!(finding("PMIx")["advice"].as_str().unwrap().contains("Install libpmix2"));
    assert!(
        finding("BLAS")["found"].as_str().unwrap().starts_with("builtin")
            && finding("BLAS")["advice"].is_null()
    );
    assert!(!have_ucx() || finding("UCX")["found"].as_str().unwrap().starts_with("1."), "{report}");
    if let Some(variables) = allfold_testkit::networks::mock() {
        assert!(stdout_of(allfold("doctor").envs(variables)).contains("cxi/cxi0"));
    }
}

#[test]
fn status_shows_who_waits_for_a_stopped_rank_but_not_to_other_users() {
    let _job = Running(
        allfold("bench all-reduce --ranks 3 --min 1237 --max 1G").stdout(Stdio::null()).spawn().unwrap(),
    );
    let ranks = || {
        let status = json(&mut allfold("status"));
        let job = status["jobs"]
            .as_array()?
            .iter()
            .find(|job| job["command"].as_str().unwrap().contains("--min 1237"))?;
        job["communicators"][0]["ranks"]
            .as_array()
            .filter(|ranks| ranks.len() == 3 && ranks[2]["finished"].is_string())
            .cloned()
    };
    let stopped = eventually(ranks)[2]["pid"].as_i64().unwrap();
    kill_process(Pid::from_raw(stopped as i32).unwrap(), Signal::STOP).unwrap();
    let seen = eventually(|| ranks().filter(|ranks| ranks[0]["awaited"] == 2 && ranks[1]["awaited"] == 2));
    assert!(
        seen[2]["state"] == "stopped" && seen[0]["current"].as_str().unwrap().starts_with("call "),
        "{seen:?}"
    );
    assert!(stdout_of(&mut allfold("status")).contains("for rank 2 in call "));
    if am_root() {
        let mut stranger = Command::new("setpriv");
        // The checkout may be closed to other users, so the command comes as the input.
        stranger.args("--reuid 65534 --regid 65534 --clear-groups /proc/self/fd/0 status".split(' '));
        assert!(!stdout_of(stranger.stdin(std::fs::File::open(ALLFOLD).unwrap())).contains("--min 1237"));
    }
}
