//! This node's network interfaces, fastest first, filtered by `NCCL_SOCKET_IFNAME`.

use std::cmp::Reverse;
use std::net::IpAddr;

use allfold_core::env::passes_nccl_filter;
use allfold_core::{Context, Result, Settings, ensure};
use if_addrs::{IfAddr, Interface};

/// The interfaces that may reach other nodes. Loopback is the last resort.
pub(crate) fn usable(settings: &Settings) -> Result<Vec<Interface>> {
    let mut all = if_addrs::get_if_addrs().context("list the network interfaces")?;
    all.retain(|interface| !(interface.ip().is_ipv6() && interface.is_link_local()));
    if let Some(filter) = &settings.interfaces {
        let mut names: Vec<_> = all.iter().map(|interface| interface.name.clone()).collect();
        names.dedup();
        all.retain(|interface| passes_nccl_filter(filter, &interface.name, None));
        let names = names.join(", ");
        ensure!(!all.is_empty(), InvalidArgument, "NCCL_SOCKET_IFNAME={filter} matches none of {names}");
    }
    if all.iter().any(|interface| !interface.is_loopback()) {
        all.retain(|interface| !interface.is_loopback());
    }
    all.sort_by_cached_key(|interface| {
        let speed = std::fs::read_to_string(format!("/sys/class/net/{}/speed", interface.name));
        let megabits: i64 = speed.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0);
        let for_containers =
            ["docker", "virbr", "cni", "br-"].iter().any(|name| interface.name.starts_with(name));
        (for_containers, interface.ip().is_ipv6(), Reverse(megabits))
    });
    Ok(all)
}

/// The addresses of the [`usable`] interfaces.
pub(crate) fn usable_ips(settings: &Settings) -> Result<Vec<IpAddr>> {
    Ok(usable(settings)?.iter().map(Interface::ip).collect())
}

/// Whether `address` is on the interface's subnet.
pub(crate) fn reaches(interface: &Interface, address: IpAddr) -> bool {
    match (&interface.addr, address) {
        (IfAddr::V4(own), IpAddr::V4(other)) => own.ip & own.netmask == other & own.netmask,
        (IfAddr::V6(own), IpAddr::V6(other)) => own.ip & own.netmask == other & own.netmask,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn filters_follow_nccl() {
        let chosen = |filter| {
            ["eth0", "eth10", "ib0"]
                .into_iter()
                .filter(|name| passes_nccl_filter(filter, name, None))
                .collect::<Vec<_>>()
        };
        assert_eq!(chosen("eth"), ["eth0", "eth10"]);
        assert_eq!(chosen("=eth1,ib0"), ["ib0"]);
        assert_eq!(chosen("^eth"), ["ib0"]);
        assert_eq!(chosen("^=eth0"), ["eth10", "ib0"]);
    }
}
