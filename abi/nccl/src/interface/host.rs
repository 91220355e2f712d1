//! Calls on host memory, which are complete when they return.

use allfold_coll::{Communicator, raw};
use allfold_core::Result;
use allfold_core::reduce::{Operand, Reducer};
use allfold_gpu_coll::{Call, PreMulScalar};
use smallvec::SmallVec;

use super::group::Entry;

/// # Safety
/// The buffers are as large as the call says.
#[inline]
pub(crate) unsafe fn run(comm: &Communicator, call: &Call) -> Result<()> {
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
pub(crate) unsafe fn run_together<'a>(
    entries: impl Iterator<Item = (&'a Entry, &'a Communicator)>,
) -> Result<()> {
    let mut copies = Vec::new();
    let mut requests: SmallVec<[raw::Request; 8]> = SmallVec::new();
    for (entry, comm) in entries {
        // SAFETY: the buffers are as large as the calls say. The requests are dropped, and so waited for,
        // before the copies.
        unsafe {
            for call in &entry.calls {
                copies.extend(call.factor.map(|factor| scale(comm, call, factor)));
                let scaled = call.factor.and(copies.last()).map(Vec::as_slice);
                requests.push(raw::start(comm, translate(call, scaled))?);
            }
            for transfer in &entry.transfers {
                requests.push(raw::start(comm, transfer.on_host())?);
            }
        }
    }
    requests.into_iter().try_for_each(raw::Request::wait)
}

#[inline]
fn translate(call: &Call, scaled: Option<&[u8]>) -> raw::Call<'static> {
    call.signature.on_host(scaled.map_or(call.send as *const u8, <[u8]>::as_ptr), call.recv as *mut u8)
}

/// The input times `factor`, rounded to the element type as on a GPU.
#[cold]
unsafe fn scale(comm: &Communicator, call: &Call, factor: PreMulScalar) -> Vec<u8> {
    const BLOCK: usize = 1024;
    let (signature, element) = (call.signature, call.signature.data_type.size());
    let factor = match &factor {
        PreMulScalar::Value(value) => &value[..element],
        // SAFETY: `ncclRedOpCreatePreMulSum` was given the address of an element, which must stay valid.
        PreMulScalar::At(address) => unsafe { std::slice::from_raw_parts(*address as *const u8, element) },
    };
    let premul_ops = factor.repeat(BLOCK);
    let product =
        Reducer::new(signature.data_type, allfold_core::ReduceOp::Product, 2).expect("every type multiplies");
    let mut scaled = vec![0; signature.piece() * signature.pieces(comm.rank(), comm.size())[0]];
    for (index, block) in scaled.chunks_mut(premul_ops.len()).enumerate() {
        let input = (call.send as *const u8).wrapping_add(index * premul_ops.len());
        let operands = [input, premul_ops.as_ptr()].map(|data| Operand { data, partial: false });
        // SAFETY: the input is as long as `scaled`, and `premul_ops` as long as a block.
        unsafe { product.combine(&operands, block.as_mut_ptr(), true, block.len() / element) };
    }
    scaled
}
