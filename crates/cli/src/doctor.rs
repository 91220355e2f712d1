//! `allfold doctor`: what this machine offers, and what to do about each gap.

use std::process::{Command, ExitCode};

use allfold_core::{Error, Result, Settings};
use allfold_gpu::{Gpu, Source};
use allfold_linalg::{Backend, BackendConfig, Blas, Cpu};
use rustix::process::{Resource, getrlimit};
use serde::Serialize;
use serde_json::json;

use crate::output;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Prints one JSON document instead of text
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Finding {
    name: &'static str,
    found: String,
    /// What to install or set, if there is a gap.
    advice: Option<String>,
}

impl Finding {
    fn new(name: &'static str, found: impl Into<String>) -> Self {
        Self { name, found: found.into(), advice: None }
    }

    fn unless(self, fine: bool, advice: &str) -> Self {
        Self { advice: self.advice.or((!fine).then(|| advice.to_owned())), ..self }
    }

    /// The finding, or else the error, whose text says what to install.
    fn or_missing(name: &'static str, found: Result<Self>) -> Self {
        found.unwrap_or_else(|cause| Self::new(name, "none").unless(false, &cause.to_string()))
    }
}

fn processor() -> Finding {
    let (cores, threads) = (allfold_sys::cores().len(), allfold_sys::allowed_cpus().len());
    let (model, features) = allfold_sys::processor();
    let tuned = features.iter().any(|name| ["avx2", "asimd"].contains(name));
    Finding::new("CPU", format!("{model}: {cores} cores, {threads} threads; {}", features.join(" "))).unless(
        tuned,
        "products and reductions use slow loops. In a virtual machine, pass the host's CPU model through",
    )
}

fn limits() -> [Finding; 3] {
    let [files, locked, space] =
        [Resource::Nofile, Resource::Memlock, Resource::As].map(|which| getrlimit(which).current);
    let bytes = |limit: Option<u64>| limit.map_or("unlimited".into(), output::rounded_size);
    let usable = allfold_sys::UsableMemory::now(1);
    let mut memory = format!("{} usable", output::rounded_size(usable.node));
    if usable.process() < usable.node {
        memory += &format!(
            ", {} by a process under `{}`",
            output::rounded_size(usable.process()),
            usable.process_limit()
        );
    }
    [
        Finding::new("memory", format!("{memory}, address space {}", bytes(space))).unless(
            space.is_none(),
            "GPU drivers and symmetric heaps reserve far more than they touch: use `ulimit -v unlimited`",
        ),
        Finding::new("open files", files.map_or("unlimited".into(), |files| files.to_string())).unless(
            files.is_none_or(|files| files >= 4096),
            "over TCP a rank has sockets for each peer in use: use `ulimit -n 65536`",
        ),
        Finding::new("locked memory", bytes(locked)).unless(
            locked.is_none() || allfold_transport::rdma_ports().is_empty(),
            "RDMA pins memory: use `ulimit -l unlimited`, and LimitMEMLOCK=infinity in slurmd's unit",
        ),
    ]
}

fn gpus() -> Result<Vec<Finding>> {
    let contexts =
        (0..Gpu::count()?).map(|index| Ok(Gpu::open(index)?.context())).collect::<Result<Vec<_>>>()?;
    let mut findings = Vec::new();
    for (index, &context) in contexts.iter().enumerate() {
        let (about, memory) = (context.properties()?, output::rounded_size(context.memory()?.1 as u64));
        let reached =
            (0..contexts.len()).filter(|&peer| peer != index && context.enable_peer(contexts[peer]).is_ok());
        let peers: Vec<String> = reached.map(|peer| peer.to_string()).collect();
        let access = if peers.is_empty() { "no other".into() } else { peers.join(", ") };
        let sharing =
            if about.time_sliced { "processes are time-sliced" } else { "processes run concurrently" };
        let found = format!(
            "{index}: {} ({}), {memory}; peer access to {access}; {sharing}",
            about.name, about.target.architecture
        );
        findings.push(Finding::new("GPU", found).unless(
            peers.len() + 1 == contexts.len(),
            "data between some GPUs goes through host memory: see `nvidia-smi topo -m`, and turn off PCIe ACS",
        ));
        if index + 1 == contexts.len() {
            let source = Source(vec![("doctor.cu", "extern \"C\" __global__ void nothing() {}".into())]);
            let compiled = allfold_gpu::compile(&source, &about.target);
            findings.push(Finding::or_missing(
                "GPU compiler",
                compiled.map(|_| Finding::new("GPU compiler", "compiles kernels")),
            ));
            let stream = allfold_gpu::Stream::in_context(context)?;
            // SAFETY: the BLAS handle is dropped before `stream`, which it uses.
            let blas = unsafe { allfold_gpu::Blas::new(stream.raw()) }
                .map(|blas| Finding::new("GPU BLAS", blas.name()));
            findings.push(Finding::or_missing("GPU BLAS", blas));
        }
    }
    Ok(findings)
}

fn ucx() -> Result<Finding> {
    let (version, transports) = allfold_transport::ucx_offers()?;
    let uses = |port: &String| transports.iter().any(|name| name.ends_with(port));
    Ok(Finding::new("UCX", format!("{version}: {}", transports.join(" "))).unless(
        allfold_transport::rdma_ports().iter().all(uses),
        "an active RDMA port is not among the transports: install ucx-ib and rdma-core, and check UCX_TLS and UCX_NET_DEVICES",
    ))
}

fn slurm() -> Finding {
    let Ok(listed) = Command::new("timeout").args(["10", "srun", "--mpi=list"]).output() else {
        return Finding::new("Slurm", "unknown");
    };
    let text = String::from_utf8_lossy(&[listed.stdout, listed.stderr].concat()).into_owned();
    let is_choice = |word: &&str| word.starts_with("pmi") || ["none", "cray_shasta"].contains(word);
    let choices: std::collections::BTreeSet<&str> =
        text.split([' ', '\t', '\n', ',']).filter(is_choice).collect();
    match listed.status.code() {
        Some(0) => Finding::new("Slurm", format!("--mpi={}", Vec::from_iter(choices.clone()).join(" or ")))
            .unless(
                choices.iter().any(|choice| choice.starts_with("pmi")),
                "srun offers neither PMIx nor PMI: install Slurm's pmi2 or pmix plug-in",
            ),
        Some(127) => Finding::new("Slurm", "none").unless(
            false,
            "on a Slurm cluster, put srun on the PATH. Elsewhere `allfold run` and mpirun start ranks",
        ),
        _ => Finding::new("Slurm", "not configured").unless(
            false,
            "`srun --mpi=list` fails: give this machine the cluster's slurm.conf, or set SLURM_CONF",
        ),
    }
}

fn findings() -> Vec<Finding> {
    let mut findings = vec![processor()];
    findings.extend(limits());
    let no_gpu = |cause: Error| vec![Finding::or_missing("GPU", Err(cause))];
    findings.extend(gpus().unwrap_or_else(no_gpu));
    let blas =
        Blas::from_env().and_then(|blas| Cpu::alone(blas, 1)).map(|cpu| Finding::new("BLAS", cpu.name()));
    let pmix = allfold_bootstrap::pmix_version().map(|version| Finding::new("PMIx", version));
    findings.extend(
        [("BLAS", blas), ("UCX", ucx()), ("PMIx", pmix)]
            .map(|(name, found)| Finding::or_missing(name, found)),
    );
    findings.push(slurm());
    findings
}

pub(crate) fn main(arguments: &Arguments) -> Result<ExitCode> {
    if let Err(cause) = Settings::from_env().and_then(|_| BackendConfig::predicted_threads(1)) {
        return Ok(output::failure(&cause, arguments.json));
    }
    let (findings, version) = (findings(), env!("CARGO_PKG_VERSION"));
    if arguments.json {
        output::document(&json!({ "version": version, "findings": findings }))?;
        return Ok(ExitCode::SUCCESS);
    }
    output::say(format_args!("allfold {version} on {}\n", output::printable(&allfold_sys::hostname())))?;
    for Finding { name, found, advice } in findings {
        output::say(format_args!(" {name:<14} {}", output::printable(&found)))?;
        if let Some(advice) = advice {
            output::say(format_args!(" {:<14} -> {}", "", output::printable(&advice)))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
