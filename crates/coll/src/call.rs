//! A call's arguments, untyped.

use allfold_bootstrap::digest;
use allfold_core::{DataType, ReduceOp, Result, ensure};
use allfold_engine::{CollArgs, Operation, Signature};

use crate::plan::{Blocks, Problem};

/// One operation on untyped memory of any alignment. Counts are in elements. As in NCCL, if a buffer has a
/// block for each rank, the count is that of one block.
///
/// The two buffers must not overlap, unless the call is in place. That means that the smaller buffer is this
/// rank's block of the larger, or that equally large buffers are the same. A buffer that only the root uses
/// may be null on other ranks.
#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    pub(crate) args: CollArgs,
    /// For the calls with a count for each rank.
    pub(crate) blocks: Option<[Blocks<'a>; 2]>,
}

macro_rules! constructors {
    ($($(#[$doc:meta])* $name:ident => $operation:ident $(, $op:ident: ReduceOp)? $(; $root:ident)?.)*) => {$(
        $(#[$doc])*
        #[inline]
        pub fn $name(
            send: *const u8,
            recv: *mut u8,
            count: usize,
            data_type: DataType,
            $($op: ReduceOp,)?
            $($root: usize,)?
        ) -> Self {
            let mut call = Self::new(Operation::$operation, send, recv, data_type);
            call.args.signature.count = count;
            $(call.args.signature.op = $op;)?
            $(call.args.signature.root = $root;)?
            call
        }
    )*};
}

impl<'a> Call<'a> {
    #[inline]
    fn new(operation: Operation, input: *const u8, output: *mut u8, data_type: DataType) -> Self {
        let signature = Signature { operation, count: 0, data_type, op: ReduceOp::Sum, root: 0 };
        Self { args: CollArgs { signature, input, output, counts_id: None }, blocks: None }
    }

    constructors! {
        /// Every rank gets the reduction of all inputs.
        all_reduce => AllReduce, op: ReduceOp.
        /// The root gets the reduction of all inputs.
        reduce => Reduce, op: ReduceOp; root.
        /// Every rank gets the root's input.
        broadcast => Broadcast; root.
        /// Every rank gets all inputs.
        all_gather => AllGather.
        /// Every rank gets its block of the reduction of all inputs.
        reduce_scatter => ReduceScatter, op: ReduceOp.
        /// Every rank gets its block of every input.
        all_to_all => AllToAll.
        /// The root gets all inputs.
        gather => Gather; root.
        /// Every rank gets its block of the root's input.
        scatter => Scatter; root.
    }

    /// No rank finishes before all have begun.
    #[inline]
    pub fn barrier() -> Self {
        let nowhere = std::ptr::dangling_mut();
        Self::new(Operation::Barrier, nowhere, nowhere, DataType::U8)
    }

    /// Sends to `peer`, whose receive has the same count and type.
    #[inline]
    pub fn send(send: *const u8, count: usize, data_type: DataType, peer: usize) -> Self {
        Self::broadcast(send, std::ptr::dangling_mut(), count, data_type, peer).as_a(Operation::Send)
    }

    /// Receives the next send of `peer` to this rank.
    #[inline]
    pub fn recv(recv: *mut u8, count: usize, data_type: DataType, peer: usize) -> Self {
        Self::broadcast(std::ptr::dangling(), recv, count, data_type, peer).as_a(Operation::Receive)
    }

    #[inline]
    fn as_a(mut self, operation: Operation) -> Self {
        self.args.signature.operation = operation;
        self
    }

    /// An all-to-all with a count and an offset, in elements, for each rank in each buffer.
    pub fn all_to_all_v(
        send: *const u8,
        send_counts: &'a [usize],
        send_offsets: &'a [usize],
        recv: *mut u8,
        recv_counts: &'a [usize],
        recv_offsets: &'a [usize],
        data_type: DataType,
    ) -> Self {
        let sent = Blocks::Listed { counts: send_counts, offsets: send_offsets };
        let received = Blocks::Listed { counts: recv_counts, offsets: recv_offsets };
        Self::new(Operation::AllToAllV, send, recv, data_type)
            .with_blocks(Operation::AllToAllV, [sent, received])
    }

    /// Turns the call into `operation`, which has per-rank counts, with these blocks in its input and its
    /// output.
    pub(crate) fn with_blocks(mut self, operation: Operation, blocks: [Blocks<'a>; 2]) -> Self {
        self.args.signature.count = 0;
        for blocks in blocks {
            if let (Blocks::Listed { counts, .. }, true) = (blocks, operation.digests_counts()) {
                self.args.signature.count = digest(counts) as usize;
            }
        }
        Self { blocks: Some(blocks), ..self.as_a(operation) }
    }

    /// Fails unless the call makes sense on `rank` of `size`.
    #[inline]
    pub(crate) fn check(&self, rank: usize, size: usize) -> Result<()> {
        let Signature { operation, count, data_type, op, root } = self.args.signature;
        ensure!(
            root < size,
            InvalidArgument,
            "{}: there is no rank {root} in a communicator of {size}",
            operation.name()
        );
        op.check(data_type)?;
        match self.blocks {
            Some(blocks) => check_lists(operation, blocks, rank, size, root),
            None => {
                // No address space is larger than this, and below it no offset in a schedule overflows.
                ensure!(
                    count < 1 << 48,
                    InvalidArgument,
                    "{}: a count of {count} is too large",
                    operation.name()
                );
                Ok(())
            }
        }
    }

    pub(crate) fn problem(&self) -> Problem<'a> {
        let even = Problem::even(self.args.signature, self.args.is_in_place());
        self.blocks.map_or(even, |blocks| Problem { blocks, ..even })
    }
}

fn check_lists(
    operation: Operation,
    blocks: [Blocks<'_>; 2],
    rank: usize,
    size: usize,
    root: usize,
) -> Result<()> {
    let name = operation.name();
    for blocks in blocks {
        if let Blocks::Listed { counts, offsets } = blocks {
            let length = if counts.len() == size { offsets.len() } else { counts.len() };
            ensure!(
                length == size,
                InvalidArgument,
                "{name}: a list has {length} entries, but there are {size} ranks"
            );
            let huge = counts.iter().chain(offsets).find(|&&number| number >= 1 << 48);
            ensure!(
                huge.is_none(),
                InvalidArgument,
                "{name}: a count or offset of {} is too large",
                huge.unwrap_or(&0)
            );
        }
    }
    if rank == root || !matches!(operation, Operation::GatherV | Operation::ScatterV) {
        let [sent, received] = blocks.map(|blocks| blocks.count(rank));
        ensure!(
            sent == received,
            InvalidArgument,
            "{name}: rank {rank} sends itself {sent} elements, but expects {received}"
        );
    }
    Ok(())
}
