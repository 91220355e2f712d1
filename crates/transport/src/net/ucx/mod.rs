//! A [`Network`] on UCX's active messages. Rendezvous is UCX's own, which uses RDMA where that is available.

mod api;
mod connection;
mod context;
mod device;
mod report;
#[cfg(test)]
mod tests;

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::ffi::c_int;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::slice::from_raw_parts;

use allfold_core::{Context, Result, ensure};

use super::network::{Body, Event, Network, RndvRequest, Transfer, probe_descriptors};
use api::*;
use connection::{Connection, PendingSend};
pub use context::rdma_ports;
use device::RegisteredRange;
pub(super) use device::may_map_gpus;
pub use report::ucx_offers;

type Sink<'a> = &'a mut dyn FnMut(Event<'_>);

/// What UCX's callbacks can reach. They run only inside our calls on the worker.
#[derive(Default)]
struct Shared {
    /// A [`Sink`], during `progress`.
    sink: Cell<Handle>,
    finished: RefCell<Vec<(Handle, Status)>>,
    broken: RefCell<Vec<Handle>>,
    /// Ranks whose greetings have come.
    greeters: RefCell<Vec<usize>>,
    /// The rendezvous requests that have been reported, and not yet fetched.
    rndv_requests: RefCell<HashSet<usize>>,
}

pub(super) struct Ucx {
    api: &'static Api,
    context: Handle,
    worker: Handle,
    descriptor: c_int,
    shared: Box<Shared>,
    address: Vec<u8>,
    addresses: Vec<Vec<u8>>,
    /// The greeting, which is just this rank's number.
    greeting: Box<[u8; 4]>,
    /// Whether connections start with greetings. See [`connection`].
    greets: bool,
    connections: HashMap<usize, Connection>,
    /// The ranks whose greetings are not complete.
    opening: Vec<usize>,
    /// For each UCX request that came from a backlog, the send that it carries out.
    deferred: HashMap<usize, Box<PendingSend>>,
    /// How many UCX requests are in flight.
    under_way: usize,
    registration: Option<RegisteredRange>,
}

// SAFETY: the worker is in `UCS_THREAD_MODE_SERIALIZED`, and `&mut self` serialises the calls.
unsafe impl Send for Ucx {}

impl Ucx {
    /// Creates a worker. If `interface` is given, TCP uses only that one.
    pub(super) fn open(rank: usize, interface: Option<&str>) -> Result<Self> {
        let api = Api::get()?;
        let [major, minor, _] = api.version();
        ensure!(
            (major, minor) >= (1, 10),
            Unavailable,
            "UCX {major}.{minor} is too old: install 1.10 or later"
        );
        let (context, mut worker) = (context::context(api, interface)?, null_mut());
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
                addresses: Vec::new(),
                greeting: Box::new((rank as u32).to_le_bytes()),
                greets: false,
                connections: HashMap::new(),
                opening: Vec::new(),
                deferred: HashMap::new(),
                under_way: 0,
                registration: None,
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

    fn connection(&mut self, rank: usize) -> Result<&mut Connection> {
        if !self.connections.contains_key(&rank) {
            self.connections.insert(rank, Connection::new(self.connect(rank)?));
            self.opening.extend(self.greets.then_some(rank));
        }
        Ok(self.connections.get_mut(&rank).expect("it has just been made"))
    }

    fn connect(&self, rank: usize) -> Result<Handle> {
        // UCX may abort the process if it runs out of descriptors.
        probe_descriptors().context("open a connection")?;
        let params = EndpointParams {
            field_mask: UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
                | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
                | UCP_EP_PARAM_FIELD_ERR_HANDLER,
            address: self.addresses[rank].as_ptr(),
            err_mode: UCP_ERR_HANDLING_MODE_PEER,
            err_handler: ErrorHandler { cb: Some(on_error), arg: self.shared() },
            ..EndpointParams::default()
        };
        let mut endpoint = null_mut();
        // SAFETY: the address is one that UCX made.
        let status = unsafe { (self.api.ucp_ep_create)(self.worker, &params, &mut endpoint) };
        self.api.check(status, format_args!("reach rank {rank}"))?;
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

    /// Greets `rank`, if that is possible without queuing. Once both greetings are done, triggers the
    /// handshake and sends the backlog. Returns whether it must be called again.
    fn open_connection(&mut self, rank: usize, sink: Sink<'_>) -> Result<bool> {
        let Some(&Connection { endpoint, mut greeted, .. }) = self.connections.get(&rank) else {
            return Ok(false);
        };
        if !greeted {
            // Before 1.15, a UCX with GPU support never completes a send immediately, even if the memory type
            // is given.
            let able = self.api.version() >= [1, 15, 0] || self.memory_types() == 1 << UCS_MEMORY_TYPE_HOST;
            greeted = self.greet(endpoint, if able { UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL } else { 0 })?;
        }
        let connection = self.connections.get_mut(&rank).expect("it has just been found");
        connection.greeted = greeted;
        if !connection.is_open() {
            return Ok(true);
        }
        let backlog = std::mem::take(&mut connection.backlog);
        let shaken = self.greet(endpoint, UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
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
        let registered = self.registration.as_ref().filter(|memory| memory.range.contains(&data.addr()));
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

    fn set_peer_addresses(&mut self, addresses: Vec<Vec<u8>>, sample: usize) -> Result<Vec<String>> {
        self.addresses = addresses;
        report::lanes(self.api, self.connection(sample)?.endpoint)
    }

    fn expect_tcp(&mut self) {
        (self.greets, self.opening) = (true, self.connections.keys().copied().collect());
    }

    fn knows_cuda(&self) -> bool {
        self.memory_types() >> UCS_MEMORY_TYPE_CUDA & 1 == 1
    }

    unsafe fn register(&mut self, range: Range<usize>, piece: usize, rank: usize) -> Result<()> {
        // SAFETY: the caller guarantees that the range is CUDA memory, and outlives the network.
        unsafe { self.register_cuda(range, piece, rank) }
    }

    unsafe fn send(
        &mut self,
        rank: usize,
        header: &[u8],
        data: *const u8,
        len: usize,
        rndv: bool,
    ) -> Result<Option<Transfer>> {
        let (pending, greets) = (PendingSend { header, data, len, rndv }, self.greets);
        let connection = self.connection(rank)?;
        if greets && !connection.is_open() {
            connection.backlog.push_back(Box::new(pending));
            return Ok(connection.backlog.back().map(|pending| name_of(pending)));
        }
        let endpoint = connection.endpoint;
        // SAFETY: the caller keeps the header and the data readable until the transfer is complete.
        unsafe { self.start(endpoint, &pending) }
    }

    unsafe fn rndv_get(&mut self, rndv: RndvRequest, to: *mut u8, len: usize) -> Result<Option<Transfer>> {
        self.shared.rndv_requests.borrow_mut().remove(&rndv.0);
        let params = self.params(0, on_fetched as Handle, to);
        // SAFETY: the caller keeps `to` writable. UCX keeps a rendezvous request valid until it is fetched or
        // released.
        let request =
            unsafe { (self.api.ucp_am_recv_data_nbx)(self.worker, rndv.0 as Handle, to, len, &params) };
        self.started(request, "receive")
    }

    fn progress(&mut self, mut sink: Sink<'_>) -> bool {
        self.shared.sink.set((&raw mut sink).cast());
        // SAFETY: the worker is ours, and the sink is withdrawn before it goes out of scope.
        let mut moved = unsafe { (self.api.ucp_worker_progress)(self.worker) } > 0;
        self.shared.sink.set(null_mut());
        moved |= self.reap(sink);
        for broken in self.shared.broken.borrow_mut().drain(..) {
            for (&rank, connection) in
                self.connections.iter_mut().filter(|(_, connection)| connection.endpoint == broken)
            {
                self.opening.retain(|&other| other != rank);
                connection.backlog.drain(..).for_each(|pending| {
                    sink(Event::Completion { transfer: name_of(&pending), succeeded: false })
                });
                sink(Event::Lost(rank));
            }
        }
        for rank in self.shared.greeters.take() {
            match (rank < self.addresses.len()).then(|| self.connection(rank)) {
                Some(Ok(connection)) => connection.heard = true,
                Some(Err(_)) => sink(Event::Lost(rank)),
                None => {}
            }
        }
        if !self.opening.is_empty() {
            let mut opening = std::mem::take(&mut self.opening);
            opening.retain(|&rank| {
                self.open_connection(rank, sink).inspect_err(|_| sink(Event::Lost(rank))).unwrap_or(false)
            });
            self.opening = opening;
        }
        moved
    }

    fn arm(&mut self) -> bool {
        // SAFETY: the worker is ours.
        self.shared.finished.borrow().is_empty()
            && unsafe { (self.api.ucp_worker_arm)(self.worker) } == UCS_OK
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: it is the worker's, and open for as long as that lives.
        unsafe { BorrowedFd::borrow_raw(self.descriptor) }
    }
}

impl Drop for Ucx {
    fn drop(&mut self) {
        let params = self.params(UCP_EP_CLOSE_FLAG_FORCE, on_sent as Handle, null_mut());
        // SAFETY: each endpoint and the worker is given up once. Forced closing needs no peer.
        unsafe {
            self.release_rndv_requests();
            self.addresses.clear();
            for Connection { endpoint, .. } in std::mem::take(&mut self.connections).into_values() {
                let _ = self.started((self.api.ucp_ep_close_nbx)(endpoint, &params), "close");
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
            (self.api.ucp_worker_destroy)(self.worker);
            self.registration.as_ref().map(|memory| (self.api.ucp_mem_unmap)(self.context, memory.handle));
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
        if let Ok(rank) = header.try_into() {
            shared.greeters.borrow_mut().push(u32::from_le_bytes(rank) as usize);
            return UCS_OK;
        }
        if arrival.recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV != 0 {
            shared.rndv_requests.borrow_mut().insert(data as usize);
            sink(Event::Message { header, body: Body::Rendezvous(RndvRequest(data as usize), len) });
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
