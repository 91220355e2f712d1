//! The safe collectives. One table generates four forms of each: on slices, blocking and in a [`Scope`]; and on
//! [`Buffer`]s, [`Blocking`] and [`NonBlocking`].

use std::ptr::{dangling_mut, slice_from_raw_parts_mut};

use allfold_core::{DataType, Element, ReduceOp, Result, ensure};
use allfold_engine::Operation;

use crate::buffer::check_pair;
use crate::plan::Blocks;
use crate::raw::{self, Call};
use crate::{Blocking, Buffer, Communicator, NonBlocking, Pending, Request, Scope};

/// The elements of a slice or of a [`Buffer`].
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub data: *mut u8,
    pub len: usize,
    pub data_type: DataType,
}

impl Span {
    #[inline]
    fn of<T: Element>(elements: *const [T]) -> Self {
        Self { data: elements.cast_mut().cast(), len: elements.len(), data_type: T::TYPE }
    }

    /// The address of element `index`.
    #[inline]
    pub(crate) fn at(self, index: usize) -> *mut u8 {
        self.data.wrapping_add(index * self.data_type.size())
    }
}

/// The type of an argument in one form of a call. In the table, `In` is a buffer that the call reads, `Out` is
/// one that it writes, and any other type is in parentheses.
macro_rules! argument_type {
    (slices In) => { &'b [T] };
    (slices Out) => { &'b mut [T] };
    (borrowed In) => { &Buffer };
    (borrowed Out) => { &mut Buffer };
    (owned In) => { Buffer };
    (owned Out) => { Buffer };
    ($form:ident ($type:ty)) => { $type };
}

/// Turns a buffer argument into its [`Span`], and keeps what the form needs of it in `$input` or `$output`.
macro_rules! take_argument {
    (slices In $name:ident, $input:ident, $output:ident) => {
        Span::of($name)
    };
    (slices Out $name:ident, $input:ident, $output:ident) => {
        Span::of(*$output.insert(&raw mut *$name))
    };
    (borrowed In $name:ident, $input:ident, $output:ident) => {
        *$input.insert($name.for_reading())
    };
    (borrowed Out $name:ident, $input:ident, $output:ident) => {
        *$output.insert($name.for_writing()?)
    };
    (owned In $name:ident, $input:ident, $output:ident) => {
        $input.insert($name).for_reading()
    };
    (owned Out $name:ident, $input:ident, $output:ident) => {
        $output.insert($name).for_writing()?
    };
    ($form:ident ($type:ty) $name:ident, $input:ident, $output:ident) => {
        $name
    };
}

/// In each body `$comm` is the communicator, each buffer is a [`Span`], and `$go(call)` runs or starts the call.
/// A body must have checked that the call stays within its buffers.
macro_rules! calls {
    ($comm:ident, $go:ident; $($(#[$doc:meta])* fn $name:ident($($argument:ident: $kind:tt),*) $body:block)*) => {
        /// Collectives, sends and receives. Each has a non-blocking form in [`Scope`].
        ///
        #[doc = include_str!("typed_example.md")]
        #[allow(unused, reason = "not every call has every kind of argument")]
        impl Communicator {$(
            $(#[$doc])*
            ///
            /// # Errors
            /// Fails as [any call](Self#errors) does.
            pub fn $name<'b, T: Element>(&self, $($argument: argument_type!(slices $kind)),*) -> Result<()> {
                let ($comm, mut output) = (self, None::<*mut [T]>);
                $(let $argument = take_argument!(slices $kind $argument, input, output);)*
                // SAFETY: the body has checked the sizes, and the buffers are borrowed.
                let $go = |call: Call<'_>| unsafe { raw::run($comm, call) };
                $body
            }
        )*}

        #[allow(unused, reason = "not every call has every kind of argument")]
        impl<'b> Scope<'b> {$(
            #[doc = concat!("Starts [`Communicator::", stringify!($name), "`].")]
            pub fn $name<T: Element>(&self, $($argument: argument_type!(slices $kind)),*) -> Result<Pending<'_, 'b, T>> {
                let ($comm, mut output) = (self.communicator, None);
                $(let $argument = take_argument!(slices $kind $argument, input, output);)*
                // SAFETY: the body has checked the sizes, and the buffers are borrowed for `'b`.
                let $go = |call: Call<'_>| unsafe { self.start(call, output.unwrap_or(nothing())) };
                $body
            }
        )*}

        #[allow(unused, reason = "not every call has every kind of argument")]
        impl Blocking<'_> {$(
            #[doc = concat!("[`Communicator::", stringify!($name), "`] on [`Buffer`]s.")]
            pub fn $name(&self, $($argument: argument_type!(borrowed $kind)),*) -> Result<()> {
                let ($comm, mut input, mut output) = (self.0, None, None);
                $(let $argument = take_argument!(borrowed $kind $argument, input, output);)*
                check_pair(input, output)?;
                // SAFETY: the body has checked the sizes, and the buffers are borrowed and do not overlap.
                let $go = |call: Call<'_>| unsafe { raw::run($comm, call) };
                $body
            }
        )*}

        #[allow(unused, reason = "not every call has every kind of argument")]
        impl NonBlocking<'_> {$(
            #[doc = concat!("Starts [`Communicator::", stringify!($name), "`] on [`Buffer`]s.")]
            pub fn $name(&self, $($argument: argument_type!(owned $kind)),*) -> Result<Request> {
                let ($comm, mut input, mut output) = (self.0, None::<Buffer>, None::<Buffer>);
                $(let $argument = take_argument!(owned $kind $argument, input, output);)*
                check_pair(input.as_ref().map(Buffer::for_reading), output.as_ref().map(Buffer::for_reading))?;
                // SAFETY: the body has checked the sizes. The buffers do not overlap, and the request owns them.
                let $go = |call: Call<'_>| Ok(Request::new(unsafe { raw::start($comm, call) }?, input, output));
                $body
            }
        )*}
    };
}

fn nothing<T>() -> *mut [T] {
    slice_from_raw_parts_mut(dangling_mut(), 0)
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
    fn all_reduce(send: In, recv: Out, op: (ReduceOp)) {
        expect("receive", recv.len, send.len)?;
        go(Call::all_reduce(send.data, recv.data, send.len, send.data_type, op))
    }

    /// Replaces every rank's `data` by the reduction of them all.
    fn all_reduce_in_place(data: Out, op: (ReduceOp)) {
        go(Call::all_reduce(data.data, data.data, data.len, data.data_type, op))
    }

    /// Gives `root` the reduction of all ranks' `send`. Elsewhere `recv` is ignored.
    fn reduce(send: In, recv: Out, op: (ReduceOp), root: (usize)) {
        if comm.rank() == root {
            expect("receive", recv.len, send.len)?;
        }
        go(Call::reduce(send.data, recv.data, send.len, send.data_type, op, root))
    }

    /// Replaces the `data` of `root` by the reduction of all ranks'.
    fn reduce_in_place(data: Out, op: (ReduceOp), root: (usize)) {
        go(Call::reduce(data.data, data.data, data.len, data.data_type, op, root))
    }

    /// Replaces every rank's `data` by that of `root`.
    fn broadcast(data: Out, root: (usize)) {
        go(Call::broadcast(data.data, data.data, data.len, data.data_type, root))
    }

    /// Gives every rank all ranks' `send`, in rank order.
    fn all_gather(send: In, recv: Out) {
        expect("receive", recv.len, send.len.saturating_mul(comm.size()))?;
        go(Call::all_gather(send.data, recv.data, send.len, send.data_type))
    }

    /// An all-gather in place. `data` has an equal block for each rank, and each rank has filled in its own.
    fn all_gather_in_place(data: Out) {
        let count = block(comm, data.len)?;
        go(Call::all_gather(data.at(comm.rank() * count), data.data, count, data.data_type))
    }

    /// Gives each rank its block of the reduction of all ranks' `send`.
    fn reduce_scatter(send: In, recv: Out, op: (ReduceOp)) {
        expect("send", send.len, recv.len.saturating_mul(comm.size()))?;
        go(Call::reduce_scatter(send.data, recv.data, recv.len, send.data_type, op))
    }

    /// Replaces each rank's own block of `data` by the reduction of that block on all ranks.
    fn reduce_scatter_in_place(data: Out, op: (ReduceOp)) {
        let count = block(comm, data.len)?;
        go(Call::reduce_scatter(data.data, data.at(comm.rank() * count), count, data.data_type, op))
    }

    /// Sends block `j` of the `send` of rank `i` to block `i` of the `recv` of rank `j`.
    fn all_to_all(send: In, recv: Out) {
        expect("receive", recv.len, send.len)?;
        go(Call::all_to_all(send.data, recv.data, block(comm, send.len)?, send.data_type))
    }

    /// Swaps block `j` of the `data` of rank `i` with block `i` of that of rank `j`.
    fn all_to_all_in_place(data: Out) {
        let count = block(comm, data.len)?;
        go(Call::all_to_all(data.data, data.data, count, data.data_type))
    }

    /// Gives `root` all ranks' `send`, in rank order. Elsewhere `recv` is ignored.
    fn gather(send: In, recv: Out, root: (usize)) {
        if comm.rank() == root {
            expect("receive", recv.len, send.len.saturating_mul(comm.size()))?;
        }
        go(Call::gather(send.data, recv.data, send.len, send.data_type, root))
    }

    /// A gather in place. On `root`, `data` has a block for each rank, and the root has filled in its own. On
    /// other ranks, it is the block to send.
    fn gather_in_place(data: Out, root: (usize)) {
        let (count, own) = if comm.rank() == root { (block(comm, data.len)?, root) } else { (data.len, 0) };
        go(Call::gather(data.at(own * count), data.data, count, data.data_type, root))
    }

    /// Gives each rank its block of the `send` of `root`. Elsewhere `send` is ignored.
    fn scatter(send: In, recv: Out, root: (usize)) {
        if comm.rank() == root {
            expect("send", send.len, recv.len.saturating_mul(comm.size()))?;
        }
        go(Call::scatter(send.data, recv.data, recv.len, send.data_type, root))
    }

    /// A scatter in place. On `root`, `data` has a block for each rank, and is left unchanged. On other
    /// ranks, it receives one block.
    fn scatter_in_place(data: Out, root: (usize)) {
        let (count, own) = if comm.rank() == root { (block(comm, data.len)?, root) } else { (data.len, 0) };
        go(Call::scatter(data.data, data.at(own * count), count, data.data_type, root))
    }

    /// An all-gather in which rank `i` sends `counts[i]` elements. All give the same counts.
    fn all_gather_v(send: In, recv: Out, counts: (&[usize])) {
        let packed = Packed::new(comm, counts, "receive", recv.len)?;
        let call = Call::all_gather(send.data, recv.data, 0, send.data_type);
        go(call.with_blocks(Operation::AllGatherV, [Blocks::Even(send.len), packed.blocks()]))
    }

    /// An all-gather in place, in which the block of rank `i` has `counts[i]` elements.
    fn all_gather_v_in_place(data: Out, counts: (&[usize])) {
        let packed = Packed::new(comm, counts, "data", data.len)?;
        let call = Call::all_gather(data.at(packed.start), data.data, 0, data.data_type);
        go(call.with_blocks(Operation::AllGatherV, [Blocks::Even(packed.own), packed.blocks()]))
    }

    /// A reduce-scatter in which rank `i` gets `counts[i]` elements. All give the same counts.
    fn reduce_scatter_v(send: In, recv: Out, counts: (&[usize]), op: (ReduceOp)) {
        let packed = Packed::new(comm, counts, "send", send.len)?;
        let call = Call::reduce_scatter(send.data, recv.data, 0, send.data_type, op);
        go(call.with_blocks(Operation::ReduceScatterV, [packed.blocks(), Blocks::Even(recv.len)]))
    }

    /// A reduce-scatter in place, in which the block of rank `i` has `counts[i]` elements.
    fn reduce_scatter_v_in_place(data: Out, counts: (&[usize]), op: (ReduceOp)) {
        let packed = Packed::new(comm, counts, "data", data.len)?;
        let call = Call::reduce_scatter(data.data, data.at(packed.start), 0, data.data_type, op);
        go(call.with_blocks(Operation::ReduceScatterV, [packed.blocks(), Blocks::Even(packed.own)]))
    }

    /// A gather in which rank `i` sends `counts[i]` elements. Only `root` needs `recv` and `counts`.
    fn gather_v(send: In, recv: Out, counts: (&[usize]), root: (usize)) {
        let packed = Packed::at_root(comm, root, counts, "receive", recv.len)?;
        let call = Call::gather(send.data, recv.data, 0, send.data_type, root);
        go(call.with_blocks(Operation::GatherV, [Blocks::Even(send.len), Packed::or_unused(&packed)]))
    }

    /// A gather in place, in which the block of rank `i` has `counts[i]` elements.
    fn gather_v_in_place(data: Out, counts: (&[usize]), root: (usize)) {
        let packed = Packed::at_root(comm, root, counts, "data", data.len)?;
        let (own, start) = packed.as_ref().map_or((data.len, 0), |packed| (packed.own, packed.start));
        let call = Call::gather(data.at(start), data.data, 0, data.data_type, root);
        go(call.with_blocks(Operation::GatherV, [Blocks::Even(own), Packed::or_unused(&packed)]))
    }

    /// A scatter in which rank `i` gets `counts[i]` elements. Only `root` needs `send` and `counts`.
    fn scatter_v(send: In, counts: (&[usize]), recv: Out, root: (usize)) {
        let packed = Packed::at_root(comm, root, counts, "send", send.len)?;
        let call = Call::scatter(send.data, recv.data, 0, send.data_type, root);
        go(call.with_blocks(Operation::ScatterV, [Packed::or_unused(&packed), Blocks::Even(recv.len)]))
    }

    /// A scatter in place, in which the block of rank `i` has `counts[i]` elements.
    fn scatter_v_in_place(data: Out, counts: (&[usize]), root: (usize)) {
        let packed = Packed::at_root(comm, root, counts, "data", data.len)?;
        let (own, start) = packed.as_ref().map_or((data.len, 0), |packed| (packed.own, packed.start));
        let call = Call::scatter(data.data, data.at(start), 0, data.data_type, root);
        go(call.with_blocks(Operation::ScatterV, [Packed::or_unused(&packed), Blocks::Even(own)]))
    }

    /// An all-to-all in which `send_counts[j]` elements go to rank `j`, and `recv_counts[j]` come from it.
    fn all_to_all_v(send: In, send_counts: (&[usize]), recv: Out, recv_counts: (&[usize])) {
        let sent = Packed::new(comm, send_counts, "send", send.len)?;
        let received = Packed::new(comm, recv_counts, "receive", recv.len)?;
        let call = Call::all_to_all(send.data, recv.data, 0, send.data_type);
        go(call.with_blocks(Operation::AllToAllV, [sent.blocks(), received.blocks()]))
    }

    /// An all-to-all in place, in which `counts[j]` elements are swapped with rank `j`.
    fn all_to_all_v_in_place(data: Out, counts: (&[usize])) {
        let packed = Packed::new(comm, counts, "data", data.len)?;
        let call = Call::all_to_all(data.data, data.data, 0, data.data_type);
        go(call.with_blocks(Operation::AllToAllV, [packed.blocks(); 2]))
    }

    /// Sends `data` to `peer`, whose next receive from this rank must have the same length and type.
    ///
    /// A long send completes only when it has been received. Two ranks that send to each other should
    /// therefore start their sends and receives in one [`scope`](Communicator::scope).
    fn send(data: In, peer: (usize)) {
        go(Call::send(data.data, data.len, data.data_type, peer))
    }

    /// Fills `data` with the next send of `peer` to this rank.
    fn recv(data: Out, peer: (usize)) {
        go(Call::recv(data.data, data.len, data.data_type, peer))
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
