//! Finds out which transports UCX has and uses, by parsing its debug output. It has no other interface for
//! that.

use std::collections::BTreeSet;

use allfold_core::{Result, ensure};

use super::api::{Api, Handle};

/// The version of the UCX that a job on several nodes would use, and the transports that it has.
pub fn ucx_offers() -> Result<(String, Vec<String>)> {
    let api = Api::get()?;
    let transports = transports_of(api, super::context::context(api, &super::NetworkKind::Ucx(None))?)?;
    Ok((api.version().map(|number| number.to_string()).join("."), transports))
}

/// The transports of `context` that lead out of a worker.
fn transports_of(api: &Api, context: Handle) -> Result<Vec<String>> {
    // SAFETY: the context is never released.
    let text = printed(|stream| unsafe { (api.ucp_context_print_info)(context, stream) })?;
    // Like `#  resource 1  :  md 1  dev 1  flags -- tcp/eth0`.
    let resources =
        text.lines().filter(|line| line.contains("resource")).filter_map(|line| line.rsplit(' ').next());
    Ok(resources.filter(|name| !name.starts_with("self/")).map(str::to_owned).collect())
}

/// Whether `context` has a network other than TCP.
pub(super) fn has_rdma(api: &Api, context: Handle) -> Result<bool> {
    let is_rdma =
        |name: &String| ["rc_", "dc_", "ud_", "srd", "ugni"].iter().any(|prefix| name.starts_with(prefix));
    Ok(transports_of(api, context)?.iter().any(is_rdma))
}

/// The transports that `endpoint` uses.
pub(super) fn lanes(api: &Api, endpoint: Handle) -> Result<Vec<String>> {
    // SAFETY: the endpoint is open.
    printed(|stream| unsafe { (api.ucp_ep_print_info)(endpoint, stream) }).map(|text| lanes_in(&text))
}

/// The "tcp/eth0" in each line like `#  lane[0]:  1:tcp/eth0.0 md[1] -> md[1]/tcp am am_bw#0`.
fn lanes_in(text: &str) -> Vec<String> {
    let lanes = text.lines().filter_map(|line| line.split_once("lane[")?.1.split_whitespace().nth(1));
    let names = lanes.filter_map(|lane| Some(lane.split_once(':')?.1.rsplit_once('.')?.0.to_owned()));
    names.collect::<BTreeSet<_>>().into_iter().collect()
}

fn printed(print: impl FnOnce(*mut libc::FILE)) -> Result<String> {
    let mut text = vec![0u8; 1 << 16];
    // SAFETY: the stream writes only into `text`, and is closed before that is read.
    unsafe {
        let stream = libc::fmemopen(text.as_mut_ptr().cast(), text.len(), c"w".as_ptr());
        ensure!(!stream.is_null(), OutOfMemory, "cannot open a stream in memory");
        print(stream);
        libc::fclose(stream);
    }
    Ok(String::from_utf8_lossy(&text).trim_end_matches('\0').to_owned())
}

#[test]
fn transports_are_read_from_an_endpoint_report() {
    let report = "#  peer: a\n#  lane[0]:  3:rc_mlx5/mlx5_0:1.0 md[4] -> md[4]/ib/sysdev[255] am am_bw#0\n\
                  #  lane[1]:  1:tcp/eth0.7.0 md[1] -> md[1]/tcp/sysdev[255] rma_bw#0\n";
    assert_eq!(lanes_in(report), ["rc_mlx5/mlx5_0:1", "tcp/eth0.7"]);
}
