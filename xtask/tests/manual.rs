//! The README's commands, the manual's links, and installing from a git URL. Rust examples in the manual are
//! doctests of `allfold`.

use std::path::Path;
use std::process::Command;

use allfold_testkit::{have, prefix, stdout_of, workspace};

/// Release builds would take most of CI's time, so this `cargo` and this `pip` give the build that the tests
/// have. `python.rs` tests the real pip.
const CARGO: &str = r#"cargo() {
    case "$*" in
        "xtask install --prefix "*) "$XTASK" "${@:2}" --help >/dev/null; cp -a "$PREFIX" "$4" ;;
        "xtask test") "$XTASK" test --help >/dev/null ;;
        *) return 1 ;;
    esac
}
pip() {
    test "$*" = "install ." && PATH=$PREFIX/bin:$PATH
}"#;

#[test]
fn the_readme_s_commands_work() {
    let Some(prefix) = prefix() else { return };
    let (readme, home) = (include_str!("../../README.md"), tempfile::tempdir().unwrap());
    let commands: String =
        readme.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap()).collect();
    let mut bash = Command::new("bash");
    bash.arg("-ec").arg(format!("{CARGO}\n{commands}")).current_dir(&home);
    let said = stdout_of(
        bash.env("HOME", home.path()).env("PREFIX", prefix).env("XTASK", env!("CARGO_BIN_EXE_xtask")),
    );
    assert!(["checks passed", " UCX ", "busbw", "PASSED"].iter().all(|words| said.contains(words)), "{said}");
    assert!(home.path().join("hpl.html").exists());
}

/// The anchors that GitHub gives to the headings of `page`.
fn anchors(page: &Path) -> Vec<String> {
    let text = std::fs::read_to_string(page).unwrap();
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
    };
    text.lines().filter(|line| line.starts_with('#')).map(anchor).collect()
}

#[test]
fn every_link_in_the_manual_leads_to_a_file_and_a_heading() {
    let pages = workspace().join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    for page in pages
        .filter(|page| page.extension().is_some_and(|end| end == "md"))
        .chain(["README.md", "CHANGELOG.md", "ARCHITECTURE.md"].map(|name| workspace().join(name)))
    {
        let text = std::fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.starts_with("https:")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let is_valid = target.exists()
                && (anchor.is_empty() || anchors(&target).iter().any(|known| known == anchor));
            assert!(is_valid, "{} links to {link}", page.display());
        }
    }
}

/// Optimises only the linear algebra kernels, which saves minutes of build time.
const KERNELS: &str = "--config profile.dev.package.allfold-linalg.opt-level=1";

/// It installs what has been committed.
#[test]
fn a_git_url_gives_the_command_and_the_crate() {
    if prefix().is_none() || !have(&["git"]) {
        return;
    }
    let (folder, url) = (tempfile::tempdir().unwrap(), format!("file://{}", workspace().display()));
    // Cargo would take the crates that it has built from another commit for those of this one.
    let commit = stdout_of(Command::new("git").args(["rev-parse", "HEAD"]).current_dir(workspace()));
    let builds = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("git");
    let target = builds.join(commit.trim());
    if builds.exists() && !target.exists() {
        std::fs::remove_dir_all(&builds).unwrap();
    }
    let cargo = |line: &str| {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(line.split(' ')).current_dir(&folder).env("CARGO_TARGET_DIR", &target);
        cargo
            .env("CARGO_PROFILE_DEV_OPT_LEVEL", "0")
            .env("CARGO_PROFILE_DEV_DEBUG", "false")
            .env("CARGO_INCREMENTAL", "0");
        cargo
    };
    stdout_of(cargo(&format!("install --locked --debug --root . {KERNELS} allfold-cli --git")).arg(&url));
    assert!(
        stdout_of(Command::new(folder.path().join("bin/allfold")).arg("check").current_dir(&folder))
            .contains("checks passed")
    );

    stdout_of(&mut cargo("init --vcs none --name outside"));
    stdout_of(cargo("add allfold --git").arg(&url));
    let example =
        include_str!("../../README.md").split("```rust\n").nth(1).unwrap().split("```").next().unwrap();
    std::fs::write(folder.path().join("src/main.rs"), example).unwrap();
    std::fs::copy(workspace().join("Cargo.lock"), folder.path().join("Cargo.lock")).unwrap();
    assert_eq!(stdout_of(&mut cargo("run --quiet")), "rank 0 of 1 has 1\n");
}
