//! What a benchmark is asked to do.

use std::fmt;

use allfold_linalg::Variant;

use crate::{Case, Diagonal};

/// Which of the two benchmarks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Benchmark {
    /// HPL, in FP64.
    #[default]
    Hpl,
    /// HPL-MxP, in mixed precision, of the matrix with this diagonal.
    Mxp(Diagonal),
}

impl Benchmark {
    /// The subcommand that runs it.
    pub fn command(self) -> &'static str {
        if self == Self::Hpl { "hpl" } else { "hpl-mxp" }
    }

    /// The usual name of its input file.
    pub fn file_name(self) -> &'static str {
        if self == Self::Hpl { "HPL.dat" } else { "HPL-MxP.dat" }
    }
}

/// Where the report goes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Output {
    /// Device 6.
    Stdout,
    /// Device 7.
    Stderr,
    /// Any other device: the file with this name.
    File(String),
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stdout => write!(f, "stdout"),
            Self::Stderr => write!(f, "stderr"),
            Self::File(name) => write!(f, "file:{name}"),
        }
    }
}

/// The lists of an HPL.dat or an HPL-MxP.dat. Every combination of their values is one run.
#[derive(Clone, Debug, PartialEq)]
pub struct Input {
    /// Which of the two it is.
    pub benchmark: Benchmark,
    /// Lines 3 and 4.
    pub output: Output,
    /// Orders of the matrix.
    pub n: Vec<usize>,
    /// Block sizes.
    pub nb: Vec<usize>,
    /// PMAP.
    pub(crate) column_major: bool,
    /// Pairs of P and Q.
    pub grids: Vec<[usize; 2]>,
    /// A run passes if its residual is below this. At 0 or less, nothing is checked.
    pub threshold: f64,
    pub(crate) pfact: Vec<Variant>,
    pub(crate) nbmin: Vec<usize>,
    pub(crate) ndiv: Vec<usize>,
    pub(crate) rfact: Vec<Variant>,
    /// From 0 to 5.
    pub(crate) bcast: Vec<usize>,
    pub(crate) depth: Vec<usize>,
}

impl Input {
    /// One run, with the default tuning.
    pub fn new(n: usize, nb: usize, grid: [usize; 2]) -> Self {
        Self {
            benchmark: Benchmark::Hpl,
            output: Output::Stdout,
            n: vec![n],
            nb: vec![nb],
            column_major: false,
            grids: vec![grid],
            threshold: 16.0,
            pfact: vec![Variant::Crout],
            nbmin: vec![4],
            ndiv: vec![2],
            rfact: vec![Variant::Right],
            bcast: vec![1],
            depth: vec![1],
        }
    }

    /// The ranks that the largest grid needs.
    pub fn ranks(&self) -> usize {
        self.grids.iter().map(|[p, q]| p * q).max().unwrap_or(1)
    }

    /// The lengths of the lists that vary on one grid, the fastest first.
    fn counts(&self) -> [usize; 8] {
        let Self { ndiv, nbmin, pfact, rfact, bcast, depth, nb, n, .. } = self;
        [ndiv.len(), nbmin.len(), pfact.len(), rfact.len(), bcast.len(), depth.len(), nb.len(), n.len()]
    }

    /// How many runs there are.
    pub fn run_count(&self) -> usize {
        self.grids.len() * self.counts().iter().product::<usize>()
    }

    /// The runs on one grid, in the reference's order.
    pub(crate) fn cases(&self, grid: [usize; 2]) -> impl Iterator<Item = Case> {
        (0..self.counts().iter().product()).map(move |mut number: usize| {
            let [ndiv, nbmin, pfact, rfact, bcast, depth, nb, n] = self.counts().map(|count| {
                let index = number % count;
                number /= count;
                index
            });
            Case {
                benchmark: self.benchmark,
                n: self.n[n],
                nb: self.nb[nb],
                grid,
                column_major: self.column_major,
                depth: self.depth[depth],
                bcast: self.bcast[bcast],
                rfact: self.rfact[rfact],
                pfact: self.pfact[pfact],
                nbmin: self.nbmin[nbmin],
                ndiv: self.ndiv[ndiv],
            }
        })
    }
}
