//! Who gets log messages. Each case is a process of its own, since a subscriber is global.

use allfold_core::{Settings, debug, warn};
use allfold_testkit::jobs::{Outputs, copy, role};

/// Logs before and after the program installs a subscriber that writes to stdout.
fn program() {
    Settings::from_env().unwrap();
    warn!(target: "allfold", "early warning");
    debug!(target: "allfold_gpu", "early detail");
    tracing_subscriber::fmt().init();
    Settings::from_env().unwrap();
    warn!(target: "allfold", "late warning");
}

#[test]
fn the_program_keeps_its_subscriber_and_the_variable_its_effect() {
    if role().is_some() {
        return program();
    }
    let (early, late) = (" WARN allfold: early warning\n", " WARN allfold: late warning\n");
    let everything = format!("{early}DEBUG allfold_gpu: early detail\n{late}");
    for (value, on_stderr) in [
        ("", early),
        ("off", ""),
        ("DEBUG", &everything),
        ("allfold_gpu=debug", &everything),
        ("debug, allfold_gpu=info", &format!("{early}{late}")),
    ] {
        let ended = Outputs::of(copy("program").env("ALLFOLD_LOG", value));
        assert_eq!((ended.status, &*ended.stderr), (Some(0), on_stderr), "ALLFOLD_LOG={value}");
        assert!(ended.stdout.contains("late warning") && !ended.stdout.contains("early"), "{ended:?}");
    }
}
