//! The report, in the format of the reference HPL or of rocHPL-MxP, which scripts parse.

use std::ffi::CStr;
use std::time::{Duration, SystemTime};

use crate::gmres::MAX_ITERATIONS;
use crate::{Benchmark, Diagonal, Input, Outcome, Refinement};

const HEADER: &str = "T/V                N    NB     P     Q               Time                 Gflops";
/// A vendor's report may have some lines before its banner.
const BANNER_LINES: usize = 10;
const RESIDUAL: &str = "||Ax-b||_oo/(eps*(||A||_oo*||x||_oo+||b||_oo)*N)=";

fn rule(stroke: &str) -> String {
    stroke.repeat(80) + "\n"
}

/// Whether a file that begins with these bytes is a report: ours, the reference's or a vendor's. All have
/// a rule above a banner that says HPL.
pub fn is_report(start: &[u8]) -> bool {
    let text = String::from_utf8_lossy(start);
    text.lines().take(BANNER_LINES).any(|line| line.starts_with(&"=".repeat(60))) && text.contains("HPL")
}

/// C's `%e`, whose exponent has a sign and at least two digits.
fn scientific(value: f64, decimals: usize) -> String {
    let text = format!("{value:.decimals$e}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text.to_lowercase(),
    }
}

/// C's `ctime`, which ends its line.
fn date(time: SystemTime) -> String {
    let seconds = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs() as _;
    let mut text = [0u8; 64];
    // SAFETY: `ctime_r` writes at most 26 bytes, and `text` has 64.
    unsafe { libc::ctime_r(&seconds, text.as_mut_ptr().cast()) };
    CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into_owned()
}

/// One parameter's values, eight to a row.
fn echo<V: ToString>(label: &str, values: impl IntoIterator<Item = V>) -> String {
    let cells: Vec<String> = values.into_iter().map(|value| format!("{:>8} ", value.to_string())).collect();
    format!("{label:<7}:{}\n", cells.chunks(8).map(<[String]>::concat).collect::<Vec<_>>().join("\n        "))
}

/// The banner and the parameters.
pub fn opening(input: &Input) -> String {
    let names = |variants: &[_]| variants.iter().map(|variant| format!("{variant:?}")).collect::<Vec<_>>();
    let topologies = ["1ring", "1ringM", "2ring", "2ringM", "Blong", "BlongM"];
    let check = if input.threshold > 0.0 {
        format!("A run passes if its scaled residual is below {:?}.\n\n", input.threshold)
    } else {
        "Residuals are not checked.\n\n".into()
    };
    let broadcasts = echo("BCAST", input.bcast.iter().map(|&code| topologies[code]));
    let (title, tuning) = match input.benchmark {
        Benchmark::Hpl => {
            let panels = [
                echo("PFACT", names(&input.pfact)),
                echo("NBMIN", &input.nbmin),
                echo("NDIV", &input.ndiv),
                echo("RFACT", names(&input.rfact)),
            ];
            (
                "the Linpack benchmark, in the format of HPLinpack 2.3",
                panels.concat() + &broadcasts + &echo("DEPTH", &input.depth),
            )
        }
        Benchmark::Mxp(diagonal) => {
            let diagonal =
                if diagonal == Diagonal::SqrtN { "sqrt(N) on the diagonal" } else { "diagonally dominant" };
            let method = "LU without pivoting in FP32, with BF16 products on a GPU; then GMRES in FP64";
            (
                "the HPL-MxP benchmark, in the format of rocHPL-MxP",
                format!("{broadcasts}Matrix : {diagonal}\nMethod : {method}\n"),
            )
        }
    };
    [
        rule("="),
        format!("allfold {}  --  {title}\n", env!("CARGO_PKG_VERSION")),
        rule("="),
        "\nThe following parameter values will be used:\n\n".into(),
        echo("N", &input.n),
        echo("NB", &input.nb),
        format!("PMAP   : {}-major process mapping\n", if input.column_major { "Column" } else { "Row" }),
        echo("P", input.grids.iter().map(|grid| grid[0])),
        echo("Q", input.grids.iter().map(|grid| grid[1])),
        tuning,
        "\n".into(),
        check,
    ]
    .concat()
}

/// The lines that rocHPL-MxP does not have.
fn describe(Refinement { iterations, factor_error, .. }: Refinement, lu_gflops: f64) -> String {
    let ([error, allowed], rate) = (factor_error.map(|error| scientific(error, 1)), scientific(lu_gflops, 3));
    format!(
        "LU alone: {rate} Gflops, and ||Ax-b||_oo/||b||_oo = {error}, of at most {allowed}\n\
         GMRES iterations: {iterations}, of at most {MAX_ITERATIONS}\n"
    )
}

/// The block of one run. Unchecked runs share the header of the first.
pub fn run(outcome: &Outcome, is_first: bool) -> String {
    let Outcome { case, start, seconds, .. } = outcome;
    let (code, [p, q], is_hpl) = (case.code(), case.grid, case.benchmark == Benchmark::Hpl);
    let mut text = String::new();
    if is_first || outcome.norms.is_some() {
        text += &format!("{}{HEADER}\n{}", rule("="), rule("-"));
    }
    let (routine, n_width, decimals) = if is_hpl { ("HPL", 12, 4) } else { ("HPLMXP", 17, 3) };
    let gflops = scientific(outcome.gflops(), decimals);
    text += &format!("{code}{:n_width$} {:5} {p:5} {q:5} {seconds:18.2}    {gflops:>19}\n", case.n, case.nb);
    text += &format!("{routine}_pdgesv() start time {}\n", date(*start));
    text += &format!("{routine}_pdgesv() end time   {}\n", date(*start + Duration::from_secs_f64(*seconds)));
    if let Some((refinement, lu_gflops)) = outcome.refinement.zip(outcome.lu_gflops()) {
        text += &describe(refinement, lu_gflops);
    }
    let Some(norms) = outcome.norms else { return text };
    let residual = norms.residual(case.n);
    let residual = if is_hpl { scientific(residual, 8) } else { format!("{residual:.7}") };
    let verdict = if outcome.passed { "PASSED" } else { "FAILED" };
    text += &format!("{}{RESIDUAL} {residual:>16} ...... {verdict}\n", rule("-"));
    if !outcome.passed {
        for (name, norm) in [("Ax-b", norms.error), ("A", norms.a), ("x", norms.x), ("b", norms.b)] {
            text += &format!("{:<47} = {:>18}\n", format!("||{name}||_oo"), scientific(norm, 6));
        }
    }
    text
}

/// The counts at the end.
pub fn closing(input: &Input, runs: usize, failed: usize) -> String {
    let counts = if input.threshold > 0.0 {
        format!(
            "{:15} tests completed and passed residual checks,\n{failed:15} tests completed and failed residual checks,",
            runs - failed
        )
    } else {
        format!("{runs:15} tests completed without checking,")
    };
    let skipped = format!("{:15} tests skipped because of illegal input values.", 0);
    let (thick, thin) = (rule("="), rule("-"));
    format!(
        "{thick}\nFinished {runs:6} tests with the following results:\n{counts}\n{skipped}\n{thin}\nEnd of Tests.\n{thick}"
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::residual::Norms;

    #[test]
    fn a_run_is_in_the_references_columns() {
        let case = Input::new(12000, 256, [1, 2]).cases([1, 2]).next().unwrap();
        let norms = Some(Norms { error: 12000.0 * f64::EPSILON / 256.0, a: 1.0, x: 1.0, b: 1.0 });
        let (start, times) = (SystemTime::now(), Default::default());
        let text =
            run(&Outcome { case, start, seconds: 12.5, times, norms, refinement: None, passed: true }, false);
        let lines: Vec<&str> = text.lines().collect();
        assert_eq!(
            lines[1],
            "T/V                N    NB     P     Q               Time                 Gflops"
        );
        assert_eq!(
            lines[3],
            "WR11R2C4       12000   256     1     2              12.50             9.2177e+01"
        );
        assert_eq!(lines[4].len(), "HPL_pdgesv() start time Thu Jan  1 00:00:00 1970".len());
        assert_eq!(
            lines[9],
            "||Ax-b||_oo/(eps*(||A||_oo*||x||_oo+||b||_oo)*N)=   3.90625000e-03 ...... PASSED"
        );
    }
}
