//! UCX's context: which devices it may use, and how it is tuned. Workers share it.

use std::ffi::CString;
use std::ptr::{null, null_mut};
use std::sync::Mutex;

use allfold_core::sync::{PerProcess, lock};
use allfold_core::{Result, env};

use super::NetworkKind;
use super::api::*;
use crate::net::adapters::NCCL_TO_UCX;

/// The context with the transports of `kind`. It lasts as long as the process. By the number of `peers` of
/// its first job, UCX chooses between transports that are fastest and those that scale.
pub(super) fn context(api: &Api, kind: &NetworkKind, peers: usize) -> Result<Handle> {
    static CONTEXTS: PerProcess<Mutex<Vec<(NetworkKind, usize)>>> = PerProcess::new();
    let mut contexts = lock(CONTEXTS.get());
    if let Some(&(_, context)) = contexts.iter().find(|(other, _)| other == kind) {
        return Ok(context as Handle);
    }
    let rma = if matches!(kind, NetworkKind::UcxRdma(_)) { UCP_FEATURE_RMA } else { 0 };
    let params = Params {
        field_mask: UCP_PARAM_FIELD_FEATURES
            | UCP_PARAM_FIELD_MT_WORKERS_SHARED
            | UCP_PARAM_FIELD_ESTIMATED_NUM_EPS,
        // No tag is ever sent. But UCX insists on transports that can wake a worker only if tags are asked for.
        features: UCP_FEATURE_AM | UCP_FEATURE_WAKEUP | UCP_FEATURE_TAG | rma,
        mt_workers_shared: 1,
        estimated_num_eps: peers,
        ..Params::default()
    };
    let (mut config, mut context) = (null_mut(), null_mut());
    // SAFETY: the configuration is used between being read and released, and UCX copies the strings.
    unsafe {
        api.check((api.ucp_config_read)(null(), null(), &mut config), "read its UCX_ variables")?;
        for (name, value) in settings(api, kind) {
            if let (Ok(name), Ok(value)) = (CString::new(name), CString::new(value)) {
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

fn is_set_by_user(name: &str) -> bool {
    env::is_set(&format!("UCX_{name}"))
}

/// The settings that we change. Apart from the RDMA ports, the user's `UCX_` variable overrides each.
fn settings(api: &Api, kind: &NetworkKind) -> Vec<(&'static str, String)> {
    // allfold has its own transports within a node, for GPUs too. UCX's leave files behind when a rank is
    // killed.
    let other_network = if matches!(kind, NetworkKind::UcxTcp(_)) { "ib" } else { "tcp" };
    let mut settings =
        vec![("TLS", format!("^sm,cuda_ipc,{other_network}")), ("WARN_INVALID_CONFIG", "n".into())];
    if let NetworkKind::UcxTcp(interface) = kind {
        // The kernel copies anyway, and this way UCX has no request to lose when a peer dies.
        settings.extend([("ZCOPY_THRESH", "inf".into()), ("RNDV_THRESH", "inf".into())]);
        // A blocking connect takes minutes to a node that is cut off. A segment holds our longest message.
        let segment = (super::TCP.eager + 1024).to_string();
        settings.push(("TCP_CONN_NB", "y".into()));
        settings.extend([("TCP_TX_SEG_SIZE", segment.clone()), ("TCP_RX_SEG_SIZE", segment)]);
        // By default, UCX assumes that every interface reaches every node.
        settings.extend(interface.clone().map(|interface| ("NET_DEVICES", interface)));
    } else {
        for (nccl, ucx) in NCCL_TO_UCX {
            // NCCL's -1 asks for the default.
            settings.extend(env::text(nccl).filter(|value| value != "-1").map(|value| (ucx, value)));
        }
    }
    if api.version() >= [1, 18, 0] {
        // Otherwise choosing a protocol allocates and frees device memory, which waits for running kernels.
        settings.push(("RNDV_FRAG_MEM_TYPES", "host".into()));
    }
    settings.retain(|(name, _)| !is_set_by_user(name));
    if let NetworkKind::UcxRdma(ports) = kind {
        // So no TCP port is opened, even if the user's `UCX_TLS` has TCP.
        settings.push(("NET_DEVICES", ports.join(",")));
    }
    if api.version() < [1, 17, 0] {
        // Older releases know these only without their transport's prefix.
        for (name, _) in &mut settings {
            *name = if *name == "IB_GID_INDEX" { "GID_INDEX" } else { name.trim_start_matches("TCP_") };
        }
    }
    settings
}
