//! Finds libfabric's providers and their domains, and chooses one. The user's `FI_PROVIDER` narrows the choice.

use std::ffi::CStr;
use std::ptr::{null, null_mut};

use allfold_core::{Result, ensure, error};

use super::api::*;
use crate::net::adapters::{Place, rdma_ports};
use crate::net::c_library::keeping_signal_handlers;
use crate::net::network::OfiDomain;

const VERBS: &str = "verbs;ofi_rxm";
/// The providers that drive an adapter and open no TCP or UDP port, best first.
const RDMA: [&str; 5] = ["cxi", "efa", "opx", "psm2", VERBS];
/// The providers for TCP, best first. Before libfabric 1.18, only the second has reliable datagrams.
const TCP: [&str; 2] = ["tcp", "tcp;ofi_rxm"];

/// The list from `fi_getinfo` of all that can do what we need.
pub(super) struct Offers {
    api: &'static Api,
    list: *mut Info,
}

impl Offers {
    pub(super) fn get() -> Result<Self> {
        let (api, mut list) = (Api::get()?, null_mut());
        // SAFETY: `fi_dupinfo` of null allocates zeroed hints with all of their attributes.
        let status = unsafe {
            let hints = (api.fi_dupinfo)(null())
                .as_mut()
                .ok_or_else(|| error!(OutOfMemory, "libfabric has no memory"))?;
            (hints.caps, hints.mode) = (FI_MSG | FI_RMA, FI_CONTEXT | FI_CONTEXT2);
            (*hints.ep_attr).r#type = FI_EP_RDM;
            let domain = &mut *hints.domain_attr;
            (domain.threading, domain.data_progress) = (FI_THREAD_DOMAIN, FI_PROGRESS_MANUAL);
            (domain.resource_mgmt, domain.av_type) = (FI_RM_ENABLED, FI_AV_TABLE);
            // We can meet each of these demands, and a provider answers with those that it makes.
            domain.mr_mode =
                FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
            // The first call loads the providers.
            let status = keeping_signal_handlers(|| {
                (api.fi_getinfo)(api.interface_version(), null(), null(), 0, hints, &mut list)
            });
            (api.fi_freeinfo)(hints);
            status
        };
        if status as isize != -FI_ENODATA {
            api.check(status, "list its providers")?;
        }
        Ok(Self { api, list })
    }

    fn entries(&self) -> impl Iterator<Item = (*mut Info, OfiDomain)> {
        // SAFETY: the list is libfabric's, and its entries have their attributes and names.
        let entry = |info: *mut Info| unsafe {
            let name = |text| CStr::from_ptr(text).to_string_lossy().into_owned();
            let info = info.as_mut()?;
            let domain = OfiDomain {
                provider: name((*info.fabric_attr).prov_name),
                name: name((*info.domain_attr).name),
            };
            Some((std::ptr::from_mut(info), domain))
        };
        // SAFETY: as above.
        std::iter::successors(entry(self.list), move |&(info, _)| entry(unsafe { (*info).next }))
    }

    /// The first entry for `domain`. It lasts as long as `self`.
    pub(super) fn find(&self, domain: &OfiDomain) -> Result<*mut Info> {
        let found = self.entries().find(|(_, other)| other == domain).map(|(info, _)| info);
        found.ok_or_else(|| error!(Unavailable, "libfabric no longer has {}", domain.name))
    }

    /// The domains of the first of `providers` that has any, each once.
    fn domains_of(&self, providers: &[&str]) -> Vec<OfiDomain> {
        let ports = rdma_ports();
        let is_allowed = |domain: &OfiDomain| {
            domain.provider != VERBS || ports.iter().any(|port| port.split(':').next() == Some(&domain.name))
        };
        let mut domains = Vec::new();
        for provider in providers {
            for (_, domain) in self.entries() {
                if domain.provider == *provider && is_allowed(&domain) && !domains.contains(&domain) {
                    domains.push(domain);
                }
            }
            if !domains.is_empty() {
                break;
            }
        }
        domains
    }
}

impl Drop for Offers {
    fn drop(&mut self) {
        // SAFETY: the list is given up once, and may be null.
        unsafe { (self.api.fi_freeinfo)(self.list) };
    }
}

impl OfiDomain {
    pub(super) fn is_rdma(&self) -> bool {
        RDMA.contains(&&self.provider[..])
    }
}

/// The adapter for a rank at `place`.
pub(in crate::net) fn choose_rdma(place: &Place) -> Result<OfiDomain> {
    let mut domains = Offers::get()?.domains_of(&RDMA);
    // EFA's domains are its devices with this suffix.
    let adapters: Vec<&str> = domains.iter().map(|domain| domain.name.trim_end_matches("-rdm")).collect();
    let nearest = place
        .nearest(&adapters)
        .ok_or_else(|| error!(Unavailable, "libfabric has no provider for this adapter"))?;
    Ok(domains.swap_remove(nearest))
}

/// The TCP provider on `interface`, or on loopback if the job has not left this machine.
pub(in crate::net) fn choose_tcp(interface: Option<&str>) -> Result<OfiDomain> {
    let (interface, mut domains) = (interface.unwrap_or("lo"), Offers::get()?.domains_of(&TCP));
    domains.retain(|domain| domain.name == interface);
    ensure!(
        !domains.is_empty(),
        Unavailable,
        "libfabric has no RDMA provider, and no TCP on {interface}: check FI_PROVIDER"
    );
    Ok(domains.swap_remove(0))
}

/// The version of the libfabric that a job would use, and the adapters that it could take, such as `cxi/cxi0`.
pub fn ofi_offers() -> Result<(String, Vec<String>)> {
    let offers = Offers::get()?;
    let [major, minor] = offers.api.version();
    let adapters =
        offers.domains_of(&RDMA).into_iter().map(|domain| format!("{}/{}", domain.provider, domain.name));
    Ok((format!("{major}.{minor}"), adapters.collect()))
}
