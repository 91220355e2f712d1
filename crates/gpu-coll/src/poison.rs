//! What a failed call leaves in its output, so that nobody takes it for a result: the type's NaN, or
//! all bits set for an integer. Kernels do this for the calls that they end, and the stream for those
//! that are never launched.

use allfold_core::{DataType, Result};
use allfold_gpu::RawStream;

use crate::layout::Poison;
use crate::{Call, Transfer};

/// The value of every byte of a poisoned element.
#[inline]
pub(crate) fn poison_byte(data_type: DataType) -> u8 {
    if matches!(data_type, DataType::F8E4M3Fnuz | DataType::F8E5M2Fnuz) { 0x80 } else { 0xff }
}

impl Call {
    /// How `rank` poisons its output. Unless the call reduces, the piece that this rank has for
    /// itself is only read, even where it lies in the output.
    #[inline]
    pub(crate) fn poison(&self, rank: usize, size: usize) -> Poison {
        let signature = &self.signature;
        let own_piece = match signature.pieces(rank, size).inputs {
            0 => 0,
            _ if signature.kind.reduces() => 0,
            1 => self.send,
            _ => self.send + (rank * signature.piece()) as u64,
        };
        Poison { preserved: own_piece, value: poison_byte(signature.data_type) }
    }

    /// # Safety
    /// The output is device memory until the stream has got this far.
    pub(crate) unsafe fn poison_on(&self, stream: RawStream<'_>, rank: usize, size: usize) -> Result<()> {
        let (Poison { preserved, value }, bytes) = (self.poison(rank, size), self.signature.piece());
        for index in 0..self.signature.pieces(rank, size).outputs {
            let piece = self.recv + (index * bytes) as u64;
            if piece != preserved {
                // SAFETY: the piece lies in the output, which stays valid until the stream has got this far.
                unsafe { stream.fill(piece, value, bytes) }?;
            }
        }
        Ok(())
    }
}

/// Poisons what `transfers` of `rank` receive, except where that is what the rank sends to itself.
///
/// # Safety
/// The buffers are device memory until the stream has got this far.
pub(crate) unsafe fn poison_receives(
    transfers: &[Transfer],
    stream: RawStream<'_>,
    rank: usize,
) -> Result<()> {
    let is_own_source = |recv: &Transfer| {
        recv.peer == rank
            && transfers.iter().any(|send| send.sends && send.peer == rank && send.data == recv.data)
    };
    for recv in transfers.iter().filter(|each| !each.sends && each.count > 0 && !is_own_source(each)) {
        // SAFETY: the range is the receive's buffer, which the caller keeps valid.
        unsafe { stream.fill(recv.data, poison_byte(recv.data_type), recv.bytes()) }?;
    }
    Ok(())
}
