//! The memory bandwidth of each NUMA domain: STREAM's triad, on all of the job's cores at once.

use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use allfold_coll::{Communicator, agree, raw};
use allfold_core::{Context, ReduceOp, Result, error};
use allfold_linalg::{CoreBinding, core_bindings};

use super::metric::{Contribution, Kind, Metric};
use super::{injected, pattern};

/// The most bytes in one array of one thread. It keeps a job with few cores on a large processor quick.
const MAX_ARRAY_BYTES: u64 = 64 << 20;
/// The cache that is assumed where the kernel describes none.
const USUAL_CACHE_BYTES: u64 = 32 << 20;
/// As STREAM counts: two loads and a store.
const BYTES_PER_ELEMENT: usize = 3 * size_of::<f64>();

/// Three arrays that hold consecutive terms of x(n + 2) = x(n + 1) - x(n), element by element.
///
/// Each pass is a triad that writes the next term over the oldest. The terms are whole numbers, so they are
/// exact, and they repeat after six passes. A wrong element spoils all later terms, so verifying the last two
/// verifies every pass.
struct Arrays {
    previous: Vec<f64>,
    latest: Vec<f64>,
    next: Vec<f64>,
    /// `previous` is the term with this number.
    passes: usize,
}

/// Element `index` of term number `n`.
#[inline]
fn term(n: usize, index: usize) -> f64 {
    let [first, second] = [2 * index, 2 * index + 1].map(|at| (pattern(at) >> 13) as i64);
    let value = [first, second, second - first][n % 3];
    (if n % 6 < 3 { value } else { -value }) as f64
}

impl Arrays {
    /// The calling thread touches them first, which puts them in its NUMA domain.
    fn new(len: usize) -> Result<Self> {
        let array = |n| {
            let mut array = Vec::new();
            array
                .try_reserve_exact(len)
                .map_err(|cause| error!(OutOfMemory, "cannot test memory: {cause}"))?;
            array.extend((0..len).map(|index| term(n, index)));
            Ok::<_, allfold_core::Error>(array)
        };
        Ok(Self { previous: array(0)?, latest: array(1)?, next: array(0)?, passes: 0 })
    }

    fn pass(&mut self) {
        let scalar = black_box(-1.0);
        for ((a, b), c) in self.next.iter_mut().zip(&self.latest).zip(&self.previous) {
            *a = b + scalar * c;
        }
        std::mem::swap(&mut self.previous, &mut self.latest);
        std::mem::swap(&mut self.latest, &mut self.next);
        self.passes += 1;
    }

    /// Counts the wrong elements, and corrects them so that they are counted once.
    fn verify(&mut self) -> u64 {
        let (n, mut wrong) = (self.passes % 6, 0);
        for (index, (previous, latest)) in self.previous.iter_mut().zip(&mut self.latest).enumerate() {
            let expected = (term(n, index), term(n + 1, index));
            if (*previous, *latest) != expected {
                (*previous, *latest) = expected;
                wrong += 1;
            }
        }
        wrong
    }

    /// Makes passes for about `budget`, and returns their GB/s.
    fn run(&mut self, budget: Duration) -> f64 {
        let (start, before) = (Instant::now(), self.passes);
        while self.passes == before || start.elapsed() < budget {
            self.pass();
        }
        let bytes = (self.passes - before) * self.next.len() * BYTES_PER_ELEMENT;
        bytes as f64 / start.elapsed().as_secs_f64() / 1e9
    }
}

/// One rank's arrays, for each of its cores.
pub(crate) struct Triad {
    bindings: Vec<CoreBinding>,
    arrays: Vec<Arrays>,
    pub array_bytes: u64,
}

impl Triad {
    /// Takes at most `room` bytes on each rank. Collective.
    pub(crate) fn new(world: &Communicator, room: u64) -> Result<Self> {
        let (bindings, topology) = (core_bindings(world)?, raw::topology(world));
        let (node, mut threads) = (topology.node_of(world.rank()), vec![0; topology.node_count()]);
        threads[node] = bindings.len() as u64;
        world.all_reduce_in_place(&mut threads, ReduceOp::Sum)?;
        let array_bytes = array_bytes(&allfold_sys::last_level_caches(), threads[node])
            .min(room / 3 / bindings.len() as u64);
        let len = injected::size(array_bytes as usize / size_of::<f64>()).max(1);
        let arrays = on_each_core(&bindings, std::iter::repeat(len), Arrays::new);
        let arrays = agree(world, arrays.and_then(|arrays| arrays.into_iter().collect()))?;
        Ok(Self { bindings, arrays, array_bytes })
    }

    /// Runs for about `budget`, and verifies the arrays. Collective.
    pub(crate) fn measure(&mut self, world: &Communicator, budget: Duration) -> Result<Metric> {
        world.barrier()?;
        let rates =
            agree(world, on_each_core(&self.bindings, &mut self.arrays, |arrays| arrays.run(budget)))?;
        let errors = agree(world, on_each_core(&self.bindings, &mut self.arrays, Arrays::verify))?;
        let contribution = |(thread, binding): (usize, &CoreBinding)| Contribution {
            // A thread that is not bound may run in any domain.
            part: (!binding.cpus.is_empty()).then(|| format!("NUMA {}", binding.numa_node)),
            cores: Some(1),
            rate: rates[thread],
            errors: errors[thread],
        };
        Metric::gather(world, Kind::Memory, self.bindings.iter().enumerate().map(contribution).collect())
    }
}

/// STREAM's rule: each array of a node's `threads` together is four times the `caches` that they can use.
fn array_bytes(caches: &[u64], threads: u64) -> u64 {
    let caches = if caches.is_empty() { &[USUAL_CACHE_BYTES] } else { caches };
    let usable: u64 = caches.iter().take(threads as usize).sum();
    (4 * usable / threads).min(MAX_ARRAY_BYTES)
}

/// Runs `work` on a thread for each binding, with the next of `inputs`.
fn on_each_core<I: Send, O: Send>(
    bindings: &[CoreBinding],
    inputs: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> O + Sync,
) -> Result<Vec<O>> {
    let bound = |binding: &CoreBinding, input| {
        if !binding.cpus.is_empty() {
            allfold_sys::bind_thread(&binding.cpus)?;
        }
        Ok(work(input))
    };
    thread::scope(|scope| {
        let mut threads = Vec::new();
        for (binding, input) in bindings.iter().zip(inputs) {
            let builder = thread::Builder::new().name("allfold-triad".into());
            threads.push(builder.spawn_scoped(scope, || bound(binding, input)).context("start a thread")?);
        }
        threads.into_iter().map(|thread| thread.join().expect("the triad does not panic")).collect()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_flipped_bit_is_found_after_any_number_of_passes_and_counted_once() {
        for later_passes in 0..13 {
            let mut arrays = Arrays::new(1000).unwrap();
            arrays.pass();
            assert_eq!(arrays.verify(), 0);
            arrays.latest[777] = f64::from_bits(arrays.latest[777].to_bits() ^ 1 << 9);
            for _ in 0..later_passes {
                arrays.pass();
            }
            assert_eq!([arrays.verify(), arrays.verify()], [1, 0]);
        }
    }

    #[test]
    fn the_arrays_are_four_times_the_caches() {
        assert_eq!(array_bytes(&[32 << 20; 16], 128), 16 << 20);
        assert_eq!(array_bytes(&[8 << 20; 16], 2), 32 << 20);
        assert_eq!(array_bytes(&[300 << 20], 1), MAX_ARRAY_BYTES);
        assert_eq!(array_bytes(&[], 64), 2 << 20);
    }
}
