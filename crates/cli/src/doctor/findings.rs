//! What this machine offers, and what to do about each gap.

use std::process::Command;

use allfold_core::{Error, Result};
use allfold_gpu::{Gpu, Source};
use allfold_linalg::{Backend, Blas, Cpu};
use allfold_sys::inventory;
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::output;

#[derive(Serialize, Deserialize)]
pub(super) struct Finding {
    pub name: String,
    pub found: String,
    /// What to install or set, if there is a gap.
    pub advice: Option<String>,
    pub fact: Fact,
}

/// The part of a finding that identical nodes have in common, whatever runs on them.
#[derive(Serialize, Deserialize)]
pub(super) enum Fact {
    Text(String),
    Bytes(u64),
}

impl Finding {
    pub(super) fn new(name: &str, found: impl Into<String>) -> Self {
        let found = found.into();
        Self { name: name.into(), fact: Fact::Text(found.clone()), found, advice: None }
    }

    /// With `none` in place of an empty list.
    fn of_list(name: &str, items: impl IntoIterator<Item = String>, none: &str) -> Self {
        let items = Vec::from_iter(items);
        Self::new(name, if items.is_empty() { none.into() } else { items.join("; ") })
    }

    fn compared_by(self, fact: Fact) -> Self {
        Self { fact, ..self }
    }

    pub(super) fn to_json(&self) -> Value {
        json!({ "name": self.name, "found": self.found, "advice": self.advice })
    }

    fn unless(self, fine: bool, advice: &str) -> Self {
        Self { advice: self.advice.or((!fine).then(|| advice.to_owned())), ..self }
    }

    /// The finding, or else the error, whose text says what to install.
    fn or_missing(name: &str, found: Result<Self>) -> Self {
        found.unwrap_or_else(|cause| Self::new(name, "none").unless(false, &cause.to_string()))
    }
}

fn processor() -> Finding {
    let (cores, threads) = (allfold_sys::cores().len(), allfold_sys::allowed_cpus().len());
    let (model, features) = allfold_sys::processor();
    let tuned = features.iter().any(|name| ["avx2", "asimd"].contains(name));
    let (features, all_cores) = (features.join(" "), allfold_sys::machine_cores());
    Finding::new("CPU", format!("{model}: {cores} cores, {threads} threads; {features}"))
        .compared_by(Fact::Text(format!("{model}: {all_cores} cores; {features}")))
        .unless(
            tuned,
            "products and reductions use slow loops. In a virtual machine, pass the host's CPU model through",
        )
}

fn memory() -> Finding {
    let (installed, usable) = (inventory::installed_memory(), allfold_sys::UsableMemory::now(1));
    let mut memory = format!(
        "{} installed, {} usable",
        output::rounded_size(installed),
        output::rounded_size(usable.node)
    );
    if usable.process() < usable.node {
        memory += &format!(
            ", {} by a process under `{}`",
            output::rounded_size(usable.process()),
            usable.process_limit()
        );
    }
    Finding::new("memory", memory).compared_by(Fact::Bytes(installed))
}

fn numa() -> Vec<Finding> {
    let domains = inventory::numa_domains();
    let cpus = domains
        .iter()
        .map(|it| if it.cpus.is_empty() { "no CPU".into() } else { format!("CPUs {}", it.cpus) });
    let mut findings = vec![Finding::of_list("NUMA", cpus, "none")];
    // A missing module shows here, even if another socket has one too many.
    if domains.len() > 1 {
        findings.extend(domains.iter().map(|domain| {
            Finding::new("NUMA memory", output::rounded_size(domain.bytes))
                .compared_by(Fact::Bytes(domain.bytes))
        }));
    }
    findings
}

fn system() -> [Finding; 5] {
    [
        Finding::of_list("governor", inventory::governors(), "none"),
        Finding::of_list("firmware", inventory::firmware(), "unknown"),
        Finding::new("kernel", inventory::kernel()),
        Finding::of_list("huge pages", inventory::huge_pages(), "none"),
        Finding::of_list("GPU driver", inventory::gpu_drivers(), "none"),
    ]
}

fn limits() -> [Finding; 4] {
    let [files, locked, space, stack] = [Resource::Nofile, Resource::Memlock, Resource::As, Resource::Stack]
        .map(|which| getrlimit(which).current);
    let bytes = |limit: Option<u64>| limit.map_or("unlimited".into(), output::rounded_size);
    [
        Finding::new("stack", bytes(stack)),
        Finding::new("address space", bytes(space)).unless(
            space.is_none(),
            "GPU drivers and symmetric heaps reserve far more than they touch: use `ulimit -v unlimited`",
        ),
        Finding::new("open files", files.map_or("unlimited".into(), |files| files.to_string())).unless(
            files.is_none_or(|files| files >= 4096),
            "over TCP a rank has sockets for each peer in use: use `ulimit -n 65536`",
        ),
        Finding::new("locked memory", bytes(locked)).unless(
            allfold_transport::pinning_limit().is_none() || allfold_transport::rdma_ports().is_empty(),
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
        let width =
            inventory::pcie_width(&context.bus_id()?).map_or(String::new(), |width| format!(", {width}"));
        let product = format!("{} ({}), {memory}{width}", about.name, about.target.architecture);
        let found = format!("{index}: {product}; peer access to {access}; {sharing}");
        let fact = Fact::Text(format!("{product}, {}", output::plural(peers.len(), "peer")));
        findings.push(Finding::new("GPU", found).compared_by(fact).unless(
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

/// A network library's version, and the adapters that it can use.
fn network_library(name: &str, version: &str, mut adapters: Vec<String>) -> Finding {
    // They come in the order of a folder, which differs between identical nodes.
    adapters.sort();
    let adapters = if adapters.is_empty() { "no RDMA adapter".into() } else { adapters.join(" ") };
    Finding::new(name, format!("{version}: {adapters}"))
}

fn ucx() -> Result<Finding> {
    let (version, ports) = allfold_transport::ucx_offers()?;
    let uses_all = allfold_transport::rdma_ports().iter().all(|port| ports.contains(port));
    Ok(network_library("UCX", &version, ports).unless(
        uses_all,
        "UCX cannot use an active RDMA port: install ucx-ib and rdma-core, and check UCX_TLS and UCX_NET_DEVICES",
    ))
}

fn libfabric() -> Result<Finding> {
    let (version, adapters) = allfold_transport::ofi_offers()?;
    Ok(network_library("libfabric", &version, adapters))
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

pub(super) fn of_this_machine() -> Vec<Finding> {
    let mut findings = vec![processor(), memory()];
    findings.extend(numa());
    findings.extend(system());
    findings.extend(limits());
    let no_gpu = |cause: Error| vec![Finding::or_missing("GPU", Err(cause))];
    findings.extend(gpus().unwrap_or_else(no_gpu));
    let adapter = |(name, state)| Finding::new(&format!("adapter {name}"), state);
    findings.extend(inventory::adapters().into_iter().map(adapter));
    let blas =
        Blas::from_env().and_then(|blas| Cpu::alone(blas, 1)).map(|cpu| Finding::new("BLAS", cpu.name()));
    let pmix = allfold_bootstrap::pmix_version().map(|version| Finding::new("PMIx", version));
    findings.extend(
        [("BLAS", blas), ("UCX", ucx()), ("libfabric", libfabric()), ("PMIx", pmix)]
            .map(|(name, found)| Finding::or_missing(name, found)),
    );
    findings.extend([slurm(), Finding::new("allfold", crate::stamp::VERSION)]);
    findings
}
