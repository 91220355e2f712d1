//! Calls on device memory and streams that someone else owns.

use allfold_core::{ErrorKind, ReduceOp};
use allfold_gpu::{BorrowedStream, DevicePtr, DevicePtrMut, DeviceView, DeviceViewMut};

use crate::rank::Rank;

pub(crate) fn memory_and_streams(on: &Rank<'_>) {
    // Another thread may still be freeing a buffer, which would wait for a kernel that waits for that thread.
    on.comm.barrier().unwrap();
    let (rank, size) = (on.comm.rank() as u32, on.comm.size());
    let [first, second] = on.addresses().map(|address| address as *mut u32);
    // SAFETY: the rank's buffers and streams are larger and last longer, and nothing else uses them meanwhile.
    let (mut input, mut output, stream) = unsafe {
        (
            DeviceViewMut::from_raw_parts(&on.gpu, first, 3),
            DeviceViewMut::from_raw_parts(&on.gpu, second, 2 * size + 2),
            BorrowedStream::from_raw(&on.gpu, on.streams[1].as_raw()),
        )
    };
    input.write(&[100, rank, 1], &stream).unwrap();
    output.write(&vec![7; output.len()], &stream).unwrap();

    // The elements on either side of a slice stay as they are.
    let (send, mut recv) =
        (input.as_view().slice(1..).unwrap(), output.as_view_mut().slice(1..=2 * size).unwrap());
    on.on_gpu.all_gather(&send, &mut recv, &stream).unwrap();
    on.on_gpu.all_reduce_in_place(&mut recv, ReduceOp::Sum, &stream).unwrap();
    on.on_gpu.synchronize(&stream).unwrap();
    let sums = (0..size as u32).flat_map(|other| [other * size as u32, size as u32]);
    let expected: Vec<u32> = [7].into_iter().chain(sums).chain([7]).collect();
    assert_eq!(output.as_view().to_vec(&stream).unwrap(), expected);

    let too_short = on.on_gpu.all_reduce(&input, &mut output, ReduceOp::Sum, &stream);
    assert_eq!(too_short.unwrap_err().kind(), ErrorKind::InvalidArgument);
    let view: DeviceView<'_, u32> = input.as_view();
    assert!(view.slice(..4).is_err() && view.slice(4..).is_err() && view.slice(..=usize::MAX).is_err());
    assert!(view.slice(3..).unwrap().is_empty());
}
