//! Files as users write them, and damaged ones.

use proptest::prelude::*;

use super::*;

fn parse(bytes: &[u8]) -> allfold_core::Result<(Input, Vec<String>)> {
    Input::parse(Benchmark::Hpl, bytes)
}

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
    dat.lines().zip(1..).map(|(line, at)| format!("{}\n", if at == number { text } else { line })).collect()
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
        let (input, notes) = parse(form).unwrap();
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
        let error = parse(with_line(line, text).as_bytes()).unwrap_err().to_string();
        assert!(error.starts_with(&format!("line {line}: ")) && error.contains(cause), "{error}");
    }
}

#[test]
fn a_mistake_below_a_blank_first_line_is_named_by_its_own_line() {
    let error = parse(format!("\n{}", with_line(8, "0 8")).as_bytes()).unwrap_err().to_string();
    assert!(error.starts_with("line 9: NB must"), "{error}");
}

#[test]
fn surplus_values_are_ignored_but_named_if_they_could_be_thousands() {
    let (input, notes) = parse(with_line(6, "50 100 200 300 Ns").as_bytes()).unwrap();
    assert_eq!(input.n, [50, 100, 200]);
    assert!(notes[0].starts_with("warning: line 6: N is 200, and 300 is ignored"), "{notes:?}");
}

#[test]
fn the_device_may_run_into_its_comment() {
    assert_eq!(parse(with_line(4, "6device out").as_bytes()).unwrap().0.output, Output::Stdout);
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
        let error = parse(&form).unwrap_err().to_string();
        assert!(error.starts_with("line 3: ") && error.ends_with("save the file as UTF-8"), "{error}");
    }
}

#[test]
fn a_short_file_takes_defaults_only_for_tuning() {
    let first = |lines| sample().to_dat().split_inclusive('\n').take(lines).collect::<String>();
    let (input, notes) = parse(first(23).as_bytes()).unwrap();
    assert_eq!(input, Input { depth: vec![1], ..sample() });
    assert!(notes[0].contains("ends at line 23; defaults are used for DEPTH, SWAP"), "{notes:?}");
    assert_eq!(parse(first(11).as_bytes()).unwrap_err().to_string(), "line 12: the file ends before Q");
}

#[test]
fn the_dialect_of_zen_hpl_is_accepted() {
    let dat = with_line(23, "7 6 BCASTs").replace("2            SWAP", "1 11 101 SWAP") + "0 1 MXSWP\n";
    let (input, notes) = parse(dat.as_bytes()).unwrap();
    assert_eq!(input, Input { bcast: vec![1, 1], ..sample() });
    assert!(notes[0].starts_with("line 23: BCAST 7"), "{notes:?}");
}

/// Either a refusal that names a line, or something that can be run and written again.
fn check_any(bytes: &[u8]) {
    match parse(bytes) {
        Err(error) => assert!(error.to_string().starts_with("line "), "{error}"),
        Ok((input, _)) => {
            assert!(input.run_count() > 0 && input.ranks() > 0);
            assert_eq!(parse(input.to_dat().as_bytes()).unwrap().0, input);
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

#[test]
fn each_benchmark_reads_its_own_format_and_names_the_command_for_the_other() {
    let mxp = Benchmark::Mxp(Diagonal::Dominant);
    let expected = Input {
        benchmark: mxp,
        n: vec![61440],
        column_major: true,
        bcast: vec![0, 4],
        ..Input::new(0, 2560, [2, 4])
    };
    let typed = "Title\r\nTitle\r\nx.out name\r\n6 device\r\n1 sizes\r\n61440 Ns\r\n1 #\r\n2560 NBs\r\n1 PMAP\r\n2 P\r\n4 Q\r\n\
                 16.0 threshold\r\n2 #\r\n0 4 BCASTs\r\n\r\n# for two nodes\r\n";
    for text in [typed, &expected.to_dat()] {
        assert_eq!(Input::parse(mxp, text.as_bytes()).unwrap(), (expected.clone(), Vec::new()));
        assert!(parse(text.as_bytes()).unwrap_err().to_string().ends_with("use `allfold hpl-mxp`"));
    }
    let refusal = |text: &str| Input::parse(mxp, text.as_bytes()).unwrap_err().to_string();
    assert!(refusal(&sample().to_dat()).ends_with("use `allfold hpl`"));
    assert!(refusal(&typed.replace("4 Q", "four Q")).starts_with("line 11: "));
}
