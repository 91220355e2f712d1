//! The typed, safe collectives. One table generates the blocking form of each, and its non-blocking form in a
//! [`Scope`].

use std::ptr::{dangling_mut, slice_from_raw_parts_mut};

use allfold_core::{Element, ReduceOp, Result, ensure};
use allfold_engine::Operation;

use crate::plan::Blocks;
use crate::raw::{self, Call};
use crate::{Communicator, Pending, Scope};

/// In each body `$comm` is the communicator, and `$go(call, output)` runs or starts the call. A
/// body must have checked that the call stays within its arguments.
macro_rules! calls {
    ($comm:ident, $go:ident; $($(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {
        /// Collectives, sends and receives. Each has a non-blocking form in [`Scope`].
        ///
        #[doc = include_str!("typed_example.md")]
        impl Communicator {$(
            $(#[$doc])*
            ///
            /// # Errors
            /// Fails as [any call](Self#errors) does.
            pub fn $name<'b, T: Element>(&self, $($argument: $type),*) -> Result<()> {
                let $comm = self;
                // SAFETY: the body has checked the sizes, and the buffers are borrowed.
                let $go = |call: Call<'_>, _: *mut [T]| unsafe { raw::run($comm, call) };
                $body
            }
        )*}

        impl<'b> Scope<'b> {$(
            #[doc = concat!("Starts [`Communicator::", stringify!($name), "`].")]
            pub fn $name<T: Element>(&self, $($argument: $type),*) -> Result<Pending<'_, 'b, T>> {
                let $comm = self.communicator;
                // SAFETY: the body has checked the sizes, and the buffers are borrowed for `'b`.
                let $go = |call: Call<'_>, output: *mut [T]| unsafe { self.start(call, output) };
                let _ = $comm;
                $body
            }
        )*}
    };
}

fn bytes<T>(buffer: &[T]) -> *const u8 {
    buffer.as_ptr().cast()
}

fn nothing<T>() -> *mut [T] {
    slice_from_raw_parts_mut(dangling_mut(), 0)
}

/// The element `offset` of `buffer`.
fn within<T>(buffer: *mut [T], offset: usize) -> *mut u8 {
    buffer.cast::<T>().wrapping_add(offset).cast()
}

fn expect(buffer: &str, len: usize, needed: usize) -> Result<()> {
    ensure!(len == needed, InvalidArgument, "the {buffer} buffer has {len} elements, but needs {needed}");
    Ok(())
}

/// Elements in each rank's block of a buffer of `len`.
fn block(comm: &Communicator, len: usize) -> Result<usize> {
    let size = comm.size();
    ensure!(len.is_multiple_of(size), InvalidArgument, "{len} elements do not divide among {size} ranks");
    Ok(len / size)
}

/// Blocks with the given counts that fill a buffer in rank order.
struct Packed<'a> {
    counts: &'a [usize],
    offsets: Vec<usize>,
    /// This rank's count and offset.
    own: usize,
    start: usize,
}

impl<'a> Packed<'a> {
    fn new(comm: &Communicator, counts: &'a [usize], buffer: &str, len: usize) -> Result<Self> {
        let (listed, size) = (counts.len(), comm.size());
        ensure!(listed == size, InvalidArgument, "there are {listed} counts for {size} ranks");
        let mut end = 0usize;
        let start_of = |&count: &usize| {
            let start = end;
            end = end.saturating_add(count);
            start
        };
        let offsets: Vec<usize> = counts.iter().map(start_of).collect();
        expect(buffer, len, end)?;
        Ok(Self { counts, own: counts[comm.rank()], start: offsets[comm.rank()], offsets })
    }

    /// As [`new`](Self::new) on the root, and nothing elsewhere.
    fn at_root(
        comm: &Communicator,
        root: usize,
        counts: &'a [usize],
        buffer: &str,
        len: usize,
    ) -> Result<Option<Self>> {
        (comm.rank() == root).then(|| Self::new(comm, counts, buffer, len)).transpose()
    }

    fn blocks(&self) -> Blocks<'_> {
        Blocks::Listed { counts: self.counts, offsets: &self.offsets }
    }

    /// The blocks of a buffer that only the root has.
    fn or_unused(packed: &Option<Self>) -> Blocks<'_> {
        packed.as_ref().map_or(Blocks::Even(0), Self::blocks)
    }
}

calls! {
    comm, go;

    /// Gives every rank the reduction of all ranks' `send`.
    fn all_reduce(send: &'b [T], recv: &'b mut [T], op: ReduceOp) {
        let recv: *mut [T] = recv;
        expect("receive", recv.len(), send.len())?;
        go(Call::all_reduce(bytes(send), recv.cast(), send.len(), T::TYPE, op), recv)
    }

    /// Replaces every rank's `data` by the reduction of them all.
    fn all_reduce_in_place(data: &'b mut [T], op: ReduceOp) {
        let data: *mut [T] = data;
        go(Call::all_reduce(data.cast(), data.cast(), data.len(), T::TYPE, op), data)
    }

    /// Gives `root` the reduction of all ranks' `send`. Elsewhere `recv` is ignored.
    fn reduce(send: &'b [T], recv: &'b mut [T], op: ReduceOp, root: usize) {
        let recv: *mut [T] = recv;
        if comm.rank() == root {
            expect("receive", recv.len(), send.len())?;
        }
        go(Call::reduce(bytes(send), recv.cast(), send.len(), T::TYPE, op, root), recv)
    }

    /// Replaces the `data` of `root` by the reduction of all ranks'.
    fn reduce_in_place(data: &'b mut [T], op: ReduceOp, root: usize) {
        let data: *mut [T] = data;
        go(Call::reduce(data.cast(), data.cast(), data.len(), T::TYPE, op, root), data)
    }

    /// Replaces every rank's `data` by that of `root`.
    fn broadcast(data: &'b mut [T], root: usize) {
        let data: *mut [T] = data;
        go(Call::broadcast(data.cast(), data.cast(), data.len(), T::TYPE, root), data)
    }

    /// Gives every rank all ranks' `send`, in rank order.
    fn all_gather(send: &'b [T], recv: &'b mut [T]) {
        let recv: *mut [T] = recv;
        expect("receive", recv.len(), send.len().saturating_mul(comm.size()))?;
        go(Call::all_gather(bytes(send), recv.cast(), send.len(), T::TYPE), recv)
    }

    /// An all-gather in place. `data` has an equal block for each rank, and each rank has filled in its own.
    fn all_gather_in_place(data: &'b mut [T]) {
        let (count, data): (usize, *mut [T]) = (block(comm, data.len())?, data);
        go(Call::all_gather(within(data, comm.rank() * count), data.cast(), count, T::TYPE), data)
    }

    /// Gives each rank its block of the reduction of all ranks' `send`.
    fn reduce_scatter(send: &'b [T], recv: &'b mut [T], op: ReduceOp) {
        let recv: *mut [T] = recv;
        expect("send", send.len(), recv.len().saturating_mul(comm.size()))?;
        go(Call::reduce_scatter(bytes(send), recv.cast(), recv.len(), T::TYPE, op), recv)
    }

    /// Replaces each rank's own block of `data` by the reduction of that block on all ranks.
    fn reduce_scatter_in_place(data: &'b mut [T], op: ReduceOp) {
        let (count, data): (usize, *mut [T]) = (block(comm, data.len())?, data);
        go(Call::reduce_scatter(data.cast(), within(data, comm.rank() * count), count, T::TYPE, op), data)
    }

    /// Sends block `j` of the `send` of rank `i` to block `i` of the `recv` of rank `j`.
    fn all_to_all(send: &'b [T], recv: &'b mut [T]) {
        let recv: *mut [T] = recv;
        expect("receive", recv.len(), send.len())?;
        go(Call::all_to_all(bytes(send), recv.cast(), block(comm, send.len())?, T::TYPE), recv)
    }

    /// Swaps block `j` of the `data` of rank `i` with block `i` of that of rank `j`.
    fn all_to_all_in_place(data: &'b mut [T]) {
        let (count, data): (usize, *mut [T]) = (block(comm, data.len())?, data);
        go(Call::all_to_all(data.cast(), data.cast(), count, T::TYPE), data)
    }

    /// Gives `root` all ranks' `send`, in rank order. Elsewhere `recv` is ignored.
    fn gather(send: &'b [T], recv: &'b mut [T], root: usize) {
        let recv: *mut [T] = recv;
        if comm.rank() == root {
            expect("receive", recv.len(), send.len().saturating_mul(comm.size()))?;
        }
        go(Call::gather(bytes(send), recv.cast(), send.len(), T::TYPE, root), recv)
    }

    /// A gather in place. On `root`, `data` has a block for each rank, and the root has filled in its own. On
    /// other ranks, it is the block to send.
    fn gather_in_place(data: &'b mut [T], root: usize) {
        let data: *mut [T] = data;
        let (count, own) = if comm.rank() == root { (block(comm, data.len())?, root) } else { (data.len(), 0) };
        go(Call::gather(within(data, own * count), data.cast(), count, T::TYPE, root), data)
    }

    /// Gives each rank its block of the `send` of `root`. Elsewhere `send` is ignored.
    fn scatter(send: &'b [T], recv: &'b mut [T], root: usize) {
        let recv: *mut [T] = recv;
        if comm.rank() == root {
            expect("send", send.len(), recv.len().saturating_mul(comm.size()))?;
        }
        go(Call::scatter(bytes(send), recv.cast(), recv.len(), T::TYPE, root), recv)
    }

    /// A scatter in place. On `root`, `data` has a block for each rank, and is left unchanged. On other
    /// ranks, it receives one block.
    fn scatter_in_place(data: &'b mut [T], root: usize) {
        let data: *mut [T] = data;
        let (count, own) = if comm.rank() == root { (block(comm, data.len())?, root) } else { (data.len(), 0) };
        go(Call::scatter(data.cast(), within(data, own * count), count, T::TYPE, root), data)
    }

    /// An all-gather in which rank `i` sends `counts[i]` elements. All give the same counts.
    fn all_gather_v(send: &'b [T], recv: &'b mut [T], counts: &[usize]) {
        let (packed, recv): (_, *mut [T]) = (Packed::new(comm, counts, "receive", recv.len())?, recv);
        let call = Call::all_gather(bytes(send), recv.cast(), 0, T::TYPE);
        go(call.with_blocks(Operation::AllGatherV, [Blocks::Even(send.len()), packed.blocks()]), recv)
    }

    /// An all-gather in place, in which the block of rank `i` has `counts[i]` elements.
    fn all_gather_v_in_place(data: &'b mut [T], counts: &[usize]) {
        let (packed, data): (_, *mut [T]) = (Packed::new(comm, counts, "data", data.len())?, data);
        let call = Call::all_gather(within(data, packed.start), data.cast(), 0, T::TYPE);
        go(call.with_blocks(Operation::AllGatherV, [Blocks::Even(packed.own), packed.blocks()]), data)
    }

    /// A reduce-scatter in which rank `i` gets `counts[i]` elements. All give the same counts.
    fn reduce_scatter_v(send: &'b [T], recv: &'b mut [T], counts: &[usize], op: ReduceOp) {
        let (packed, recv): (_, *mut [T]) = (Packed::new(comm, counts, "send", send.len())?, recv);
        let call = Call::reduce_scatter(bytes(send), recv.cast(), 0, T::TYPE, op);
        go(call.with_blocks(Operation::ReduceScatterV, [packed.blocks(), Blocks::Even(recv.len())]), recv)
    }

    /// A reduce-scatter in place, in which the block of rank `i` has `counts[i]` elements.
    fn reduce_scatter_v_in_place(data: &'b mut [T], counts: &[usize], op: ReduceOp) {
        let (packed, data): (_, *mut [T]) = (Packed::new(comm, counts, "data", data.len())?, data);
        let call = Call::reduce_scatter(data.cast(), within(data, packed.start), 0, T::TYPE, op);
        go(call.with_blocks(Operation::ReduceScatterV, [packed.blocks(), Blocks::Even(packed.own)]), data)
    }

    /// A gather in which rank `i` sends `counts[i]` elements. Only `root` needs `recv` and `counts`.
    fn gather_v(send: &'b [T], recv: &'b mut [T], counts: &[usize], root: usize) {
        let (packed, recv): (_, *mut [T]) = (Packed::at_root(comm, root, counts, "receive", recv.len())?, recv);
        let call = Call::gather(bytes(send), recv.cast(), 0, T::TYPE, root);
        go(call.with_blocks(Operation::GatherV, [Blocks::Even(send.len()), Packed::or_unused(&packed)]), recv)
    }

    /// A gather in place, in which the block of rank `i` has `counts[i]` elements.
    fn gather_v_in_place(data: &'b mut [T], counts: &[usize], root: usize) {
        let (packed, data): (_, *mut [T]) = (Packed::at_root(comm, root, counts, "data", data.len())?, data);
        let (own, start) = packed.as_ref().map_or((data.len(), 0), |packed| (packed.own, packed.start));
        let call = Call::gather(within(data, start), data.cast(), 0, T::TYPE, root);
        go(call.with_blocks(Operation::GatherV, [Blocks::Even(own), Packed::or_unused(&packed)]), data)
    }

    /// A scatter in which rank `i` gets `counts[i]` elements. Only `root` needs `send` and `counts`.
    fn scatter_v(send: &'b [T], counts: &[usize], recv: &'b mut [T], root: usize) {
        let (packed, recv): (_, *mut [T]) = (Packed::at_root(comm, root, counts, "send", send.len())?, recv);
        let call = Call::scatter(bytes(send), recv.cast(), 0, T::TYPE, root);
        go(call.with_blocks(Operation::ScatterV, [Packed::or_unused(&packed), Blocks::Even(recv.len())]), recv)
    }

    /// A scatter in place, in which the block of rank `i` has `counts[i]` elements.
    fn scatter_v_in_place(data: &'b mut [T], counts: &[usize], root: usize) {
        let (packed, data): (_, *mut [T]) = (Packed::at_root(comm, root, counts, "data", data.len())?, data);
        let (own, start) = packed.as_ref().map_or((data.len(), 0), |packed| (packed.own, packed.start));
        let call = Call::scatter(data.cast(), within(data, start), 0, T::TYPE, root);
        go(call.with_blocks(Operation::ScatterV, [Packed::or_unused(&packed), Blocks::Even(own)]), data)
    }

    /// An all-to-all in which `send_counts[j]` elements go to rank `j`, and `recv_counts[j]` come from it.
    fn all_to_all_v(send: &'b [T], send_counts: &[usize], recv: &'b mut [T], recv_counts: &[usize]) {
        let sent = Packed::new(comm, send_counts, "send", send.len())?;
        let (received, recv): (_, *mut [T]) = (Packed::new(comm, recv_counts, "receive", recv.len())?, recv);
        let call = Call::all_to_all(bytes(send), recv.cast(), 0, T::TYPE);
        go(call.with_blocks(Operation::AllToAllV, [sent.blocks(), received.blocks()]), recv)
    }

    /// An all-to-all in place, in which `counts[j]` elements are swapped with rank `j`.
    fn all_to_all_v_in_place(data: &'b mut [T], counts: &[usize]) {
        let (packed, data): (_, *mut [T]) = (Packed::new(comm, counts, "data", data.len())?, data);
        let call = Call::all_to_all(data.cast(), data.cast(), 0, T::TYPE);
        go(call.with_blocks(Operation::AllToAllV, [packed.blocks(); 2]), data)
    }

    /// Sends `data` to `peer`, whose next receive from this rank must have the same length and type.
    ///
    /// A long send completes only when it has been received. Two ranks that send to each other should
    /// therefore start their sends and receives in one [`scope`](Communicator::scope).
    fn send(data: &'b [T], peer: usize) {
        go(Call::send(bytes(data), data.len(), T::TYPE, peer), nothing())
    }

    /// Fills `data` with the next send of `peer` to this rank.
    fn recv(data: &'b mut [T], peer: usize) {
        let data: *mut [T] = data;
        go(Call::recv(data.cast(), data.len(), T::TYPE, peer), data)
    }
}

impl Communicator {
    /// Returns when every rank has called it.
    ///
    /// # Errors
    /// Fails as [any collective](Self#errors) does.
    pub fn barrier(&self) -> Result<()> {
        // SAFETY: a barrier has no buffers.
        unsafe { raw::run(self, Call::barrier()) }
    }
}

impl<'b> Scope<'b> {
    /// Starts [`Communicator::barrier`].
    pub fn barrier(&self) -> Result<Pending<'_, 'b, u8>> {
        // SAFETY: a barrier has no buffers.
        unsafe { self.start(Call::barrier(), nothing()) }
    }
}
