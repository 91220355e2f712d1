//! One collective at one size: its input, its right answer and its time.

use std::time::Duration;

use allfold_coll::Communicator;
use allfold_coll::raw::{self, Call};
use allfold_core::reduce::reference;
use allfold_core::{DataType, ReduceOp, Result};
use clap::ValueEnum;

use super::timing::{self, Sample};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Collective {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    AllToAll,
    Gather,
    Scatter,
    /// Each rank sends to the next
    SendRecv,
    Barrier,
}

impl Collective {
    pub(crate) fn name(self) -> String {
        crate::values::name_of(self)
    }

    pub(crate) fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter)
    }

    /// Whether the input has a block for each rank.
    fn input_has_blocks(self) -> bool {
        matches!(self, Self::ReduceScatter | Self::Scatter | Self::AllToAll)
    }

    /// Whether the output has a block for each rank.
    fn output_has_blocks(self) -> bool {
        matches!(self, Self::AllGather | Self::Gather | Self::AllToAll)
    }

    fn has_blocks(self) -> bool {
        self.input_has_blocks() || self.output_has_blocks()
    }
}

/// Inputs repeat after this many elements, so that the right answer is cheap at any size. It is
/// prime, so that a block in the wrong place shows.
const PERIOD: usize = 4099;

/// One rank's part. The root is rank 0.
pub(crate) struct Case {
    pub collective: Collective,
    pub data_type: DataType,
    pub op: ReduceOp,
    /// The `count` argument of the call.
    pub count: usize,
    rank: usize,
    ranks: usize,
}

impl Case {
    /// The case whose largest buffer has at most `bytes`.
    pub(crate) fn new(
        world: &Communicator,
        collective: Collective,
        data_type: DataType,
        op: ReduceOp,
        bytes: usize,
    ) -> Self {
        let (rank, ranks) = (world.rank(), world.size());
        let count = match collective {
            Collective::Barrier => 0,
            _ if collective.has_blocks() => bytes / data_type.size() / ranks,
            _ => bytes / data_type.size(),
        };
        Self { collective, data_type, op, count, rank, ranks }
    }

    fn input_bytes(&self) -> usize {
        self.count * self.data_type.size() * if self.collective.input_has_blocks() { self.ranks } else { 1 }
    }

    pub(crate) fn output_bytes(&self) -> usize {
        self.count * self.data_type.size() * if self.collective.output_has_blocks() { self.ranks } else { 1 }
    }

    /// Bytes in the largest buffer.
    pub(crate) fn bytes(&self) -> usize {
        self.input_bytes().max(self.output_bytes())
    }

    /// One period of the input of `rank`.
    fn pattern(&self, rank: usize) -> Vec<u8> {
        let mut pattern = vec![0; self.input_bytes().min(PERIOD * self.data_type.size())];
        reference::fill(self.data_type, rank as u64 + 1, &mut pattern);
        pattern
    }

    /// This rank's input.
    pub(crate) fn input(&self) -> Vec<u8> {
        let (pattern, len) = (self.pattern(self.rank), self.input_bytes());
        let mut input = pattern.repeat(len.div_ceil(pattern.len().max(1)));
        input.truncate(len);
        input
    }

    /// How many elements of this rank's `output` differ in their bits from the reference reduction.
    pub(crate) fn errors(&self, output: &[u8]) -> usize {
        use Collective::*;
        let block = self.count * self.data_type.size();
        if block == 0 || (matches!(self.collective, Reduce | Gather) && self.rank != 0) {
            return 0;
        }
        let source = |index: usize| match self.collective {
            AllReduce | Reduce | ReduceScatter => {
                let patterns: Vec<Vec<u8>> = (0..self.ranks).map(|rank| self.pattern(rank)).collect();
                reference::reduce(
                    self.data_type,
                    self.op,
                    &patterns.iter().map(Vec::as_slice).collect::<Vec<_>>(),
                )
            }
            AllGather | Gather | AllToAll => self.pattern(index),
            SendRecv => self.pattern((self.rank + self.ranks - 1) % self.ranks),
            Broadcast | Scatter | Barrier => self.pattern(0),
        };
        let start = if self.collective.input_has_blocks() { self.rank * block } else { 0 };
        let wrong = |(index, got): (usize, &[u8])| {
            let mut expected = source(index);
            let period = expected.len();
            expected.rotate_left(start % period);
            got.chunks(period)
                .map(|got| reference::differences(self.data_type, got, &expected[..got.len()]))
                .sum::<usize>()
        };
        output.chunks(block).enumerate().map(wrong).sum()
    }

    /// The row for a call that took `seconds`, and left `output` on this rank.
    pub(crate) fn sample(&self, world: &Communicator, seconds: f64, output: &[u8]) -> Result<Sample> {
        let (algbw, others) = (self.bytes() as f64 / seconds / 1e9, 1.0 - 1.0 / self.ranks as f64);
        let busbw = match self.collective {
            Collective::AllReduce => algbw * 2.0 * others,
            collective if collective.has_blocks() => algbw * others,
            _ => algbw,
        };
        let errors = timing::total(world, self.errors(output))?;
        Ok(Sample { bytes: self.bytes(), count: self.count, seconds, algbw, busbw, errors })
    }

    /// Times the case on host memory for about `budget`, then verifies one more call.
    pub(crate) fn measure_on_host(&self, world: &Communicator, budget: Duration) -> Result<Sample> {
        let (input, mut output) = (self.input(), vec![0; self.output_bytes()]);
        let seconds = timing::seconds(world, budget, |calls| {
            (0..calls).try_for_each(|_| self.call(world, &input, &mut output))
        })?;
        output.fill(0);
        self.call(world, &input, &mut output)?;
        self.sample(world, seconds, &output)
    }

    /// Makes one call on host memory, and counts this rank's wrong elements.
    pub(crate) fn verify_on_host(&self, world: &Communicator) -> Result<usize> {
        let mut output = vec![0; self.output_bytes()];
        self.call(world, &self.input(), &mut output).map(|()| self.errors(&output))
    }

    #[inline]
    fn call(&self, world: &Communicator, input: &[u8], output: &mut [u8]) -> Result<()> {
        let Self { count, data_type, op, rank, ranks, .. } = *self;
        let (send, recv) = (input.as_ptr(), output.as_mut_ptr());
        let call = match self.collective {
            Collective::AllReduce => Call::all_reduce(send, recv, count, data_type, op),
            Collective::Reduce => Call::reduce(send, recv, count, data_type, op, 0),
            Collective::Broadcast => Call::broadcast(send, recv, count, data_type, 0),
            Collective::AllGather => Call::all_gather(send, recv, count, data_type),
            Collective::ReduceScatter => Call::reduce_scatter(send, recv, count, data_type, op),
            Collective::AllToAll => Call::all_to_all(send, recv, count, data_type),
            Collective::Gather => Call::gather(send, recv, count, data_type, 0),
            Collective::Scatter => Call::scatter(send, recv, count, data_type, 0),
            Collective::Barrier => Call::barrier(),
            Collective::SendRecv => {
                return world.scope(|scope| {
                    scope.send(input, (rank + 1) % ranks)?;
                    scope.recv(output, (rank + ranks - 1) % ranks).map(drop)
                });
            }
        };
        // SAFETY: `input` and `output` have `input_bytes` and `output_bytes`, which is what the call accesses.
        unsafe { raw::run(world, call) }
    }
}
