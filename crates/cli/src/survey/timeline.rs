//! Each node's rates over the course of a burn-in, in a bounded number of points.

use std::collections::BTreeMap;

use super::comparison::{Cause, Comparison};
use super::injected;
use super::metric::{Kind, Metric, Reading, upper_median};

/// With more points than this, neighbours are merged.
const MAX_POINTS: usize = 100;
/// A rate counts as sustained if it is the median of so many consecutive points. A single bad one does not count.
const WINDOW: usize = 3;
/// With fewer rounds, the start and the end of a burn-in cannot be told apart.
pub(crate) const MIN_ROUNDS: usize = 2 * WINDOW;

/// Consecutive rounds.
struct Point {
    /// When the last of them ended.
    seconds: f64,
    rounds: usize,
    /// For each series.
    sums: Vec<f64>,
}

impl Point {
    fn absorb(&mut self, later: Self) {
        self.seconds = later.seconds;
        self.rounds += later.rounds;
        for (sum, more) in self.sums.iter_mut().zip(later.sums) {
            *sum += more;
        }
    }
}

#[derive(Default)]
pub(crate) struct Timeline {
    /// Each series, by its first reading.
    series: Vec<(Kind, Reading)>,
    /// All but the last have as many rounds as the first.
    points: Vec<Point>,
    /// How often neighbours have been merged.
    merges: u32,
    rounds: usize,
}

impl Timeline {
    /// Adds a round that ended after `seconds`. Every round has the same readings in the same order.
    pub(crate) fn push(&mut self, seconds: f64, metrics: &[Metric], hosts: &[String]) {
        let readings =
            || metrics.iter().flat_map(|metric| metric.readings.iter().map(|it| (metric.kind, it)));
        if self.points.is_empty() {
            self.series = readings().map(|(kind, reading)| (kind, reading.clone())).collect();
        }
        let value =
            |(_, it): (Kind, &Reading)| it.value * injected::burn_in_factor(&hosts[it.node], self.rounds);
        let point = Point { seconds, rounds: 1, sums: readings().map(value).collect() };
        self.rounds += 1;
        if self.points.len() == MAX_POINTS && self.points[MAX_POINTS - 1].rounds == 1 << self.merges {
            self.merges += 1;
            for earlier in std::mem::take(&mut self.points) {
                self.append(earlier);
            }
        }
        self.append(point);
    }

    fn append(&mut self, point: Point) {
        match self.points.last_mut() {
            Some(last) if last.rounds < 1 << self.merges => last.absorb(point),
            _ => self.points.push(point),
        }
    }

    pub(crate) fn rounds(&self) -> usize {
        self.rounds
    }

    /// The time of each point.
    pub(crate) fn seconds(&self) -> Vec<f64> {
        self.points.iter().map(|point| point.seconds).collect()
    }

    fn rates(&self, series: usize) -> Vec<f64> {
        self.points.iter().map(|point| point.sums[series] / point.rounds as f64).collect()
    }

    /// For each kind and node, the rate of its slowest part at each point.
    pub(crate) fn by_node(&self) -> BTreeMap<Kind, BTreeMap<usize, Vec<f64>>> {
        let mut kinds = BTreeMap::<_, BTreeMap<_, _>>::new();
        for (series, (kind, reading)) in self.series.iter().enumerate() {
            let rates = self.rates(series);
            let lowest = kinds.entry(*kind).or_default().entry(reading.node).or_insert_with(|| rates.clone());
            for (lowest, rate) in lowest.iter_mut().zip(rates) {
                *lowest = lowest.min(rate);
            }
        }
        kinds
    }

    /// For each series, its deepest fall: a sustained rate, beside the highest that was sustained before it.
    pub(crate) fn comparisons(&self) -> Vec<Comparison> {
        let deepest_fall = |(series, (kind, reading)): (usize, &(Kind, Reading))| {
            let (rates, mut highest) = (self.rates(series), 0.0f64);
            let falls = rates.windows(WINDOW).map(|window| {
                let value = upper_median(window.iter().copied());
                highest = highest.max(value);
                Comparison { value, ..Comparison::new(Cause::Slowed, *kind, reading, highest) }
            });
            falls.min_by(|a, b| a.share().total_cmp(&b.share()))
        };
        self.series.iter().enumerate().filter_map(deepest_fall).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of one node with two GPUs, the second of which has `rate` in each round.
    fn timeline(rounds: usize, rate: impl Fn(usize) -> f64) -> Timeline {
        let mut timeline = Timeline::default();
        for round in 0..rounds {
            let gpu = |part: &str, value| Reading { part: Some(part.into()), value, ..Reading::default() };
            let readings = vec![gpu("GPU a", 100.0), gpu("GPU b", rate(round))];
            timeline.push(round as f64 + 1.0, &[Metric { kind: Kind::GpuGemm, readings }], &["node".into()]);
        }
        timeline
    }

    fn slowed(timeline: &Timeline) -> Vec<(String, f64)> {
        let outliers = timeline.comparisons().into_iter().filter(Comparison::is_outlier);
        outliers.map(|it| (it.part.unwrap(), it.value)).collect()
    }

    #[test]
    fn a_lasting_fall_counts_but_not_one_bad_round_or_a_slow_start() {
        let fallen = [("GPU b".to_owned(), 60.0)];
        assert_eq!(slowed(&timeline(6, |round| if round < 3 { 100.0 } else { 60.0 })), fallen);
        assert_eq!(
            slowed(&timeline(50, |round| if (20..25).contains(&round) { 60.0 } else { 100.0 })),
            fallen
        );
        assert_eq!(slowed(&timeline(50, |round| if round == 20 { 5.0 } else { 100.0 })), []);
        assert_eq!(slowed(&timeline(50, |round| if round < 5 { 50.0 } else { 100.0 })), []);
        assert_eq!(slowed(&timeline(50, |round| 100.0 - 0.3 * round as f64)), []);
    }

    #[test]
    fn a_long_run_keeps_few_points_that_cover_all_of_it() {
        let long = timeline(30_001, |round| if round < 20_000 { 100.0 } else { 60.0 });
        let (seconds, rates) = (long.seconds(), &long.by_node()[&Kind::GpuGemm][&0]);
        assert!((MAX_POINTS / 2..=MAX_POINTS).contains(&seconds.len()), "{seconds:?}");
        assert_eq!([seconds[0], seconds[1], seconds[seconds.len() - 1]], [512.0, 1024.0, 30_001.0]);
        assert_eq!([rates[0], rates[rates.len() - 1]], [100.0, 60.0]);
        assert_eq!(slowed(&long), [("GPU b".to_owned(), 60.0)]);
    }
}
