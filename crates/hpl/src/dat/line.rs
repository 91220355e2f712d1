//! The values on one line of HPL.dat.

use std::ops::RangeInclusive;

use super::Result;

/// A parse error: the line, and what is wrong with it.
pub(super) struct ParseError {
    pub line: usize,
    pub why: String,
}

#[derive(Clone, Copy)]
pub(super) struct Line<'a> {
    pub number: usize,
    pub text: &'a str,
}

/// Whether `c` separates values. A byte that is not UTF-8 does: among values it is another encoding's
/// no-break space. So does the Ctrl-Z with which DOS ends a file. A thin space does not, since it separates
/// thousands.
fn is_blank(c: char) -> bool {
    let is_thin = matches!(c, '\u{2009}' | '\u{202f}');
    (c.is_whitespace() && !is_thin) || matches!(c, char::REPLACEMENT_CHARACTER | '\u{1a}')
}

/// The start of a word, in quotes.
fn quoted(word: &str) -> String {
    format!("{:?}", word.chars().take(40).collect::<String>())
}

fn is_digits(word: &str) -> bool {
    word.bytes().all(|byte| byte.is_ascii_digit())
}

impl<'a> Line<'a> {
    fn words(self) -> impl Iterator<Item = &'a str> {
        self.text.split(is_blank).filter(|word| !word.is_empty())
    }

    pub(super) fn is_blank(self) -> bool {
        self.words().next().is_none()
    }

    /// The words before any comment. The line's own `label` starts one even where a value runs into it, as
    /// in "700Ns". Other letters do not: "64k" and "1e5" are values, and are refused.
    fn values(self, label: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        let text = self.text.split(['#', '!', '(']).next().unwrap_or_default();
        let lower_case = text.to_ascii_lowercase();
        let is_label = |&(start, found): &(usize, &str)| {
            let rest = &lower_case[start + found.len()..];
            let is_whole = !rest.strip_prefix('s').unwrap_or(rest).starts_with(char::is_alphanumeric);
            is_whole && text[..start].ends_with(|c: char| c.is_ascii_digit())
        };
        let label = label.to_ascii_lowercase();
        let end = lower_case.match_indices(&label).find(is_label).map_or(text.len(), |(start, _)| start);
        Self { text: &text[..end], ..self }.words()
    }

    pub(super) fn refuse<V>(self, why: impl Into<String>) -> Result<V> {
        Err(ParseError { line: self.number, why: why.into() })
    }

    /// The first `count` values. As in the reference, further ones are ignored.
    pub(super) fn integers(
        self,
        name: &str,
        count: usize,
        range: RangeInclusive<usize>,
    ) -> Result<Vec<usize>> {
        let (mut words, (least, most)) = (self.values(name), range.clone().into_inner());
        let next = |found: usize| match words.next() {
            Some(word) if word.starts_with(|c: char| c.is_numeric() || "+-.".contains(c)) || count == 1 => {
                match word.parse() {
                    Ok(value) if range.contains(&value) => Ok(value),
                    _ => self.refuse(format!(
                        "{name} must be a plain integer from {least} to {most}, not {}",
                        quoted(word)
                    )),
                }
            }
            _ if count == 1 => self.refuse(format!("{name} is missing")),
            _ => self.refuse(format!("{count} values of {name} are announced, but the line has {found}")),
        };
        (0..count).map(next).collect()
    }

    /// Refuses `count` values of N if one seems to be typed with a space between thousands.
    ///
    /// A list may be longer than its count, so "100 200" with a count of 1 is N = 100, with a warning.
    pub(super) fn check_digit_groups(self, count: usize) -> Result<Option<String>> {
        let words: Vec<&str> = self.values("N").take(count + 1).take_while(|word| is_digits(word)).collect();
        let mut warning = None;
        for (index, pair) in words.windows(2).enumerate() {
            let (first, second) = (pair[0], pair[1]);
            if first.len() > 3 || second.len() != 3 {
                continue;
            }
            let is_surplus = index + 1 == count;
            if second.starts_with('0') || (is_surplus && first.len() < 3) {
                return self.refuse(format!(
                    "\"{first} {second}\" may be one N or two: write {first}{second} without a space, or \
                     give as many values as are announced"
                ));
            }
            if is_surplus {
                warning = Some(format!(
                    "warning: line {}: N is {first}, and {second} is ignored; {first}{second} would have no space",
                    self.number
                ));
            }
        }
        Ok(warning)
    }

    /// The number that the line begins with, as C's `atoi` reads it.
    pub(super) fn leading_digits(self) -> Option<usize> {
        let word = self.words().next()?.trim_start_matches('+');
        word.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
    }

    pub(super) fn threshold(self) -> Result<f64> {
        let word = self.values("threshold").next().unwrap_or_default();
        match word.parse::<f64>() {
            Ok(threshold) if threshold.is_finite() => Ok(threshold),
            _ => self.refuse(format!("the threshold must be a number such as 16.0, not {}", quoted(word))),
        }
    }

    /// The first word, as the name of the output.
    pub(super) fn file_name(self) -> Result<&'a str> {
        let Some(name) = self.words().next() else {
            return self.refuse("the output goes to a file, whose name is missing");
        };
        // A byte that is not UTF-8 is a no-break space before the usual comment, or else part of the name.
        let typed = self.text.split_whitespace().next().unwrap_or_default();
        if (Self { text: typed, ..self }).words().nth(1).is_some_and(|next| next != "output") {
            return self.refuse("the name of the output is in another encoding: save the file as UTF-8");
        }
        Ok(name)
    }
}
