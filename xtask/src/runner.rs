//! Runs the test programs side by side. Cargo runs one at a time, and many of ours mostly wait.

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::time::Instant;

use anyhow::{Result, ensure};
use cargo_metadata::Message;

/// How many test programs run at once. Each already has a thread for every core.
const AT_ONCE: usize = 2;

/// The doctests and every test program, with a name for each. The longest are likely to come last.
fn programs(arguments: &[String]) -> Result<Vec<(String, Command)>> {
    let mut cargo = crate::cargo();
    cargo.args(["test", "--workspace", "--no-run", "--quiet", "--message-format=json-render-diagnostics"]);
    let built = cargo.stderr(Stdio::inherit()).output()?;
    ensure!(built.status.success(), "the tests do not build");
    let mut programs = Vec::new();
    for message in Message::parse_stream(&built.stdout[..]) {
        let Message::CompilerArtifact(artifact) = message? else { continue };
        let (Some(path), Some(folder)) = (&artifact.executable, artifact.manifest_path.parent()) else {
            continue;
        };
        if artifact.profile.test {
            let mut command = Command::new(path);
            command.current_dir(folder);
            let name = artifact.target.src_path.strip_prefix(crate::workspace())?.to_string();
            programs.push((name, command));
        }
    }
    programs.sort_by_key(|(name, _)| (name.starts_with("xtask"), name.contains("/tests/"), name.clone()));
    let mut doctests = crate::cargo();
    doctests.args(["test", "--workspace", "--doc", "--"]);
    programs.insert(0, ("doctests".into(), doctests));
    for (_, command) in &mut programs {
        command.args(arguments);
    }
    Ok(programs)
}

/// A test program that has failed.
pub(crate) struct Failure {
    pub name: String,
    /// What it printed on its standard output, which has the failed assertions.
    pub output: String,
}

/// `arguments` are for each test program, and `variables` join its environment.
pub(crate) fn run(arguments: &[String], variables: &[(&str, &std::path::Path)]) -> Result<Vec<Failure>> {
    let (waiting, failed) = (Mutex::new(programs(arguments)?), Mutex::new(Vec::new()));
    let work = || {
        for (name, mut command) in std::iter::from_fn(|| waiting.lock().expect("no worker panics").pop()) {
            let (start, output) =
                (Instant::now(), command.envs(variables.iter().copied()).stdin(Stdio::null()).output());
            let mut stdout = std::io::stdout().lock();
            let _ = writeln!(stdout, "== {name}, {:.0} s", start.elapsed().as_secs_f64());
            let _ = match &output {
                Ok(output) => stdout.write_all(&output.stdout).and(stdout.write_all(&output.stderr)),
                Err(cause) => writeln!(stdout, "{cause}"),
            };
            let output = match output {
                Ok(output) if output.status.success() => continue,
                Ok(output) => String::from_utf8_lossy(&output.stdout).into_owned(),
                Err(cause) => cause.to_string(),
            };
            failed.lock().expect("no worker panics").push(Failure { name, output });
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..AT_ONCE {
            scope.spawn(work);
        }
    });
    Ok(failed.into_inner().expect("no worker panics"))
}
