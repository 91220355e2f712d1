//! The arguments of a collective, and of a send or receive.

use std::fmt;

use allfold_coll::raw;
use allfold_core::{DataType, ReduceOp, Result, ensure};
use allfold_engine::Operation;

use crate::layout::Flag128;

/// Which collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names are NCCL's")]
pub enum Kind {
    AllReduce,
    Reduce,
    ReduceScatter,
    Broadcast,
    AllGather,
    AllToAll,
    Gather,
    Scatter,
}

impl Kind {
    /// Every kind, in the order of the discriminants.
    pub const ALL: [Self; 8] = {
        use Kind::*;
        [AllReduce, Reduce, ReduceScatter, Broadcast, AllGather, AllToAll, Gather, Scatter]
    };

    /// The name that messages use.
    pub fn name(self) -> &'static str {
        [
            "all-reduce",
            "reduce",
            "reduce-scatter",
            "broadcast",
            "all-gather",
            "all-to-all",
            "gather",
            "scatter",
        ][self as usize]
    }

    /// Whether it takes an operator.
    #[inline]
    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter)
    }

    /// Whether only the root has an input.
    #[inline]
    pub fn leaves_root(self) -> bool {
        matches!(self, Self::Broadcast | Self::Scatter)
    }

    /// Whether only the root has an output.
    #[inline]
    pub(crate) fn ends_at_root(self) -> bool {
        matches!(self, Self::Reduce | Self::Gather)
    }

    /// Whether it takes a root.
    #[inline]
    pub fn has_root(self) -> bool {
        self.leaves_root() || self.ends_at_root()
    }

    /// Whether an input has a different piece for each rank.
    #[inline]
    pub fn scatters(self) -> bool {
        matches!(self, Self::ReduceScatter | Self::AllToAll | Self::Scatter)
    }

    /// Whether an output has a piece from each rank.
    #[inline]
    pub fn gathers(self) -> bool {
        matches!(self, Self::AllGather | Self::AllToAll | Self::Gather)
    }
}

/// What all ranks must agree on in a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signature {
    /// Which collective.
    pub kind: Kind,
    /// Elements in one piece.
    pub count: usize,
    /// Their type.
    pub data_type: DataType,
    /// The sum, unless the kind takes an operator.
    pub op: ReduceOp,
    /// 0, unless the kind takes a root.
    pub root: usize,
}

/// How many pieces a rank's buffers have in a collective: none, one, or one for each rank.
#[derive(Clone, Copy, Debug)]
pub struct Pieces {
    /// In the send buffer.
    pub inputs: usize,
    /// In the receive buffer.
    pub outputs: usize,
}

/// Counts and lengths travel in 48 bits.
const MAX_BYTES: usize = (1 << 48) - 1;
const COLLECTIVE: u64 = 1 << 63;
const REGISTERED: u64 = 1 << 62;

impl Signature {
    /// Bytes in one piece.
    #[inline]
    pub fn piece(&self) -> usize {
        self.count * self.data_type.size()
    }

    /// How many pieces the input and the output of `rank` have.
    #[inline]
    pub fn pieces(&self, rank: usize, size: usize) -> Pieces {
        let (kind, is_root) = (self.kind, rank == self.root);
        let inputs = if kind.scatters() { size } else { 1 };
        let outputs = if kind.gathers() { size } else { 1 };
        Pieces {
            inputs: if kind.leaves_root() && !is_root { 0 } else { inputs },
            outputs: if kind.ends_at_root() && !is_root { 0 } else { outputs },
        }
    }

    /// The same collective on host memory.
    #[inline]
    pub fn on_host(&self, send: *const u8, recv: *mut u8) -> raw::Call<'static> {
        let Self { count, data_type, op, root, .. } = *self;
        match self.kind {
            Kind::AllReduce => raw::Call::all_reduce(send, recv, count, data_type, op),
            Kind::Reduce => raw::Call::reduce(send, recv, count, data_type, op, root),
            Kind::ReduceScatter => raw::Call::reduce_scatter(send, recv, count, data_type, op),
            Kind::Broadcast => raw::Call::broadcast(send, recv, count, data_type, root),
            Kind::AllGather => raw::Call::all_gather(send, recv, count, data_type),
            Kind::AllToAll => raw::Call::all_to_all(send, recv, count, data_type),
            Kind::Gather => raw::Call::gather(send, recv, count, data_type, root),
            Kind::Scatter => raw::Call::scatter(send, recv, count, data_type, root),
        }
    }

    /// Packs the signature as step flags carry it, with the low 16 bits of each half free.
    pub(crate) fn pack(&self, registered: bool) -> Flag128 {
        let what = (self.kind as u64) << 56 | (self.data_type as u64) << 51 | (self.op as u64) << 48;
        let marks = COLLECTIVE | if registered { REGISTERED } else { 0 };
        [marks | what | (self.root as u64) << 16, (self.count as u64) << 16]
    }

    pub(crate) fn unpack([what, count]: Flag128) -> Self {
        Self {
            kind: Kind::ALL[(what >> 56) as usize % 8],
            count: (count >> 16) as usize,
            data_type: DataType::ALL[(what >> 51) as usize % 32],
            op: ReduceOp::ALL[(what >> 48) as usize % 8],
            root: (what >> 16) as u32 as usize,
        }
    }
}

impl From<Signature> for allfold_engine::Signature {
    fn from(Signature { kind, count, data_type, op, root }: Signature) -> Self {
        let operation = match kind {
            Kind::AllReduce => Operation::AllReduce,
            Kind::Reduce => Operation::Reduce,
            Kind::ReduceScatter => Operation::ReduceScatter,
            Kind::Broadcast => Operation::Broadcast,
            Kind::AllGather => Operation::AllGather,
            Kind::AllToAll => Operation::AllToAll,
            Kind::Gather => Operation::Gather,
            Kind::Scatter => Operation::Scatter,
        };
        Self { operation, count, data_type, op, root }
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} {}", self.kind.name(), self.count, self.data_type)?;
        if self.kind.reduces() {
            write!(f, " with {}", self.op)?;
        }
        if self.kind.has_root() { write!(f, " and root {}", self.root) } else { Ok(()) }
    }
}

/// Says how the flags of `rank` and of `peer` differ, after `earlier` collectives.
pub(crate) fn describe_mismatch(
    earlier: u64,
    (rank, ours): (usize, Flag128),
    (peer, theirs): (usize, Flag128),
) -> String {
    if ours[0] & COLLECTIVE == 0 {
        return format!(
            "rank {peer} sends {} bytes where rank {rank} receives {}",
            theirs[1] >> 16,
            ours[1] >> 16
        );
    }
    let [ours, theirs] = [ours, theirs].map(|pair| {
        let windows = if pair[0] & REGISTERED == 0 { "" } else { " in registered windows" };
        format!("{}{windows}", Signature::unpack(pair))
    });
    format!(
        "ranks disagree on GPU call {}: rank {rank} called {ours}, but rank {peer} called {theirs}",
        earlier + 1
    )
}

/// The scalar of a PreMulSum: what a rank multiplies its input by.
#[derive(Clone, Copy, Debug)]
pub enum PreMulScalar {
    /// The element in the first bytes.
    Value([u8; 16]),
    /// The element at this address, when the collective runs.
    At(u64),
}

/// One rank's arguments of a collective. The in-place forms are NCCL's.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    /// What all ranks agree on.
    pub signature: Signature,
    /// The input's address.
    pub send: u64,
    /// The output's address.
    pub recv: u64,
    /// For a pre-multiplied sum.
    pub factor: Option<PreMulScalar>,
}

impl Call {
    /// Fails unless `rank` of `size` can make this call.
    #[inline]
    pub fn check(&self, rank: usize, size: usize) -> Result<()> {
        let Signature { count, data_type, op, root, .. } = self.signature;
        ensure!(root < size, InvalidArgument, "the root is rank {root}, but there are {size} ranks");
        op.check(data_type)?;
        let Pieces { inputs, outputs } = self.signature.pieces(rank, size);
        check_buffer("send", self.send, count.saturating_mul(inputs), data_type)?;
        check_buffer("receive", self.recv, count.saturating_mul(outputs), data_type)
    }

    /// The address and the length of the input of `rank`, and of its output.
    #[inline]
    pub(crate) fn buffers(&self, rank: usize, size: usize) -> [(u64, usize); 2] {
        let (Pieces { inputs, outputs }, bytes) = (self.signature.pieces(rank, size), self.signature.piece());
        [(self.send, inputs * bytes), (self.recv, outputs * bytes)]
    }

    /// Fails unless kernels can load the elements that this call reduces.
    #[inline]
    pub(crate) fn check_alignment(&self) -> Result<()> {
        let Signature { kind, data_type, .. } = self.signature;
        let parts = if matches!(data_type, DataType::C32 | DataType::C64) { 2 } else { 1 };
        let aligned = (self.send | self.recv).is_multiple_of(data_type.size() as u64 / parts);
        ensure!(
            aligned || !kind.reduces(),
            InvalidArgument,
            "a reduction's device buffers must be aligned for {data_type}"
        );
        Ok(())
    }
}

/// One end of a message.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// Whether this end sends.
    pub sends: bool,
    /// The other end.
    pub peer: usize,
    /// The buffer's address.
    pub data: u64,
    /// Elements in the message.
    pub count: usize,
    /// Their type.
    pub data_type: DataType,
}

impl Transfer {
    /// Bytes in the message.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.count * self.data_type.size()
    }

    /// Fails unless one of `size` ranks can make this call.
    #[inline]
    pub fn check(&self, size: usize) -> Result<()> {
        let peer = self.peer;
        ensure!(peer < size, InvalidArgument, "the peer is rank {peer}, but there are {size} ranks");
        check_buffer(if self.sends { "send" } else { "receive" }, self.data, self.count, self.data_type)
    }

    /// The same on host memory.
    #[inline]
    pub fn on_host(&self) -> raw::Call<'static> {
        if self.sends {
            raw::Call::send(self.data as *const u8, self.count, self.data_type, self.peer)
        } else {
            raw::Call::recv(self.data as *mut u8, self.count, self.data_type, self.peer)
        }
    }
}

#[inline]
fn check_buffer(name: &str, address: u64, count: usize, data_type: DataType) -> Result<()> {
    let fits = count.saturating_mul(data_type.size()) <= MAX_BYTES;
    ensure!(fits, InvalidArgument, "a {name} buffer of {count} {data_type} cannot exist");
    ensure!(address != 0 || count == 0, InvalidArgument, "the {name} buffer is null");
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    proptest! {
        #[test]
        fn a_signature_survives_its_flag(
            kind in select(&Kind::ALL[..]), data_type in select(DataType::ALL), op in select(ReduceOp::ALL),
            count in 0..=MAX_BYTES, root in 0..=u32::MAX as usize, registered: bool,
        ) {
            let signature = Signature { kind, count, data_type, op, root };
            let packed = signature.pack(registered);
            prop_assert_eq!(packed.map(|half| half as u16), [0, 0]);
            prop_assert_eq!(Signature::unpack(packed), signature);
        }
    }
}
