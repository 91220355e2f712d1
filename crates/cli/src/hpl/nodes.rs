//! `--each-node`: the same problem on every node at once, and the nodes in order of speed.

use std::collections::BTreeSet;

use allfold_coll::{Communicator, agree, raw};
use allfold_core::{ReduceOp, Result};
use allfold_hpl::{Event, Input, MemoryBudget, check_resources, idle_barrier, sweep};
use allfold_linalg::BackendConfig;
use serde_json::{Value, json};

use super::advice::advise;
use super::reporter::record;
use super::{Arguments, best, is_fast_enough, results, shortfall, verdict};
use crate::report::Results;
use crate::survey::Survey;
use crate::survey::metric::{Kind, Metric, Reading};
use crate::{output, ranks};

/// One node's runs.
struct NodeRuns {
    node: usize,
    host: String,
    runs: Vec<Value>,
}

pub(super) fn solve_on_each(
    world: &Communicator,
    arguments: &Arguments,
    file: Option<Input>,
    survey: &mut Survey,
) -> Result<Results> {
    let (topology, backend_config) = (raw::topology(world), BackendConfig::choose(world)?);
    let node =
        raw::split(world, Some(topology.node_of(world.rank()) as u32))?.expect("every rank has a colour");
    let memory_budget = agree(world, MemoryBudget::of_node(&node, &backend_config))?;
    let mut input = agree(world, arguments.overrides().resolve(file, &memory_budget))?;
    // Scores compare only at one size. Where nodes have chosen their own, the smallest fits all.
    for list in [&mut input.n, &mut input.nb] {
        let mut least: Vec<u64> = list.iter().map(|&value| value as u64).collect();
        world.all_reduce_in_place(&mut least, ReduceOp::Min)?;
        *list = least.into_iter().map(|value| value as usize).collect();
    }
    agree(world, check_resources(&input, &memory_budget))?;
    agree(world, if world.rank() == 0 { arguments.save(&input) } else { Ok(()) })?;

    let (mut runner, mut runs) = (None, Vec::new());
    sweep(&node, &backend_config, &input, &mut |event| {
        match event {
            Event::Grid(new) if world.rank() == 0 && runner.is_none() => {
                advise(runner.insert(new), arguments.file.as_ref().map(|_| &input))
            }
            Event::Grid(new) => runner = Some(new),
            Event::Finished(outcome) if node.rank() == 0 => {
                runs.push(record(&outcome, runner.as_ref().expect("a grid comes before its runs")));
            }
            _ => {}
        }
        Ok(())
    })?;
    idle_barrier(world)?;
    let all = ranks::gather(world, &Value::from(runs).to_string())?;
    if world.rank() != 0 {
        return Ok(Results::of_other_rank(true));
    }
    let of_rank = |(rank, text): (usize, &String)| NodeRuns {
        node: topology.node_of(rank),
        host: topology.host_of(rank).into(),
        runs: serde_json::from_str(text).unwrap_or_default(),
    };
    let mut nodes: Vec<_> = all.iter().enumerate().map(of_rank).filter(|it| !it.runs.is_empty()).collect();
    let score = |it: &NodeRuns| Reading { node: it.node, value: best(&it.runs), ..Reading::default() };
    survey.add(Metric { kind: Kind::Linpack, readings: nodes.iter().map(score).collect() });
    nodes.sort_by(|a, b| best(&b.runs).total_cmp(&best(&a.runs)));
    report(arguments, &nodes, survey)
}

/// Prints the ranking. It passes if every node has.
fn report(arguments: &Arguments, nodes: &[NodeRuns], survey: &Survey) -> Result<Results> {
    let verdict_of = |NodeRuns { runs, .. }: &NodeRuns| {
        verdict(runs.iter().all(|run| run["passed"] == true), is_fast_enough(arguments, runs))
    };
    let slow: Vec<&NodeRuns> =
        nodes.iter().filter(|it| shortfall(arguments, &it.host, &it.runs).is_some()).collect();
    let shortfall = arguments.min_gflops.filter(|_| !slow.is_empty()).map(|least| {
        format!("below --min-gflops {least} on {}", survey.hostlist(slow.iter().map(|it| it.node)))
    });
    let mut runs = Vec::new();
    for NodeRuns { host, runs: of_node, .. } in nodes {
        for mut run in of_node.iter().cloned() {
            run["host"] = json!(host);
            runs.push(run);
        }
    }
    let slow_hosts: BTreeSet<&str> = slow.iter().map(|it| it.host.as_str()).collect();
    let mut results =
        results(&runs, shortfall, |run| run["host"].as_str().is_some_and(|it| slow_hosts.contains(it)));
    // The page has the worst first.
    results.table.rows.reverse();
    results.table.rows.sort_by_key(|row| row[1] != "FAILED");
    if arguments.options.json {
        let node = |it: &NodeRuns| json!({ "host": it.host, "gflops": best(&it.runs), "passed": verdict_of(it) == "PASSED" });
        let nodes: Value = nodes.iter().map(node).collect();
        let document = json!({ "passed": results.passed(), "nodes": nodes, "runs": runs });
        return crate::stamp::print_document(document, &survey.hosts).map(|()| results);
    }
    let rows = nodes.iter().map(|node @ NodeRuns { host, runs, .. }| {
        let gflops = best(runs);
        let run = runs.iter().find(|run| run["gflops"] == gflops).unwrap_or(&runs[0]);
        let (grid, share) = (format!("{}x{}", run["p"], run["q"]), 100.0 * gflops / best(&nodes[0].runs));
        let figures = [
            run["n"].to_string(),
            run["nb"].to_string(),
            grid,
            format!("{gflops:.1}"),
            format!("{share:.0}%"),
        ];
        [output::printable(host), verdict_of(node).into()].into_iter().chain(figures).collect()
    });
    output::say(output::table(&["node", "result", "N", "NB", "grid", "GFLOP/s", "of the best"], rows, 2))?;
    Ok(results)
}
