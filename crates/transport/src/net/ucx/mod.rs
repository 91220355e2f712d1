//! A [`Network`] on UCX's active messages. Rendezvous is UCX's own. Over RDMA, so are puts and gets.

mod api;
mod connection;
mod context;
mod device;
mod load;
mod ports;
mod rma;
#[cfg(test)]
mod tests;

use std::cell::{Cell, RefCell};
use std::ffi::c_int;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::slice::from_raw_parts;

use allfold_bootstrap::Stream;
use allfold_core::{Result, ensure, error};
use rustc_hash::{FxHashMap, FxHashSet};

use super::network::{
    Body, Capabilities, Event, Limits, Network, NetworkKind, RegionId, RemoteKey, Rma, RndvRequest, Transfer,
    Trial, Wakeup, WorkerId,
};
use api::*;
use connection::{Connection, PendingSend};
use device::RegisteredRange;
pub(super) use device::may_map_gpus;
pub(super) use load::prepare_thread;
pub(super) use ports::choose_ports;
pub use ports::ucx_offers;
use rma::RemoteRegion;

const RDMA: Limits = Limits { eager: 8 << 10, fragment: 8 << 10, min_rndv: 32 << 10 };
/// Over TCP, rendezvous saves little, and some releases of UCX abort if the peer dies during one.
const TCP: Limits = Limits { eager: 128 << 10, fragment: 128 << 10, min_rndv: usize::MAX };

type Sink<'a> = &'a mut dyn FnMut(Event<'_>);

/// What UCX's callbacks can reach. They run only inside our calls on the worker.
#[derive(Default)]
struct Shared {
    /// A [`Sink`], during `progress`.
    sink: Cell<Handle>,
    finished: RefCell<Vec<(Handle, Status)>>,
    broken: RefCell<Vec<Handle>>,
    /// Workers whose greetings have come.
    greeters: RefCell<Vec<WorkerId>>,
    /// The rendezvous requests that have been reported, and not yet fetched.
    rndv_requests: RefCell<FxHashSet<usize>>,
}

pub(super) struct Ucx {
    api: &'static Api,
    context: Handle,
    worker: Handle,
    descriptor: c_int,
    shared: Box<Shared>,
    /// UCX's address of the worker.
    address: Vec<u8>,
    /// Whether it runs on RDMA ports, and not on TCP.
    has_rdma: bool,
    capabilities: Capabilities,
    /// The greeting, which is just this worker's id. See [`connection`].
    greeting: Box<[u8; 8]>,
    connections: FxHashMap<WorkerId, Connection>,
    /// The peers whose connections have an endpoint, but are not open yet.
    opening: Vec<WorkerId>,
    /// Sends that were still in a backlog when their connection ended.
    #[allow(clippy::vec_box, reason = "the address of each is its name")]
    undeliverable: Vec<Box<PendingSend>>,
    /// For each UCX request that came from a backlog, the send that it carries out.
    deferred: FxHashMap<usize, Box<PendingSend>>,
    /// How many UCX requests are in flight.
    under_way: usize,
    /// The registered device memory, the registered host memory, and the peers' that it has keys for.
    registrations: Vec<RegisteredRange>,
    regions: FxHashSet<RegionId>,
    remote_regions: FxHashMap<RemoteKey, RemoteRegion>,
    /// Whether an endpoint could not be closed, so that the worker cannot be destroyed either.
    has_abandoned_endpoint: bool,
}

// SAFETY: the worker is in `UCS_THREAD_MODE_SERIALIZED`, and `&mut self` serialises the calls.
unsafe impl Send for Ucx {}

impl Ucx {
    /// Creates a worker with the transports of `kind`, for a job that has `peers` ranks on other nodes.
    pub(super) fn open(id: WorkerId, kind: &NetworkKind, peers: usize) -> Result<Self> {
        let api = Api::get()?;
        let [major, minor, _] = api.version();
        ensure!(
            (major, minor) >= (1, 10),
            Unavailable,
            "UCX {major}.{minor} is too old: install 1.10 or later"
        );
        let (context, mut worker) = (context::context(api, kind, peers)?, null_mut());
        let has_rdma = matches!(kind, NetworkKind::UcxRdma(_));
        let is_rdma = has_rdma || device::ipc_stands_in();
        let capabilities = Capabilities {
            limits: if is_rdma { RDMA } else { TCP },
            is_rdma,
            knows_cuda: device::memory_types(api, context) >> UCS_MEMORY_TYPE_CUDA & 1 == 1,
            copies_eager_sends: false,
        };
        let params = WorkerParams {
            field_mask: UCP_WORKER_PARAM_FIELD_THREAD_MODE,
            thread_mode: UCS_THREAD_MODE_SERIALIZED,
        };
        // SAFETY: the context is never released, and `shared` outlives the worker.
        unsafe {
            api.check((api.ucp_worker_create)(context, &params, &mut worker), "create a worker")?;
            let mut ucx = Self {
                api,
                context,
                worker,
                descriptor: -1,
                shared: Box::default(),
                address: Vec::new(),
                has_rdma,
                capabilities,
                greeting: Box::new(id.0.to_le_bytes()),
                undeliverable: Vec::new(),
                connections: FxHashMap::default(),
                opening: Vec::new(),
                deferred: FxHashMap::default(),
                under_way: 0,
                registrations: Vec::new(),
                regions: FxHashSet::default(),
                remote_regions: FxHashMap::default(),
                has_abandoned_endpoint: false,
            };
            let handler = HandlerParams {
                field_mask: UCP_AM_HANDLER_PARAM_FIELD_ID
                    | UCP_AM_HANDLER_PARAM_FIELD_FLAGS
                    | UCP_AM_HANDLER_PARAM_FIELD_CB
                    | UCP_AM_HANDLER_PARAM_FIELD_ARG,
                id: 0,
                flags: UCP_AM_FLAG_WHOLE_MSG,
                cb: Some(on_message),
                arg: ucx.shared(),
            };
            api.check((api.ucp_worker_set_am_recv_handler)(worker, &handler), "receive active messages")?;
            api.check((api.ucp_worker_get_efd)(worker, &mut ucx.descriptor), "wake a thread")?;
            let (mut address, mut len) = (null_mut(), 0);
            api.check((api.ucp_worker_get_address)(worker, &mut address, &mut len), "give its address")?;
            ucx.address = from_raw_parts(address, len).to_vec();
            (api.ucp_worker_release_address)(worker, address);
            Ok(ucx)
        }
    }

    fn shared(&self) -> Handle {
        std::ptr::from_ref(&*self.shared).cast_mut().cast()
    }

    /// The endpoint of a connection that has been made.
    fn endpoint(&self, peer: WorkerId) -> Result<Handle> {
        let endpoint = self.connections.get(&peer).and_then(|connection| connection.endpoint);
        endpoint.ok_or_else(|| error!(PeerLost, "the connection to another node has ended"))
    }

    fn connect_to(&mut self, peer: WorkerId, address: &[u8]) -> Result<()> {
        ensure!(!address.is_empty(), Mismatch, "a rank sent no address");
        let endpoint = self.create_endpoint(address)?;
        self.connections.entry(peer).or_default().endpoint = Some(endpoint);
        self.opening.push(peer);
        Ok(())
    }

    fn create_endpoint(&self, address: &[u8]) -> Result<Handle> {
        // UCX may abort the process if it runs out of descriptors.
        self.check_resources()?;
        let params = EndpointParams {
            field_mask: UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
                | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
                | UCP_EP_PARAM_FIELD_ERR_HANDLER,
            address: address.as_ptr(),
            err_mode: UCP_ERR_HANDLING_MODE_PEER,
            err_handler: ErrorHandler { cb: Some(on_error), arg: self.shared() },
            ..EndpointParams::default()
        };
        let mut endpoint = null_mut();
        // SAFETY: the address is one that UCX made.
        let status = unsafe { (self.api.ucp_ep_create)(self.worker, &params, &mut endpoint) };
        self.api.check(status, "reach another node")?;
        Ok(endpoint)
    }

    /// # Safety
    /// The send's memory stays readable until it is over.
    unsafe fn start(
        &mut self,
        endpoint: Handle,
        &PendingSend { header, data, len, rndv }: &PendingSend,
    ) -> Result<Option<Transfer>> {
        let flags = if rndv { UCP_AM_SEND_FLAG_RNDV } else { UCP_AM_SEND_FLAG_EAGER };
        let params = self.params(flags, on_sent as Handle, data);
        // SAFETY: the caller keeps the header and the data readable until the request is complete.
        let request = unsafe {
            (self.api.ucp_am_send_nbx)(endpoint, 0, header.cast(), header.len(), data, len, &params)
        };
        self.started(request, "send")
    }

    /// Sends the greeting, and returns whether UCX has accepted it. `manner` has the request's flags.
    fn greet(&mut self, endpoint: Handle, manner: u32) -> Result<bool> {
        let own = self.greeting.as_ptr();
        let mut params = self.params(UCP_AM_SEND_FLAG_EAGER, on_sent as Handle, own);
        params.op_attr_mask |= manner;
        // SAFETY: the greeting outlives the worker.
        let request =
            unsafe { (self.api.ucp_am_send_nbx)(endpoint, 0, own, self.greeting.len(), own, 0, &params) };
        if request as isize == UCS_ERR_NO_RESOURCE.into() {
            return Ok(false);
        }
        self.started(request, "send").map(|_| true)
    }

    /// Greets `peer`, over TCP only if that is possible without queuing. Once both greetings are done, triggers
    /// the handshake and sends the backlog. Returns whether it must be called again.
    fn open_connection(&mut self, peer: WorkerId, sink: Sink<'_>) -> Result<bool> {
        let Some(&Connection { endpoint: Some(endpoint), mut greeted, heard, .. }) =
            self.connections.get(&peer)
        else {
            return Ok(false);
        };
        let is_tcp = !self.has_rdma;
        if !greeted {
            // Before 1.15, a UCX with GPU support never completes a send immediately, even if the memory type
            // is given.
            let able = self.api.version() >= [1, 15, 0]
                || device::memory_types(self.api, self.context) == 1 << UCS_MEMORY_TYPE_HOST;
            greeted =
                self.greet(endpoint, if is_tcp && able { UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL } else { 0 })?;
        }
        let connection = self.connections.get_mut(&peer).expect("it has just been found");
        (connection.greeted, connection.is_open) = (greeted, greeted && heard);
        if !connection.is_open {
            return Ok(true);
        }
        let backlog = std::mem::take(&mut connection.backlog);
        let shaken = if is_tcp { self.greet(endpoint, UCP_OP_ATTR_FLAG_NO_IMM_CMPL) } else { Ok(true) };
        for pending in backlog {
            // SAFETY: the caller of `send` keeps the memory readable until the transfer is reported complete.
            match unsafe { self.start(endpoint, &pending) } {
                Ok(Some(Transfer(request))) => _ = self.deferred.insert(request, pending),
                over => sink(Event::Completion { transfer: name_of(&pending), succeeded: over.is_ok() }),
            }
        }
        shaken.map(|_| false)
    }

    /// The parameters of a request on the memory at `data`. `callback` reports its completion.
    fn params(&self, flags: u32, callback: Handle, data: *const u8) -> RequestParams {
        let registered = self.registrations.iter().find(|memory| memory.range.contains(&data.addr()));
        let (known, memory_type, memh) = match registered {
            Some(memory) => (UCP_OP_ATTR_FIELD_MEMH, UCS_MEMORY_TYPE_CUDA, memory.handle),
            None => (0, UCS_MEMORY_TYPE_HOST, null_mut()),
        };
        RequestParams {
            op_attr_mask: UCP_OP_ATTR_FIELD_CALLBACK
                | UCP_OP_ATTR_FIELD_USER_DATA
                | UCP_OP_ATTR_FIELD_FLAGS
                | UCP_OP_ATTR_FIELD_MEMORY_TYPE
                | known,
            flags,
            cb: callback,
            user_data: self.shared(),
            memory_type,
            memh,
            ..RequestParams::default()
        }
    }

    /// Registers `range`, and returns UCX's handle of it.
    ///
    /// # Safety
    /// The range is memory of that type, and stays allocated until it is unmapped.
    unsafe fn map(&self, range: Range<usize>, memory_type: c_int) -> Result<Handle> {
        let params = MapParams {
            field_mask: UCP_MEM_MAP_PARAM_FIELD_ADDRESS
                | UCP_MEM_MAP_PARAM_FIELD_LENGTH
                | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
            address: range.start,
            length: range.len(),
            memory_type,
            ..MapParams::default()
        };
        let mut handle = null_mut();
        // SAFETY: the caller vouches for the range.
        let status = unsafe { (self.api.ucp_mem_map)(self.context, &params, &mut handle) };
        self.api.check(status, "register memory").map(|()| handle)
    }

    /// Reports the completed requests, and returns whether there were any.
    #[inline]
    fn reap(&mut self, sink: Sink<'_>) -> bool {
        let before = self.under_way;
        for (request, status) in self.shared.finished.borrow_mut().drain(..) {
            let deferred = self.deferred.remove(&request.addr());
            sink(Event::Completion {
                transfer: deferred.as_deref().map_or(Transfer(request.addr()), name_of),
                succeeded: status == UCS_OK,
            });
            // SAFETY: the request is complete. It is freed only now, so that its address cannot be reused
            // before it is reported.
            unsafe { (self.api.ucp_request_free)(request) };
            self.under_way -= 1;
        }
        self.under_way < before
    }

    fn release_rndv_requests(&self) {
        for rndv in self.shared.rndv_requests.take() {
            // SAFETY: it has been neither fetched nor released.
            unsafe { (self.api.ucp_am_data_release)(self.worker, rndv as Handle) };
        }
    }

    /// Decodes a `ucs_status_ptr_t`, which is null, a small negative status, or a request.
    fn started(&mut self, request: Handle, action: &str) -> Result<Option<Transfer>> {
        if (isize::from(UCS_ERR_LAST)..=0).contains(&(request as isize)) {
            return self.api.check(request as Status, action).map(|()| None);
        }
        self.under_way += 1;
        Ok(Some(Transfer(request as usize)))
    }
}

fn name_of(pending: &PendingSend) -> Transfer {
    Transfer(std::ptr::from_ref(pending).addr())
}

impl Network for Ucx {
    fn address(&self) -> Vec<u8> {
        self.address.clone()
    }

    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn rma(&mut self) -> Option<&mut dyn Rma> {
        if self.has_rdma { Some(self) } else { None }
    }

    fn connect(&mut self, peer: WorkerId, address: &[u8], stream: Stream) -> Result<()> {
        drop(stream);
        self.connect_to(peer, address)
    }

    fn disconnect(&mut self, peer: WorkerId) {
        let Some(connection) = self.connections.remove(&peer) else { return };
        self.undeliverable.extend(connection.backlog);
        if let Some(endpoint) = connection.endpoint {
            if self.has_rdma && !connection.is_open {
                self.has_abandoned_endpoint = true;
                return;
            }
            let params = self.params(UCP_EP_CLOSE_FLAG_FORCE, on_sent as Handle, null_mut());
            // SAFETY: the endpoint is given up once, and forced closing needs no peer.
            let _ = self.started(unsafe { (self.api.ucp_ep_close_nbx)(endpoint, &params) }, "close");
            self.shared.broken.borrow_mut().retain(|&broken| broken != endpoint);
        }
    }

    unsafe fn register_cuda(&mut self, range: Range<usize>, piece: usize, peer: WorkerId) -> Result<Trial> {
        // SAFETY: the caller guarantees that the range is CUDA memory, and stays allocated while registered.
        unsafe { self.register_and_try(range, piece, peer) }
    }

    fn deregister_cuda(&mut self, range: Range<usize>) {
        // If several communicators have registered the range, all requests use the first handle, which goes last.
        if let Some(index) = self.registrations.iter().rposition(|memory| memory.range == range) {
            let memory = self.registrations.remove(index);
            // SAFETY: no request uses the handle, and it is given up once.
            unsafe { (self.api.ucp_mem_unmap)(self.context, memory.handle) };
        }
    }

    unsafe fn send(
        &mut self,
        peer: WorkerId,
        header: &[u8],
        data: *const u8,
        len: usize,
        rndv: bool,
    ) -> Result<Option<Transfer>> {
        let (pending, connection) =
            (PendingSend { header, data, len, rndv }, self.connections.entry(peer).or_default());
        match connection.endpoint.filter(|_| connection.is_open) {
            // SAFETY: the caller keeps the header and the data readable until the transfer is complete.
            Some(endpoint) => unsafe { self.start(endpoint, &pending) },
            None => {
                connection.backlog.push_back(Box::new(pending));
                Ok(connection.backlog.back().map(|pending| name_of(pending)))
            }
        }
    }

    fn rndv_release(&mut self, rndv: RndvRequest) {
        if self.shared.rndv_requests.borrow_mut().remove(&rndv.handle) {
            // SAFETY: it has been neither fetched nor released.
            unsafe { (self.api.ucp_am_data_release)(self.worker, rndv.handle as Handle) };
        }
    }

    unsafe fn rndv_get(&mut self, rndv: RndvRequest, to: *mut u8, len: usize) -> Result<Option<Transfer>> {
        self.shared.rndv_requests.borrow_mut().remove(&rndv.handle);
        let params = self.params(0, on_fetched as Handle, to);
        // SAFETY: the caller keeps `to` writable. UCX keeps a rendezvous request valid until it is fetched or
        // released.
        let request =
            unsafe { (self.api.ucp_am_recv_data_nbx)(self.worker, rndv.handle as Handle, to, len, &params) };
        self.started(request, "receive")
    }

    fn progress(&mut self, mut sink: Sink<'_>) -> bool {
        self.shared.sink.set((&raw mut sink).cast());
        // SAFETY: the worker is ours, and the sink is withdrawn before it goes out of scope.
        let mut moved = unsafe { (self.api.ucp_worker_progress)(self.worker) } > 0;
        self.shared.sink.set(null_mut());
        moved |= self.reap(sink);
        for broken in self.shared.broken.take() {
            let is_broken = |(_, connection): &(&WorkerId, &Connection)| connection.endpoint == Some(broken);
            if let Some((&peer, _)) = self.connections.iter().find(is_broken) {
                self.opening.retain(|&other| other != peer);
                sink(Event::Lost(peer));
            }
        }
        for pending in self.undeliverable.drain(..) {
            sink(Event::Completion { transfer: name_of(&pending), succeeded: false });
        }
        for peer in self.shared.greeters.take() {
            self.connections.entry(peer).or_default().heard = true;
        }
        if !self.opening.is_empty() {
            let (before, mut opening) = (self.opening.len(), std::mem::take(&mut self.opening));
            opening.retain(|&peer| {
                self.open_connection(peer, sink).inspect_err(|_| sink(Event::Lost(peer))).unwrap_or(false)
            });
            moved |= opening.len() < before;
            self.opening = opening;
        }
        moved
    }

    fn arm(&mut self) -> Wakeup {
        // SAFETY: the worker is ours.
        let is_armed = self.shared.finished.borrow().is_empty()
            && self.undeliverable.is_empty()
            && unsafe { (self.api.ucp_worker_arm)(self.worker) } == UCS_OK;
        if is_armed { Wakeup::OnEvent } else { Wakeup::Now }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: it is the worker's, and open for as long as that lives.
        Some(unsafe { BorrowedFd::borrow_raw(self.descriptor) })
    }
}

impl Drop for Ucx {
    fn drop(&mut self) {
        // SAFETY: the worker and each registration is given up once.
        unsafe {
            self.release_rndv_requests();
            for peer in self.connections.keys().copied().collect::<Vec<WorkerId>>() {
                self.disconnect(peer);
            }
            // Over TCP, closing cancels the requests at once. Other transports take a few polls, and any
            // request that is left is freed with the worker. An unnecessary poll may read a peer's handshake.
            // UCX 1.13 would queue the reply on a new connection, and then abort.
            self.reap(&mut |_| {});
            for _ in 0..1000 {
                if self.under_way == 0 {
                    break;
                }
                self.progress(&mut |_| {});
            }
            self.release_rndv_requests();
            for key in self.remote_regions.keys() {
                (self.api.ucp_rkey_destroy)(key.0 as Handle);
            }
            if self.has_abandoned_endpoint {
                // The worker is never polled again, but it keeps pointers to these.
                std::mem::forget((std::mem::take(&mut self.shared), std::mem::take(&mut self.greeting)));
            } else {
                (self.api.ucp_worker_destroy)(self.worker);
            }
            let regions = self.regions.iter().map(|region| region.0 as Handle);
            for handle in self.registrations.iter().map(|memory| memory.handle).chain(regions) {
                (self.api.ucp_mem_unmap)(self.context, handle);
            }
        }
    }
}

unsafe extern "C" fn on_message(
    shared: Handle,
    header: *const u8,
    header_len: usize,
    data: *mut u8,
    len: usize,
    arrival: &Arrival,
) -> Status {
    // SAFETY: `shared` is what we registered, its sink is live if set, and UCX vouches for the lengths.
    unsafe {
        let shared = &*shared.cast::<Shared>();
        let (Some(sink), 1..) = (shared.sink.get().cast::<Sink<'_>>().as_mut(), header_len) else {
            return UCS_OK;
        };
        let header = from_raw_parts(header, header_len);
        if let Ok(id) = header.try_into() {
            shared.greeters.borrow_mut().push(WorkerId(u64::from_le_bytes(id)));
            return UCS_OK;
        }
        if arrival.recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV != 0 {
            // UCX finds the peer by the handle.
            shared.rndv_requests.borrow_mut().insert(data as usize);
            sink(Event::Message {
                header,
                body: Body::Rendezvous(RndvRequest { peer: WorkerId(0), handle: data as usize }, len),
            });
            return UCS_INPROGRESS;
        }
        sink(Event::Message {
            header,
            body: Body::Bytes(if len == 0 { &[] } else { from_raw_parts(data, len) }),
        });
        UCS_OK
    }
}

unsafe extern "C" fn on_sent(request: Handle, status: Status, shared: Handle) {
    // SAFETY: `shared` is what we passed.
    unsafe { &*shared.cast::<Shared>() }.finished.borrow_mut().push((request, status));
}

unsafe extern "C" fn on_fetched(request: Handle, status: Status, _len: usize, shared: Handle) {
    // SAFETY: `shared` is what we passed, as `on_sent` requires.
    unsafe { on_sent(request, status, shared) }
}

unsafe extern "C" fn on_error(shared: Handle, endpoint: Handle, _status: Status) {
    // SAFETY: `shared` is what we passed.
    unsafe { &*shared.cast::<Shared>() }.broken.borrow_mut().push(endpoint);
}
