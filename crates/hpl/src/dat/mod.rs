//! Reading and writing HPL.dat, and rocHPL-MxP's HPL-MxP.dat.
//!
//! The lines are positional, as in the reference. Where the reference would read something that the
//! author cannot have meant, such as 1 for `1e5` or a label for a missing value, this names the line.

mod line;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use allfold_core::error;
use allfold_linalg::Variant;

use crate::{Benchmark, Diagonal, Input, Output};
use line::{Line, ParseError};

/// The most values in a list.
const MAX_COUNT: usize = 20;
/// The largest value in a list: the reference's are C `int`s.
const MAX_VALUE: usize = i32::MAX as usize;
/// Lines that are accepted and change nothing.
const WITHOUT_EFFECT: [&str; 6] =
    ["SWAP", "swapping threshold", "L1 form", "U form", "equilibration", "alignment"];

type Result<V> = std::result::Result<V, ParseError>;

struct Reader<'a> {
    lines: VecDeque<Line<'a>>,
    /// The number of the last line taken.
    taken: usize,
    /// What the end of the file left to its default.
    missing: Vec<&'static str>,
}

impl<'a> Reader<'a> {
    fn line(&mut self, name: &str) -> Result<Line<'a>> {
        let end = Line { number: self.taken + 1, text: "" };
        let Some(line) = self.lines.pop_front() else {
            return end.refuse(format!("the file ends before {name}"));
        };
        self.taken = line.number;
        if line.text.contains('\0') {
            return line
                .refuse("it has zero bytes, as in UTF-16 without a byte order mark: save the file as UTF-8");
        }
        Ok(line)
    }

    fn count(&mut self, name: &str) -> Result<usize> {
        let name = format!("the number of {name}s");
        Ok(self.line(&name)?.integers(&name, 1, 1..=MAX_COUNT)?[0])
    }

    /// A line with a count, and a line with that many values.
    fn list(&mut self, name: &str, least: usize) -> Result<Vec<usize>> {
        let count = self.count(name)?;
        self.line(name)?.integers(name, count, least..=MAX_VALUE)
    }

    /// The list of Ns, which alone are long enough to be typed in groups of three digits.
    fn orders(&mut self, notes: &mut Vec<String>) -> Result<Vec<usize>> {
        let count = self.count("N")?;
        let line = self.line("N")?;
        let orders = line.integers("N", count, 0..=MAX_VALUE)?;
        notes.extend(line.check_digit_groups(count)?);
        Ok(orders)
    }

    /// Whether the file goes on to the lines for `name`.
    fn has(&mut self, name: &'static str) -> bool {
        if self.lines.is_empty() {
            self.missing.push(name);
        }
        !self.lines.is_empty()
    }

    /// Replaces `values` by a list, unless the file has ended.
    fn tuning<V>(
        &mut self,
        name: &'static str,
        least: usize,
        values: &mut Vec<V>,
        read: fn(usize) -> V,
    ) -> Result<()> {
        if self.has(name) {
            *values = self.list(name, least)?.into_iter().map(read).collect();
        }
        Ok(())
    }
}

fn variant(code: usize) -> Variant {
    [Variant::Left, Variant::Crout, Variant::Right][code.min(2)]
}

/// Returns a note about the list on this `line`, if it has changed it.
fn replace_unknown_broadcasts(codes: &mut [usize], line: usize) -> Option<String> {
    let first = *codes.iter().find(|&&code| code > 5)?;
    codes.iter_mut().filter(|code| **code > 5).for_each(|code| *code = 1);
    Some(format!("line {line}: BCAST {first} is another vendor's; 1 (1ringM) is used"))
}

impl Input {
    /// Reads the input file of `benchmark`. Also returns warnings and notes for the user. Fails with
    /// `InvalidArgument`, which names the line, or else the command that would take the file.
    pub fn parse(benchmark: Benchmark, bytes: &[u8]) -> allfold_core::Result<(Self, Vec<String>)> {
        Self::parse_as(benchmark, bytes).map_err(|ParseError { line, why }| {
            let other = if benchmark == Benchmark::Hpl {
                Benchmark::Mxp(Diagonal::default())
            } else {
                Benchmark::Hpl
            };
            match Self::parse_as(other, bytes) {
                Ok(_) => error!(
                    InvalidArgument,
                    "it has the format of {}: use `allfold {}`",
                    other.file_name(),
                    other.command()
                ),
                Err(_) => error!(InvalidArgument, "line {line}: {why}"),
            }
        })
    }

    fn parse_as(benchmark: Benchmark, bytes: &[u8]) -> Result<(Self, Vec<String>)> {
        let text = encoding_rs::UTF_8.decode(bytes).0;
        let texts = text.split('\n').flat_map(|text| text.trim_end_matches('\r').split('\r'));
        let lines = texts.zip(1..).map(|(text, number)| Line { number, text });
        // The reference counts the two titles and the name of the output even if they are blank.
        let by_position = lines.clone().skip(2).filter(|line| line.number == 3 || !line.is_blank());
        // If that makes no sense, blank lines among the first three are spacing, as later ones always are.
        let by_content = lines.filter(|line| !line.is_blank()).skip(2);
        Self::read(benchmark, by_position.collect()).or_else(|first| {
            // The reading that got further has found the real mistake.
            Self::read(benchmark, by_content.collect())
                .map_err(|second| if second.line > first.line { second } else { first })
        })
    }

    /// Reads the lines that follow the titles.
    fn read(benchmark: Benchmark, lines: VecDeque<Line<'_>>) -> Result<(Self, Vec<String>)> {
        let (mut file, mut notes) = (Reader { lines, taken: 2, missing: Vec::new() }, Vec::new());
        let name = file.line("the name of the output")?;
        let output = match file.line("the output device")?.leading_digits() {
            Some(6) => Output::Stdout,
            Some(7) => Output::Stderr,
            _ => Output::File(name.file_name()?.into()),
        };
        let (n, nb) = (file.orders(&mut notes)?, file.list("NB", 1)?);
        let column_major = file.line("PMAP")?.integers("PMAP", 1, 0..=MAX_VALUE)? == [1];
        let count = if benchmark == Benchmark::Hpl { file.count("grid")? } else { 1 };
        let [p, q] = ["P", "Q"].map(|name| file.line(name)?.integers(name, count, 1..=MAX_VALUE));
        let grids = p?.into_iter().zip(q?).map(<[usize; 2]>::from).collect();
        let mut input = Self { benchmark, output, n, nb, column_major, grids, ..Self::new(0, 1, [1, 1]) };
        if benchmark != Benchmark::Hpl {
            // It has no lines to spare, which is how it differs from an HPL.dat that has a mistake.
            input.threshold = file.line("the threshold")?.threshold()?;
            input.bcast = file.list("BCAST", 0)?;
            notes.extend(replace_unknown_broadcasts(&mut input.bcast, file.taken));
            let has_values = |line: &&Line<'_>| line.leading_digits().is_some();
            return match file.lines.iter().find(has_values) {
                Some(line) => line.refuse("an HPL-MxP.dat ends with the list of BCASTs"),
                None => Ok((input, notes)),
            };
        }

        if file.has("threshold") {
            input.threshold = file.line("the threshold")?.threshold()?;
        }
        file.tuning("PFACT", 0, &mut input.pfact, variant)?;
        file.tuning("NBMIN", 1, &mut input.nbmin, usize::from)?;
        file.tuning("NDIV", 2, &mut input.ndiv, usize::from)?;
        file.tuning("RFACT", 0, &mut input.rfact, variant)?;
        file.tuning("BCAST", 0, &mut input.bcast, usize::from)?;
        notes.extend(replace_unknown_broadcasts(&mut input.bcast, file.taken));
        file.tuning("DEPTH", 0, &mut input.depth, usize::from)?;

        let (present, absent) = WITHOUT_EFFECT.split_at(file.lines.len().min(WITHOUT_EFFECT.len()));
        if let Some(line) = file.lines.front() {
            notes.push(format!("from line {} on, these have no effect: {}", line.number, present.join(", ")));
        }
        if !absent.is_empty() {
            let (last, names) =
                (file.lines.back().map_or(file.taken, |line| line.number), [&file.missing, absent]);
            notes.push(format!(
                "warning: the file ends at line {last}; defaults are used for {}",
                names.concat().join(", ")
            ));
        }
        Ok((input, notes))
    }

    /// The text of an input file that asks for the same, here and of the reference.
    pub fn to_dat(&self) -> String {
        let line = |values: &str, label: &str| format!("{values:<12} {label}\n");
        let values = |values: &[usize], label: &str| {
            line(&values.iter().map(usize::to_string).collect::<Vec<_>>().join(" "), label)
        };
        let list = |list: &[usize], name: &str, legend: &str| {
            values(&[list.len()], &format!("# of {name}s")) + &values(list, &format!("{name}s{legend}"))
        };
        let variants = |variants: &[Variant], name: &str| {
            list(
                &variants.iter().map(|&variant| variant as usize).collect::<Vec<_>>(),
                name,
                " (0=left, 1=Crout, 2=right)",
            )
        };
        let (name, device) = match &self.output {
            Output::Stdout => ("HPL.out", 6),
            Output::Stderr => ("HPL.out", 7),
            Output::File(name) => (name.as_str(), 8),
        };
        let (p, q): (Vec<usize>, Vec<usize>) = self.grids.iter().map(|&[p, q]| (p, q)).unzip();
        let head = [
            "HPLinpack benchmark input file\nWritten by allfold\n".into(),
            line(name, "output file name (if any)"),
            values(&[device], "device out (6=stdout, 7=stderr, else the file)"),
            list(&self.n, "N", ""),
            list(&self.nb, "NB", ""),
            values(&[self.column_major.into()], "PMAP (0=row-major, 1=column-major)"),
        ];
        let threshold = line(&format!("{:?}", self.threshold), "threshold");
        let broadcasts = list(&self.bcast, "BCAST", " (0=1rg, 1=1rM, 2=2rg, 3=2rM, 4=Lng, 5=LnM)");
        if self.benchmark != Benchmark::Hpl {
            return head
                .into_iter()
                .chain([values(&p, "P"), values(&q, "Q"), threshold, broadcasts])
                .collect();
        }
        let tuning = [
            values(&[p.len()], "# of process grids (P x Q)"),
            values(&p, "Ps"),
            values(&q, "Qs"),
            threshold,
            variants(&self.pfact, "PFACT"),
            list(&self.nbmin, "NBMIN", ""),
            list(&self.ndiv, "NDIV", ""),
            variants(&self.rfact, "RFACT"),
            broadcasts,
            list(&self.depth, "DEPTH", ""),
        ];
        let tail =
            [2, 64, 0, 0, 1, 8].into_iter().zip(WITHOUT_EFFECT).map(|(value, name)| values(&[value], name));
        head.into_iter().chain(tuning).chain(tail).collect()
    }
}
