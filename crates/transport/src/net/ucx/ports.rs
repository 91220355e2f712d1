//! Which RDMA ports UCX is given. It gets no other device, so what it uses is known without asking it.

use allfold_core::{Result, ensure, env, error};

use super::api::Api;
use super::{NetworkKind, Ucx, WorkerId};
use crate::net::adapters::{Place, rdma_ports};

/// The ports for a rank at `place`: those that the user's `UCX_NET_DEVICES` lists, or else the nearest.
pub(in crate::net) fn choose_ports(place: &Place) -> Result<Vec<String>> {
    if let Some(transports) = env::text("UCX_TLS") {
        ensure!(allows_rdma(&transports), Unavailable, "UCX_TLS={transports} allows no RDMA transport");
    }
    let mut ports = rdma_ports();
    if let Some(devices) = env::text("UCX_NET_DEVICES").filter(|devices| devices != "all") {
        let (excluding, list) = devices.strip_prefix('^').map_or((false, &devices[..]), |rest| (true, rest));
        ports.retain(|port| list.split(',').any(|device| device == port) != excluding);
        ensure!(!ports.is_empty(), Unavailable, "UCX_NET_DEVICES={devices} allows no active RDMA port");
        if !excluding {
            return Ok(ports);
        }
    }
    let nearest = place.nearest(&ports.iter().map(String::as_str).collect::<Vec<&str>>());
    Ok(vec![ports.swap_remove(nearest.ok_or_else(|| error!(Unavailable, "there is no active RDMA port"))?)])
}

/// Whether a value of `UCX_TLS` allows a transport for InfiniBand or RoCE.
fn allows_rdma(transports: &str) -> bool {
    let mut names = transports.split(',').map(|name| name.trim_start_matches(['^', '\\']));
    if transports.starts_with('^') {
        return names.all(|name| name != "ib");
    }
    names.any(|name| {
        ["all", "ib", "rc", "dc", "ud", "srd"].contains(&name.split(['_', ':']).next().unwrap_or(name))
    })
}

/// The version of the UCX that a job would use, and the RDMA ports that it could take.
pub fn ucx_offers() -> Result<(String, Vec<String>)> {
    let version = Api::get()?.version().map(|number| number.to_string()).join(".");
    let mut ports = rdma_ports();
    ports.retain(|port| Ucx::open(WorkerId(0), &NetworkKind::UcxRdma(vec![port.clone()]), 1).is_ok());
    Ok((version, ports))
}

#[test]
fn rdma_is_found_in_each_form_of_list() {
    assert!(["all", "rc,cuda", "sm,dc_x", "ud:aux,\\rc_verbs", "^tcp", "^ud"].into_iter().all(allows_rdma));
    assert!(!["tcp", "tcp,cuda_copy,sm", "^ib", "^sm,ib"].into_iter().any(allows_rdma));
}
