//! `--each-node`: the same problem on every node at once, and the nodes in order of speed.

use allfold_bootstrap::OobCollective;
use allfold_coll::{Communicator, agree, raw};
use allfold_core::{ReduceOp, Result};
use allfold_hpl::{Event, Input, MemoryBudget, check_resources, idle_barrier, sweep};
use allfold_linalg::BackendConfig;
use serde_json::{Value, json};

use super::advice::advise;
use super::reporter::record;
use super::{Arguments, best, is_fast_enough, results};
use crate::output;
use crate::report::Results;

pub(super) fn solve_on_each(
    world: &Communicator,
    arguments: &Arguments,
    file: Option<Input>,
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
    let all = raw::oob(world).all_gather(Value::from(runs).to_string().into())?;
    if world.rank() != 0 {
        return Ok(results(true, &[]));
    }
    let runs = all.iter().map(|text| serde_json::from_slice::<Vec<Value>>(text).unwrap_or_default());
    let mut nodes: Vec<_> = runs.enumerate().map(|(rank, runs)| (topology.host_of(rank), runs)).collect();
    nodes.retain(|node| !node.1.is_empty());
    nodes.sort_by(|a, b| best(&b.1).total_cmp(&best(&a.1)));
    report(arguments, &nodes)
}

/// Prints the ranking. It passes if every node has.
fn report(arguments: &Arguments, nodes: &[(&str, Vec<Value>)]) -> Result<Results> {
    let verdict = |(host, runs): &(&str, Vec<Value>)| {
        let is_fast = is_fast_enough(arguments, host, runs);
        if runs.iter().any(|run| run["passed"] == false) {
            "FAILED"
        } else if is_fast {
            "PASSED"
        } else {
            "SLOW"
        }
    };
    let verdicts: Vec<&str> = nodes.iter().map(verdict).collect();
    let (passed, judged) = (verdicts.iter().all(|&verdict| verdict == "PASSED"), nodes.iter().zip(&verdicts));
    let runs = nodes.iter().flat_map(|(host, runs)| {
        runs.iter().cloned().map(move |mut run| {
            run["host"] = json!(host);
            run
        })
    });
    let runs: Vec<Value> = runs.collect();
    if arguments.options.json {
        let nodes = judged.map(|((host, runs), &verdict)| {
            let passed = verdict == "PASSED";
            json!({ "host": host, "gflops": best(runs), "passed": passed })
        });
        output::document(&json!({ "passed": passed, "nodes": nodes.collect::<Value>(), "runs": runs }))?;
        return Ok(results(passed, &runs));
    }
    let rows = judged.map(|((host, runs), verdict)| {
        let gflops = best(runs);
        let run = runs.iter().find(|run| run["gflops"] == gflops).unwrap_or(&runs[0]);
        let (grid, share) = (format!("{}x{}", run["p"], run["q"]), 100.0 * gflops / best(&nodes[0].1));
        let figures = [
            run["n"].to_string(),
            run["nb"].to_string(),
            grid,
            format!("{gflops:.1}"),
            format!("{share:.0}%"),
        ];
        [host.to_string(), verdict.to_string()].into_iter().chain(figures).collect()
    });
    output::say(output::table(&["node", "result", "N", "NB", "grid", "GFLOP/s", "of the best"], rows, 2))?;
    Ok(results(passed, &runs))
}
