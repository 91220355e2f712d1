//! The page's heat maps, and its table of nodes with the worst first.

use std::collections::BTreeMap;
use std::fmt::{self, Write};

use html_escape::encode_safe;

use super::html::{self, Cell, VISIBLE_ROWS};
use crate::output::{MemorySizes, plural};
use crate::survey::Survey;
use crate::survey::comparison::{Cause, Comparison, Finding, limit, reference};
use crate::survey::metric::Kind;

/// The classes of the shades, each with its meaning.
const SHADES: [(&str, &str); 4] = [
    ("s0", "as expected"),
    ("s1", "a third of the way to the limit"),
    ("s2", "two thirds of the way"),
    ("s3", "past the limit: an outlier"),
];

/// One heat map, and one column of the table.
struct Column {
    title: String,
    /// How its nodes are judged.
    rule: String,
    /// Each node's worst comparison.
    worst: BTreeMap<usize, Comparison>,
}

fn shade(comparison: &Comparison) -> &'static str {
    let thirds = ((3.0 * comparison.severity()) as usize).min(2);
    SHADES[if comparison.is_outlier() { 3 } else { thirds }].0
}

fn columns(survey: &Survey) -> Vec<Column> {
    let mut columns = BTreeMap::new();
    for comparison in survey.all_comparisons() {
        let Comparison { cause, kind, node, .. } = comparison;
        let column = columns.entry((cause, (cause == Cause::Slow).then_some(kind))).or_insert_with(|| {
            let (limit, reference) = (limit(cause, kind), reference(cause, kind));
            let (title, rule) = match (cause, kind) {
                (Cause::Regressed, _) => ("against the baseline".into(), baseline_rule()),
                (Cause::Slowed, _) => ("during burn-in".into(), format!("{} of {reference}", under(limit))),
                (_, Kind::LinkLatency) => {
                    (titled(kind), format!("over {:.0} times {reference}", 1.0 / limit))
                }
                _ => (titled(kind), format!("{} of {reference}", under(limit))),
            };
            Column { title, rule, worst: BTreeMap::new() }
        });
        if column.worst.get(&node).is_none_or(|worst| comparison.severity() > worst.severity()) {
            column.worst.insert(node, comparison);
        }
    }
    columns.into_values().collect()
}

fn titled(kind: Kind) -> String {
    format!("{} ({})", kind.name(), kind.unit())
}

fn under(limit: f64) -> String {
    format!("under {:.0}%", 100.0 * limit)
}

fn baseline_rule() -> String {
    let [rate, bandwidth, latency] =
        [Kind::Gemm, Kind::LinkBandwidth, Kind::LinkLatency].map(|kind| limit(Cause::Regressed, kind));
    format!(
        "{} of it; for links {}, or {:.0} times its latency",
        under(rate),
        under(bandwidth),
        1.0 / latency
    )
}

pub(super) fn write(page: &mut String, survey: &Survey) -> fmt::Result {
    let columns = columns(survey);
    page.push_str("<h2>Nodes</h2>\n<p class=\"legend\">");
    for (class, meaning) in SHADES {
        write!(page, "<span><i class=\"{class}\"></i>{meaning}</span> ")?;
    }
    page.push_str("</p>\n");
    if survey.hosts.len() > VISIBLE_ROWS {
        page.push_str(
            "<p>Each square is a node, in the order of the ranks. Point at one for its figures.</p>\n",
        );
        page.push_str("<div class=\"maps\">\n");
        for column in &columns {
            heat_map(page, column, survey)?;
        }
        page.push_str("</div>\n");
    }
    table(page, &columns, survey)?;
    page.push_str("<h2>Limits</h2>\n");
    let rule = |column: &Column| vec![Cell::text(&column.title), Cell::text(&column.rule)];
    let header = [Cell::text("figure"), Cell::text("a node is an outlier at")];
    html::table(page, &header, &columns.iter().map(rule).collect::<Vec<_>>(), usize::MAX)
}

fn heat_map(page: &mut String, column: &Column, survey: &Survey) -> fmt::Result {
    let nodes = survey.hosts.len();
    // A power of two, so that the nodes of a switch or a rack tend to form a band.
    let width = (nodes.isqrt().next_power_of_two()).clamp(16, 64);
    let outliers = column.worst.values().filter(|comparison| comparison.is_outlier()).count();
    write!(
        page,
        "<figure><figcaption><b>{}</b><br>{}</figcaption><div class=\"map\" style=\"--width:{width}\">",
        encode_safe(&column.title),
        plural(outliers, "outlier")
    )?;
    for (node, name) in survey.names.iter().enumerate() {
        let name = encode_safe(name);
        if node % width == 0 {
            let is_labelled = (node / width).is_multiple_of(width / 8);
            write!(page, "\n<small>{}</small>", if is_labelled { &name } else { "" })?;
        }
        match column.worst.get(&node) {
            Some(worst) => write!(
                page,
                "<i class=\"{}\" title=\"{name}: {}\"></i>",
                shade(worst),
                encode_safe(&tip(worst))
            ),
            None => write!(page, "<i title=\"{name}: no figure\"></i>"),
        }?;
    }
    writeln!(page, "</div></figure>")
}

fn tip(comparison: &Comparison) -> String {
    format!("{}, {}", comparison.kind.name(), Finding::slow(comparison).evidence())
}

fn table(page: &mut String, columns: &[Column], survey: &Survey) -> fmt::Result {
    let findings = survey.findings();
    let mut first_finding = vec![findings.len(); survey.hosts.len()];
    for (place, finding) in findings.iter().enumerate().rev() {
        first_finding[finding.node] = place;
    }
    let severity =
        |node| columns.iter().filter_map(|it| Some(it.worst.get(&node)?.severity())).fold(0.0, f64::max);
    let mut nodes: Vec<usize> = (0..survey.hosts.len()).collect();
    nodes.sort_by(|&a, &b| first_finding[a].cmp(&first_finding[b]).then(severity(b).total_cmp(&severity(a))));

    let figure = |worst: Option<&Comparison>| {
        let Some(worst) = worst else { return Cell::number("-") };
        let text = match worst.cause {
            Cause::Slow => Kind::format(worst.value),
            _ => format!("{:.0}%", 100.0 * worst.share()),
        };
        Cell { tip: Some(tip(worst)), ..Cell::number(text) }.with_class(shade(worst))
    };
    let row = |&node: &usize| {
        let figures = columns.iter().map(|column| figure(column.worst.get(&node)));
        [Cell::text(&survey.hosts[node])].into_iter().chain(figures).collect()
    };
    let titles = columns.iter().map(|column| Cell::number(&column.title));
    let header: Vec<Cell> = [Cell::text("node, the worst first")].into_iter().chain(titles).collect();
    html::table(page, &header, &nodes.iter().map(row).collect::<Vec<_>>(), VISIBLE_ROWS)?;
    page.push_str("<p>A node with several NUMA domains or GPUs has the figure of its worst.</p>\n");
    Ok(())
}

/// One row for each kind of node.
pub(super) fn write_hardware(page: &mut String, survey: &Survey) -> fmt::Result {
    let (mut kinds, mut sizes) = (BTreeMap::<_, Vec<usize>>::new(), MemorySizes::default());
    for (node, it) in survey.hardware.iter().enumerate() {
        let memory = sizes.describe(it.memory_bytes);
        kinds
            .entry([it.cpu.clone(), it.kernel.clone(), it.cores.to_string(), memory, it.ranks.to_string()])
            .or_default()
            .push(node);
    }
    let row = |(facts, nodes): ([String; 5], Vec<usize>)| {
        [survey.hostlist(nodes)].into_iter().chain(facts).map(Cell::text).collect()
    };
    page.push_str("<h2>Hardware</h2>\n");
    let header = ["nodes", "CPU", "kernel", "cores", "memory", "ranks"].map(Cell::text);
    html::table(page, &header, &kinds.into_iter().map(row).collect::<Vec<_>>(), VISIBLE_ROWS)
}
