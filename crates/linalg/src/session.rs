//! The state that the products and copies of one group of ranks share: a communicator, buffers and a plan
//! cache.

use std::hash::Hash;
use std::sync::Arc;

use allfold_bootstrap::digest;
use allfold_coll::{Communicator, agree, agree_on, raw};
use allfold_core::{ReduceOp, Result, Settings, ensure, error, reword};

use crate::Scalar;
use crate::backend::{AlphaBeta, Backend};
use crate::dense::Dense;
use crate::gemm::{LocalWork, Plan, Problem, WorkspaceSize};
use crate::layout::{DistMatrix, Layout};
use crate::requests::RequestQueue;
use crate::transfer::Redistribution;
use crate::view::{Op, View, ViewMut};

/// Buffers up to `KEPT_BYTES` are kept for the next call, and the last `KEPT_PLANS` plans are cached.
const KEPT_BYTES: usize = 64 << 20;
const KEPT_PLANS: usize = 8;

/// Back end memory and staging, for elements of any type.
pub(crate) struct Workspace {
    memory: [Dense<f64>; 2],
    host: bool,
}

impl Workspace {
    /// `kept` if that is large enough, and otherwise new memory. `new_staging` allocates the second part.
    fn at_least<T: Scalar, B: Backend>(
        kept: Option<Self>,
        backend: &B,
        size: WorkspaceSize<usize>,
        new_staging: fn(&B, usize) -> Result<Dense<f64>>,
    ) -> Result<Self> {
        let bytes = [size.backend, size.staging].map(|words| words.saturating_mul(size_of::<T>()));
        let suffices = |kept: &Self| {
            kept.host == B::HOST && kept.bytes().iter().zip(bytes).all(|(&has, needs)| has >= needs)
        };
        if let Some(kept) = kept.filter(suffices) {
            return Ok(kept);
        }
        let [on_backend, staging] = bytes.map(|bytes| bytes.div_ceil(size_of::<f64>()));
        Ok(Self { memory: [backend.allocate(on_backend, 1)?, new_staging(backend, staging)?], host: B::HOST })
    }

    fn is_worth_keeping(&self) -> bool {
        self.bytes().iter().sum::<usize>() <= KEPT_BYTES
    }

    fn bytes(&self) -> [usize; 2] {
        self.memory.each_ref().map(|memory| memory.view().rows() * size_of::<f64>())
    }

    pub(crate) fn columns<T: Scalar>(&mut self) -> [ViewMut<'_, T>; 2] {
        self.memory.each_mut().map(|memory| {
            let column = memory.view_mut();
            let len = column.rows() * size_of::<f64>() / size_of::<T>();
            // SAFETY: any bits are a `T`, which is aligned no more strictly than an `f64`.
            unsafe { ViewMut::from_raw(column.at(0, 0).cast(), len, 1, len) }
        })
    }
}

/// What a product did on this rank.
pub struct Report {
    /// Its plan. A product with nothing to multiply has none.
    pub plan: Option<Arc<Plan>>,
    /// The elements that it received.
    pub words_received: u64,
    /// Its local products.
    pub work: LocalWork,
}

/// One rank's state for a group that computes together. Its methods are collective.
pub struct Session {
    comm: Communicator,
    limit: Option<u64>,
    /// Whether a plan may keep a matrix stationary on the caller's process grid.
    pub adapts: bool,
    /// Whether GPUs may emulate FP64 products: `ALLFOLD_FP64`.
    pub(crate) emulates: bool,
    /// The most threads that any rank packs with.
    packing_threads: usize,
    /// Buffers up to this size are allocated without checking the free memory.
    unchecked_bytes: u64,
    /// The plan cache, most recently used first.
    plans: Vec<([Layout; 3], Arc<Plan>)>,
    workspace: Option<Workspace>,
    /// For the panels of the blocked algorithms, whose copies use `workspace`.
    panel_memory: Option<Workspace>,
}

impl Session {
    /// Takes over a communicator that nothing else sends on.
    pub fn new(comm: Communicator, backend: &impl Backend) -> Result<Self> {
        let free = backend.free_bytes(raw::topology(&comm).local_size());
        let emulates = Settings::from_env()?.emulates_fp64;
        // One reduction finds the most threads and the least memory.
        let mut most = [backend.cpu().packing_threads() as u64, u64::MAX - free];
        comm.all_reduce_in_place(&mut most, ReduceOp::Max)?;
        let (threads, least_free) = (most[0], u64::MAX - most[1]);
        Ok(Self {
            comm,
            limit: None,
            adapts: true,
            emulates,
            packing_threads: threads as usize,
            unchecked_bytes: (least_free / 4).min(KEPT_BYTES as u64),
            plans: Vec::new(),
            workspace: None,
            panel_memory: None,
        })
    }

    /// The ranks.
    pub fn comm(&self) -> &Communicator {
        &self.comm
    }

    /// Limits the bytes that a product takes on a rank besides its matrices. All ranks set the same.
    pub fn set_limit(&mut self, limit: Option<u64>) {
        (self.limit, self.workspace, self.panel_memory) = (limit, None, None);
    }

    /// The planner's input for a product on these ranks.
    pub fn problem<T: Scalar, B: Backend>(&self, backend: &B, shape: [usize; 3], ops: [Op; 2]) -> Problem {
        let problem = Problem {
            ops,
            element: size_of::<T>(),
            limit: self.limit,
            kc: backend.kc(),
            packing_threads: if B::HOST { self.packing_threads } else { 0 },
            offload_bytes: if backend.cpu().streams() { crate::gpu::Streamer::HOST_BYTES } else { 0 },
            networked: raw::topology(&self.comm).node_count() > 1,
            adapts: self.adapts,
            ..Problem::new(shape, self.comm.size())
        };
        if self.emulates { problem.with_emulation(T::TYPE) } else { problem }
    }

    fn plan(&mut self, problem: Problem, layouts: [&Layout; 3]) -> Result<Arc<Plan>> {
        let known = self
            .plans
            .iter()
            .position(|(known, plan)| *plan.problem() == problem && known.each_ref() == layouts);
        let entry = match known {
            Some(at) => self.plans.remove(at),
            None => (layouts.map(Layout::clone), Arc::new(Plan::new(problem, Some(layouts))?)),
        };
        self.plans.insert(0, entry);
        self.plans.truncate(KEPT_PLANS);
        Ok(self.plans[0].1.clone())
    }

    fn reserve<T: Scalar, B: Backend>(
        &mut self,
        backend: &B,
        size: WorkspaceSize<usize>,
    ) -> Result<Workspace> {
        Workspace::at_least::<T, B>(self.workspace.take(), backend, size, B::message_buffer)
    }

    /// Memory for panels, which should be [given back](Self::keep_panel_memory).
    pub(crate) fn panel_memory<T: Scalar, B: Backend>(
        &mut self,
        backend: &B,
        size: WorkspaceSize<usize>,
    ) -> Result<Workspace> {
        Workspace::at_least::<T, B>(self.panel_memory.take(), backend, size, B::host_staging)
    }

    pub(crate) fn keep_panel_memory(&mut self, memory: Workspace) {
        self.panel_memory = Some(memory).filter(Workspace::is_worth_keeping);
    }

    /// Allocates the buffers of a large product. If they would take more than half of some rank's free
    /// memory, the product is planned again within that half. If the caller has set a limit, the share is
    /// seven eighths.
    fn fit<T: Scalar, B: Backend>(
        &mut self,
        backend: &B,
        mut plan: Arc<Plan>,
        layouts: [&Layout; 3],
    ) -> Result<(Workspace, Arc<Plan>)> {
        // The buffers that were kept are used again, or else freed.
        let kept = self.workspace.as_ref().map_or(0, |workspace| workspace.bytes().iter().sum::<usize>());
        let mut free =
            [backend.free_bytes(raw::topology(&self.comm).local_size()).saturating_add(kept as u64)];
        self.comm.all_reduce_in_place(&mut free, ReduceOp::Min)?;
        let [free] = free;
        let allowed = if self.limit.is_some() { free / 8 * 7 } else { free / 2 };
        if plan.buffer_bytes() > allowed {
            let smaller = Plan::new(Problem { limit: Some(allowed), ..*plan.problem() }, Some(layouts));
            let explain =
                |cause| reword(&cause, format!("{cause}, since a rank has {free} bytes of memory free"));
            plan = Arc::new(smaller.map_err(explain)?);
        }
        let workspace = self.reserve::<T, _>(backend, plan.workspace());
        Ok((agree(&self.comm, workspace)?, plan))
    }

    /// Fails on every rank unless all ranks are `ready` and pass the same `call`.
    pub fn confirm<V>(&self, call: impl Hash, ready: Result<V>) -> Result<V> {
        agree_on(&self.comm, &[digest(call) as i64], ready, |_, [first, other]| {
            let (first, other) = (first.rank, other.rank);
            error!(
                Mismatch,
                "rank {first} and rank {other} differ in the call, or in its sizes, layouts, type or limit"
            )
        })
    }

    /// Runs `work`, and returns its result and the elements that it received.
    fn exchange<T: Scalar, R>(
        &mut self,
        backend: &impl Backend,
        mut workspace: Workspace,
        work: impl FnOnce(&mut RequestQueue<'_>, [ViewMut<'_, T>; 2]) -> Result<R>,
    ) -> Result<(R, u64)> {
        let mut requests = RequestQueue::new(&self.comm, backend);
        // The other ranks learn the cause, and not just that this one has stopped.
        let result = work(&mut requests, workspace.columns())
            .inspect_err(|cause| raw::health(&self.comm).fail(cause))?;
        if workspace.is_worth_keeping() {
            self.workspace = Some(workspace);
        }
        Ok((result, requests.words_received))
    }

    /// C = alpha op(A) op(B) + beta C. With beta = 0, C is not read; with alpha = 0, A and B are not.
    pub fn gemm<T: Scalar>(
        &mut self,
        backend: &impl Backend,
        [alpha, beta]: [T; 2],
        [(a, op_a), (b, op_b)]: [(&DistMatrix<View<'_, T>>, Op); 2],
        c: DistMatrix<ViewMut<'_, T>>,
    ) -> Result<Report> {
        let ([m, k], [inner, n]) = (op_a.orient(a.layout.shape()), op_b.orient(b.layout.shape()));
        let (problem, layouts) =
            (self.problem::<T, _>(backend, [m, n, k], [op_a, op_b]), [&a.layout, &b.layout, &c.layout]);
        let trivial = alpha == T::ZERO || problem.shape.contains(&0);
        let mut prepare = || {
            let [rows, cols] = c.layout.shape();
            ensure!(
                [inner, rows, cols] == [k, m, n],
                InvalidArgument,
                "{m} x {k} times {inner} x {n} is not {rows} x {cols}"
            );
            layouts.iter().try_for_each(|layout| layout.check_ranks(self.comm.size()))?;
            let plan = (!trivial).then(|| self.plan(problem, layouts)).transpose()?;
            // A small product allocates now, so that the single agreement below covers its allocation too.
            let small = plan.as_ref().filter(|plan| plan.buffer_bytes() <= self.unchecked_bytes);
            let workspace = small.map(|plan| self.reserve::<T, _>(backend, plan.workspace())).transpose()?;
            Ok(plan.map(|plan| (workspace, plan)))
        };
        let ready = prepare();
        let Some((workspace, plan)) = self.confirm((problem, layouts, T::TYPE, trivial), ready)? else {
            for (_, block) in c.blocks {
                backend.scale(block, beta);
            }
            return backend.finish().map(|()| Report {
                plan: None,
                words_received: 0,
                work: LocalWork::default(),
            });
        };
        let (workspace, plan) = match workspace {
            Some(workspace) => (workspace, plan),
            None => self.fit::<T, _>(backend, plan, layouts)?,
        };
        let output = (c, AlphaBeta { alpha, beta });
        let (work, words_received) = self.exchange(backend, workspace, |requests, buffers| {
            plan.run(backend, requests, [a, b], output, buffers)
        })?;
        Ok(Report { plan: Some(plan), words_received, work })
    }

    /// `to` = alpha op(`from`) + beta `to`. With beta = 0, `to` is not read; with alpha = 0, `from` is not.
    pub fn copy<T: Scalar>(
        &mut self,
        backend: &impl Backend,
        [alpha, beta]: [T; 2],
        (from, op): (&DistMatrix<View<'_, T>>, Op),
        mut to: DistMatrix<ViewMut<'_, T>>,
    ) -> Result<()> {
        let source = if op == Op::None { from.layout.clone() } else { from.layout.transposed() };
        let ([m, n], [rows, cols], ranks) = (source.shape(), to.layout.shape(), self.comm.size());
        let prepare = || {
            ensure!([m, n] == [rows, cols], InvalidArgument, "{m} x {n} cannot be copied to {rows} x {cols}");
            source.check_ranks(ranks).and(to.layout.check_ranks(ranks))?;
            let plan = Redistribution::new(source, to.layout.clone(), ranks);
            Ok((
                self.reserve::<T, _>(backend, WorkspaceSize { backend: 0, staging: plan.staging as usize })?,
                plan,
            ))
        };
        let ready = prepare();
        let (workspace, plan) =
            self.confirm((&from.layout, op, &to.layout, T::TYPE, alpha == T::ZERO), ready)?;
        if alpha == T::ZERO {
            for (_, block) in to.blocks {
                backend.scale(block, beta);
            }
            return backend.finish();
        }
        let output = (to.reborrow(), AlphaBeta { alpha, beta });
        self.exchange(backend, workspace, |requests, [_, staging]| {
            plan.run(backend, requests, (from, op), output, staging)
        })
        .map(drop)
    }
}
