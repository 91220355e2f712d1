//! Carrying out a plan. While one step is multiplied, the next one's operands arrive and the last one's
//! result leaves.

use allfold_base::Result;

use super::Plan;
use super::strategy::{Buffers, C, Leg, edges};
use crate::Scalar;
use crate::backend::{Backend, Blend, Product};
use crate::layout::{Block, Spread};
use crate::post::Post;
use crate::transfer::{Dimension, Ends, Exchange, Frame, Group, Route, operands, tables};
use crate::view::{Op, Operand, View, ViewMut};

/// A step of a matrix's rows, and one of its columns.
type Window = [usize; 2];

/// What one rank needs to know of one matrix's journey.
struct Itinerary<'a> {
    leg: &'a Leg,
    outward: bool,
    dimensions: [&'a Dimension; 2],
    steps: [usize; 2],
    tables: [Vec<Vec<Group>>; 2],
    buffers: Buffers,
    /// This rank's face, if it is a worker.
    face: Option<Block>,
}

impl<'a> Itinerary<'a> {
    fn new(plan: &'a Plan, matrix: usize, rank: usize) -> Self {
        let (strategy, outward) = (&plan.strategy, matrix == C);
        let (leg, edges) = (&strategy.legs[matrix], edges(&strategy.problem, &strategy.dimensions, matrix));
        let (dimensions, steps) =
            (edges.map(|edge| edge.0), strategy.problem.stored(matrix).map(|d| plan.steps[d]));
        let order = if outward { Op::Transpose } else { Op::None };
        let frames = edges.map(|(_, side)| order.orient([Frame::Side(side), Frame::Window]));
        let stepping =
            strategy.problem.stored(matrix).map(|d| (plan.steps[d], strategy.keeps_order(d, plan.steps)));
        let tables = tables(dimensions, stepping, frames, order.orient([&leg.holders, &leg.faces]), rank);
        let (buffers, face) = (strategy.buffers(matrix, plan.steps), leg.faces.blocks_of(rank).next());
        Self { leg, outward, dimensions, steps, tables, buffers, face }
    }

    fn route(&self, window: Window) -> Route<'_> {
        let (Leg { holders, faces, .. }, groups) =
            (self.leg, [0, 1].map(|side| &self.tables[side][window[side]][..]));
        match self.outward {
            true => Route { from: faces, to: holders, sums: true, groups },
            false => Route { from: holders, to: faces, sums: false, groups },
        }
    }

    /// The rows and columns of this rank's window.
    fn shape(&self, window: Window) -> [usize; 2] {
        let len = |face: Block, side: usize| {
            self.dimensions[side].window(face[side], self.steps[side], window[side])
        };
        self.face.map_or([0; 2], |face| [len(face, 0), len(face, 1)])
    }
}

/// The buffers of one matrix, and its round that is under way.
struct Stream<'a, T> {
    itinerary: &'a Itinerary<'a>,
    /// Two columns that take turns, or the same one twice where there is only one window.
    slots: [ViewMut<'a, T>; 2],
    mailbox: ViewMut<'a, T>,
    moving: Option<(Window, Exchange<'a, T>)>,
}

impl<'a, T: Scalar> Stream<'a, T> {
    fn new(itinerary: &'a Itinerary<'a>, room: &mut ViewMut<'a, T>, mailboxes: &mut ViewMut<'a, T>) -> Self {
        let Buffers { window, slots, mailbox, .. } = itinerary.buffers;
        let first = room.take(window as usize, 1);
        let second = match slots {
            2 => room.take(window as usize, 1),
            // SAFETY: a stream of one window uses its slot for one thing at a time.
            _ => unsafe { first.alias(0..first.rows(), 0..1) },
        };
        Self { itinerary, slots: [first, second], mailbox: mailboxes.take(mailbox as usize, 1), moving: None }
    }

    /// A window in the slot that is worked on, 0, or in the one that travels.
    fn window(&self, slot: usize, window: Window) -> ViewMut<'a, T> {
        let ([rows, cols], slot) = (self.itinerary.shape(window), &self.slots[slot]);
        // SAFETY: the slots change roles only in `swap`, after which their old views are not used.
        unsafe { slot.alias(0..slot.rows(), 0..1) }.take(rows, cols)
    }
}

/// A or B.
struct Input<'a, T> {
    stream: Stream<'a, T>,
    sources: Vec<(Block, Operand<'a, T>)>,
    /// The window that is worked on.
    current: Option<(Window, View<'a, T>)>,
}

impl<'a, T: Scalar> Input<'a, T> {
    fn in_place(&self, window: Window) -> Option<View<'a, T>> {
        let itinerary = self.stream.itinerary;
        match itinerary.shape(window) {
            [rows, cols] if rows * cols == 0 => Some(View::new(&[], rows, cols, rows)),
            _ => Some(itinerary.route(window).in_place(&self.sources, itinerary.face?)?.view),
        }
    }

    fn targets(&self, window: Window) -> Vec<(Block, ViewMut<'a, T>)> {
        let face = self.stream.itinerary.face.filter(|_| self.in_place(window).is_none());
        face.map(|face| (face, self.stream.window(1, window))).into_iter().collect()
    }

    /// Starts to fetch a window, unless it is the current one.
    fn request(&mut self, backend: &impl Backend, post: &mut Post<'_>, window: Window) -> Result<()> {
        if self.current.is_none_or(|current| current.0 != window) {
            let (route, targets) = (self.stream.itinerary.route(window), &mut self.targets(window));
            let ends = Ends { sources: &self.sources, targets, mailbox: self.stream.mailbox.reborrow() };
            // SAFETY: nothing but `receive` touches the travelling slot and the mailbox.
            self.stream.moving =
                Some((window, unsafe { Exchange::start(backend, post, route, Blend::REPLACE, ends) }?));
        }
        Ok(())
    }

    /// The window that was last requested.
    fn receive(&mut self, backend: &impl Backend, post: &mut Post<'_>) -> Result<View<'a, T>> {
        if let Some((window, exchange)) = self.stream.moving.take() {
            let targets = &mut self.targets(window);
            exchange.finish(
                backend,
                post,
                Ends { sources: &self.sources, targets, mailbox: self.stream.mailbox.reborrow() },
            )?;
            self.stream.slots.swap(0, 1);
            let view = self.in_place(window).unwrap_or_else(|| self.stream.window(0, window).into_view());
            self.current = Some((window, view));
        }
        Ok(self.current.expect("a window was requested").1)
    }
}

/// C.
struct Output<'a, T> {
    stream: Stream<'a, T>,
    targets: Vec<(Block, ViewMut<'a, T>)>,
    blend: Blend<T>,
}

impl<'a, T: Scalar> Output<'a, T> {
    /// Where the product of a window goes, and how its first step of k is put there.
    fn target(&mut self, window: Window) -> (ViewMut<'_, T>, Blend<T>) {
        let itinerary = self.stream.itinerary;
        if !itinerary.buffers.in_place || itinerary.shape(window).contains(&0) {
            return (self.stream.window(0, window), Blend::REPLACE);
        }
        let [rows, cols] = [0, 1].map(|side| {
            let mut groups = itinerary.tables[side][window[side]].iter();
            groups
                .find(|group| itinerary.face.is_some_and(|face| face[side] == group.ends[0]))
                .expect("it is not empty")
        });
        let target = self.targets.iter_mut().find(|target| target.0 == [rows.ends[1], cols.ends[1]]);
        let [rows, cols] = [rows, cols].map(|group| group.spans[0].to..group.spans[0].to + group.len);
        (target.expect("it is in place").1.part(rows, cols), self.blend)
    }

    fn sources(&self, window: Window) -> Vec<(Block, Operand<'a, T>)> {
        let source = |face| (face, self.stream.window(1, window).into_view().into());
        self.stream.itinerary.face.map(source).into_iter().collect()
    }

    /// Starts a finished window on its way to the holders.
    fn send(&mut self, backend: &impl Backend, post: &mut Post<'_>, window: Window) -> Result<()> {
        if !self.stream.itinerary.buffers.in_place {
            self.settle(backend, post)?;
            self.stream.slots.swap(0, 1);
            let (route, sources) = (self.stream.itinerary.route(window), &self.sources(window));
            let ends = Ends { sources, targets: &mut self.targets, mailbox: self.stream.mailbox.reborrow() };
            // SAFETY: nothing but `settle` touches the travelling slot, C and the mailbox.
            self.stream.moving =
                Some((window, unsafe { Exchange::start(backend, post, route, self.blend, ends) }?));
        }
        Ok(())
    }

    /// Adds up the window that is under way.
    fn settle(&mut self, backend: &impl Backend, post: &mut Post<'_>) -> Result<()> {
        let Some((window, exchange)) = self.stream.moving.take() else { return Ok(()) };
        let (sources, targets) = (&self.sources(window), &mut self.targets);
        exchange.finish(backend, post, Ends { sources, targets, mailbox: self.stream.mailbox.reborrow() })
    }
}

impl Plan {
    /// Elements of the back end's memory, and of mailboxes, that [`Self::run`] needs.
    pub(crate) fn workspace(&self) -> [usize; 2] {
        self.strategy.workspace(self.steps).map(|words| words as usize)
    }

    /// Blends op(A) op(B) into C. After an error, `post` must be dropped before any memory. Collective.
    pub(crate) fn run<T: Scalar>(
        &self,
        backend: &impl Backend,
        post: &mut Post<'_>,
        inputs: [&Spread<View<'_, T>>; 2],
        (mut c, blend): (Spread<ViewMut<'_, T>>, Blend<T>),
        [mut room, mut mailbox]: [ViewMut<'_, T>; 2],
    ) -> Result<()> {
        let (legs, rank) = (&self.strategy.legs, post.rank());
        let [mut a, mut b, mut balanced_c] = legs.each_ref().map(|leg| {
            leg.detour
                .as_ref()
                .map(|detour| (&detour.plan, Spread::packed(leg.holders.clone(), rank, &mut room)))
        });
        for (detour, input) in [&mut a, &mut b].into_iter().zip(inputs) {
            if let Some((plan, balanced)) = detour {
                plan.run(
                    backend,
                    post,
                    (input, Op::None),
                    (balanced.reborrow(), Blend::REPLACE),
                    mailbox.reborrow(),
                )?;
            }
        }
        let sources = [(&a, inputs[0]), (&b, inputs[1])].map(|(detour, input)| match detour {
            Some((_, balanced)) => operands(&balanced.view(), Op::None),
            None => operands(input, Op::None),
        });
        let workspace = [room.reborrow(), mailbox.reborrow()];
        let Some((plan, balanced)) = &mut balanced_c else {
            return self.multiply(backend, post, sources, (c.reborrow().blocks, blend), workspace);
        };
        self.multiply(backend, post, sources, (balanced.reborrow().blocks, Blend::REPLACE), workspace)?;
        plan.run(backend, post, (&balanced.view(), Op::None), (c.reborrow(), blend), mailbox.reborrow())
    }

    fn multiply<T: Scalar>(
        &self,
        backend: &impl Backend,
        post: &mut Post<'_>,
        [a, b]: [Vec<(Block, Operand<'_, T>)>; 2],
        (targets, blend): (Vec<(Block, ViewMut<'_, T>)>, Blend<T>),
        [mut room, mut mailboxes]: [ViewMut<'_, T>; 2],
    ) -> Result<()> {
        let (problem, [sm, sn, sk]) = (self.problem(), self.steps);
        let itineraries = [0, 1, 2].map(|matrix| Itinerary::new(self, matrix, post.rank()));
        let (mut room, mut mailboxes) = (room.reborrow(), mailboxes.reborrow());
        let [of_a, of_b, of_c] =
            itineraries.each_ref().map(|way| Stream::new(way, &mut room, &mut mailboxes));
        let mut inputs =
            [(of_a, a), (of_b, b)].map(|(stream, sources)| Input { stream, sources, current: None });
        let mut output = Output { stream: of_c, targets, blend };
        let step_at = |number: usize| [number / (sn * sk), number / sk % sn, number % sk];
        let window = |matrix: usize, number: usize| problem.stored(matrix).map(|d| step_at(number)[d]);

        (0..2).try_for_each(|matrix| inputs[matrix].request(backend, post, window(matrix, 0)))?;
        for number in 0..sm * sn * sk {
            let (a, b) = (inputs[0].receive(backend, post)?, inputs[1].receive(backend, post)?);
            if number + 1 < sm * sn * sk {
                (0..2).try_for_each(|matrix| {
                    inputs[matrix].request(backend, post, window(matrix, number + 1))
                })?;
            }
            let (c, first) = output.target(window(C, number));
            let blend = if number % sk == 0 { first } else { Blend { beta: T::ONE, ..first } };
            let product = Product::new(a.with(problem.ops[0]), b.with(problem.ops[1]), c, blend);
            backend.gemm(product, &mut || post.poll());
            if number % sk == sk - 1 {
                output.send(backend, post, window(C, number))?;
            }
        }
        output.settle(backend, post)?;
        backend.finish()
    }
}
