//! Packs a prefix and the Python package as one wheel, with maturin.
//!
//! pip installs the prefix as the environment's `opt/allfold`. It cannot be the environment itself, since
//! `pip install --target` drops whatever a wheel has for `lib`.

use std::env::consts::ARCH;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use crate::build::Built;
use crate::install::write;
use crate::link::{self, GLIBC};
use crate::run;

/// The folder that pyproject.toml names as `data`.
const DATA: &str = "target/wheel-data";

/// maturin would build the module alone. Its dependencies then have other features, so cargo would compile them
/// all again. This `cargo` answers maturin with the messages of the build that has been made.
const CARGO: &str =
    "#!/bin/sh\n[ \"$1\" != rustc ] || exec cat \"$0.json\"\nexec \"$ALLFOLD_CARGO\" \"$@\"\n";

/// Writes the wheel to `folder`. `prefix` must hold what has been `built`.
pub(crate) fn wheel(built: &Built, prefix: &Path, folder: &Path) -> Result<()> {
    let data = crate::workspace().join(DATA);
    stage(built, prefix, &data)?;

    let cargo = built.workspace.target_folder.join("maturin-cargo/cargo");
    write_script(&cargo, CARGO)?;
    let messages =
        built.command()?.args(["--quiet", "--message-format=json"]).stderr(Stdio::inherit()).output()?;
    ensure!(messages.status.success(), "cargo cannot list what it has built");
    fs::write(cargo.with_extension("json"), messages.stdout)?;

    // pip puts the maturin that pyproject.toml requires on the path.
    let (program, compatibility) = match link::tools().filter(|_| built.build.portable) {
        Some(tools) => (tools.join("maturin"), format!("manylinux_2_{GLIBC}")),
        None => ("maturin".into(), "linux".to_owned()),
    };
    let mut maturin = Command::new(program);
    maturin.args(["build", "--quiet", "--auditwheel", "check", "--compatibility", &compatibility]);
    // Without a target, maturin would download the dependencies of every platform.
    maturin.args(["--target", &format!("{ARCH}-unknown-linux-gnu")]);
    maturin.arg("--out").arg(std::path::absolute(folder)?).current_dir(crate::workspace());
    maturin.env("MATURIN_NO_MISSING_BUILD_BACKEND_WARNING", "1");
    run(maturin.env("CARGO", cargo).env("ALLFOLD_CARGO", env!("CARGO")))?;
    Ok(fs::remove_dir_all(data)?)
}

/// Makes the wheel's `.data` folder.
fn stage(built: &Built, prefix: &Path, data: &Path) -> Result<()> {
    if data.exists() {
        fs::remove_dir_all(data)?;
    }
    fs::create_dir_all(data.join("data/opt"))?;
    let root = data.join("data/opt/allfold");
    run(Command::new("cp").args(["--recursive", "--dereference", "--"]).args([prefix, &root]))?;
    write_script(&data.join("scripts/allfold"), &link_to("../opt/allfold/bin/allfold"))?;
    for product in &built.workspace.products {
        for alias in &product.install.aliases {
            write_script(&root.join("lib/allfold/bin").join(alias), &link_to("../../../bin/allfold"))?;
        }
        if let Some(soname) = product.install.soname.as_ref().filter(|_| product.install.linked_only) {
            for alias in &product.install.links {
                write(
                    &root.join("lib/allfold/lib").join(alias),
                    &format!("/* A linker script of allfold's. */\nINPUT({soname})\n"),
                )?;
            }
        }
        // The static libraries would be most of the wheel.
        if product.target.is_staticlib() {
            fs::remove_file(root.join(format!("lib/allfold/lib/lib{}.a", product.target.name)))?;
        }
    }
    Ok(())
}

/// A wheel has no symbolic links. This script stands in for one to the program at the relative path `target`.
fn link_to(target: &str) -> String {
    format!("#!/bin/bash\nexec -a \"$0\" \"$(dirname \"$(realpath \"$0\")\")/{target}\" \"$@\"\n")
}

fn write_script(path: &Path, text: &str) -> Result<()> {
    write(path, text)?;
    Ok(fs::set_permissions(path, fs::Permissions::from_mode(0o755))?)
}
