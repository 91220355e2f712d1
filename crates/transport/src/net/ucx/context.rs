//! UCX's context: which devices it may use, and how it is tuned. Workers share it.

use std::ffi::CString;
use std::ptr::{null, null_mut};
use std::sync::Mutex;

use allfold_core::Result;
use allfold_core::sync::{PerProcess, lock};

use super::NetworkKind;
use super::api::*;
use crate::net::adapters::{NCCL_TO_UCX, rdma_ports};

/// The context with the transports of `kind`. It lasts as long as the process.
pub(super) fn context(api: &Api, kind: &NetworkKind) -> Result<Handle> {
    static CONTEXTS: PerProcess<Mutex<Vec<(NetworkKind, usize)>>> = PerProcess::new();
    let mut contexts = lock(CONTEXTS.get());
    if let Some(&(_, context)) = contexts.iter().find(|(other, _)| other == kind) {
        return Ok(context as Handle);
    }
    let params = Params {
        field_mask: UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
        // No tag is ever sent. But UCX insists on transports that can wake a worker only if tags are asked for.
        features: UCP_FEATURE_AM | UCP_FEATURE_WAKEUP | UCP_FEATURE_TAG,
        mt_workers_shared: 1,
        ..Params::default()
    };
    let (mut config, mut context) = (null_mut(), null_mut());
    // SAFETY: the configuration is used between being read and released, and UCX copies the strings.
    unsafe {
        api.check((api.ucp_config_read)(null(), null(), &mut config), "read its UCX_ variables")?;
        for (name, value) in defaults(api, kind) {
            if let (None, Ok(name), Ok(value)) =
                (allfold_core::env::raw(&format!("UCX_{name}")), CString::new(name), CString::new(value))
            {
                // A release of UCX that lacks a setting ignores it.
                (api.ucp_config_modify)(config, name.as_ptr(), value.as_ptr());
            }
        }
        let status = (api.ucp_init_version)(1, 10, &params, config, &mut context);
        (api.ucp_config_release)(config);
        api.check(status, "start")?;
    }
    contexts.push((kind.clone(), context as usize));
    Ok(context)
}

/// Our defaults for UCX's settings. The user's `UCX_` variable overrides each.
fn defaults(api: &Api, kind: &NetworkKind) -> Vec<(&'static str, String)> {
    // allfold has its own transports within a node, for GPUs too. UCX's leave files behind when a rank is
    // killed.
    let excluded = if *kind == NetworkKind::UcxRdma { "^sm,cuda_ipc,tcp" } else { "^sm,cuda_ipc" };
    let mut settings = vec![("TLS", excluded.into()), ("WARN_INVALID_CONFIG", "n".into())];
    let (ports, is_set) = (rdma_ports(), |name: &str| allfold_core::env::is_set(&format!("UCX_{name}")));
    // UCX warns of settings for a transport that the user has turned off.
    if *kind != NetworkKind::UcxRdma && (ports.is_empty() || !(is_set("TLS") || is_set("NET_DEVICES"))) {
        // A blocking connect takes minutes to a node that is cut off. A segment holds our longest message.
        let segment = (crate::net::job::UCX_TCP.eager + 1024).to_string();
        let tcp = [("TCP_CONN_NB", "y"), ("TCP_TX_SEG_SIZE", &segment), ("TCP_RX_SEG_SIZE", &segment)];
        let prefix = if api.version() < [1, 17, 0] { "TCP_" } else { "" };
        let ours = tcp.into_iter().filter(|(name, _)| !is_set(name));
        // Older releases know them only without the prefix.
        settings.extend(ours.map(|(name, value)| (&name[prefix.len()..], value.into())));
    }
    if !ports.is_empty() {
        for (nccl, ucx) in NCCL_TO_UCX {
            // NCCL's -1 asks for the default.
            if let Some(value) = allfold_core::env::text(nccl).filter(|value| value != "-1" && !is_set(ucx)) {
                // Older releases know the GID index only without the prefix.
                let is_bare = ucx == "IB_GID_INDEX" && api.version() < [1, 17, 0];
                settings.push((if is_bare { "GID_INDEX" } else { ucx }, value));
            }
        }
    } else {
        // The kernel copies anyway, and this way UCX has no request to lose when a peer dies.
        settings.extend([("ZCOPY_THRESH", "inf".into()), ("RNDV_THRESH", "inf".into())]);
    }
    if api.version() >= [1, 18, 0] {
        // Otherwise choosing a protocol allocates and frees device memory, which waits for running kernels.
        settings.push(("RNDV_FRAG_MEM_TYPES", "host".into()));
    }
    if *kind == NetworkKind::UcxRdma {
        // This holds even if the user's `UCX_TLS` has TCP.
        settings.push(("NET_DEVICES", ports.join(",")));
    } else if let NetworkKind::Ucx(Some(interface)) = kind {
        // By default, UCX assumes that every interface reaches every node.
        let devices: Vec<String> = ports.into_iter().chain([interface.to_owned()]).collect();
        settings.push(("NET_DEVICES", devices.join(",")));
    }
    settings
}
