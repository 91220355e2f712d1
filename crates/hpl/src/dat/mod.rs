//! Reading and writing HPL.dat.
//!
//! The lines are positional, as in the reference. Where the reference would read something that the
//! author cannot have meant, such as 1 for `1e5` or a label for a missing value, this names the line.

mod line;

use std::collections::VecDeque;

use allfold_core::error;
use allfold_linalg::Variant;

use crate::{Input, Output};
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

impl Input {
    /// Reads an HPL.dat. Also returns warnings and notes for the user. Fails with `InvalidArgument`, which
    /// names the line.
    pub fn parse(bytes: &[u8]) -> allfold_core::Result<(Self, Vec<String>)> {
        let text = encoding_rs::UTF_8.decode(bytes).0;
        let texts = text.split('\n').flat_map(|text| text.trim_end_matches('\r').split('\r'));
        let lines = texts.zip(1..).map(|(text, number)| Line { number, text });
        // The reference counts the two titles and the name of the output even if they are blank.
        let by_position = lines.clone().skip(2).filter(|line| line.number == 3 || !line.is_blank());
        // If that makes no sense, blank lines among the first three are spacing, as later ones always are.
        let by_content = lines.filter(|line| !line.is_blank()).skip(2);
        let read = Self::read(by_position.collect()).or_else(|first| {
            // The reading that got further has found the real mistake.
            Self::read(by_content.collect())
                .map_err(|second| if second.line > first.line { second } else { first })
        });
        read.map_err(|ParseError { line, why }| error!(InvalidArgument, "line {line}: {why}"))
    }

    /// Reads the lines that follow the titles.
    fn read(lines: VecDeque<Line<'_>>) -> Result<(Self, Vec<String>)> {
        let (mut file, mut notes) = (Reader { lines, taken: 2, missing: Vec::new() }, Vec::new());
        let name = file.line("the name of the output")?;
        let output = match file.line("the output device")?.leading_digits() {
            Some(6) => Output::Stdout,
            Some(7) => Output::Stderr,
            _ => Output::File(name.file_name()?.into()),
        };
        let (n, nb) = (file.orders(&mut notes)?, file.list("NB", 1)?);
        let column_major = file.line("PMAP")?.integers("PMAP", 1, 0..=MAX_VALUE)? == [1];
        let count = file.count("grid")?;
        let [p, q] = ["P", "Q"].map(|name| file.line(name)?.integers(name, count, 1..=MAX_VALUE));
        let grids = p?.into_iter().zip(q?).map(<[usize; 2]>::from).collect();
        let mut input = Self { output, n, nb, column_major, grids, ..Self::new(0, 1, [1, 1]) };

        if file.has("threshold") {
            input.threshold = file.line("the threshold")?.threshold()?;
        }
        file.tuning("PFACT", 0, &mut input.pfact, variant)?;
        file.tuning("NBMIN", 1, &mut input.nbmin, usize::from)?;
        file.tuning("NDIV", 2, &mut input.ndiv, usize::from)?;
        file.tuning("RFACT", 0, &mut input.rfact, variant)?;
        file.tuning("BCAST", 0, &mut input.bcast, usize::from)?;
        if let Some(code) = input.bcast.iter().find(|&&code| code > 5) {
            notes.push(format!("line {}: BCAST {code} is another vendor's; 1 (1ringM) is used", file.taken));
            for code in input.bcast.iter_mut().filter(|code| **code > 5) {
                *code = 1;
            }
        }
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

    /// The text of an HPL.dat that asks for the same, here and of the reference.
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
            values(&[p.len()], "# of process grids (P x Q)"),
            values(&p, "Ps"),
            values(&q, "Qs"),
            line(&format!("{:?}", self.threshold), "threshold"),
            variants(&self.pfact, "PFACT"),
            list(&self.nbmin, "NBMIN", ""),
            list(&self.ndiv, "NDIV", ""),
            variants(&self.rfact, "RFACT"),
            list(&self.bcast, "BCAST", " (0=1rg, 1=1rM, 2=2rg, 3=2rM, 4=Lng, 5=LnM)"),
            list(&self.depth, "DEPTH", ""),
        ];
        let tail =
            [2, 64, 0, 0, 1, 8].into_iter().zip(WITHOUT_EFFECT).map(|(value, name)| values(&[value], name));
        head.into_iter().chain(tail).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn sample() -> Input {
        Input {
            output: Output::File("out.txt".into()),
            n: vec![1000, 0, 3452256],
            nb: vec![8, 384],
            column_major: true,
            grids: vec![[1, 16], [2, 8], [4, 3]],
            threshold: 0.125,
            pfact: vec![Variant::Left, Variant::Right],
            bcast: vec![5, 0],
            depth: vec![2],
            ..Input::new(0, 1, [1, 1])
        }
    }

    fn with_line(number: usize, text: &str) -> String {
        let dat = sample().to_dat();
        dat.lines()
            .zip(1..)
            .map(|(line, at)| format!("{}\n", if at == number { text } else { line }))
            .collect()
    }

    #[test]
    fn layout_never_changes_the_values() {
        let dat = sample().to_dat();
        let utf16 = "\u{feff}".encode_utf16().chain(dat.encode_utf16()).flat_map(u16::to_le_bytes);
        let forms: [Vec<u8>; 18] = [
            dat.clone().into(),
            dat.replace('\n', "\r\n").into(),
            dat.replace('\n', "\r").into(),
            dat.replace(' ', " \t  ").replace('\n', "\n  ").into(),
            dat.replace(' ', "\u{a0}").into(),
            dat.bytes().map(|byte| if byte == b' ' { 0xa0 } else { byte }).collect(),
            dat.replace("Ns\n", &format!("Ns {}\n\n", "größe 7 ".repeat(200))).into(),
            with_line(5, "3#sizes").into(),
            format!("{dat}#### separator\n0 more sizes\n1200 10000\n").into(),
            dat.trim_end().into(),
            utf16.collect(),
            format!("\n{dat}").into(),
            format!(" \r\n\r\n{dat}").into(),
            dat.replace('\n', "\n\n").into(),
            dat.replace('\n', "\r\r\n").into(),
            dat.replacen('\n', "\r", 6).into(),
            with_line(1, "").into(),
            with_line(6, "1000 0 3452256Ns")
                .replace("384        NBs", "384(NBs)")
                .replace("0.125 ", "0.125threshold")
                .into(),
        ];
        for (index, form) in forms.iter().enumerate() {
            let (input, notes) = Input::parse(form).unwrap();
            assert_eq!((input, notes.len()), (sample(), 1), "form {index}");
        }
        assert_eq!(sample().run_count(), 72);
    }

    #[test]
    fn what_is_not_a_plain_integer_names_its_line() {
        let cases = [
            (5, "21", "from 1 to 20"),
            (5, "three", "\"three\""),
            (6, "1e5 2 3", "\"1e5\""),
            (6, "10,000 2 3", "\"10,000\""),
            (6, "1 2 99999999999999999999", "plain integer"),
            (6, "512736  Ns", "3 values of N are announced, but the line has 1"),
            (6, "1 2 64k Ns", "\"64k\""),
            (6, "1 2 1O000", "\"1O000\""),
            (6, "1 2 30\u{8}00", "plain integer"),
            (6, "1 2Ns 3", "the line has 2"),
            (6, "1 2 4 000 Ns", "\"4 000\""),
            (6, "1 400\u{a0}000 Ns", "\"400 000\""),
            (6, "1 2 12 500 Ns", "\"12 500\""),
            (6, "1 2 120\u{202f}500 Ns", "plain integer"),
            (8, "0 8", "NB must"),
            (12, "1 -2 3", "\"-2\""),
            (13, "16,0", "threshold"),
            (13, "nan", "threshold"),
            (19, "1", "NDIV must"),
        ];
        for (line, text, cause) in cases {
            let error = Input::parse(with_line(line, text).as_bytes()).unwrap_err().to_string();
            assert!(error.starts_with(&format!("line {line}: ")) && error.contains(cause), "{error}");
        }
    }

    #[test]
    fn a_mistake_below_a_blank_first_line_is_named_by_its_own_line() {
        let error = Input::parse(format!("\n{}", with_line(8, "0 8")).as_bytes()).unwrap_err().to_string();
        assert!(error.starts_with("line 9: NB must"), "{error}");
    }

    #[test]
    fn surplus_values_are_ignored_but_named_if_they_could_be_thousands() {
        let (input, notes) = Input::parse(with_line(6, "50 100 200 300 Ns").as_bytes()).unwrap();
        assert_eq!(input.n, [50, 100, 200]);
        assert!(notes[0].starts_with("warning: line 6: N is 200, and 300 is ignored"), "{notes:?}");
    }

    #[test]
    fn the_device_may_run_into_its_comment() {
        assert_eq!(Input::parse(with_line(4, "6device out").as_bytes()).unwrap().0.output, Output::Stdout);
    }

    #[test]
    fn text_in_another_encoding_is_never_misread() {
        let dat = sample().to_dat();
        let latin1_name = dat.replace("out.txt", "gr\u{f6}sse.txt").chars().map(|c| c as u8).collect();
        let forms: [Vec<u8>; 4] = [
            dat.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            dat.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            format!("\u{feff}{dat}").chars().flat_map(|c| u32::from(c).to_le_bytes()).collect(),
            latin1_name,
        ];
        for form in forms {
            let error = Input::parse(&form).unwrap_err().to_string();
            assert!(error.starts_with("line 3: ") && error.ends_with("save the file as UTF-8"), "{error}");
        }
    }

    #[test]
    fn a_short_file_takes_defaults_only_for_tuning() {
        let first = |lines| sample().to_dat().split_inclusive('\n').take(lines).collect::<String>();
        let (input, notes) = Input::parse(first(23).as_bytes()).unwrap();
        assert_eq!(input, Input { depth: vec![1], ..sample() });
        assert!(notes[0].contains("ends at line 23; defaults are used for DEPTH, SWAP"), "{notes:?}");
        assert_eq!(
            Input::parse(first(11).as_bytes()).unwrap_err().to_string(),
            "line 12: the file ends before Q"
        );
    }

    #[test]
    fn the_dialect_of_zen_hpl_is_accepted() {
        let dat = with_line(23, "7 6 BCASTs").replace("2            SWAP", "1 11 101 SWAP") + "0 1 MXSWP\n";
        let (input, notes) = Input::parse(dat.as_bytes()).unwrap();
        assert_eq!(input, Input { bcast: vec![1, 1], ..sample() });
        assert!(notes[0].starts_with("line 23: BCAST 7"), "{notes:?}");
    }

    /// Either a refusal that names a line, or something that can be run and written again.
    fn check_any(bytes: &[u8]) {
        match Input::parse(bytes) {
            Err(error) => assert!(error.to_string().starts_with("line "), "{error}"),
            Ok((input, _)) => {
                assert!(input.run_count() > 0 && input.ranks() > 0);
                assert_eq!(Input::parse(input.to_dat().as_bytes()).unwrap().0, input);
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(3000))]

        #[test]
        fn arbitrary_bytes_are_read_or_refused(bytes in prop::collection::vec(any::<u8>(), 0..2000)) {
            check_any(&bytes);
        }

        #[test]
        fn damaged_files_are_read_or_refused(edits in prop::collection::vec((0..2000usize, 0..30usize, any::<Vec<u8>>()), 1..4)) {
            let mut bytes = sample().to_dat().into_bytes();
            for (at, removed, inserted) in edits {
                let at = at % (bytes.len() + 1);
                bytes.splice(at..bytes.len().min(at + removed), inserted.into_iter().take(removed / 2));
            }
            check_any(&bytes);
        }
    }
}
