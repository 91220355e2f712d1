//! Output that cannot be written, and files that must not be replaced.

use allfold_testkit::jobs::am_root;

use crate::Folder;
use crate::hpl::one_run;

const BENCH: &str = "./allfold bench all-reduce --max 8";
const SMALL_HPL: &str = "./allfold hpl --n 50 --grid 1x2";

#[test]
fn every_command_fails_on_a_full_or_closed_stdout() {
    let folder = Folder::new().with_dat(&one_run(6, "50", "16"));
    let with_json = [
        "./allfold plan --m 9 --n 9 --k 9 --ranks 2",
        "./allfold gemm --m 9 --n 9 --k 9 --ranks 2",
        "./allfold doctor",
        "./allfold status",
        "./allfold hpl --dry-run",
        "./allfold hpl --n 50 --each-node",
        "./xhpl",
        BENCH,
    ];
    let json = with_json.map(|command| format!("{command} --json"));
    let others =
        ["./allfold --help", "./xhpl --version", "./allfold run -n 2 echo", "./allfold run -n 1 yes"];
    for command in with_json.into_iter().chain(json.iter().map(String::as_str)).chain(others) {
        folder.run(&format!("{command} >/dev/full")).ending(1).saying("No space left on device");
        folder.run(&format!("{command} >&-")).ending(1).saying("Bad file descriptor");
    }
    folder.run("./allfold check --ranks 2 >/dev/full").ending(1).saying("No space left on device");
    folder.run("./allfold run -n 1 printf unfinished >/dev/full").ending(1).saying("No space left on device");
    folder.run("./allfold run -n 1 sh -c 'echo >&2' 2>/dev/full").ending(1);
    Folder::new().with_dat(&one_run(7, "50", "16")).run("./xhpl 2>&-").ending(1);
}

#[test]
fn a_reader_that_has_gone_is_no_failure() {
    // The FIFO has a reader for just long enough to be opened for writing.
    let script = format!("mkfifo pipe; exec 3<>pipe 4>pipe 3<&-; {BENCH} >&4 && {SMALL_HPL} >&4");
    assert_eq!(Folder::new().run(&script).ending(0).stderr, "");
}

#[test]
fn a_full_disk_fails_each_output_file_and_keeps_the_earlier_one() {
    if !am_root() {
        return;
    }
    let folder = Folder::new().with_dat(&one_run(8, "50", "16").replace("out.txt", "disk/out.txt"));
    let script = format!(
        r#"mkdir disk; mount -t tmpfs -o size=256k disk disk
        {BENCH} --report disk/page.html; {SMALL_HPL} --dry-run --write-dat disk/saved.dat
        ALLFOLD_TRACE=disk/trace.json ./allfold hpl --n 1 --grid 1x1; cp -r disk before
        cat /dev/zero >disk/filler || true
        fails() {{ status=0; "$@" 2>errors || status=$?; cat errors; test $status = 1; grep -q 'No space left' errors; }}
        fails {BENCH} --report disk/page.html
        fails ./allfold hpl --dry-run --write-dat disk/saved.dat
        fails ./xhpl
        fails ./allfold manual disk/share
        fails env ALLFOLD_TRACE=disk/trace.json {BENCH}
        cmp before/page.html disk/page.html; cmp before/saved.dat disk/saved.dat; test -z "$(find disk -name '.*')"
        cp disk/trace.json ."#
    );
    folder.write("script", &script);
    folder.run("unshare --mount sh -e script").ending(0);
    serde_json::from_str::<serde_json::Value>(&folder.read("trace.json")).unwrap();
}

#[test]
fn no_output_replaces_a_file_of_another_kind() {
    let folder = Folder::new().with_dat(&one_run(8, "50", "16"));
    let (dat, page) = (folder.read("HPL.dat"), "<!DOCTYPE html>\n<title>Mine</title>\n");
    folder.write("out.txt", "notes");
    folder.write("index.html", page);
    for command in [
        "./allfold hpl --report HPL.dat",
        "./xhpl --report HPL.dat",
        "./allfold check --report index.html",
        "ln -s out.txt link; ./allfold bench barrier --report link",
        "./allfold hpl --dry-run --write-dat out.txt",
        "./xhpl",
        "sed s/out.txt/HPL.dat/ HPL.dat | ./allfold hpl /dev/stdin",
    ] {
        folder.run(command).ending(2).saying("will not replace");
    }
    folder.run(&format!("ALLFOLD_TRACE=HPL.dat {BENCH}")).ending(1).saying("is not a trace");
    assert_eq!(["HPL.dat", "out.txt", "index.html"].map(|name| folder.read(name)), [&dat, "notes", page]);
}

#[test]
fn an_output_replaces_an_earlier_one_through_a_link_and_keeps_its_permissions() {
    let folder = Folder::new().with_dat(&one_run(8, "50", "16"));
    let script = "touch kept.dat; chmod 640 kept.dat; ln -s kept.dat link
                  ./xhpl --write-dat link && ./xhpl --n 77 --write-dat link && stat -c %a kept.dat";
    assert_eq!(folder.run(script).ending(0).stdout, "640\n");
    assert!(folder.read("kept.dat").contains("\n77 ") && folder.read("out.txt").contains(" 77 "));
    let piped = folder.run("./allfold hpl --dry-run --write-dat /dev/stdout").ending(0);
    assert!(piped.stdout.starts_with("HPLinpack benchmark input file"));
}

#[test]
fn run_passes_output_on_unchanged_and_keeps_unfinished_lines_apart() {
    let folder = Folder::new();
    let script = "head -c 300000 ./allfold >data; printf '\\377' >>data
                  ./allfold run -n 1 cat data | cmp - data && ./allfold run -n 3 cat <data | cmp - data";
    folder.run(script).ending(0);
    let stdout = |arguments: &str| folder.run(&format!("./allfold run {arguments}")).ending(0).stdout;
    assert_eq!(stdout("-n 1 printf text"), "text");
    assert_eq!(stdout("-n 3 printf text"), "text\ntext\ntext");
    assert_eq!(stdout("-n 3 head -c 100 /dev/zero"), "\0".repeat(300));
}
