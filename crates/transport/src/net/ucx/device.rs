//! GPUDirect RDMA: device memory as the source and the target of a rendezvous.
//!
//! UCX accepts any memory whose type it knows. But if the adapter cannot reach that memory, UCX copies it on
//! a CUDA stream, and that copy can queue behind the very kernel that waits for it. No setting forbids this
//! for device memory alone. So we start a trial rendezvous, and ask UCX which protocol it has chosen.

use std::ffi::CStr;
use std::ops::Range;

use allfold_core::{Result, error, function_table};

use super::Network;
use super::api::*;
use super::connection::PendingSend;
use super::{Transfer, Trial, Ucx, WorkerId};

function_table! {
    struct Since1_11 {
        fn ucp_request_query(request: Handle, attributes: &mut RequestAttributes) -> Status;
    }
}

/// A registered range. With its handle in a request, UCX need not ask CUDA about the address.
pub(super) struct RegisteredRange {
    pub range: Range<usize>,
    pub handle: Handle,
}

/// A bit for each type of memory that `context` knows.
pub(super) fn memory_types(api: &Api, context: Handle) -> u64 {
    let mut attributes =
        ContextAttributes { field_mask: UCP_ATTR_FIELD_MEMORY_TYPES, ..ContextAttributes::default() };
    // SAFETY: the context is never released.
    unsafe { (api.ucp_context_query)(context, &mut attributes) };
    attributes.memory_types
}

impl Ucx {
    /// # Safety
    /// As for [`Network::register_cuda`].
    pub(super) unsafe fn register_and_try(
        &mut self,
        range: Range<usize>,
        piece: usize,
        peer: WorkerId,
    ) -> Result<Trial> {
        // SAFETY: the table follows UCX's header.
        let newer = super::load::library()
            .and_then(|library| unsafe { Since1_11::find_in(library) })
            .map_err(|cause| error!(Unsupported, "UCX: {cause}"))?;
        let (endpoint, mut text) = (self.endpoint(peer)?, [0; 512]);
        // The peer ignores a request that has no header, so no data moves.
        let trial = PendingSend { header: &[], data: range.start as *const u8, len: piece, rndv: true };
        let mut attributes = RequestAttributes {
            field_mask: UCP_REQUEST_ATTR_FIELD_INFO_STRING | UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE,
            debug_string: text.as_mut_ptr(),
            debug_string_size: text.len() - 1,
        };
        // SAFETY: the caller vouches for the range. The request is freed only in `progress`.
        let transfer = unsafe {
            let handle = self.map(range.clone(), UCS_MEMORY_TYPE_CUDA)?;
            self.registrations.push(RegisteredRange { range: range.clone(), handle });
            let transfer = self.start(endpoint, &trial).inspect_err(|_| self.deregister_cuda(range))?;
            if let Some(Transfer(request)) = transfer {
                (newer.ucp_request_query)(request as Handle, &mut attributes);
            }
            transfer
        };
        let protocol = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy();
        allfold_core::debug!(target: "allfold", "UCX's way for a GPU's memory: {protocol}");
        let verdict = if is_direct(&protocol) {
            Ok(())
        } else {
            Err(error!(Unsupported, "UCX would copy: {protocol}"))
        };
        Ok(Trial { verdict, transfer })
    }
}

/// Whether the user's `UCX_TLS` lets UCX map the device memory of another process on this machine.
///
/// It unmaps that when the peer leaves or dies, in whichever thread drives it. The driver makes that
/// thread wait for the process's kernels, and those may be waiting for the thread.
pub(in crate::net) fn may_map_gpus() -> bool {
    !ipc_stands_in() && allfold_core::env::text("UCX_TLS").is_some_and(|transports| has_cuda_ipc(&transports))
}

/// On one machine, tests have nothing but `cuda_ipc` that moves device memory as a network adapter does. Release
/// builds ignore their switch.
pub(super) fn ipc_stands_in() -> bool {
    cfg!(debug_assertions) && allfold_core::env::is_set("ALLFOLD_TEST_IPC_AS_ADAPTER")
}

fn has_cuda_ipc(transports: &str) -> bool {
    let mut names = transports.split(',').map(|name| name.trim_start_matches(['^', '\\']));
    names.any(|name| ["all", "cuda", "cuda_ipc"].contains(&name)) != transports.starts_with('^')
}

/// Whether UCX describes a protocol in which one end's adapter reads or writes the other's memory.
fn is_direct(protocol: &str) -> bool {
    let says = |words: &[&str]| words.iter().any(|word| protocol.contains(word));
    says(&["rendezvous zero-copy"])
        && says(&["read from remote", "write to remote"])
        && !says(&["frag", "copy-"])
}

#[test]
fn cuda_ipc_is_found_in_each_form_of_list() {
    assert!(["all", "rc,cuda", "tcp,\\cuda_ipc", "^sm", "^cuda_copy,ud"].into_iter().all(has_cuda_ipc));
    assert!(!["rc,cuda_copy,gdr_copy", "^cuda", "^sm,cuda_ipc"].into_iter().any(has_cuda_ipc));
}

#[test]
fn only_remote_access_counts_as_direct() {
    let direct = |way| is_direct(&format!("{{}} am_send from cuda/GPU0 length 262144 (?) rendezvous {way}"));
    assert!(direct("zero-copy read from remote rc_mlx5/mlx5_0:1"));
    assert!(direct("zero-copy fenced write to remote rc_mlx5/mlx5_0:1"));
    assert!(!direct("zero-copy rc_mlx5/mlx5_0:1"));
    assert!(!direct("fragmented copy-in copy-out tcp/eth0"));
    assert!(!direct("pipeline cuda_copy, fenced write to remote, frag host rc_mlx5/mlx5_0:1"));
    assert!(!is_direct("{send_am} send length 262144 ucp_proto_progress_rndv_rts()"));
}
