//! Blocked routines and eigenproblems of host matrices, on the GPUs of their ranks.
//!
//! Programs that call ScaLAPACK have a rank on each core, so many ranks share a GPU. Only the first of them, the
//! *leader*, opens it. The others [pass it their blocks](group) through shared memory. The leaders redistribute
//! the matrices among their GPUs, and run the routine on a communicator of their own.

mod group;

use allfold_bootstrap::digest;
use allfold_coll::{Communicator, agree, raw};
use allfold_core::{DeviceChoice, ErrorKind, ReduceOp, Result, Settings};
use allfold_gpu::Gpu;

use self::group::{Group, OnDevice};
use crate::dense::{Dense, padded};
use crate::gpu::KC;
use crate::{
    Backend, BackendConfig, Blas, Cpu, DistMatrix, GpuBackend, Grid, Layout, Op, Outcome, Routine, Scalar,
    Session, Uplo, View, ViewMut,
};

/// The GPUs of a communicator's ranks. All methods are collective over that communicator.
pub struct GpuLeaders {
    /// On a leader only. Declared first, so that its copies end before the group's slots are unmapped.
    leader: Option<Leader>,
    group: Group,
    /// For each rank, the rank of its leader among the leaders.
    leader_of: Vec<usize>,
}

struct Leader {
    session: Session,
    backend: GpuBackend,
}

/// A leader's device memory for one call.
struct CallMemory<T: 'static> {
    /// For the group's blocks of one matrix, as they are on the host.
    blocks: Dense<T>,
    /// Each matrix, in the layout in which the leaders compute.
    matrices: Vec<(Layout, Dense<T>)>,
}

enum Reserved<T: 'static> {
    /// The call cannot run on the GPUs.
    Nothing,
    /// It can. Only leaders have memory.
    Memory(Option<CallMemory<T>>),
}

/// This leader's part of a matrix that it has at most one block of.
fn lend<T: Scalar>((layout, memory): &mut (Layout, Dense<T>), rank: usize) -> DistMatrix<ViewMut<'_, T>> {
    let mut whole = Some(memory.view_mut());
    DistMatrix::new(layout.clone(), rank, |_, [rows, cols]| {
        whole.take().expect("it has one block").into_part(0..rows, 0..cols)
    })
}

/// A logical and over all ranks.
fn all_say(comm: &Communicator, vote: bool) -> Result<bool> {
    let mut votes = [u8::from(vote)];
    comm.all_reduce_in_place(&mut votes, ReduceOp::Min).map(|()| votes == [1])
}

impl GpuLeaders {
    /// Assigns each node's GPUs to its ranks, round-robin. It is `None` unless every rank has one that works, or an
    /// error if `ALLFOLD_DEVICE=gpu` insists.
    pub fn new(comm: &Communicator) -> Result<Option<Self>> {
        let count = agree(comm, BackendConfig::gpu_count())?;
        if !all_say(comm, count > 0)? {
            return Ok(None);
        }
        let index = comm.local_rank() % count;
        let (mine, mut gpus) = (digest(&agree(comm, Gpu::bus_ids())?[index]), vec![0; comm.size()]);
        comm.all_gather(&[mine], &mut gpus)?;
        let shares_gpu =
            |&rank: &usize| gpus[rank] == mine && raw::topology(comm).local_index(rank).is_some();
        let members: Vec<usize> = (0..comm.size()).filter(shares_gpu).collect();

        let (first, mut firsts) = (members[0], vec![0; comm.size()]);
        comm.all_gather(&[first as u64], &mut firsts)?;
        let leaders: Vec<usize> = (0..comm.size()).filter(|&rank| firsts[rank] == rank as u64).collect();
        let leader_of =
            firsts.iter().map(|&first| leaders.partition_point(|&leader| (leader as u64) < first)).collect();

        let of_group = raw::split(comm, Some(first as u32))?.expect("every rank has a colour");
        let of_leaders = raw::split(comm, (first == comm.rank()).then_some(0))?;
        let mut group = agree(comm, Group::new(of_group, members))?;
        let open = |of_leaders: Communicator| {
            let mut start = || {
                let context = Gpu::open(index)?.context();
                group.pin(context)?;
                Ok((context, Cpu::alone(Blas::Builtin, 1)?))
            };
            let (context, cpu) = agree(&of_leaders, start())?;
            let backend = GpuBackend::connected(&of_leaders, context, cpu)?;
            Ok(Leader { session: Session::new(of_leaders, &backend)?, backend })
        };
        match agree(comm, of_leaders.map(open).transpose()) {
            Ok(leader) => Ok(Some(Self { leader, group, leader_of })),
            Err(cause) if Settings::from_env()?.device == DeviceChoice::Gpu => Err(cause),
            Err(cause) => {
                raw::health(comm).check()?;
                if comm.rank() == 0 {
                    allfold_core::warn!("the GPU is not used: {cause}");
                }
                Ok(None)
            }
        }
    }

    fn leader_count(&self) -> usize {
        self.leader_of.iter().max().map_or(0, |last| last + 1)
    }

    /// Allocates a call's memory on each leader, for these matrices on the `host` and for those with the `working`
    /// layouts. A leader must be left with room for `spare` elements.
    fn reserve<T: Scalar>(
        &self,
        comm: &Communicator,
        host: &[&Layout],
        working: Vec<Layout>,
        spare: usize,
    ) -> Result<Reserved<T>> {
        if !host.iter().all(|layout| layout.is_cyclic() && layout.copies == 1) {
            return Ok(Reserved::Nothing);
        }
        let allocate = |Leader { session, backend }: &Leader| {
            let blocks =
                backend.allocate(host.iter().map(|layout| self.group.len(layout)).max().unwrap_or(0), 1)?;
            let mut matrices = Vec::new();
            for layout in working {
                let [rows, cols] = layout
                    .blocks_of(session.comm().rank())
                    .next()
                    .map_or([0; 2], |block| layout.block_shape(block));
                matrices.push((layout, backend.allocate(padded::<T>(rows), cols)?));
            }
            let free = backend.context().memory()?.0;
            allfold_core::ensure!(
                free / size_of::<T>() >= spare,
                OutOfMemory,
                "the GPU has only {free} bytes left"
            );
            Ok(CallMemory { blocks, matrices })
        };
        match agree(comm, self.leader.as_ref().map(allocate).transpose()) {
            Err(cause) if cause.kind() == ErrorKind::OutOfMemory => {
                allfold_core::debug!(target: "allfold", "the matrices stay on the host: {cause}");
                Ok(Reserved::Nothing)
            }
            outcome => outcome.map(Reserved::Memory),
        }
    }

    /// The layout in which each leader holds the blocks of its group.
    fn of_leaders(&self, layout: &Layout) -> Layout {
        Layout::new(layout.axes.clone(), 1, |block, _| self.leader_of[layout.holders(block)[0] as usize])
    }

    /// Copies a host matrix to the leaders' matrix number `index`.
    fn upload<T: Scalar>(
        &mut self,
        cpu: &Cpu,
        from: &DistMatrix<View<'_, T>>,
        memory: &mut Option<CallMemory<T>>,
        index: usize,
    ) -> Result<()> {
        let of_leaders = self.of_leaders(&from.layout);
        let Some((Leader { session, backend }, memory)) = self.leader.as_mut().zip(memory.as_mut()) else {
            return self.group.upload(cpu, from, None);
        };
        self.group.upload(cpu, from, Some(OnDevice { backend, column: memory.blocks.view_mut() }))?;
        let blocks = self.group.blocks_in(&from.layout, of_leaders, memory.blocks.view_mut());
        let to = lend(&mut memory.matrices[index], session.comm().rank());
        session.copy(backend, [T::ONE, T::ZERO], (&blocks.view(), Op::None), to)
    }

    /// Copies the leaders' first matrix to a host matrix.
    fn download<T: Scalar>(
        &mut self,
        cpu: &Cpu,
        to: DistMatrix<ViewMut<'_, T>>,
        memory: &mut Option<CallMemory<T>>,
    ) -> Result<()> {
        let of_leaders = self.of_leaders(&to.layout);
        let Some((Leader { session, backend }, memory)) = self.leader.as_mut().zip(memory.as_mut()) else {
            return self.group.download(cpu, to, None);
        };
        let from = lend(&mut memory.matrices[0], session.comm().rank());
        let blocks = self.group.blocks_in(&to.layout, of_leaders, memory.blocks.view_mut());
        session.copy(backend, [T::ONE, T::ZERO], (&from.view(), Op::None), blocks)?;
        self.group.download(cpu, to, Some(OnDevice { backend, column: memory.blocks.view_mut() }))
    }

    /// As [`Routine::run`], for host matrices. It does nothing, and returns `None`, unless they are block-cyclic
    /// without copies, and fit on the GPUs.
    pub fn run<T: Scalar>(
        &mut self,
        (session, cpu): (&Session, &Cpu),
        routine: Routine<'_, T>,
        inputs: &[DistMatrix<View<'_, T>>],
        output: &mut DistMatrix<ViewMut<'_, T>>,
    ) -> Result<Option<Outcome>> {
        let (comm, leaders) = (session.comm(), self.leader_count());
        let host: Vec<&Layout> =
            [&output.layout].into_iter().chain(inputs.iter().map(|input| &input.layout)).collect();
        session.confirm((&host, T::TYPE), Ok(()))?;
        let longest = host.iter().flat_map(|layout| layout.shape()).max().unwrap_or(0);
        let block = (longest / (4 * leaders)).next_multiple_of(16).clamp(16, KC);
        let working =
            |layout: &&Layout| Layout::block_cyclic(layout.shape(), [block; 2], Grid::squarest(leaders));
        // The algorithms need panels, and LU a copy of its matrix.
        let [rows, cols] = output.shape();
        let (copied, pivots) =
            if matches!(routine, Routine::Getrf) { (rows * cols / leaders, rows.min(cols)) } else { (0, 0) };
        let spare = copied + 10 * longest * longest.min(KC);
        let Reserved::Memory(mut memory) =
            self.reserve(comm, &host, host.iter().map(working).collect::<Result<_>>()?, spare)?
        else {
            return Ok(None);
        };

        self.upload(cpu, &output.view(), &mut memory, 0)?;
        for (index, input) in inputs.iter().enumerate() {
            self.upload(cpu, input, &mut memory, 1 + index)?;
        }
        // The failed column plus one, and then the pivots.
        let mut words = vec![0u64; 1 + pivots];
        if let Some((Leader { session, backend }, memory)) = self.leader.as_mut().zip(memory.as_mut()) {
            let rank = session.comm().rank();
            let mut matrices: Vec<_> = memory.matrices.iter_mut().map(|matrix| lend(matrix, rank)).collect();
            let output = matrices.remove(0);
            let outcome = routine.run(
                session,
                backend,
                &Vec::from_iter(matrices.iter().map(DistMatrix::view)),
                output,
            )?;
            let first = outcome.failed_column.map_or(0, |column| column + 1);
            words = [first].into_iter().chain(outcome.pivots).map(|word| word as u64).collect();
        }
        self.download(cpu, output.reborrow(), &mut memory)?;
        comm.broadcast(&mut words, 0)?;
        Ok(Some(Outcome {
            failed_column: (words[0] as usize).checked_sub(1),
            pivots: words[1..].iter().map(|&word| word as usize).collect(),
        }))
    }

    /// LAPACK's `heevd` on rank 0's GPU: writes the eigenvectors of A to Z, and returns the eigenvalues in
    /// ascending order. It does nothing, and returns `None`, if the vendor's library is missing or cannot solve the
    /// problem, or for the reasons of [`run`](Self::run).
    pub fn heevd<T: Scalar>(
        &mut self,
        (session, cpu): (&Session, &Cpu),
        uplo: Uplo,
        a: &DistMatrix<View<'_, T>>,
        z: DistMatrix<ViewMut<'_, T>>,
    ) -> Result<Option<Vec<T::Real>>> {
        let (comm, n) = (session.comm(), a.shape()[0]);
        let is_square = a.shape() == [n, n] && z.shape() == [n, n];
        session.confirm((&a.layout, &z.layout, uplo, T::TYPE), Ok(()))?;
        let solver =
            self.leader.as_ref().filter(|_| comm.rank() == 0).map(|leader| leader.backend.eigensolver());
        if let Some(Err(cause)) = &solver {
            static SAID: std::sync::Once = std::sync::Once::new();
            SAID.call_once(|| allfold_core::warn!("eigenproblems stay on the host: {cause}"));
        }
        if !all_say(comm, is_square && solver.is_none_or(|solver| solver.is_ok()))? {
            return Ok(None);
        }
        let whole = Layout::block_cyclic([n, n], [n.max(1); 2], [1, 1])?;
        let Reserved::Memory(mut memory) = self.reserve(comm, &[&a.layout, &z.layout], vec![whole], 0)?
        else {
            return Ok(None);
        };
        self.upload(cpu, a, &mut memory, 0)?;
        let mut values = Some(vec![T::Real::ZERO; n]);
        if let Some((leader, memory)) = self.leader.as_ref().zip(memory.as_mut()).filter(|_| comm.rank() == 0)
        {
            let solved = leader.backend.heevd(uplo, memory.matrices[0].1.view_mut().into_part(0..n, 0..n));
            // Its workspace may not fit, and cuSOLVER has a limit on the order.
            values = solved.unwrap_or_else(|cause| {
                allfold_core::info!(target: "allfold", "an eigenproblem of order {n} stays on the host: {cause}");
                None
            });
        }
        let has_solved = all_say(comm, values.is_some())?;
        let Some(mut values) = values.filter(|_| has_solved) else { return Ok(None) };
        self.download(cpu, z, &mut memory)?;
        comm.broadcast(&mut values, 0)?;
        Ok(Some(values))
    }
}
