//! The part of UCX's interface that we use, which is the same from 1.10 on.
//!
//! A parameter struct starts with a mask of the fields that are set, so its tail can be left out.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use allfold_core::sync::PerProcess;
use allfold_core::{Result, error, function_table};

use crate::net::c_library::{constants, structs};

pub(super) type Handle = *mut c_void;
pub(super) type Status = i8;

constants! {
    UCS_OK: Status = 0;
    UCS_INPROGRESS: Status = 1;
    UCS_ERR_NO_RESOURCE: Status = -2;
    UCS_ERR_LAST: Status = -100;
    UCS_THREAD_MODE_SERIALIZED: c_int = 1;
    UCP_PARAM_FIELD_FEATURES: u64 = 1;
    UCP_PARAM_FIELD_MT_WORKERS_SHARED: u64 = 1 << 5;
    UCP_PARAM_FIELD_ESTIMATED_NUM_EPS: u64 = 1 << 6;
    UCP_FEATURE_TAG: u64 = 1;
    UCP_FEATURE_RMA: u64 = 1 << 1;
    UCP_FEATURE_WAKEUP: u64 = 1 << 4;
    UCP_FEATURE_AM: u64 = 1 << 6;
    UCP_WORKER_PARAM_FIELD_THREAD_MODE: u64 = 1;
    UCP_EP_PARAM_FIELD_REMOTE_ADDRESS: u64 = 1;
    UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE: u64 = 1 << 1;
    UCP_EP_PARAM_FIELD_ERR_HANDLER: u64 = 1 << 2;
    UCP_ERR_HANDLING_MODE_PEER: c_int = 1;
    UCP_EP_CLOSE_FLAG_FORCE: u32 = 1;
    UCP_AM_HANDLER_PARAM_FIELD_ID: u64 = 1;
    UCP_AM_HANDLER_PARAM_FIELD_FLAGS: u64 = 1 << 1;
    UCP_AM_HANDLER_PARAM_FIELD_CB: u64 = 1 << 2;
    UCP_AM_HANDLER_PARAM_FIELD_ARG: u64 = 1 << 3;
    UCP_AM_FLAG_WHOLE_MSG: u32 = 1;
    UCP_AM_SEND_FLAG_EAGER: u32 = 1 << 1;
    UCP_AM_SEND_FLAG_RNDV: u32 = 1 << 2;
    UCP_AM_RECV_ATTR_FLAG_RNDV: u64 = 1 << 17;
    UCP_OP_ATTR_FIELD_CALLBACK: u32 = 1 << 1;
    UCP_OP_ATTR_FIELD_USER_DATA: u32 = 1 << 2;
    UCP_OP_ATTR_FIELD_FLAGS: u32 = 1 << 4;
    UCP_OP_ATTR_FIELD_MEMORY_TYPE: u32 = 1 << 6;
    UCP_OP_ATTR_FIELD_MEMH: u32 = 1 << 8;
    UCP_OP_ATTR_FLAG_NO_IMM_CMPL: u32 = 1 << 16;
    UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL: u32 = 1 << 18;
    UCS_MEMORY_TYPE_HOST: c_int = 0;
    UCS_MEMORY_TYPE_CUDA: c_int = 1;
    UCP_ATTR_FIELD_MEMORY_TYPES: u64 = 1 << 2;
    UCP_MEM_MAP_PARAM_FIELD_ADDRESS: u64 = 1;
    UCP_MEM_MAP_PARAM_FIELD_LENGTH: u64 = 1 << 1;
    UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE: u64 = 1 << 4;
    UCP_REQUEST_ATTR_FIELD_INFO_STRING: u64 = 1;
    UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE: u64 = 1 << 1;
}

structs! {
    Params = "ucp_params_t" {
        field_mask: u64,
        features: u64,
        request_size: usize,
        request_init: Handle,
        request_cleanup: Handle,
        tag_sender_mask: u64,
        mt_workers_shared: c_int,
        estimated_num_eps: usize,
    }
    WorkerParams = "ucp_worker_params_t" {
        field_mask: u64,
        thread_mode: c_int,
    }
    ErrorHandler = "ucp_err_handler_t" {
        cb: Option<unsafe extern "C" fn(Handle, Handle, Status)>,
        arg: Handle,
    }
    EndpointParams = "ucp_ep_params_t" {
        field_mask: u64,
        address: *const u8,
        err_mode: c_int,
        err_handler: ErrorHandler,
        user_data: Handle,
        flags: c_uint,
    }
    Arrival = "ucp_am_recv_param_t" {
        recv_attr: u64,
    }
    HandlerParams = "ucp_am_handler_param_t" {
        field_mask: u64,
        id: c_uint,
        flags: u32,
        cb: Option<unsafe extern "C" fn(Handle, *const u8, usize, *mut u8, usize, &Arrival) -> Status>,
        arg: Handle,
    }
    RequestParams = "ucp_request_param_t" {
        op_attr_mask: u32,
        flags: u32,
        request: Handle,
        cb: Handle,
        datatype: u64,
        user_data: Handle,
        reply_buffer: Handle,
        memory_type: c_int,
        recv_info: Handle,
        memh: Handle,
    }
    ContextAttributes = "ucp_context_attr_t" {
        field_mask: u64,
        request_size: usize,
        thread_mode: c_int,
        memory_types: u64,
    }
    MapParams = "ucp_mem_map_params_t" {
        field_mask: u64,
        address: usize,
        length: usize,
        flags: c_uint,
        prot: c_uint,
        memory_type: c_int,
    }
    RequestAttributes = "ucp_request_attr_t" {
        field_mask: u64,
        debug_string: *mut u8,
        debug_string_size: usize,
    }
}

function_table! {
    pub(super) struct Api {
        fn ucp_get_version(major: &mut c_uint, minor: &mut c_uint, release: &mut c_uint);
        fn ucs_status_string(status: Status) -> *const c_char;
        fn ucp_config_read(prefix: *const c_char, file: *const c_char, config: &mut Handle) -> Status;
        fn ucp_config_modify(config: Handle, name: *const c_char, value: *const c_char) -> Status;
        fn ucp_config_release(config: Handle);
        fn ucp_init_version(major: c_uint, minor: c_uint, params: &Params, config: Handle, context: &mut Handle) -> Status;
        fn ucp_context_query(context: Handle, attributes: &mut ContextAttributes) -> Status;
        fn ucp_mem_map(context: Handle, params: &MapParams, memory: &mut Handle) -> Status;
        fn ucp_mem_unmap(context: Handle, memory: Handle) -> Status;
        fn ucp_worker_create(context: Handle, params: &WorkerParams, worker: &mut Handle) -> Status;
        fn ucp_worker_destroy(worker: Handle);
        fn ucp_worker_get_address(worker: Handle, address: &mut *mut u8, len: &mut usize) -> Status;
        fn ucp_worker_release_address(worker: Handle, address: *mut u8);
        fn ucp_worker_get_efd(worker: Handle, descriptor: &mut c_int) -> Status;
        fn ucp_worker_arm(worker: Handle) -> Status;
        fn ucp_worker_progress(worker: Handle) -> c_uint;
        fn ucp_worker_set_am_recv_handler(worker: Handle, params: &HandlerParams) -> Status;
        fn ucp_ep_create(worker: Handle, params: &EndpointParams, endpoint: &mut Handle) -> Status;
        fn ucp_ep_close_nbx(endpoint: Handle, params: &RequestParams) -> Handle;
        fn ucp_ep_flush_nbx(endpoint: Handle, params: &RequestParams) -> Handle;
        fn ucp_rkey_pack(context: Handle, memory: Handle, packed: &mut *mut u8, len: &mut usize) -> Status;
        fn ucp_rkey_buffer_release(packed: *mut u8);
        fn ucp_ep_rkey_unpack(endpoint: Handle, packed: *const u8, key: &mut Handle) -> Status;
        fn ucp_rkey_destroy(key: Handle);
        fn ucp_put_nbx(endpoint: Handle, from: *const u8, len: usize, to: u64, key: Handle, params: &RequestParams) -> Handle;
        fn ucp_get_nbx(endpoint: Handle, to: *mut u8, len: usize, from: u64, key: Handle, params: &RequestParams) -> Handle;
        fn ucp_am_send_nbx(endpoint: Handle, id: c_uint, header: *const u8, header_len: usize, data: *const u8, len: usize, params: &RequestParams) -> Handle;
        fn ucp_am_recv_data_nbx(worker: Handle, rndv: Handle, to: *mut u8, len: usize, params: &RequestParams) -> Handle;
        fn ucp_am_data_release(worker: Handle, rndv: Handle);
        fn ucp_request_free(request: Handle);
    }
}

impl Api {
    /// Finds UCX's functions, once in each process.
    pub(super) fn get() -> Result<&'static Self> {
        static API: PerProcess<OnceLock<Result<Api, String>>> = PerProcess::new();
        // SAFETY: the table follows UCX's headers.
        let api = API.get().get_or_init(|| unsafe { Self::find_in(super::load::library()?) });
        super::load::prepare_thread();
        api.as_ref().map_err(|cause| {
            error!(
                Unavailable,
                "UCX is needed, but {cause}. Install libucx0 (Debian, Ubuntu) or ucx (RHEL, SUSE)"
            )
        })
    }

    pub(super) fn version(&self) -> [c_uint; 3] {
        let [mut major, mut minor, mut release] = [0; 3];
        // SAFETY: it writes the three numbers.
        unsafe { (self.ucp_get_version)(&mut major, &mut minor, &mut release) };
        [major, minor, release]
    }

    /// `action` completes "UCX cannot …".
    pub(super) fn check(&self, status: Status, action: impl std::fmt::Display) -> Result<()> {
        if status == UCS_OK {
            return Ok(());
        }
        // SAFETY: every status has a static name.
        let cause = unsafe { CStr::from_ptr((self.ucs_status_string)(status)) };
        Err(error!(System, "UCX cannot {action}: {}", cause.to_string_lossy()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn constants_and_offsets_are_those_of_the_header() {
        let mut claims = crate::net::c_library::claims(CONSTANTS, FIELDS);
        claims.push("sizeof(ucs_status_t) == 1".into());
        allfold_testkit::assert_header("ucx", "ucp/api/ucp.h", claims);
    }
}
