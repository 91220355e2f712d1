//! `allfold status`: what each rank of this user's jobs on this machine is doing.

use std::collections::BTreeSet;
use std::process::ExitCode;

use allfold_core::Result;
use allfold_engine::{CommSnapshot, RankStatus, inspect};
use serde_json::{Value, json};

use crate::output;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Prints one JSON document instead of text
    #[arg(long)]
    json: bool,
}

/// Communicators that have processes in common, the largest first.
struct Job {
    processes: BTreeSet<u32>,
    communicators: Vec<CommSnapshot>,
}

fn jobs() -> Vec<Job> {
    let mut jobs: Vec<Job> = Vec::new();
    for snapshot in inspect() {
        let processes: BTreeSet<u32> = snapshot.ranks.iter().map(|rank| rank.identity.process).collect();
        let related: Vec<Job> = jobs.extract_if(.., |job| !job.processes.is_disjoint(&processes)).collect();
        let mut job = Job { processes, communicators: vec![snapshot] };
        for other in related {
            job.processes.extend(other.processes);
            job.communicators.extend(other.communicators);
        }
        job.communicators
            .sort_by_key(|snapshot| (usize::MAX - size(snapshot), snapshot.ranks[0].identity.process));
        jobs.push(job);
    }
    jobs.sort_by_key(|job| job.processes.first().copied());
    jobs
}

fn size(snapshot: &CommSnapshot) -> usize {
    snapshot.ranks[0].identity.size
}

impl Job {
    fn command(&self) -> String {
        let read =
            |process| std::fs::read(format!("/proc/{process}/cmdline")).ok().filter(|line| !line.is_empty());
        let line = self.processes.iter().find_map(read).unwrap_or_default();
        String::from_utf8_lossy(&line).trim_end_matches('\0').replace('\0', " ")
    }
}

fn state(rank: &RankStatus) -> &'static str {
    let stat = std::fs::read(format!("/proc/{}/stat", rank.identity.process)).unwrap_or_default();
    match stat.iter().rposition(|&byte| byte == b')').and_then(|end| stat.get(end + 2)) {
        _ if rank.departed => "left",
        None | Some(b'Z' | b'X') => "dead",
        Some(b'T' | b't') => "stopped",
        _ if rank.waiting.is_some() => "waiting",
        _ => "running",
    }
}

fn as_json(job: &Job) -> Value {
    let rank = |rank: &RankStatus| {
        json!({
            "rank": rank.identity.rank, "pid": rank.identity.process, "state": state(rank),
            "finished": rank.finished, "current": rank.current, "awaited": rank.awaited, "waiting": rank.waiting,
        })
    };
    let communicator = |snapshot: &CommSnapshot| {
        let (failure, ranks) =
            (snapshot.failure.as_ref().map(ToString::to_string), snapshot.ranks.iter().map(rank));
        json!({ "size": size(snapshot), "failure": failure, "ranks": ranks.collect::<Value>() })
    };
    json!({ "command": job.command(), "communicators": job.communicators.iter().map(communicator).collect::<Value>() })
}

fn show(job: &Job) -> Result<()> {
    output::say(output::printable(&job.command()))?;
    for snapshot in &job.communicators {
        let failure =
            snapshot.failure.as_ref().map_or(String::new(), |cause| format!(", which has failed: {cause}"));
        let (size, here) = (size(snapshot), snapshot.ranks.len());
        output::say(output::printable(&format!(" {here} of the {size} ranks of a communicator{failure}")))?;
        let row = |rank: &RankStatus| {
            let who = [rank.identity.rank.to_string(), rank.identity.process.to_string(), state(rank).into()];
            let calls =
                [&rank.finished, &rank.current, &rank.waiting].map(|text| text.as_deref().unwrap_or("-"));
            who.into_iter().chain(calls.map(output::printable)).collect()
        };
        let header = ["rank", "process", "state", "last finished", "current call", "waits"];
        output::say(format_args!(
            "{}\n",
            output::table(&header, snapshot.ranks.iter().map(row), header.len())
        ))?;
    }
    Ok(())
}

pub(crate) fn main(arguments: &Arguments) -> Result<ExitCode> {
    let jobs = jobs();
    if arguments.json {
        output::document(&json!({ "jobs": jobs.iter().map(as_json).collect::<Value>() }))?;
    } else if jobs.is_empty() {
        output::say("You have no job running on this machine.")?;
    } else {
        for job in &jobs {
            show(job)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
