//! Sets of ranks as sorted intervals. Those of a tree stay short even for 100,000 ranks.

use std::ops::Range;
use std::rc::Rc;

#[derive(Clone, Debug)]
pub(crate) struct RankSet(Rc<[Range<usize>]>);

impl RankSet {
    pub(crate) fn of(ranks: Range<usize>) -> Self {
        Self(std::iter::once(ranks).collect())
    }

    pub(crate) fn covers(&self, ranks: &Range<usize>) -> bool {
        self.0.iter().any(|own| own.start <= ranks.start && ranks.end <= own.end)
    }

    pub(crate) fn add(&mut self, other: &Self) {
        if Rc::ptr_eq(&self.0, &other.0) || other.0.iter().all(|ranks| self.covers(ranks)) {
            return;
        }
        let mut all: Vec<Range<usize>> = self.0.iter().chain(other.0.iter()).cloned().collect();
        all.sort_by_key(|ranks| ranks.start);
        let mut merged: Vec<Range<usize>> = Vec::new();
        for ranks in all {
            match merged.last_mut() {
                Some(last) if ranks.start <= last.end => last.end = last.end.max(ranks.end),
                _ => merged.push(ranks),
            }
        }
        self.0 = merged.into();
    }
}
