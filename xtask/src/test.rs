//! Runs the tests against an installed build, and accounts for those that skip.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Result, ensure};

use crate::build::{Build, Profile};
use crate::install::install;
use crate::runner::Failure;

pub(crate) fn run(require_all: bool, arguments: &[String]) -> Result<()> {
    let target = crate::metadata::read()?.target_folder;
    let (prefix, log) = (target.join("test-prefix"), target.join("test-skips"));
    let (packages, portable) = (target.join("test-packages"), crate::link::tools().is_some());
    for folder in [&prefix, &packages] {
        if folder.exists() {
            fs::remove_dir_all(folder)?;
        }
    }
    let built = Build { profile: Profile::WithTests, portable, with_python: true }.run()?;
    install(&built, &prefix)?;
    if portable {
        crate::package::package(&prefix, &packages)?;
        crate::wheel::wheel(&built, &prefix, &packages)?;
    }
    fs::write(&log, "")?;
    let failures =
        crate::runner::run(arguments, &[("ALLFOLD_TEST_PREFIX", &prefix), ("ALLFOLD_TEST_SKIPS", &log)])?;

    // Each line is a class, a test and a reason, with tabs between.
    let text = fs::read_to_string(&log)?;
    let skips: BTreeSet<(&str, &str)> = text.lines().filter_map(|line| line.split_once('\t')).collect();
    println!("\n{} skipped", skips.len());
    for (_, skip) in &skips {
        println!("  {}", skip.replacen('\t', ": ", 1));
    }
    // Failures are repeated here, since the end of a long log is what people read.
    for Failure { name, output } in &failures {
        let details = output.split_once("\nfailures:\n").map_or(output.as_str(), |(_, details)| details);
        println!("\n== {name} has failed\n{details}");
    }
    let names: Vec<&str> = failures.iter().map(|failure| failure.name.as_str()).collect();
    ensure!(names.is_empty(), "tests failed in {}", names.join(", "));
    let avoidable = skips.iter().filter(|(class, _)| *class != "gpu").count();
    ensure!(
        !require_all || avoidable == 0,
        "{avoidable} of the skipped tests need no GPU: run `cargo xtask setup`"
    );
    Ok(())
}
