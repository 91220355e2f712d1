//! Operations on a heap in ordinary host memory. Each is complete when it returns, and has no stream.

use allfold_coll::raw::{self, Call};
use allfold_core::{DataType, Result, error};
use allfold_gpu_shmem::{Kind, Operation};
use allfold_shmem::{AmoOp, Atomic, Comparison, Completion, Condition, SymmetricMemory, Values};

use crate::call_name;
use crate::teams::Teams;

/// In the order of `rocshmem_cmps`.
const COMPARISONS: [Comparison; 6] = {
    use Comparison::*;
    [Equal, NotEqual, Greater, GreaterOrEqual, Less, LessOrEqual]
};

/// # Safety
/// The addresses that need not be symmetric are valid.
pub(crate) unsafe fn run(space: &SymmetricMemory, teams: &Teams, operation: &Operation) -> Result<()> {
    let Operation { kind, bytes, operand, expected, op, .. } = *operation;
    let (dest, source, signal) =
        (operation.dest as *mut u8, operation.source as *const u8, operation.signal as *mut u8);
    let (pe, name) = (operation.pe as usize, call_name::current());
    // SAFETY: the local addresses are valid, the heap checks the symmetric ones, and every access has
    // finished with its memory when it returns.
    unsafe {
        let on_word = |update, operand| Atomic { update, wide: bytes == 8, operand, expected };
        let atomic = |update| {
            let old = (!signal.is_null()).then_some(signal);
            space.atomic(name, dest, on_word(update, operand), old, pe, Completion::Local)
        };
        let is_remote_word = |at: *const u8| {
            matches!(bytes, 4 | 8) && at.addr().is_multiple_of(bytes) && space.heap().local(pe).is_none()
        };
        let collective = |call| {
            let element_size = if kind == Kind::Broadcast { operand.max(1) as usize } else { 1 };
            teams.collective(operation.team, element_size, |team| raw::run(team, call))
        };
        let reduction = |call: fn(_, _, _, _, _) -> _| {
            let (data_type, op) = operation.reduction()?;
            collective(call(source, dest, bytes / data_type.size(), data_type, op))
        };
        match kind {
            Kind::Load => atomic(AmoOp::Load),
            Kind::Swap | Kind::Store => atomic(AmoOp::Swap),
            Kind::CompareSwap => atomic(AmoOp::CompareSwap),
            Kind::Add => atomic(AmoOp::Add),
            Kind::And => atomic(AmoOp::And),
            Kind::Or => atomic(AmoOp::Or),
            Kind::Xor => atomic(AmoOp::Xor),
            // The header makes a put or a get of an atomic store or load. An adapter's would not be atomic.
            Kind::Put if is_remote_word(dest) => {
                let mut operand = 0u64;
                source.copy_to((&raw mut operand).cast(), bytes);
                space.atomic(name, dest, on_word(AmoOp::Swap, operand), None, pe, Completion::Local)
            }
            Kind::Get if is_remote_word(source) => space.atomic(
                name,
                source.cast_mut(),
                on_word(AmoOp::Load, 0),
                Some(dest),
                pe,
                Completion::Local,
            ),
            Kind::Put => space.put(name, dest, source, bytes, pe, Completion::Local),
            Kind::Get => space.get(name, dest, source, bytes, pe, Completion::Local),
            Kind::PutSignal => {
                space.put(name, dest, source, bytes, pe, Completion::Local)?;
                let update = if op == 0 { AmoOp::Swap } else { AmoOp::Add };
                space.atomic(name, signal, Atomic::of(update, operand, 0), None, pe, Completion::Local)
            }
            Kind::Wait => {
                let comparison = COMPARISONS
                    .get(op as usize)
                    .ok_or_else(|| error!(InvalidArgument, "{op} is not a comparison"))?;
                let condition =
                    Condition::new(space, signal.cast(), 1, None, *comparison, Values::One(operand))?;
                space.wait(name, || condition.holds(0)).map(drop)
            }
            Kind::Quiet => space.quiet(name),
            Kind::Sync => collective(Call::barrier()),
            Kind::Barrier => space.quiet(name).and_then(|()| collective(Call::barrier())),
            Kind::Broadcast => collective(Call::broadcast(source, dest, bytes, DataType::U8, pe)),
            Kind::AllToAll => collective(Call::all_to_all(source, dest, bytes, DataType::U8)),
            Kind::Collect => collective(Call::all_gather(source, dest, bytes, DataType::U8)),
            Kind::Reduce => reduction(Call::all_reduce),
            Kind::ReduceScatter => reduction(Call::reduce_scatter),
        }
    }
}
