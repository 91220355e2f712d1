//! The part of libfabric's interface that we use, which is the same from 1.11 on.
//!
//! The library exports only a few functions. The others are inline calls through the tables of each object.
//! Structs that the library allocates are declared only as far as we read them.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use allfold_core::{Result, ensure, error, function_table};

use crate::net::c_library::{constants, keeping_signal_handlers, structs};

pub(super) type Handle = *mut c_void;
/// An entry of a table that we do not call.
type Unused = usize;

constants! {
    FI_MSG: u64 = 1 << 1;
    FI_RMA: u64 = 1 << 2;
    FI_READ: u64 = 1 << 8;
    FI_WRITE: u64 = 1 << 9;
    FI_RECV: u64 = 1 << 10;
    FI_SEND: u64 = 1 << 11;
    FI_REMOTE_READ: u64 = 1 << 12;
    FI_REMOTE_WRITE: u64 = 1 << 13;
    FI_COMPLETION: u64 = 1 << 24;
    FI_DELIVERY_COMPLETE: u64 = 1 << 28;
    FI_CONTEXT: u64 = 1 << 59;
    FI_CONTEXT2: u64 = 1 << 52;
    FI_ADDR_UNSPEC: u64 = u64::MAX;
    FI_MR_LOCAL: c_int = 1 << 2;
    FI_MR_VIRT_ADDR: c_int = 1 << 4;
    FI_MR_ALLOCATED: c_int = 1 << 5;
    FI_MR_PROV_KEY: c_int = 1 << 6;
    FI_MR_ENDPOINT: c_int = 1 << 9;
    FI_EP_RDM: c_int = 3;
    FI_THREAD_DOMAIN: c_int = 3;
    FI_PROGRESS_MANUAL: c_int = 2;
    FI_RM_ENABLED: c_int = 2;
    FI_AV_TABLE: c_int = 2;
    FI_CQ_FORMAT_MSG: c_int = 2;
    FI_WAIT_NONE: c_int = 0;
    FI_WAIT_FD: c_int = 3;
    FI_GETWAIT: c_int = 5;
    FI_ENABLE: c_int = 6;
    FI_EAGAIN: isize = 11;
    FI_ENODATA: isize = 61;
    FI_EAVAIL: isize = 259;
    FI_ENOKEY: isize = 266;
}

structs! {
    Info = "struct fi_info" {
        next: *mut Info,
        caps: u64,
        mode: u64,
        addr_format: u32,
        src_addrlen: usize,
        dest_addrlen: usize,
        src_addr: Handle,
        dest_addr: Handle,
        handle: Handle,
        tx_attr: Handle,
        rx_attr: Handle,
        ep_attr: *mut EndpointAttributes,
        domain_attr: *mut DomainAttributes,
        fabric_attr: *mut FabricAttributes,
    }
    EndpointAttributes = "struct fi_ep_attr" {
        r#type: c_int,
    }
    DomainAttributes = "struct fi_domain_attr" {
        domain: Handle,
        name: *const c_char,
        threading: c_int,
        control_progress: c_int,
        data_progress: c_int,
        resource_mgmt: c_int,
        av_type: c_int,
        mr_mode: c_int,
    }
    FabricAttributes = "struct fi_fabric_attr" {
        fabric: Handle,
        name: *const c_char,
        prov_name: *const c_char,
    }
    AvAttributes = "struct fi_av_attr" {
        r#type: c_int,
        rx_ctx_bits: c_int,
        count: usize,
        ep_per_node: usize,
        name: *const c_char,
        map_addr: Handle,
        flags: u64,
    }
    CqAttributes = "struct fi_cq_attr" {
        size: usize,
        flags: u64,
        format: c_int,
        wait_obj: c_int,
        signaling_vector: c_int,
        wait_cond: c_int,
        wait_set: Handle,
    }
    CqEntry = "struct fi_cq_msg_entry" {
        op_context: Handle,
        flags: u64,
        len: usize,
    }
    CqError = "struct fi_cq_err_entry" {
        op_context: Handle,
        flags: u64,
        len: usize,
        buf: Handle,
        data: u64,
        tag: u64,
        olen: usize,
        err: c_int,
        prov_errno: c_int,
        err_data: Handle,
        err_data_size: usize,
    }
    RmaIov = "struct fi_rma_iov" {
        addr: u64,
        len: usize,
        key: u64,
    }
    RmaMessage = "struct fi_msg_rma" {
        msg_iov: *const libc::iovec,
        desc: *mut Handle,
        iov_count: usize,
        addr: u64,
        rma_iov: *const RmaIov,
        rma_iov_count: usize,
        context: Handle,
        data: u64,
    }

    Fid = "struct fid" {
        fclass: usize,
        context: Handle,
        ops: *const FidOps,
    }
    Fabric = "struct fid_fabric" {
        fid: Fid,
        ops: *const FabricOps,
    }
    Domain = "struct fid_domain" {
        fid: Fid,
        ops: *const DomainOps,
        mr: *const MrOps,
    }
    Av = "struct fid_av" {
        fid: Fid,
        ops: *const AvOps,
    }
    Cq = "struct fid_cq" {
        fid: Fid,
        ops: *const CqOps,
    }
    Ep = "struct fid_ep" {
        fid: Fid,
        ops: Handle,
        cm: *const CmOps,
        msg: *const MessageOps,
        rma: *const RmaOps,
    }
    Mr = "struct fid_mr" {
        fid: Fid,
        mem_desc: Handle,
        key: u64,
    }
}

/// Declares the first entries of tables of functions. In tests, `ENTRIES` lists the offsets.
macro_rules! tables {
    ($($name:ident = $c_name:literal { $($entry:ident: $type:ty,)* })*) => {
        $(
            #[repr(C)]
            pub(super) struct $name {
                size: usize,
                $(pub $entry: $type,)*
            }
        )*
        #[cfg(test)]
        const ENTRIES: &[(&str, &str, usize)] =
            &[$($(($c_name, stringify!($entry), std::mem::offset_of!($name, $entry)),)*)*];
    };
}

tables! {
    FidOps = "struct fi_ops" {
        close: unsafe extern "C" fn(*mut Fid) -> c_int,
        bind: unsafe extern "C" fn(*mut Fid, *mut Fid, u64) -> c_int,
        control: unsafe extern "C" fn(*mut Fid, c_int, Handle) -> c_int,
    }
    FabricOps = "struct fi_ops_fabric" {
        domain: unsafe extern "C" fn(*mut Fabric, *mut Info, &mut *mut Domain, Handle) -> c_int,
        passive_ep: Unused,
        eq_open: Unused,
        wait_open: Unused,
        trywait: unsafe extern "C" fn(*mut Fabric, &mut *mut Fid, c_int) -> c_int,
    }
    DomainOps = "struct fi_ops_domain" {
        av_open: unsafe extern "C" fn(*mut Domain, &mut AvAttributes, &mut *mut Av, Handle) -> c_int,
        cq_open: unsafe extern "C" fn(*mut Domain, &mut CqAttributes, &mut *mut Cq, Handle) -> c_int,
        endpoint: unsafe extern "C" fn(*mut Domain, *mut Info, &mut *mut Ep, Handle) -> c_int,
    }
    MrOps = "struct fi_ops_mr" {
        reg: unsafe extern "C" fn(*mut Domain, *const u8, usize, u64, u64, u64, u64, &mut *mut Mr, Handle) -> c_int,
    }
    AvOps = "struct fi_ops_av" {
        insert: unsafe extern "C" fn(*mut Av, *const u8, usize, &mut u64, u64, Handle) -> c_int,
    }
    CqOps = "struct fi_ops_cq" {
        read: unsafe extern "C" fn(*mut Cq, *mut CqEntry, usize) -> isize,
        readfrom: Unused,
        readerr: unsafe extern "C" fn(*mut Cq, *mut CqError, u64) -> isize,
    }
    CmOps = "struct fi_ops_cm" {
        setname: Unused,
        getname: unsafe extern "C" fn(*mut Ep, *mut u8, &mut usize) -> c_int,
    }
    MessageOps = "struct fi_ops_msg" {
        recv: unsafe extern "C" fn(*mut Ep, *mut u8, usize, Handle, u64, Handle) -> isize,
        recvv: Unused,
        recvmsg: Unused,
        send: unsafe extern "C" fn(*mut Ep, *const u8, usize, Handle, u64, Handle) -> isize,
    }
    RmaOps = "struct fi_ops_rma" {
        read: Unused,
        readv: Unused,
        readmsg: unsafe extern "C" fn(*mut Ep, &RmaMessage, u64) -> isize,
        write: Unused,
        writev: Unused,
        writemsg: unsafe extern "C" fn(*mut Ep, &RmaMessage, u64) -> isize,
    }
}

function_table! {
    pub(super) struct Api {
        fn fi_version() -> u32;
        fn fi_strerror(code: c_int) -> *const c_char;
        fn fi_getinfo(version: u32, node: *const c_char, service: *const c_char, flags: u64, hints: *const Info, list: &mut *mut Info) -> c_int;
        fn fi_dupinfo(info: *const Info) -> *mut Info;
        fn fi_freeinfo(list: *mut Info);
        fn fi_fabric(attributes: *mut FabricAttributes, fabric: &mut *mut Fabric, context: Handle) -> c_int;
    }
}

/// The oldest version of the interface that will do, and the newest that these declarations describe.
const OLDEST: [u32; 2] = [1, 11];
const NEWEST: [u32; 2] = [1, 18];

impl Api {
    /// Finds libfabric's functions, once.
    pub(super) fn get() -> Result<&'static Self> {
        static API: OnceLock<Result<Api, String>> = OnceLock::new();
        // SAFETY: the table follows libfabric's headers.
        let api = API.get_or_init(|| keeping_signal_handlers(|| unsafe { Self::load(&["libfabric.so.1"]) }));
        let api = api.as_ref().map_err(|cause| {
            error!(Unavailable, "libfabric is needed, but {cause}. Load its module, or install libfabric1 (Debian) or libfabric (RHEL)")
        })?;
        let [major, minor] = api.version();
        ensure!(
            [major, minor] >= OLDEST,
            Unavailable,
            "libfabric {major}.{minor} is too old: install 1.11 or later"
        );
        Ok(api)
    }

    pub(super) fn version(&self) -> [u32; 2] {
        // SAFETY: it takes no arguments.
        let version = unsafe { (self.fi_version)() };
        [version >> 16, version & 0xffff]
    }

    /// The version of the interface to ask for, as `FI_VERSION` packs it.
    pub(super) fn interface_version(&self) -> u32 {
        let [major, minor] = self.version().min(NEWEST);
        major << 16 | minor
    }

    /// Fails if `status` is negative. `action` completes "libfabric cannot …".
    pub(super) fn check(&self, status: impl TryInto<c_int>, action: &str) -> Result<()> {
        match status.try_into() {
            Ok(code @ ..0) => {
                // SAFETY: every code has a static text.
                let cause = unsafe { CStr::from_ptr((self.fi_strerror)(-code)) };
                Err(error!(System, "libfabric cannot {action}: {}", cause.to_string_lossy()))
            }
            _ => Ok(()),
        }
    }
}

#[test]
fn constants_and_offsets_are_those_of_the_header() {
    let mut claims = crate::net::c_library::claims(CONSTANTS, &[FIELDS, ENTRIES].concat());
    for (name, size) in [
        ("fi_av_attr", size_of::<AvAttributes>()),
        ("fi_cq_attr", size_of::<CqAttributes>()),
        ("fi_cq_msg_entry", size_of::<CqEntry>()),
        ("fi_msg_rma", size_of::<RmaMessage>()),
        ("fi_context2", super::operation::CONTEXT_BYTES),
    ] {
        claims.push(format!("sizeof(struct {name}) == {size}"));
    }
    allfold_testkit::assert_header("libfabric", "rdma/fi_cm.h rdma/fi_rma.h rdma/fi_errno.h", claims);
}
