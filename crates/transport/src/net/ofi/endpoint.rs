//! A reliable-datagram endpoint of libfabric, with the objects that it needs: the fabric, the domain, an address
//! vector and one completion queue.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;

use allfold_core::{Result, ensure, error};

use super::api::*;
use super::providers::Offers;
use crate::net::network::OfiDomain;

/// The completion queue's length. No more operations than this may be posted at once.
pub(super) const QUEUE_LENGTH: usize = 4096;

/// One of libfabric's objects, which all start with a [`Fid`]. Dropping it closes it.
struct Owned<T>(*mut T);

impl<T> Owned<T> {
    /// The object that `open` makes. `action` completes "libfabric cannot …".
    fn open(api: &Api, action: &str, open: impl FnOnce(&mut *mut T) -> c_int) -> Result<Self> {
        let mut object = null_mut();
        api.check(open(&mut object), action)?;
        Ok(Self(object))
    }

    fn fid(&self) -> *mut Fid {
        self.0.cast()
    }

    fn bind<U>(&self, other: &Owned<U>, flags: u64) -> c_int {
        // SAFETY: both are open.
        unsafe { ((*(*self.fid()).ops).bind)(self.fid(), other.fid(), flags) }
    }

    /// # Safety
    /// `argument` is what `command` takes.
    unsafe fn control(&self, command: c_int, argument: Handle) -> c_int {
        // SAFETY: it is open, and the caller vouches for the argument.
        unsafe { ((*(*self.fid()).ops).control)(self.fid(), command, argument) }
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: it is open, and is closed once.
        unsafe { ((*(*self.fid()).ops).close)(self.fid()) };
    }
}

/// Registered memory. Dropping it deregisters it, which must happen before its [`Endpoint`] is dropped.
pub(super) struct MemoryRegion {
    _object: Owned<Mr>,
    /// What a local access passes along with its buffer.
    pub descriptor: Handle,
    /// How a peer names the first byte.
    pub remote: RemoteBuffer,
}

/// A place in a peer's registered memory.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct RemoteBuffer {
    pub address: u64,
    pub key: u64,
}

/// Memory of this process, with the descriptor of its registration if the provider needs one.
#[derive(Clone, Copy)]
pub(super) struct LocalBuffer {
    pub data: *mut u8,
    pub len: usize,
    pub descriptor: Handle,
}

/// What [`Endpoint::poll`] finds.
pub(super) struct Completion {
    pub context: Handle,
    /// The length of a received message.
    pub outcome: Result<usize>,
}

/// The objects are in the order in which they are closed.
pub(super) struct Endpoint {
    /// `None` once it is closed.
    ep: Option<Owned<Ep>>,
    cq: Owned<Cq>,
    av: Owned<Av>,
    domain: Owned<Domain>,
    fabric: Owned<Fabric>,
    /// Some providers keep pointers into their entry.
    _offers: Offers,
    api: &'static Api,
    /// What the provider demands of registered memory.
    mr_mode: c_int,
    last_key: u32,
    /// The completion queue's descriptor, if it can have one.
    descriptor: Option<c_int>,
    pub address: Vec<u8>,
}

impl Endpoint {
    /// Opens an endpoint that is likely to reach `peers` others.
    pub(super) fn open(choice: &OfiDomain, peers: usize) -> Result<Self> {
        let (api, offers) = (Api::get()?, Offers::get()?);
        let info = offers.find(choice)?;
        // SAFETY: `info` is libfabric's own, each object is open when it is used, and the calls follow the headers.
        unsafe {
            let fabric = Owned::open(api, "open a fabric", |fabric| {
                (api.fi_fabric)((*info).fabric_attr, fabric, null_mut())
            })?;
            let domain = Owned::open(api, &format!("open {}", choice.name), |domain| {
                ((*(*fabric.0).ops).domain)(fabric.0, info, domain, null_mut())
            })?;
            let domain_ops = &*(*domain.0).ops;
            let av = Owned::open(api, "open an address vector", |av| {
                let mut attributes =
                    AvAttributes { r#type: FI_AV_TABLE, count: peers, ..AvAttributes::default() };
                (domain_ops.av_open)(domain.0, &mut attributes, av, null_mut())
            })?;
            let open_cq = |wait_obj| {
                let mut attributes = CqAttributes {
                    size: QUEUE_LENGTH,
                    format: FI_CQ_FORMAT_MSG,
                    wait_obj,
                    ..CqAttributes::default()
                };
                Owned::open(api, "open a completion queue", |cq| {
                    (domain_ops.cq_open)(domain.0, &mut attributes, cq, null_mut())
                })
            };
            // Some providers can only be polled.
            let (cq, may_wait) = match open_cq(FI_WAIT_FD) {
                Ok(cq) => (cq, true),
                Err(_) => (open_cq(FI_WAIT_NONE)?, false),
            };
            let ep = Owned::open(api, "open an endpoint", |ep| {
                (domain_ops.endpoint)(domain.0, info, ep, null_mut())
            })?;
            api.check(ep.bind(&av, 0), "bind an address vector")?;
            api.check(ep.bind(&cq, FI_SEND | FI_RECV), "bind a completion queue")?;
            api.check(ep.control(FI_ENABLE, null_mut()), "enable an endpoint")?;
            let mut descriptor: c_int = -1;
            let has_descriptor = may_wait && cq.control(FI_GETWAIT, (&raw mut descriptor).cast()) == 0;
            let (mut address, mut len) = (vec![0; 256], 256);
            api.check(((*(*ep.0).cm).getname)(ep.0, address.as_mut_ptr(), &mut len), "give its address")?;
            address.truncate(len);
            let (mr_mode, descriptor) =
                ((*(*info).domain_attr).mr_mode, has_descriptor.then_some(descriptor));
            Ok(Self {
                ep: Some(ep),
                cq,
                av,
                domain,
                fabric,
                _offers: offers,
                api,
                mr_mode,
                last_key: 0,
                descriptor,
                address,
            })
        }
    }

    fn ep(&self) -> &Owned<Ep> {
        self.ep.as_ref().expect("only a network that is being dropped closes its endpoint")
    }

    /// Ends all operations. Afterwards the provider touches no buffer, and only regions may be dropped.
    pub(super) fn close(&mut self) {
        self.ep = None;
    }

    /// Whether regions are bound to the endpoint, and so must be dropped before it is closed.
    pub(super) fn binds_regions(&self) -> bool {
        self.mr_mode & FI_MR_ENDPOINT != 0
    }

    /// Whether the memory of this process's own operations must be registered too.
    pub(super) fn needs_local_registration(&self) -> bool {
        self.mr_mode & FI_MR_LOCAL != 0
    }

    /// Adds a peer's address to the address vector, and returns its number there.
    pub(super) fn insert(&mut self, address: &[u8]) -> Result<u64> {
        ensure!(
            address.len() == self.address.len(),
            Mismatch,
            "a rank has another kind of libfabric address"
        );
        let mut number = FI_ADDR_UNSPEC;
        // SAFETY: the address has the provider's length.
        let inserted = unsafe {
            ((*(*self.av.0).ops).insert)(self.av.0, address.as_ptr(), 1, &mut number, 0, null_mut())
        };
        self.api.check(inserted, "take a peer's address")?;
        ensure!(inserted == 1, System, "libfabric refuses a peer's address");
        Ok(number)
    }

    /// Registers `len` bytes for the kinds of `access`.
    ///
    /// # Safety
    /// The bytes stay mapped until the region is dropped.
    pub(super) unsafe fn register(
        &mut self,
        start: *const u8,
        len: usize,
        access: u64,
    ) -> Result<MemoryRegion> {
        // SAFETY: the caller vouches for the bytes, and the objects are open.
        unsafe {
            let object = Owned::open(self.api, "register memory", |mr| {
                loop {
                    // cxi's keys have 32 bits. Once they have wrapped around, some are still in use.
                    self.last_key = self.last_key.wrapping_add(1);
                    let (domain, key) = (self.domain.0, self.last_key.into());
                    let status = ((*(*domain).mr).reg)(domain, start, len, access, 0, key, 0, mr, null_mut());
                    if status as isize != -FI_ENOKEY || self.mr_mode & FI_MR_PROV_KEY != 0 {
                        break status;
                    }
                }
            })?;
            if self.binds_regions() {
                self.api.check(object.bind(self.ep(), 0), "bind memory to an endpoint")?;
                self.api.check(object.control(FI_ENABLE, null_mut()), "enable registered memory")?;
            }
            // The key is valid only now.
            let address = if self.mr_mode & FI_MR_VIRT_ADDR != 0 { start.addr() as u64 } else { 0 };
            let (descriptor, remote) = ((*object.0).mem_desc, RemoteBuffer { address, key: (*object.0).key });
            Ok(MemoryRegion { _object: object, descriptor, remote })
        }
    }

    /// Whether the provider has taken an operation. If not, it must be posted again after a poll.
    fn is_posted(&self, status: isize, action: &str) -> Result<bool> {
        if status == -FI_EAGAIN { Ok(false) } else { self.api.check(status, action).map(|()| true) }
    }

    /// # Safety
    /// `buffer` stays valid, and `context` stays a `struct fi_context2`, until the operation has completed.
    pub(super) unsafe fn receive(&mut self, buffer: LocalBuffer, context: Handle) -> Result<bool> {
        let (ep, LocalBuffer { data, len, descriptor }) = (self.ep().0, buffer);
        // SAFETY: the endpoint is open, and the caller vouches for the rest.
        self.is_posted(
            unsafe { ((*(*ep).msg).recv)(ep, data, len, descriptor, FI_ADDR_UNSPEC, context) },
            "receive",
        )
    }

    /// # Safety
    /// As for [`receive`](Self::receive).
    pub(super) unsafe fn send(&mut self, peer: u64, buffer: LocalBuffer, context: Handle) -> Result<bool> {
        let (ep, LocalBuffer { data, len, descriptor }) = (self.ep().0, buffer);
        // SAFETY: the endpoint is open, and the caller vouches for the rest.
        self.is_posted(unsafe { ((*(*ep).msg).send)(ep, data, len, descriptor, peer, context) }, "send")
    }

    /// Reads or writes the peer's memory. A write completes only when its data is visible there.
    ///
    /// # Safety
    /// As for [`receive`](Self::receive).
    pub(super) unsafe fn access(
        &mut self,
        peer: u64,
        is_write: bool,
        mut local: LocalBuffer,
        remote: RemoteBuffer,
        context: Handle,
    ) -> Result<bool> {
        let here = libc::iovec { iov_base: local.data.cast(), iov_len: local.len };
        let there = RmaIov { addr: remote.address, len: local.len, key: remote.key };
        let message = RmaMessage {
            msg_iov: &here,
            desc: &mut local.descriptor,
            iov_count: 1,
            addr: peer,
            rma_iov: &there,
            rma_iov_count: 1,
            context,
            data: 0,
        };
        let ep = self.ep().0;
        // SAFETY: the endpoint is open, and the caller vouches for the rest.
        unsafe {
            if is_write {
                self.is_posted(
                    ((*(*ep).rma).writemsg)(ep, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE),
                    "put",
                )
            } else {
                self.is_posted(((*(*ep).rma).readmsg)(ep, &message, FI_COMPLETION), "get")
            }
        }
    }

    /// Drives the provider, and appends some of the operations that have completed to `completions`.
    pub(super) fn poll(&mut self, completions: &mut Vec<Completion>) {
        let (mut entries, cq) = (std::mem::MaybeUninit::<[CqEntry; 16]>::uninit(), self.cq.0);
        // SAFETY: the queue is open, and fills as many entries as it says.
        unsafe {
            let count = ((*(*cq).ops).read)(cq, entries.as_mut_ptr().cast(), 16);
            if count == -FI_EAVAIL {
                // Later versions of the struct are longer.
                let mut room = [CqError::default(), CqError::default()];
                if ((*(*cq).ops).readerr)(cq, room.as_mut_ptr(), 0) == 1 {
                    let cause = self.api.check(-room[0].err.abs(), "complete an operation").err();
                    let cause = cause.unwrap_or_else(|| error!(System, "a libfabric operation has failed"));
                    completions.push(Completion { context: room[0].op_context, outcome: Err(cause) });
                }
            }
            for entry in std::slice::from_raw_parts(entries.as_ptr().cast::<CqEntry>(), count.max(0) as usize)
            {
                completions.push(Completion { context: entry.op_context, outcome: Ok(entry.len) });
            }
        }
    }

    pub(super) fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: it is the completion queue's, and open for as long as that is.
        self.descriptor.map(|descriptor| unsafe { BorrowedFd::borrow_raw(descriptor) })
    }

    /// Prepares to wait for the [descriptor](Self::descriptor). Returns false if the queue must be polled first.
    pub(super) fn try_wait(&mut self) -> bool {
        // SAFETY: both objects are open.
        unsafe {
            ((*(*self.fabric.0).ops).trywait)(self.fabric.0, &mut self.cq.fid(), 1) as isize != -FI_EAGAIN
        }
    }
}
