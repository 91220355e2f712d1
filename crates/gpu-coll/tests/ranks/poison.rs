//! What a failed call should have written is unmistakable, and all else stays as it was.

use std::time::Duration;

use allfold_coll::Communicator;
use allfold_core::{DataType, ErrorKind, ReduceOp};
use allfold_gpu::DeviceBuffer;
use allfold_gpu_coll::{Call, DeviceCommunicator, Kind, Pieces, PreMulScalar, Signature, Transfer};

use crate::rank::Rank;

/// Bytes before and after the buffers of a call.
const GUARD: usize = 64;
/// Neither a poison nor a sum of it with others of its kind.
const FILLER: u8 = 1;

/// A collective, or sends and receives, and the bytes that it writes.
struct Case {
    call: Option<Call>,
    transfers: Vec<Transfer>,
    /// Addresses and lengths.
    written: Vec<(u64, usize)>,
    poison: u8,
    /// How much of each of the rank's buffers to look at.
    extent: usize,
}

impl Case {
    fn collective(on: &Rank<'_>, kind: Kind, bytes: usize, data_type: DataType, in_place: bool) -> Self {
        let (rank, size, count) = (on.comm.rank(), on.comm.size(), bytes / data_type.size());
        let signature = Signature { kind, count, data_type, op: ReduceOp::Sum, root: 0 };
        let (Pieces { inputs, outputs }, piece) = (signature.pieces(rank, size), signature.piece());
        let [mut send, mut recv] = on.addresses().map(|address| address + GUARD as u64);
        if in_place {
            let own = |is_smaller: bool| if is_smaller { (rank * piece) as u64 } else { 0 };
            (send, recv) = (recv + own(inputs < outputs), recv + own(outputs < inputs));
        }
        // In place, a call that does not reduce leaves this rank's own piece where it is.
        let own_piece = if outputs == 1 { 0 } else { rank };
        let is_source = |index| in_place && !kind.reduces() && inputs > 0 && index == own_piece;
        let written = (0..outputs).filter(|&index| !is_source(index));
        Self {
            call: Some(Call { signature, send, recv, factor: None }),
            transfers: Vec::new(),
            written: written.map(|index| (recv + (index * piece) as u64, piece)).collect(),
            poison: if data_type == DataType::F8E4M3Fnuz { 0x80 } else { 0xff },
            extent: size * piece + 2 * GUARD,
        }
    }

    /// `messages` sends to the last rank, and as many receives from it.
    fn messages(on: &Rank<'_>, messages: usize, bytes: usize, data_type: DataType) -> Self {
        let (peer, count) = (on.comm.size() - 1, bytes / data_type.size());
        let transfer = |side: usize, index: usize| {
            let data = on.addresses()[side] + (GUARD + index * (bytes + GUARD)) as u64;
            Transfer { sends: side == 0, peer, data, count, data_type }
        };
        Self {
            call: None,
            transfers: (0..messages).flat_map(|index| [transfer(0, index), transfer(1, index)]).collect(),
            written: (0..messages).map(|index| (transfer(1, index).data, count * data_type.size())).collect(),
            poison: if data_type == DataType::F8E4M3Fnuz { 0x80 } else { 0xff },
            extent: messages * (bytes + GUARD) + GUARD,
        }
    }

    fn enqueue(&self, on: &Rank<'_>) -> allfold_core::Result<()> {
        // SAFETY: the case lies within the rank's buffers.
        unsafe {
            match &self.call {
                Some(call) => on.device().enqueue(call, on.streams[0].as_raw()),
                None => on.device().exchange(&self.transfers, on.streams[0].as_raw()),
            }
        }
    }

    fn is_poisoned_by(&self, on: &Rank<'_>, launch: impl FnOnce()) {
        on.addresses().into_iter().for_each(|address| on.write(address, &vec![FILLER; self.extent]));
        launch();
        let [input, output] = on.addresses();
        let mut expected = vec![FILLER; self.extent];
        assert!(on.read_regardless(input, self.extent) == expected, "the input of {:?} changed", self.call);
        for &(address, bytes) in &self.written {
            expected[(address - output) as usize..][..bytes].fill(self.poison);
        }
        let wrong =
            on.read_regardless(output, self.extent).iter().zip(&expected).position(|(got, want)| got != want);
        assert_eq!(wrong, None, "rank {}: {:?} {:?}", on.comm.rank(), self.call, self.transfers.first());
    }
}

/// Runs `body`, which fails the rank's communicator, with both buffers registered. It gets another communicator.
fn in_windows(on: &Rank<'_>, body: impl FnOnce(&Communicator)) {
    let apart = on.comm.split(Some(0), 0).unwrap().unwrap();
    // SAFETY: the rank's buffers outlive the windows.
    let register =
        |address| unsafe { on.device().register(on.comm, address, on.buffers[0].len()) }.unwrap().0;
    let windows = on.addresses().map(register);
    body(&apart);
    windows.into_iter().for_each(|window| on.device().deregister(window).unwrap());
    apart.barrier().unwrap();
}

/// The last rank aborts while the others wait in a graph. They then replay every kind of call, and make each anew.
pub(crate) fn every_call(on: &Rank<'_>) {
    let types = [DataType::F32, DataType::I64, DataType::BF16, DataType::U8, DataType::F8E4M3Fnuz];
    let mut cases =
        vec![Case::messages(on, 1, on.large + 8, DataType::F64), Case::messages(on, 20, 1001, types[4])];
    for bytes in [on.large + 8, 1001] {
        for (kind, in_place) in Kind::ALL.into_iter().flat_map(|kind| [(kind, false), (kind, true)]) {
            cases.push(Case::collective(on, kind, bytes, types[cases.len() % types.len()], in_place));
        }
    }
    let mut scaled = Case::collective(on, Kind::ReduceScatter, 5000, DataType::F32, true);
    scaled.call = scaled.call.map(|call| Call { factor: Some(PreMulScalar::Value([0; 16])), ..call });
    cases.push(scaled);
    // The call that is under way differs from rank to rank.
    cases.rotate_left(3 * on.comm.rank());

    let (stream, is_last) = (on.streams[0].raw(), on.comm.rank() + 1 == on.comm.size());
    let capture = |case: &Case| stream.capture(|| case.enqueue(on)).unwrap();
    let graphs: Vec<_> = cases.iter().filter(|_| !is_last).map(capture).collect();
    on.comm.barrier().unwrap();
    if is_last {
        std::thread::sleep(Duration::from_millis(200));
        return on.comm.abort();
    }
    for (case, graph) in cases.iter().zip(&graphs) {
        // SAFETY: the buffers and the communicator are still there.
        case.is_poisoned_by(on, || unsafe { graph.launch(stream) }.unwrap());
        assert!(on.device().check().is_err());
    }
    for case in &cases {
        case.is_poisoned_by(on, || assert_eq!(case.enqueue(on).unwrap_err().kind(), ErrorKind::Aborted));
    }
}

pub(crate) fn every_call_in_windows(on: &Rank<'_>) {
    in_windows(on, |_| every_call(on));
}

/// Rank 0 gives up a call in windows and uses its buffer for something else. Only then does rank 1's graph run.
pub(crate) fn a_late_peer_in_windows(on: &Rank<'_>) {
    in_windows(on, |apart| a_late_peer(on, apart));
}

fn a_late_peer(on: &Rank<'_>, apart: &Communicator) {
    let (case, stream) =
        (Case::collective(on, Kind::AllReduce, on.large, DataType::I32, true), on.streams[0].raw());
    let graph = stream.capture(|| case.enqueue(on)).unwrap();
    // SAFETY: the buffers and the communicator are still there.
    let launch = || unsafe { graph.launch(stream) }.unwrap();
    on.comm.barrier().unwrap();
    if on.comm.rank() == 0 {
        case.is_poisoned_by(on, || {
            launch();
            on.comm.abort();
        });
        on.write(on.addresses()[1], &vec![7; case.extent]);
    }
    apart.barrier().unwrap();
    if on.comm.rank() == 1 {
        case.is_poisoned_by(on, launch);
    }
    apart.barrier().unwrap();
    assert!(
        on.comm.rank() == 1 || on.read_regardless(on.addresses()[1], case.extent) == vec![7; case.extent]
    );
    assert!(on.device().check().is_err());
}

/// An abort comes at some point of many sums of integers in place. No element is then a sum with poison in it.
pub(crate) fn an_abort_amid_sums(on: &Rank<'_>) {
    let (case, size) = (Case::collective(on, Kind::AllReduce, on.large, DataType::U8, true), on.comm.size());
    let (address, bytes) = case.written[0];
    std::thread::scope(|scope| {
        let comm = on.comm;
        scope.spawn(move || {
            std::thread::sleep(Duration::from_millis(300));
            comm.abort();
        });
        while on.device().check().is_ok() {
            on.write(address, &vec![FILLER; bytes]);
            let _ = case.enqueue(on);
            let result = on.read_regardless(address, bytes);
            assert_eq!(result.iter().find(|&&sum| usize::from(sum) != size && sum != 0xff), None);
        }
    });
}

pub(crate) fn an_abort_amid_sums_in_windows(on: &Rank<'_>) {
    in_windows(on, |_| an_abort_amid_sums(on));
}

/// Rank 0's sum fails because rank 1 has left, and only the host's communicator is asked, if `asks`.
pub(crate) fn a_sum_that_is_not_checked(on: &Rank<'_>, asks: bool) {
    let (gpu, stream) = (DeviceCommunicator::new(on.comm, &on.gpu).unwrap(), &on.streams[0]);
    if on.comm.rank() == 0 {
        let mut buffer = DeviceBuffer::from_slice(&[1u32; 100], stream).unwrap();
        gpu.all_reduce_in_place(&mut buffer, ReduceOp::Sum, stream).unwrap();
        assert_eq!(buffer.to_vec(stream).unwrap(), [u32::MAX; 100]);
        drop(gpu);
        assert!(!asks || on.comm.barrier().is_err());
    }
}
