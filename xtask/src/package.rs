//! Wraps a prefix as a tarball, a .deb and an .rpm.

use std::env::consts::ARCH;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::install::{VERSION, write};
use crate::link::GLIBC;
use crate::run;

const SUMMARY: &str = "Collectives, OpenSHMEM, distributed GEMM and Linpack on CPUs and GPUs";
const DESCRIPTION: &str = "Drop-in libraries for NCCL, RCCL, OpenSHMEM, rocSHMEM and ScaLAPACK, and a command that checks clusters.";

/// Writes the three packages to `folder`. `prefix` must hold a portable build.
pub(crate) fn package(prefix: &Path, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    let (scratch, folder) = (tempfile::tempdir_in(folder)?, std::path::absolute(folder)?);
    let root = std::path::absolute(scratch.path())?.join("root");
    fs::create_dir(&root)?;
    run(Command::new("cp").args(["-a", "--"]).arg(prefix).arg(root.join("usr")))?;
    run(Command::new("chmod").args(["-R", "go-w,a+rX"]).arg(&root))?;
    // The tarball comes first, since the other two add files to `root`.
    tarball(&root, &folder)?;
    deb(&root, &folder)?;
    rpm(&root, &folder)
}

fn tarball(root: &Path, folder: &Path) -> Result<()> {
    let mut tar = Command::new("tar");
    tar.args([
        "--owner=0",
        "--group=0",
        "--sort=name",
        &format!("--transform=s,^usr,allfold-{VERSION},S"),
        "-czf",
    ]);
    run(tar.arg(folder.join(format!("allfold-{VERSION}-{ARCH}.tar.gz"))).arg("usr").current_dir(root))
}

fn deb(root: &Path, folder: &Path) -> Result<()> {
    let architecture = if ARCH == "aarch64" { "arm64" } else { "amd64" };
    let control = format!(
        "Package: allfold\nVersion: {VERSION}\nArchitecture: {architecture}\nMaintainer: The allfold project\n\
         Section: science\nPriority: optional\nDepends: libc6 (>= 2.{GLIBC})\nRecommends: libucx0, libpmix2\n\
         Description: {SUMMARY}\n {DESCRIPTION}\n"
    );
    write(&root.join("DEBIAN/control"), &control)?;
    run(Command::new("chmod").arg("755").arg(root.join("DEBIAN")))?;
    run(Command::new("dpkg-deb").args(["--root-owner-group", "-Zgzip", "--build"]).args([root, folder]))?;
    Ok(fs::remove_dir_all(root.join("DEBIAN"))?)
}

fn rpm(root: &Path, folder: &Path) -> Result<()> {
    // RHEL's pkg-config looks in lib64 and share, but not in lib.
    for entry in root.join("usr/lib/pkgconfig").read_dir()? {
        let entry = entry?;
        let text = fs::read_to_string(entry.path())?.replace("/../allfold", "/../../lib/allfold");
        write(&root.join("usr/share/pkgconfig").join(entry.file_name()), &text)?;
    }
    // No automatic "Provides": the package must not be taken for NCCL or ScaLAPACK.
    let spec = format!(
        "%global __os_install_post %{{nil}}\n%global _build_id_links none\n%global _binary_payload w6.gzdio\n\
         Name: allfold\nVersion: {VERSION}\nRelease: 1\nSummary: {SUMMARY}\nLicense: MIT OR Apache-2.0\n\
         AutoReqProv: no\nRequires: glibc >= 2.{GLIBC}\nRecommends: ucx, pmix\nPrefix: /usr\n\
         %description\n{DESCRIPTION}\n%files\n%defattr(-,root,root,-)\n\
         /usr/bin/allfold\n/usr/lib/allfold\n/usr/lib/cmake/allfold\n/usr/lib/pkgconfig/*\n/usr/share/pkgconfig/*\n\
         /usr/share/allfold\n/usr/share/doc/allfold\n/usr/share/man/man1/*\n/usr/share/bash-completion/completions/*\n\
         /usr/share/zsh/site-functions/*\n/usr/share/fish/vendor_completions.d/*\n"
    );
    let top = root.with_file_name("rpm");
    write(&top.join("allfold.spec"), &spec)?;
    let mut rpmbuild = Command::new("rpmbuild");
    for (name, value) in [
        ("_topdir", &*top),
        ("_rpmdir", folder),
        ("_rpmfilename", Path::new(&format!("allfold-{VERSION}-1.{ARCH}.rpm"))),
    ] {
        rpmbuild.arg("--define").arg(format!("{name} {}", value.display()));
    }
    run(rpmbuild.args(["-bb", "--quiet", "--buildroot"]).arg(root).arg(top.join("allfold.spec")))
}
