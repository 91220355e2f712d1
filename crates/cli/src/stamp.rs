//! When, where and with which version a command ran. Every JSON record and every page says so.

use std::sync::LazyLock;
use std::time::SystemTime;

use allfold_coll::{Communicator, raw};
use allfold_core::Result;
use serde_json::{Value, json};

use crate::{output, ranks};

pub(crate) const VERSION: &str = env!("CARGO_PKG_VERSION");

/// When this process started, in RFC 3339 and UTC. `main` reads it first.
pub(crate) fn started() -> &'static str {
    static STARTED: LazyLock<String> =
        LazyLock::new(|| humantime::format_rfc3339_seconds(SystemTime::now()).to_string());
    &STARTED
}

/// Each node's host name.
pub(crate) fn hosts(world: &Communicator) -> Vec<String> {
    let topology = raw::topology(world);
    ranks::by_node(world).iter().map(|ranks| topology.host_of(ranks[0]).to_owned()).collect()
}

/// Prints a command's JSON document, which is an object, with the time, the version and the hosts.
pub(crate) fn print_document(mut document: Value, hosts: &[String]) -> Result<()> {
    document["started"] = json!(started());
    document["version"] = json!(VERSION);
    document["hosts"] = json!(hosts);
    output::document(&document)
}
