//! Programs that ranks start, as wrapper scripts do, end with the job.

use std::time::Duration;

use allfold_testkit::have;

use crate::Folder;

/// Each rank starts a program that ignores SIGTERM, in four ways, and says when all are running.
const WRAPPER: &str = r#"
    program='trap "" TERM; echo $$ >>programs; exec sleep 200'
    sh -c "$program" &
    timeout 200 sh -c "$program" &
    setsid --fork sh -c "$program"
    if [ -n "$ON_TERMINAL" ]; then sh -c "$program" & else env -i /bin/sh -c "$program" & fi
    until [ $(cat programs | wc -l) = 8 ]; do sleep 0.05; done
    if [ $RANK = 0 ]; then eval "$ENDING"; fi
    wait"#;

fn lives(id: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{id}/stat")).is_ok_and(|stat| !stat.contains(") Z"))
}

/// Runs `launch`, in which rank 0 ends the job by `ending`, and waits for the programs to be gone.
fn no_program_outlives(launch: &str, ending: &str) {
    let folder = Folder::new();
    folder.write("wrapper", WRAPPER);
    folder.write("programs", "");
    folder.command(&format!("{launch} >log 2>&1")).env("ENDING", ending).status().unwrap();
    let programs = folder.read("programs");
    assert_eq!(programs.lines().count(), 8, "{}", folder.read("log"));
    for _ in 0..600 {
        if !programs.lines().any(lives) {
            return;
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    panic!("after `{ending}`, some of these still run: {programs}");
}

#[test]
fn programs_end_with_a_launcher_that_is_killed_or_a_rank_that_fails() {
    let endings = ["kill -KILL $PPID", "kill -KILL -$PPID", "kill -TERM $PPID", "exit 3"];
    std::thread::scope(|scope| {
        for ending in endings {
            scope.spawn(move || {
                no_program_outlives("setsid -w ./allfold run -n 2 sh wrapper </dev/null", ending)
            });
        }
    });
}

/// There the ranks have no process groups of their own. `nohup` keeps the terminal's end from doing the work.
#[test]
fn programs_end_with_a_launcher_on_a_terminal() {
    if !have(&["script"]) {
        return;
    }
    let launch = "ON_TERMINAL=1 script -qc './allfold run -n 2 nohup sh wrapper; true' /dev/null </dev/null";
    std::thread::scope(|scope| {
        for ending in ["kill -KILL $PPID", "kill -TERM $PPID"] {
            scope.spawn(move || no_program_outlives(launch, ending));
        }
    });
}

#[test]
fn a_job_that_succeeds_leaves_its_background_work_alone() {
    let script =
        "mkfifo go done; ./allfold run -n 1 sh -c '(read word <go; echo $word >done) >/dev/null 2>&1 &'
                  echo finished >go; cat done";
    assert_eq!(Folder::new().run(script).ending(0).stdout, "finished\n");
}
