//! Calls on host memory, which are complete when they return.

use allfold_coll::{Communicator, raw};
use allfold_core::reduce::{Operand, Reducer};
use allfold_core::{ReduceOp, Result};
use smallvec::SmallVec;

use crate::{Call, PreMulScalar, Transfer};

/// What a group holds for one communicator on host memory.
pub(super) struct HostBatch<'a> {
    pub comm: &'a Communicator,
    pub calls: &'a [Call],
    pub transfers: &'a [Transfer],
}

/// # Safety
/// The buffers are as large as the call says.
#[inline]
pub(super) unsafe fn run(comm: &Communicator, call: &Call) -> Result<()> {
    // SAFETY: the buffers are as large as the call says, and the scaled copy outlives the call.
    unsafe {
        let scaled = call.factor.map(|factor| scale(comm, call, factor));
        raw::run(comm, translate(call, scaled.as_deref()))
    }
}

/// Starts everything, and then waits for everything.
///
/// # Safety
/// As for [`run`].
pub(super) unsafe fn run_together(batches: &[HostBatch<'_>]) -> Result<()> {
    let mut copies = Vec::new();
    let mut requests: SmallVec<[raw::Request; 8]> = SmallVec::new();
    for &HostBatch { comm, calls, transfers } in batches {
        // SAFETY: the buffers are as large as the calls say. The requests are dropped, and so waited for,
        // before the copies.
        unsafe {
            for call in calls {
                let scaled = call.factor.map(|factor| scale(comm, call, factor));
                let translated = translate(call, scaled.as_deref());
                copies.extend(scaled);
                requests.push(raw::start(comm, translated)?);
            }
            for transfer in transfers {
                requests.push(raw::start(comm, transfer.on_host())?);
            }
        }
    }
    for request in requests {
        request.wait()?;
    }
    Ok(())
}

#[inline]
fn translate(call: &Call, scaled: Option<&[u8]>) -> raw::Call<'static> {
    call.signature.on_host(scaled.map_or(call.send as *const u8, <[u8]>::as_ptr), call.recv as *mut u8)
}

/// The input times `factor`, rounded to the element type as on a GPU.
///
/// # Safety
/// The input is as large as the call says. If `factor` is an address, an element is there.
#[cold]
unsafe fn scale(comm: &Communicator, call: &Call, factor: PreMulScalar) -> Vec<u8> {
    const BLOCK: usize = 1024;
    let (signature, element) = (call.signature, call.signature.data_type.size());
    let factor = match &factor {
        PreMulScalar::Value(value) => &value[..element],
        // SAFETY: this function requires an element at the address.
        PreMulScalar::At(address) => unsafe { std::slice::from_raw_parts(*address as *const u8, element) },
    };
    let factors = factor.repeat(BLOCK);
    let product = Reducer::new(signature.data_type, ReduceOp::Product, 2).expect("every type multiplies");
    let mut scaled = vec![0; signature.piece() * signature.pieces(comm.rank(), comm.size()).inputs];
    for (index, block) in scaled.chunks_mut(factors.len()).enumerate() {
        let input = (call.send as *const u8).wrapping_add(index * factors.len());
        let operands = [input, factors.as_ptr()].map(|data| Operand { data, partial: false });
        // SAFETY: the input is as long as `scaled`, and `factors` as long as a block.
        unsafe { product.combine(&operands, block.as_mut_ptr(), true, block.len() / element) };
    }
    scaled
}
