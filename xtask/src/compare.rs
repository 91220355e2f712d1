//! Times an installed allfold beside the libraries that it replaces, with the programs of `benchmarks`.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::chart;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Suite {
    /// Six collectives on 2 ranks, against MPI
    Collectives,
    /// Six collectives with a rank on every core, and buffers that are rewritten and read, against MPI
    Node,
    /// All-reduce with four ranks per core, against Open MPI
    Crowded,
    /// Six collectives between two Slurm nodes on this machine, against Open MPI over TCP (as root)
    Tcp,
    /// Splits, and groups of many sends and receives, on 2 ranks, against MPI
    Communicators,
    /// Against Open MPI's OpenSHMEM
    Shmem,
    /// Against ScaLAPACK
    Pdgemm,
    /// The other level-3 routines, the factorisations and the eigensolver, against ScaLAPACK
    Scalapack,
}

#[derive(clap::Args)]
pub(crate) struct Comparison {
    suite: Suite,
    /// What `cargo xtask install` has laid out
    #[arg(long)]
    prefix: PathBuf,
    /// The folder with the peer's mpicc, mpirun, oshcc and oshrun, if they are not on the path. Given several
    /// times, each case is compared with the peer that does best in it
    #[arg(long, value_name = "FOLDER")]
    peer: Vec<PathBuf>,
    /// How to link ScaLAPACK
    #[arg(long, value_name = "FLAGS", default_value = "-lscalapack-openmpi", allow_hyphen_values = true)]
    scalapack: String,
    /// Launches of each program. A case's figures are their medians
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// Also draws the ratios against size
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
}

/// One case's microseconds.
pub(crate) struct Row {
    pub case: String,
    pub bytes: u64,
    theirs: f64,
    ours: f64,
    pub ratio: f64,
}

/// The shell commands of a suite.
struct Scripts {
    build: &'static str,
    /// One command that prints both libraries' times, or else the peer's command and then allfold's.
    run: &'static [&'static str],
}

fn scripts(suite: Suite) -> Scripts {
    const WITH_MPI: &str =
        r#"mpicc -O2 "$SOURCES/collectives.c" -I"$OURS/include" -L"$OURS/lib" -Wl,-rpath,"$OURS/lib" -lnccl"#;
    let (build, run): (_, &[_]) = match suite {
        Suite::Collectives => (WITH_MPI, &["mpirun -n 2 ./a.out 6"]),
        Suite::Node => (WITH_MPI, &["mpirun -n $CORES ./a.out 6 rewritten"]),
        Suite::Crowded => (WITH_MPI, &["mpirun --oversubscribe --bind-to none -n $((4 * CORES)) ./a.out 1"]),
        Suite::Tcp => (
            WITH_MPI,
            // Open MPI's start-up needs a fence that spans the nodes: see docs/clusters.md.
            &[r#"SLURM_PMIX_FENCE=ring OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp \
                 "$SOURCES/../tools/with-slurm" 2 -- \
                 srun --mpi=pmix -N 2 sh -c 'exec taskset -c $SLURM_PROCID ./a.out 6'"#],
        ),
        Suite::Communicators => (
            r#"mpicc -O2 "$SOURCES/communicators.c" -I"$OURS/include" -L"$OURS/lib" -Wl,-rpath,"$OURS/lib" -lnccl"#,
            &["mpirun -n 2 ./a.out"],
        ),
        Suite::Shmem => (
            r#"oshcc -O2 "$SOURCES/openshmem.c" -o theirs; "$OURS/bin/oshcc" -O2 "$SOURCES/openshmem.c""#,
            // With its memory patcher, Open MPI 4.1 crashes at exit.
            &["oshrun --mca memory ^patcher -n 2 ./theirs", r#""$OURS/bin/oshrun" -n 2 ./a.out"#],
        ),
        Suite::Pdgemm => (
            r#"mpicc -O2 "$SOURCES/pdgemm.c" $SCALAPACK"#,
            &["mpirun -n 2 ./a.out", r#"mpirun -n 2 env LD_PRELOAD="$OURS/lib/libpxgemm.so" ./a.out"#],
        ),
        Suite::Scalapack => (
            r#"mpicc -O2 -std=gnu17 "$SOURCES/scalapack.c" $SCALAPACK -lm"#,
            &[
                r#"for case in "3000 32 1" "3000 64 2"; do mpirun -n 2 ./a.out $case; done"#,
                r#"for case in "3000 32 1" "3000 64 2"; do
                       mpirun -n 2 env LD_PRELOAD="$OURS/lib/libpxgemm.so" ./a.out $case
                   done"#,
            ],
        ),
    };
    Scripts { build, run }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

impl Comparison {
    fn shell(&self, script: &str, folder: &Path, peer: Option<&PathBuf>) -> Result<String> {
        let path = std::env::var_os("PATH").unwrap_or_default();
        let peer = peer.map(std::path::absolute).transpose()?;
        let mut shell = Command::new("sh");
        shell.args(["-ec", script]).current_dir(folder).stderr(Stdio::inherit());
        shell.env("PATH", std::env::join_paths(peer.into_iter().chain(std::env::split_paths(&path)))?);
        shell.env("OURS", std::path::absolute(self.prefix.join("lib/allfold"))?);
        shell.env("SOURCES", crate::workspace().join("benchmarks")).env("SCALAPACK", &self.scalapack);
        // `nproc` would give the value of OMP_NUM_THREADS.
        shell.env("CORES", std::thread::available_parallelism()?.to_string());
        let ones = ["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "OMP_NUM_THREADS"];
        let output = shell.envs(ones.map(|name| (name, "1"))).env("ALLFOLD_DEVICE", "cpu").output()?;
        ensure!(output.status.success(), "`{script}` ended with {}", output.status);
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    fn round(&self, folder: &Path, peer: Option<&PathBuf>) -> Result<Vec<Row>> {
        let outputs = scripts(self.suite)
            .run
            .iter()
            .map(|script| self.shell(script, folder, peer))
            .collect::<Result<Vec<_>>>()?;
        let row = |(first, last): (&str, &str)| {
            let mut words = first.split(' ');
            let (case, bytes) = (words.next()?.to_owned(), words.next()?.parse().ok()?);
            let (theirs, ours): (f64, f64) =
                (words.next()?.parse().ok()?, last.rsplit(' ').next()?.parse().ok()?);
            Some(Row { case, bytes, theirs, ours, ratio: theirs / ours })
        };
        let lines = outputs[0].lines().zip(outputs[outputs.len() - 1].lines());
        lines.map(|pair| row(pair).with_context(|| format!("a benchmark printed {pair:?}"))).collect()
    }

    /// Each case's medians beside one peer.
    fn beside(&self, peer: Option<&PathBuf>) -> Result<Vec<Row>> {
        let folder = tempfile::tempdir()?;
        self.shell(scripts(self.suite).build, folder.path(), peer)?;
        let rounds = (0..self.rounds).map(|_| self.round(folder.path(), peer)).collect::<Result<Vec<_>>>()?;
        let summary = |(index, first): (usize, &Row)| {
            let of =
                |figure: fn(&Row) -> f64| median(rounds.iter().map(|round| figure(&round[index])).collect());
            Row {
                case: first.case.clone(),
                theirs: of(|row| row.theirs),
                ours: of(|row| row.ours),
                ratio: of(|row| row.ratio),
                ..*first
            }
        };
        Ok(rounds[0].iter().enumerate().map(summary).collect())
    }

    pub(crate) fn run(&self) -> Result<()> {
        let mut rows = self.beside(self.peer.first())?;
        for peer in self.peer.iter().skip(1) {
            for (row, other) in rows.iter_mut().zip(self.beside(Some(peer))?) {
                if other.ratio < row.ratio {
                    *row = other;
                }
            }
        }
        println!("{:<34}{:>10}{:>14}{:>14}{:>8}", "case", "bytes", "peer (µs)", "allfold (µs)", "ratio");
        for Row { case, bytes, theirs, ours, ratio } in &rows {
            println!("{case:<34}{bytes:>10}{theirs:>14.3}{ours:>14.3}{ratio:>8.2}");
        }
        let ratios = || rows.iter().map(|row| row.ratio);
        let mean = (ratios().map(f64::ln).sum::<f64>() / rows.len() as f64).exp();
        println!("geometric mean {mean:.2}, worst {:.2}", ratios().fold(f64::INFINITY, f64::min));
        if let Some(path) = &self.plot {
            chart::draw(&rows, path)?;
        }
        Ok(())
    }
}
