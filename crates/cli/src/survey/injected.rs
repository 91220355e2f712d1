//! Rates that tests supply in place of measured ones, so that no test depends on timing.
//!
//! With `ALLFOLD_TEST_RATES=healthy` all rates are alike. `gemm:node2=0.1,memory:node3=0.5` slows those two.
//! The names are those of [`Kind`] in JSON, and `burn_in` for rates that drop after the third round. The work is
//! still done and verified. Release builds ignore the variable, so that it cannot falsify a record.

use std::time::Duration;

use serde_json::json;

use super::metric::Kind;
use crate::hostlist::short_name;

const HEALTHY_RATE: f64 = 10.0;
const HEALTHY_ROUNDS: usize = 3;

fn setting() -> Option<String> {
    if cfg!(debug_assertions) { allfold_core::env::text("ALLFOLD_TEST_RATES") } else { None }
}

/// The lowest factor that `setting` gives `name` on any of `hosts`.
fn factor(setting: &str, name: &str, hosts: &[&str]) -> f64 {
    let applies = |key: &str| hosts.iter().any(|host| key == format!("{name}:{}", short_name(host)));
    let entries = setting.split(',').filter_map(|entry| entry.split_once('='));
    entries.filter(|(key, _)| applies(key)).filter_map(|(_, factor)| factor.parse().ok()).fold(1.0, f64::min)
}

/// The value to report for a measurement on a node, or between two.
pub(super) fn rate(kind: Kind, hosts: &[&str], measured: f64) -> f64 {
    let Some(setting) = setting() else { return measured };
    let factor = factor(&setting, json!(kind).as_str().expect("a kind is a name"), hosts);
    if kind == Kind::LinkLatency { HEALTHY_RATE / factor } else { HEALTHY_RATE * factor }
}

/// What to multiply the rates of `host` by, in this round of a burn-in.
pub(super) fn burn_in_factor(host: &str, round: usize) -> f64 {
    match setting() {
        Some(setting) if round >= HEALTHY_ROUNDS => factor(&setting, "burn_in", &[host]),
        _ => 1.0,
    }
}

/// How long to measure. There is no point in measuring long what will be replaced.
pub(crate) fn budget(usual: Duration) -> Duration {
    if setting().is_some() { usual / 20 } else { usual }
}

/// How large a matrix's order or an array should be, likewise.
pub(super) fn size(usual: usize) -> usize {
    if setting().is_some() { usual / 4 } else { usual }
}
