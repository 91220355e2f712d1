//! Every collective against the plain reference, bit for bit.

use allfold_core::reduce::reference;
use allfold_core::{DataType, ReduceOp};
use allfold_gpu_coll::{Call, Kind, Pieces, PreMulScalar, Signature};

use crate::rank::Rank;

/// Bytes on each side of an output that must not change.
const GUARD: usize = 64;
const FILLER: u8 = 0xee;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Case {
    pub signature: Signature,
    /// Elements by which the buffers are out of line.
    pub skew: usize,
    pub in_place: bool,
    /// Whether inputs are any bits at all, with NaNs, infinities and subnormals among them.
    pub wild: bool,
    pub premultiplied: bool,
    pub seed: u64,
}

impl Case {
    pub(crate) fn new(kind: Kind, count: usize, data_type: DataType, op: ReduceOp, root: usize) -> Self {
        let (op, root) =
            (if kind.reduces() { op } else { ReduceOp::Sum }, if kind.has_root() { root } else { 0 });
        let signature = Signature { kind, count, data_type, op, root };
        Self { signature, skew: 0, in_place: false, wild: false, premultiplied: false, seed: count as u64 }
    }

    /// The piece that `from` has for `to`.
    fn piece(&self, from: usize, to: usize) -> Vec<u8> {
        let to = if self.signature.kind.scatters() { to } else { 0 };
        let mut bytes = vec![0; self.signature.piece()];
        let data_type = if self.wild { DataType::U8 } else { self.signature.data_type };
        reference::fill(data_type, self.seed << 16 | (from << 8 | to) as u64, &mut bytes);
        bytes
    }

    fn factor(&self, rank: usize) -> [u8; 16] {
        let mut bytes = [0; 16];
        reference::fill(self.signature.data_type, rank as u64 + 1, &mut bytes);
        bytes
    }

    fn expected(&self, rank: usize, size: usize) -> Vec<u8> {
        let Signature { kind, count, data_type, op, root } = self.signature;
        let scaled = |from| match self.piece(from, rank) {
            piece if !self.premultiplied => piece,
            piece => {
                let factors = self.factor(from)[..data_type.size()].repeat(count);
                reference::reduce(data_type, ReduceOp::Product, &[&piece, &factors])
            }
        };
        match self.signature.pieces(rank, size).outputs {
            0 => Vec::new(),
            _ if kind.leaves_root() => self.piece(root, rank),
            _ if kind.gathers() => (0..size).map(scaled).collect::<Vec<_>>().concat(),
            _ => {
                let inputs: Vec<_> = (0..size).map(scaled).collect();
                reference::reduce(data_type, op, &inputs.iter().map(Vec::as_slice).collect::<Vec<_>>())
            }
        }
    }

    /// Puts the input on the GPU, and filler where the output goes.
    pub(crate) fn prepare(&self, on: &Rank<'_>) -> Call {
        let (rank, size, piece) = (on.comm.rank(), on.comm.size(), self.signature.piece());
        let Pieces { inputs, outputs } = self.signature.pieces(rank, size);
        let skew = (GUARD + self.skew * self.signature.data_type.size()) as u64;
        let [mut send, mut recv] = on.addresses().map(|address| address + skew);
        if self.in_place {
            let own = |fewer: bool| if fewer && inputs.min(outputs) > 0 { (rank * piece) as u64 } else { 0 };
            (send, recv) = (recv + own(inputs < outputs), recv + own(outputs < inputs));
        }
        on.write(recv - GUARD as u64, &vec![FILLER; outputs * piece + 2 * GUARD]);
        on.write(send, &(0..inputs).map(|to| self.piece(rank, to)).collect::<Vec<_>>().concat());
        let factor = self.premultiplied.then(|| {
            // Odd ranks keep theirs on the GPU, in front of the input.
            on.write(on.addresses()[0], &self.factor(rank));
            if rank % 2 == 0 {
                PreMulScalar::Value(self.factor(rank))
            } else {
                PreMulScalar::At(on.addresses()[0])
            }
        });
        let [send, recv] =
            [(send, inputs), (recv, outputs)].map(|(address, pieces)| if pieces > 0 { address } else { 0 });
        Call { signature: self.signature, send, recv, factor }
    }

    pub(crate) fn verify(&self, on: &Rank<'_>, call: &Call) {
        let (rank, expected) = (on.comm.rank(), self.expected(on.comm.rank(), on.comm.size()));
        if expected.is_empty() {
            return on.on_gpu.synchronize(&on.streams[0]).unwrap();
        }
        let got = on.read(call.recv - GUARD as u64, expected.len() + 2 * GUARD);
        let wrong =
            reference::differences(self.signature.data_type, &got[GUARD..][..expected.len()], &expected);
        assert_eq!(wrong, 0, "rank {rank}: {self:?}");
        let guards = [&got[..GUARD], &got[GUARD + expected.len()..]];
        assert!(
            self.in_place || guards == [[FILLER; GUARD]; 2],
            "rank {rank} wrote outside its output: {self:?}"
        );
    }

    pub(crate) fn run(&self, on: &Rank<'_>) {
        let call = self.prepare(on);
        enqueue(on, &call, 0);
        self.verify(on, &call);
    }
}

pub(crate) fn enqueue(on: &Rank<'_>, call: &Call, stream: usize) {
    call.check(on.comm.rank(), on.comm.size()).unwrap();
    // SAFETY: the call lies within the rank's buffers.
    unsafe { on.device().enqueue(call, on.streams[stream].as_raw()) }.unwrap();
}

pub(crate) fn every_kind_and_size(on: &Rank<'_>) {
    let types = [DataType::F32, DataType::BF16, DataType::U8, DataType::F64, DataType::F16];
    let mut turn = 0;
    for bytes in [8, 1000, 8192, 70_008, on.large / 8, on.large] {
        for kind in Kind::ALL {
            for odd in
                [false, true].into_iter().filter(|&odd| bytes < on.large || odd == (kind as usize % 2 == 1))
            {
                turn += 1;
                let data_type = types[turn % types.len()];
                let count = bytes / data_type.size() + usize::from(odd) * 3;
                let case = Case::new(kind, count, data_type, ReduceOp::Sum, turn / 3 % on.comm.size());
                // Ranks need not agree on how their buffers are aligned.
                let skew = usize::from(odd) * (on.comm.rank() + turn / 16) % 3;
                Case { skew, in_place: turn % 3 == 0, ..case }.run(on);
            }
        }
    }
}

/// Reduces and broadcasts that are long enough to be two-shot, in which the root's position decides who has each piece.
pub(crate) fn two_shot_from_every_root(on: &Rank<'_>) {
    let (rank, size) = (on.comm.rank(), on.comm.size());
    let bytes = (4 << 20) / size + 40_000;
    for root in 0..size {
        for kind in [Kind::Reduce, Kind::Broadcast] {
            let aligned = Case::new(kind, bytes / 16 * 4, DataType::F32, ReduceOp::Sum, root);
            Case { in_place: root % 2 == 0, ..aligned }.run(on);
            let odd = Case::new(kind, (bytes / 2) | 1, DataType::BF16, ReduceOp::Max, root);
            Case { in_place: root % 2 == 1, skew: rank % 3, ..odd }.run(on);
        }
    }
}

pub(crate) fn every_type_and_operator(on: &Rank<'_>) {
    for &data_type in DataType::ALL {
        for &op in ReduceOp::ALL.iter().filter(|op| op.check(data_type).is_ok()) {
            Case::new(Kind::AllReduce, 777, data_type, op, 0).run(on);
            if !data_type.is_integer() {
                Case { wild: true, ..Case::new(Kind::ReduceScatter, 3001, data_type, op, 0) }.run(on);
            }
        }
    }
}

/// What would go wrong if FNUZ were read as OCP's format: its largest value, NaN, -0 and the bias.
pub(crate) fn fnuz_on_two_ranks(on: &Rank<'_>) {
    const LARGEST: u8 = 0x7f;
    const NAN: u8 = 0x80;
    const ONE: u8 = 0x40;
    let cases = [
        (ReduceOp::Sum, [LARGEST, 0x80 | LARGEST], 0),
        (ReduceOp::Sum, [NAN, ONE], NAN),
        (ReduceOp::Average, [0x81, 0], 0),
        (ReduceOp::Product, [ONE, ONE], ONE),
    ];
    let address = on.addresses()[0];
    for data_type in [DataType::F8E4M3Fnuz, DataType::F8E5M2Fnuz] {
        for (op, inputs, result) in cases {
            on.write(address, &[inputs[on.comm.rank()]; 64]);
            let signature = Signature { kind: Kind::AllReduce, count: 64, data_type, op, root: 0 };
            enqueue(on, &Call { signature, send: address, recv: address, factor: None }, 0);
            assert_eq!(on.read(address, 64), [result; 64], "{op} of {inputs:x?} as {data_type}");
        }
    }
}

pub(crate) fn in_windows(on: &Rank<'_>) {
    on.comm.barrier().unwrap();
    // SAFETY: the rank's buffers outlive its communicator's work.
    let register =
        |address| unsafe { on.device().register(on.comm, address, on.buffers[0].len()) }.unwrap().0;
    let windows = on.addresses().map(register);
    for kind in [Kind::AllReduce, Kind::ReduceScatter, Kind::AllGather, Kind::AllToAll, Kind::Broadcast] {
        let case = Case::new(kind, on.large.min(2_000_000) / 4, DataType::F32, ReduceOp::Average, 0);
        case.run(on);
        let odd = Case::new(kind, 150_001, DataType::BF16, ReduceOp::Sum, 0);
        Case { skew: on.comm.rank(), in_place: kind != Kind::AllToAll, ..odd }.run(on);
    }
    on.comm.barrier().unwrap();
    windows.into_iter().for_each(|window| on.device().deregister(window).unwrap());
    assert!(on.device().deregister(windows[0]).is_err());
    on.comm.barrier().unwrap();
}

pub(crate) fn premultiplied(on: &Rank<'_>) {
    // The last takes two segments.
    let cases = [
        (Kind::AllReduce, 1001, DataType::BF16),
        (Kind::Reduce, 50_000, DataType::I32),
        (Kind::ReduceScatter, 1_100_000 / on.comm.size(), DataType::F64),
    ];
    for (kind, count, data_type) in cases {
        Case { premultiplied: true, ..Case::new(kind, count, data_type, ReduceOp::Sum, on.comm.size() - 1) }
            .run(on);
    }
}

/// Nothing but the communicator orders these calls, each of which needs the one before.
pub(crate) fn on_several_streams_and_in_graphs(on: &Rank<'_>) {
    // As with RCCL, a program on HIP orders its graphs among its other calls.
    let order_by_hand = |stream: usize| {
        if !on.gpu.context().has_external_events() {
            on.streams[stream].synchronize().unwrap();
        }
    };
    for count in [100, on.large / 16] {
        let case =
            Case { in_place: true, ..Case::new(Kind::AllReduce, count, DataType::U32, ReduceOp::Sum, 0) };
        let call = case.prepare(on);
        let twice = || {
            (0..2).for_each(|_| enqueue(on, &call, 1));
            Ok(())
        };
        let graph = on.streams[1].raw().capture(twice).unwrap();
        for stream in [0, 1, 1, 0] {
            enqueue(on, &call, stream);
            order_by_hand(stream);
            // SAFETY: the buffers and the communicator are still there.
            unsafe { graph.launch(on.streams[1 - stream].raw()) }.unwrap();
            order_by_hand(1 - stream);
        }
        on.streams[1].synchronize().unwrap();
        let growth = (on.comm.size() as u32).wrapping_pow(11);
        let sums: Vec<u32> = bytemuck::pod_collect_to_vec(&case.expected(0, on.comm.size()));
        let got: Vec<u32> = bytemuck::pod_collect_to_vec(&on.read(call.recv, 4 * count));
        assert!(got.into_iter().eq(sums.into_iter().map(|sum| sum.wrapping_mul(growth))), "{count}");
        on.comm.barrier().unwrap();
        drop(graph);
        on.comm.barrier().unwrap();
    }
}
