//! The signature of a call: the arguments that all ranks must agree on. It is packed into the tag of every
//! message.

use std::fmt;

use allfold_core::{DataType, ReduceOp};
use allfold_transport::MatchTag;

macro_rules! operations {
    ($($variant:ident $name:literal,)*) => {
        /// The kinds of call.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u8)]
        pub enum Operation {
            $(#[doc = $name] $variant,)*
        }

        impl Operation {
            const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name that messages use.
            pub const fn name(self) -> &'static str {
                [$($name),*][self as usize]
            }
        }
    };
}

operations! {
    Send "send",
    Receive "receive",
    Barrier "barrier",
    AllReduce "all-reduce",
    Reduce "reduce",
    Broadcast "broadcast",
    AllGather "all-gather",
    ReduceScatter "reduce-scatter",
    AllToAll "all-to-all",
    Gather "gather",
    Scatter "scatter",
    AllGatherV "all-gather-v",
    ReduceScatterV "reduce-scatter-v",
    AllToAllV "all-to-all-v",
    GatherV "gather-v",
    ScatterV "scatter-v",
}

impl Operation {
    /// Whether this is between two ranks, and so has no call number.
    #[inline]
    pub(crate) fn is_p2p(self) -> bool {
        matches!(self, Self::Send | Self::Receive)
    }

    /// Whether only a message's two ends know its count, so that each message carries its own.
    #[inline]
    pub(crate) fn counts_each_message(self) -> bool {
        matches!(self, Self::AllToAllV | Self::GatherV | Self::ScatterV)
    }

    /// Whether every rank has all ranks' counts, so that the signature's count is their digest.
    #[inline]
    pub fn digests_counts(self) -> bool {
        matches!(self, Self::AllGatherV | Self::ReduceScatterV)
    }

    /// Whether the signature's operator means anything.
    #[inline]
    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter | Self::ReduceScatterV)
    }

    fn is_rooted(self) -> bool {
        matches!(
            self,
            Self::Reduce | Self::Broadcast | Self::Gather | Self::Scatter | Self::GatherV | Self::ScatterV
        )
    }
}

/// A call's arguments, apart from its buffers. A field that the operation does not use has its zero value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signature {
    /// The kind of call.
    pub operation: Operation,
    /// Elements in one rank's share.
    pub count: usize,
    /// Their type.
    pub data_type: DataType,
    /// How they are combined.
    pub op: ReduceOp,
    /// The root, or the peer of a send or a receive.
    pub root: usize,
}

/// Call numbers wrap around in a tag. They start near the limit, so that every job tests that.
const FIRST_CALL: u32 = 1024u32.wrapping_neg();

impl Signature {
    /// The signature as two words.
    #[inline]
    pub(crate) fn words(&self) -> [u64; 2] {
        let kinds = self.operation as u64 | (self.data_type as u64) << 8 | (self.op as u64) << 16;
        [self.count as u64, kinds | (self.root as u64) << 32]
    }

    /// The tag of collective `number`. `earlier` is the digest of the signatures before it. Any message thus
    /// confirms all of its sender's earlier calls, including those in which it only sent.
    #[inline]
    pub(crate) fn tag(&self, number: u64, earlier: u32) -> MatchTag {
        let [count, kinds] = self.words();
        MatchTag([
            count,
            kinds,
            u64::from((number as u32).wrapping_add(FIRST_CALL)) | u64::from(earlier) << 32,
        ])
    }

    /// The tag that a send and its receive share.
    #[inline]
    pub(crate) fn p2p_tag(&self) -> MatchTag {
        Self { operation: Operation::Send, root: 0, ..*self }.tag(0, 0)
    }

    /// The digest `earlier`, with this signature added.
    #[inline]
    pub(crate) fn digest(&self, earlier: u32) -> u32 {
        let [count, kinds] = self.words();
        let mix = |word: u64| (word ^ word >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (mix(mix(count ^ u64::from(earlier) << 29) ^ kinds) >> 32) as u32
    }

    pub(crate) fn of(tag: &MatchTag) -> Option<Self> {
        let [count, kinds, _] = tag.0;
        let byte = |index: usize| usize::from(kinds.to_le_bytes()[index]);
        Some(Self {
            operation: *Operation::ALL.get(byte(0))?,
            count: count as usize,
            data_type: *DataType::ALL.get(byte(1))?,
            op: *ReduceOp::ALL.get(byte(2))?,
            root: (kinds >> 32) as usize,
        })
    }

    /// The first field that differs, with the two values.
    pub(crate) fn difference(&self, other: &Self) -> Option<(&'static str, String, String)> {
        let fields = |of: &Self| {
            let count = match of.operation.digests_counts() {
                true => ("counts", format!("a list with digest {:x}", of.count)),
                false => ("count", of.count.to_string()),
            };
            [
                ("operation", of.operation.name().to_owned()),
                ("type", of.data_type.to_string()),
                count,
                ("operator", of.op.to_string()),
                ("root", of.root.to_string()),
            ]
        };
        let mut pairs = fields(self).into_iter().zip(fields(other));
        pairs.find(|(ours, theirs)| ours != theirs).map(|((field, ours), (_, theirs))| (field, ours, theirs))
    }
}

/// The full number of the call with this tag, given that it is within 2^31 of `near`.
pub(crate) fn call_number(tag: &MatchTag, near: u64) -> u64 {
    let ahead = (tag.0[2] as u32).wrapping_sub(FIRST_CALL).wrapping_sub(near as u32);
    near.wrapping_add_signed((ahead as i32).into())
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { operation, count, data_type, op, root } = *self;
        f.write_str(operation.name())?;
        match operation {
            Operation::Barrier => return Ok(()),
            _ if operation.counts_each_message() || operation.digests_counts() => {
                write!(f, " of {data_type}")?
            }
            _ => write!(f, " of {count} {data_type}")?,
        }
        if operation.reduces() {
            write!(f, ", {op}")?;
        }
        match operation {
            Operation::Send => write!(f, " to rank {root}"),
            Operation::Receive => write!(f, " from rank {root}"),
            _ if operation.is_rooted() => write!(f, ", root {root}"),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_gives_back_its_signature_and_number_across_the_wrap() {
        let signature = Signature {
            operation: Operation::Reduce,
            count: 1 << 40,
            data_type: DataType::BF16,
            op: ReduceOp::Max,
            root: 99_999,
        };
        assert_eq!(signature.to_string(), "reduce of 1099511627776 bf16, max, root 99999");
        for number in [1, 1023, 1024, (1 << 32) + 5] {
            let tag = signature.tag(number, 77);
            assert_eq!(Signature::of(&tag), Some(signature));
            assert_eq!([call_number(&tag, number + 9), call_number(&tag, number - 1)], [number; 2]);
        }
    }
}
