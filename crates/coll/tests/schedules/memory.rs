//! Symbolic buffers. An element says whose inputs it holds, and which of their elements.

use std::collections::BTreeMap;

use allfold_engine::Place;

/// Consecutive elements, from `index` on, of the reduction over `ranks`. Data that is only moved has
/// no ranks, and an index that counts through all ranks' inputs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Run {
    pub ranks: [usize; 2],
    pub index: usize,
    pub len: usize,
}

pub(crate) fn push(runs: &mut Vec<Run>, run: Run) {
    match runs.last_mut() {
        _ if run.len == 0 => {}
        Some(last) if last.ranks == run.ranks && last.index + last.len == run.index => last.len += run.len,
        _ => runs.push(run),
    }
}

#[derive(Default)]
pub(crate) struct Memory([BTreeMap<usize, Run>; 4]);

impl Memory {
    pub(crate) fn read(&self, Place { buffer, offset }: Place, count: usize) -> Vec<Run> {
        let (mut runs, mut at) = (Vec::new(), offset);
        while at < offset + count {
            let (&start, run) =
                self.0[buffer as usize].range(..=at).next_back().expect("it has been written");
            assert!(at < start + run.len, "{buffer:?} has not been written at {at}");
            let len = (start + run.len).min(offset + count) - at;
            push(&mut runs, Run { index: run.index + at - start, len, ..*run });
            at += len;
        }
        runs
    }

    pub(crate) fn write(&mut self, Place { buffer, mut offset }: Place, runs: &[Run]) {
        let (map, end) =
            (&mut self.0[buffer as usize], offset + runs.iter().map(|run| run.len).sum::<usize>());
        for cut in [offset, end] {
            if let Some((&start, run)) =
                map.range_mut(..cut).next_back().filter(|(start, run)| cut < **start + run.len)
            {
                let tail = Run { index: run.index + cut - start, len: start + run.len - cut, ..*run };
                run.len -= tail.len;
                map.insert(cut, tail);
            }
        }
        while let Some((&start, _)) = map.range(offset..end).next() {
            map.remove(&start);
        }
        for &run in runs {
            map.insert(offset, run);
            offset += run.len;
        }
    }
}

/// Joins operands as the fixed order does. Panics unless each pair is two sibling subtrees.
pub(crate) fn reduce(operands: &[Vec<Run>], size: usize) -> Vec<Run> {
    let [_, _, ..] = operands else { return operands[0].clone() };
    let (left, right) = operands.split_at(operands.len().next_power_of_two() / 2);
    let (left, right) = (reduce(left, size), reduce(right, size));
    assert_eq!(left.len(), right.len());
    let join = |(a, b): (Run, Run)| {
        let ([first, middle], [next, end]) = (a.ranks, b.ranks);
        let half = middle - first;
        let is_subtree = half.is_power_of_two() && first % (2 * half) == 0 && end == size.min(middle + half);
        assert!(is_subtree && middle == next && (a.index, a.len) == (b.index, b.len), "{a:?} with {b:?}");
        Run { ranks: [first, end], ..a }
    };
    left.into_iter().zip(right).map(join).collect()
}
