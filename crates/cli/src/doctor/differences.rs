//! `allfold doctor` under a launcher: one table of what differs between the nodes.

use std::collections::BTreeMap;

use allfold_coll::Communicator;
use allfold_core::Result;
use serde_json::{Value, json};

use super::findings::{self, Fact, Finding};
use crate::output::{self, MemorySizes, plural, printable};
use crate::{hostlist, ranks, stamp};

/// The nodes that have one value.
#[derive(Debug, PartialEq)]
struct Group {
    value: String,
    nodes: Vec<usize>,
}

/// A finding's name, and its values with the most common first.
struct Property {
    name: String,
    groups: Vec<Group>,
}

fn grouped(values: impl IntoIterator<Item = (usize, String)>) -> Vec<Group> {
    let mut nodes = BTreeMap::<String, Vec<usize>>::new();
    for (node, value) in values {
        nodes.entry(value).or_default().push(node);
    }
    let mut groups: Vec<Group> = nodes.into_iter().map(|(value, nodes)| Group { value, nodes }).collect();
    groups.sort_by_key(|group| (std::cmp::Reverse(group.nodes.len()), group.nodes[0]));
    groups
}

/// Each name that any node has a finding for.
fn properties(nodes: &[Vec<Finding>]) -> Vec<Property> {
    let mut names: Vec<&str> = Vec::new();
    for finding in nodes.iter().flatten() {
        if !names.contains(&finding.name.as_str()) {
            names.push(&finding.name);
        }
    }
    let property = |name: &str| {
        let mut sizes = MemorySizes::default();
        let mut text_of = |finding: &Finding| match &finding.fact {
            Fact::Text(text) => text.clone(),
            Fact::Bytes(bytes) => sizes.describe(*bytes),
        };
        let value_of = |findings: &Vec<Finding>| {
            let texts: Vec<String> = findings.iter().filter(|it| it.name == name).map(&mut text_of).collect();
            if texts.is_empty() { "none".into() } else { counted(&texts) }
        };
        Property { name: name.into(), groups: grouped(nodes.iter().map(value_of).enumerate()) }
    };
    names.into_iter().map(property).collect()
}

/// "7 x A; B".
fn counted(texts: &[String]) -> String {
    let run =
        |run: &[String]| if run.len() == 1 { run[0].clone() } else { format!("{} x {}", run.len(), run[0]) };
    texts.chunk_by(|a, b| a == b).map(run).collect::<Vec<_>>().join("; ")
}

/// Each piece of advice, with the nodes that it is for.
fn advice(nodes: &[Vec<Finding>]) -> Vec<Group> {
    let mut all = Vec::new();
    for (node, findings) in nodes.iter().enumerate() {
        all.extend(
            findings.iter().filter_map(|it| Some((node, format!("{}: {}", it.name, it.advice.as_ref()?)))),
        );
    }
    all.dedup();
    grouped(all)
}

/// The first rank of each node examines it, and rank 0 prints. Collective.
pub(super) fn show(world: &Communicator, json: bool) -> Result<()> {
    let own = (world.local_rank() == 0).then(|| (hostlist::own_slurm_name(), findings::of_this_machine()));
    let (slurm_names, nodes): (Vec<_>, Vec<_>) = ranks::gather(world, &own)?.into_iter().flatten().unzip();
    match &nodes[..] {
        [] => return Ok(()),
        [findings] => return super::show_machine(findings, json),
        _ => {}
    }
    let hosts = stamp::hosts(world);
    let names = hostlist::node_names(&hosts, slurm_names);
    let list = |nodes: &[usize]| hostlist::compress(nodes.iter().map(|&node| names[node].as_str()));
    let (same, different): (Vec<_>, Vec<_>) =
        properties(&nodes).into_iter().partition(|it| it.groups.len() == 1);
    if json {
        let group = |Group { value, nodes }: &Group| {
            let hosts: Vec<&String> = nodes.iter().map(|&node| &hosts[node]).collect();
            json!({ "value": value, "hosts": hosts, "hostlist": list(nodes) })
        };
        let groups = |groups: &[Group]| groups.iter().map(group).collect::<Value>();
        let document = json!({
            "findings": nodes[0].iter().map(Finding::to_json).collect::<Value>(),
            "differences": different.iter().map(|it| json!({ "name": it.name, "values": groups(&it.groups) })).collect::<Value>(),
            "advice": groups(&advice(&nodes)),
        });
        return stamp::print_document(document, &hosts);
    }

    let all = Vec::from_iter(0..nodes.len());
    let mut text = format!("allfold {} on {}\n\n", stamp::VERSION, list(&all));
    let rows = same.iter().map(|it| vec![printable(&it.name), printable(&it.groups[0].value)]);
    text += &output::table(&["on every node", ""], rows, 2);
    for (index, Group { value, nodes }) in advice(&nodes).iter().enumerate() {
        text +=
            &format!("{}\n -> on {}, {}", if index == 0 { "\n" } else { "" }, list(nodes), printable(value));
    }
    if different.is_empty() {
        return output::say(format_args!("{text}\n\nThe {} are alike.", plural(nodes.len(), "node")));
    }
    let mut rows = Vec::new();
    for Property { name, groups } in &different {
        for (index, Group { value, nodes }) in groups.iter().enumerate() {
            rows.push(vec![
                if index == 0 { printable(name) } else { String::new() },
                list(nodes),
                printable(value),
            ]);
        }
    }
    let table = output::table(&["differs", "nodes", "value"], rows, 3);
    let names: Vec<String> = different.iter().map(|it| printable(&it.name)).collect();
    output::say(format_args!("{text}\n\n{table}\n\nThe nodes differ in: {}.", names.join(", ")))
}

#[test]
fn nodes_differ_in_a_missing_module_or_gpu_but_not_in_a_few_megabytes() {
    let node = |mib: u64, gpus: usize| {
        let memory = Finding { fact: Fact::Bytes(mib << 20), ..Finding::new("memory", "") };
        [memory].into_iter().chain((0..gpus).map(|_| Finding::new("GPU", "H100"))).collect()
    };
    let nodes = [node(491_520, 8), node(524_288, 8), node(524_100, 7), node(524_400, 0)];
    let group = |value: &str, nodes: &[usize]| Group { value: value.into(), nodes: nodes.into() };
    let properties = properties(&nodes);
    assert_eq!(properties[0].groups, [group("512.0 GiB", &[1, 2, 3]), group("480.0 GiB", &[0])]);
    assert_eq!(
        properties[1].groups,
        [group("8 x H100", &[0, 1]), group("7 x H100", &[2]), group("none", &[3])]
    );
}
