//! Runs a plan, with double buffering. While one step is multiplied, the next step's operands arrive and the
//! previous step's result leaves.

use std::time::Instant;

use allfold_core::Result;

use super::strategy::{Buffers, C, OperandPlan, edges};
use super::{LocalWork, Plan, WorkspaceSize};
use crate::Scalar;
use crate::backend::{AlphaBeta, Backend, Fp64, GemmArgs, LocalProduct};
use crate::layout::{Block, DistMatrix};
use crate::requests::RequestQueue;
use crate::transfer::{Dimension, Exchange, ExchangeBuffers, Frame, Group, Mapping, operands, tables};
use crate::view::{Op, Operand, View, ViewMut};

/// A step of a matrix's rows, and a step of its columns.
type Window = [usize; 2];

/// What this rank sends and receives of one matrix, in each step.
struct CommTable<'a> {
    operand: &'a OperandPlan,
    /// Whether the matrix goes from the workers to its holders, as C does.
    outward: bool,
    dimensions: [&'a Dimension; 2],
    steps: [usize; 2],
    tables: [Vec<Vec<Group>>; 2],
    buffers: Buffers,
    /// This rank's operand block, if it is a worker.
    operand_block: Option<Block>,
}

impl<'a> CommTable<'a> {
    fn new(plan: &'a Plan, matrix: usize, rank: usize) -> Self {
        let (strategy, outward) = (&plan.strategy, matrix == C);
        let (operand, edges) =
            (&strategy.operand_plans[matrix], edges(&strategy.problem, &strategy.dimensions, matrix));
        let (dimensions, steps) =
            (edges.map(|edge| edge.0), strategy.problem.stored(matrix).map(|d| plan.steps[d]));
        let order = if outward { Op::Transpose } else { Op::None };
        let frames = edges.map(|(_, side)| order.orient([Frame::Side(side), Frame::Window]));
        let stepping =
            strategy.problem.stored(matrix).map(|d| (plan.steps[d], strategy.keeps_order(d, plan.steps)));
        let tables = tables(
            dimensions,
            stepping,
            frames,
            order.orient([&operand.holders, &operand.operand_blocks]),
            rank,
        );
        let (buffers, operand_block) =
            (strategy.buffers(matrix, plan.steps), operand.operand_blocks.blocks_of(rank).next());
        Self { operand, outward, dimensions, steps, tables, buffers, operand_block }
    }

    fn mapping(&self, window: Window) -> Mapping<'_> {
        let (OperandPlan { holders, operand_blocks, .. }, groups) =
            (self.operand, [0, 1].map(|side| &self.tables[side][window[side]][..]));
        if self.outward {
            Mapping { from: operand_blocks, to: holders, sums: true, groups }
        } else {
            Mapping { from: holders, to: operand_blocks, sums: false, groups }
        }
    }

    /// The rows and columns of this rank's window.
    fn shape(&self, window: Window) -> [usize; 2] {
        let len = |operand_block: Block, side: usize| {
            self.dimensions[side].window(operand_block[side], self.steps[side], window[side])
        };
        self.operand_block.map_or([0; 2], |operand_block| [len(operand_block, 0), len(operand_block, 1)])
    }
}

/// The buffers of one matrix, and its exchange that is in flight.
struct DoubleBuffer<'a, T> {
    table: &'a CommTable<'a>,
    /// Two buffers that alternate, or the same buffer twice if there is only one window.
    slots: [ViewMut<'a, T>; 2],
    staging: ViewMut<'a, T>,
    in_flight: Option<(Window, Exchange<'a, T>)>,
}

impl<'a, T: Scalar> DoubleBuffer<'a, T> {
    fn new(table: &'a CommTable<'a>, memory: &mut ViewMut<'a, T>, stagings: &mut ViewMut<'a, T>) -> Self {
        let Buffers { window, slots, staging, .. } = table.buffers;
        let first = memory.take(window as usize, 1);
        let second = match slots {
            2 => memory.take(window as usize, 1),
            // SAFETY: with a single window, the buffer is never communicated and multiplied at the same time.
            _ => unsafe { first.alias(0..first.rows(), 0..1) },
        };
        Self { table, slots: [first, second], staging: stagings.take(staging as usize, 1), in_flight: None }
    }

    /// A window in slot 0, which is being multiplied, or in slot 1, which is being communicated.
    fn window(&self, slot: usize, window: Window) -> ViewMut<'a, T> {
        let ([rows, cols], slot) = (self.table.shape(window), &self.slots[slot]);
        // SAFETY: the slots change roles only in `swap`, after which their old views are not used.
        unsafe { slot.alias(0..slot.rows(), 0..1) }.take(rows, cols)
    }
}

/// A or B.
struct Input<'a, T> {
    buffer: DoubleBuffer<'a, T>,
    sources: Vec<(Block, Operand<'a, T>)>,
    /// The window that is being multiplied.
    current: Option<(Window, View<'a, T>)>,
}

impl<'a, T: Scalar> Input<'a, T> {
    fn in_place(&self, window: Window) -> Option<View<'a, T>> {
        let table = self.buffer.table;
        match table.shape(window) {
            [rows, cols] if rows * cols == 0 => Some(View::new(&[], rows, cols, rows)),
            _ => Some(table.mapping(window).in_place(&self.sources, table.operand_block?)?.view),
        }
    }

    fn targets(&self, window: Window) -> Vec<(Block, ViewMut<'a, T>)> {
        match self.buffer.table.operand_block {
            Some(block) if self.in_place(window).is_none() => vec![(block, self.buffer.window(1, window))],
            _ => Vec::new(),
        }
    }

    /// Starts to fetch a window, unless it is the current one.
    fn request(
        &mut self,
        backend: &impl Backend,
        requests: &mut RequestQueue<'_>,
        window: Window,
    ) -> Result<()> {
        if self.current.is_none_or(|current| current.0 != window) {
            let (mapping, targets) = (self.buffer.table.mapping(window), &mut self.targets(window));
            let ends =
                ExchangeBuffers { sources: &self.sources, targets, staging: self.buffer.staging.reborrow() };
            // SAFETY: until `receive` finishes the exchange, nothing touches slot 1 or the staging buffer.
            self.buffer.in_flight = Some((window, unsafe {
                Exchange::start(backend, requests, mapping, AlphaBeta::REPLACE, ends)
            }?));
        }
        Ok(())
    }

    /// Waits for the window that was last requested, and returns it.
    fn receive(&mut self, backend: &impl Backend, requests: &mut RequestQueue<'_>) -> Result<View<'a, T>> {
        if let Some((window, exchange)) = self.buffer.in_flight.take() {
            let targets = &mut self.targets(window);
            exchange.finish(
                backend,
                requests,
                ExchangeBuffers { sources: &self.sources, targets, staging: self.buffer.staging.reborrow() },
            )?;
            self.buffer.slots.swap(0, 1);
            let view = self.in_place(window).unwrap_or_else(|| self.buffer.window(0, window).into_view());
            self.current = Some((window, view));
        }
        Ok(self.current.expect("a window was requested").1)
    }
}

/// C.
struct Output<'a, T> {
    buffer: DoubleBuffer<'a, T>,
    targets: Vec<(Block, ViewMut<'a, T>)>,
    coeffs: AlphaBeta<T>,
}

impl<'a, T: Scalar> Output<'a, T> {
    /// Where the product of a window is written, and the alpha and beta of its first step of k.
    fn target(&mut self, window: Window) -> (ViewMut<'_, T>, AlphaBeta<T>) {
        let table = self.buffer.table;
        if !table.buffers.in_place || table.shape(window).contains(&0) {
            return (self.buffer.window(0, window), AlphaBeta::REPLACE);
        }
        let [rows, cols] = [0, 1].map(|side| {
            let mut groups = table.tables[side][window[side]].iter();
            groups
                .find(|group| {
                    table.operand_block.is_some_and(|operand_block| operand_block[side] == group.ends[0])
                })
                .expect("it is not empty")
        });
        let target = self.targets.iter_mut().find(|target| target.0 == [rows.ends[1], cols.ends[1]]);
        let [rows, cols] = [rows, cols].map(|group| group.spans[0].to..group.spans[0].to + group.len);
        (target.expect("it is in place").1.part(rows, cols), self.coeffs)
    }

    fn sources(&self, window: Window) -> Vec<(Block, Operand<'a, T>)> {
        let source = |operand_block| (operand_block, self.buffer.window(1, window).into_view().into());
        self.buffer.table.operand_block.map(source).into_iter().collect()
    }

    /// Starts to send a finished window to the ranks that hold it in C.
    fn send(
        &mut self,
        backend: &impl Backend,
        requests: &mut RequestQueue<'_>,
        window: Window,
    ) -> Result<()> {
        if !self.buffer.table.buffers.in_place {
            self.complete_send(backend, requests)?;
            self.buffer.slots.swap(0, 1);
            let (mapping, sources) = (self.buffer.table.mapping(window), &self.sources(window));
            let ends = ExchangeBuffers {
                sources,
                targets: &mut self.targets,
                staging: self.buffer.staging.reborrow(),
            };
            // SAFETY: until `complete_send` finishes the exchange, nothing touches slot 1, C or the staging
            // buffer.
            self.buffer.in_flight =
                Some((window, unsafe { Exchange::start(backend, requests, mapping, self.coeffs, ends) }?));
        }
        Ok(())
    }

    /// Waits for the window that is in flight, and adds its partial sums into C.
    fn complete_send(&mut self, backend: &impl Backend, requests: &mut RequestQueue<'_>) -> Result<()> {
        let Some((window, exchange)) = self.buffer.in_flight.take() else { return Ok(()) };
        let (sources, targets) = (&self.sources(window), &mut self.targets);
        exchange.finish(
            backend,
            requests,
            ExchangeBuffers { sources, targets, staging: self.buffer.staging.reborrow() },
        )
    }
}

impl Plan {
    /// The buffers that [`Self::run`] needs.
    pub(crate) fn workspace(&self) -> WorkspaceSize<usize> {
        let WorkspaceSize { backend, staging } = self.strategy.workspace(self.steps);
        WorkspaceSize { backend: backend as usize, staging: staging as usize }
    }

    /// C = alpha op(A) op(B) + beta C. After an error, `requests` must be dropped before any buffer.
    /// Collective.
    pub(crate) fn run<T: Scalar>(
        &self,
        backend: &impl Backend,
        requests: &mut RequestQueue<'_>,
        inputs: [&DistMatrix<View<'_, T>>; 2],
        (mut c, coeffs): (DistMatrix<ViewMut<'_, T>>, AlphaBeta<T>),
        [mut memory, mut staging]: [ViewMut<'_, T>; 2],
    ) -> Result<LocalWork> {
        let (operand_plans, rank) = (&self.strategy.operand_plans, requests.rank());
        let [mut a, mut b, mut balanced_c] = operand_plans.each_ref().map(|operand| {
            operand.rebalance.as_ref().map(|rebalance| {
                (&rebalance.plan, DistMatrix::packed(operand.holders.clone(), rank, &mut memory))
            })
        });
        for (rebalance, input) in [&mut a, &mut b].into_iter().zip(inputs) {
            if let Some((plan, balanced)) = rebalance {
                plan.run(
                    backend,
                    requests,
                    (input, Op::None),
                    (balanced.reborrow(), AlphaBeta::REPLACE),
                    staging.reborrow(),
                )?;
            }
        }
        let sources = [(&a, inputs[0]), (&b, inputs[1])].map(|(rebalance, input)| match rebalance {
            Some((_, balanced)) => operands(&balanced.view(), Op::None),
            None => operands(input, Op::None),
        });
        let workspace = [memory.reborrow(), staging.reborrow()];
        let Some((plan, balanced)) = &mut balanced_c else {
            return self.multiply(backend, requests, sources, (c.reborrow().blocks, coeffs), workspace);
        };
        let work = self.multiply(
            backend,
            requests,
            sources,
            (balanced.reborrow().blocks, AlphaBeta::REPLACE),
            workspace,
        )?;
        plan.run(
            backend,
            requests,
            (&balanced.view(), Op::None),
            (c.reborrow(), coeffs),
            staging.reborrow(),
        )?;
        Ok(work)
    }

    fn multiply<T: Scalar>(
        &self,
        backend: &impl Backend,
        requests: &mut RequestQueue<'_>,
        [a, b]: [Vec<(Block, Operand<'_, T>)>; 2],
        (targets, coeffs): (Vec<(Block, ViewMut<'_, T>)>, AlphaBeta<T>),
        [mut memory, mut stagings]: [ViewMut<'_, T>; 2],
    ) -> Result<LocalWork> {
        let limit = self.problem().limit.map(|limit| limit.saturating_sub(self.buffer_bytes()));
        let fp64 = if self.problem().emulates { Fp64::Emulated { limit } } else { Fp64::Native };
        let mut work = LocalWork::default();
        let (problem, [sm, sn, sk]) = (self.problem(), self.steps);
        let tables = [0, 1, 2].map(|matrix| CommTable::new(self, matrix, requests.rank()));
        let (mut memory, mut stagings) = (memory.reborrow(), stagings.reborrow());
        let [of_a, of_b, of_c] =
            tables.each_ref().map(|table| DoubleBuffer::new(table, &mut memory, &mut stagings));
        let mut inputs =
            [(of_a, a), (of_b, b)].map(|(buffer, sources)| Input { buffer, sources, current: None });
        let mut output = Output { buffer: of_c, targets, coeffs };
        let step_at = |number: usize| [number / (sn * sk), number / sk % sn, number % sk];
        let window = |matrix: usize, number: usize| problem.stored(matrix).map(|d| step_at(number)[d]);

        for (matrix, input) in inputs.iter_mut().enumerate() {
            input.request(backend, requests, window(matrix, 0))?;
        }
        for number in 0..sm * sn * sk {
            let (a, b) = (inputs[0].receive(backend, requests)?, inputs[1].receive(backend, requests)?);
            if number + 1 < sm * sn * sk {
                for (matrix, input) in inputs.iter_mut().enumerate() {
                    input.request(backend, requests, window(matrix, number + 1))?;
                }
            }
            let (c, first) = output.target(window(C, number));
            let coeffs = if number % sk == 0 { first } else { AlphaBeta { beta: T::ONE, ..first } };
            let product = GemmArgs::new(a.with(problem.ops[0]), b.with(problem.ops[1]), c, coeffs);
            work.multiply_adds += product.shape().iter().map(|&len| len as f64).product::<f64>();
            backend.wait(&mut || requests.poll())?;
            let start = Instant::now();
            let LocalProduct { is_emulated, staging } =
                backend.local_product(product, fp64, &mut || requests.poll());
            backend.wait(&mut || requests.poll())?;
            work.time += start.elapsed();
            work.staging += staging;
            work.is_emulated |= is_emulated;
            if number % sk == sk - 1 {
                output.send(backend, requests, window(C, number))?;
            }
        }
        output.complete_send(backend, requests)?;
        backend.finish().map(|()| work)
    }
}
