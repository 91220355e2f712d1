//! The page of a made-up cluster of 1,000 nodes. `ALLFOLD_TEST_PAGE=FILE.html` saves it, to look at.

use super::*;
use crate::survey::Hardware;
use crate::survey::metric::{Kind, Metric, Reading};

const NODES: usize = 1000;
const HOSTILE: &str = "\"><script>alert(1)</script>";

/// Healthy nodes vary by a few percent, and `factor` slows others.
fn metric(kind: Kind, usual: f64, seed: usize, factor: impl Fn(usize) -> f64) -> Metric {
    let reading = |node: usize| {
        let noise = ((node * 7919 + seed * 104_729).pow(2) % 1009) as f64 / 1009.0;
        Reading { node, value: usual * (1.0 - 0.07 * noise * noise) * factor(node), ..Reading::default() }
    };
    Metric { kind, readings: (0..NODES).map(reading).collect() }
}

fn cluster() -> Survey {
    let mut names: Vec<String> = (1..=NODES).map(|node| format!("cn{node:04}")).collect();
    names[611] = HOSTILE.into();
    let hardware = |node: usize| Hardware {
        cpu: "A CPU".into(),
        kernel: "6.1.0".into(),
        cores: 128,
        memory_bytes: (512 << 30) - ((node as u64 % 7) << 26),
        ranks: 8,
    };
    let hardware = (0..NODES).map(hardware).collect();
    let mut survey = Survey { hosts: names.clone(), names, hardware, ..Survey::default() };
    let only =
        |slow: &'static [usize], factor: f64| move |node| if slow.contains(&node) { factor } else { 1.0 };
    survey.add(metric(Kind::Gemm, 38.0, 1, only(&[416], 0.1)));
    survey.add(metric(Kind::Memory, 160.0, 2, |node| {
        only(&[76, 902], 0.55)(node) * only(&[5, 333], 0.85)(node)
    }));
    survey.add(metric(Kind::LinkLatency, 1.4, 3, only(&[], 1.0)));
    survey.add(metric(Kind::LinkBandwidth, 24.0, 4, only(&[40], 0.45)));
    survey.add(metric(Kind::LoadedBandwidth, 21.0, 5, |node| if node / 32 == 7 { 0.5 } else { 1.0 }));
    for round in 0..400 {
        let throttled = if round > 150 { 0.6 } else { 1.0 };
        let rates = [
            metric(Kind::Gemm, 38.0, round / 8, |node| {
                only(&[416], 0.1)(node) * only(&[611], throttled)(node)
            }),
            metric(Kind::Memory, 160.0, round / 8, only(&[76, 902], 0.55)),
        ];
        survey.timeline.push(9.0 * (round + 1) as f64, &rates, &survey.hosts);
    }
    survey
}

#[test]
fn the_page_of_a_thousand_nodes_has_the_worst_first_and_keeps_outside_text_as_text() {
    let survey = cluster();
    let reason = survey.reasons();
    let results = Results { reason: reason.clone(), ..Results::of_other_rank(false) };
    let job = "8000 ranks on 1000 nodes".into();
    let page =
        Page { title: "check", job, results: &results, survey: &survey, environment: Table::default() };
    let page = page.render().unwrap();
    if let Some(path) = std::env::var_os("ALLFOLD_TEST_PAGE") {
        std::fs::write(path, &page).unwrap();
    }
    let expected = "slow GEMM on cn0417; slow link on cn0041; slow links under load on cn[0225-0256]; \
                    slow memory on cn[0077,0903]; GEMM slowed during burn-in on _";
    assert!(reason.starts_with(expected), "{reason}");
    assert!(!page.contains("<script") && page.contains("&lt;script&gt;"));

    let nodes = page.split_once("<h2>Nodes</h2>").unwrap().1;
    assert!(nodes.split_once("<td>").unwrap().1.starts_with("cn0417<"));
    assert_eq!(nodes.split_once("<details>").unwrap().0.matches("<tr>").count(), 1 + html::VISIBLE_ROWS);
    assert_eq!(nodes.matches("<i class=\"s3\" title").count(), 1 + 1 + 32 + 2 + 1);
    assert_eq!(nodes.matches("\" title=\"cn0001: ").count(), 6, "each heat map has each node");
    assert_eq!(page.matches("<td>A CPU</td>").count(), 1, "the nodes are of one kind");
    assert!(page.len() < 6 << 20, "{}", page.len());
}
