//! Lays out a prefix. Every path in it is relative, so that it can be moved.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::build::Built;
use crate::link;
use crate::metadata::Product;

pub(crate) const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Lays out what has been `built` under `prefix`.
pub(crate) fn install(built: &Built, prefix: &Path) -> Result<()> {
    let Built { workspace, folder: built, .. } = built;
    for product in &workspace.products {
        lay_out(product, built, prefix)?;
    }
    describe_to_cmake(&workspace.products, &prefix.join("lib/cmake/allfold"))?;
    share(&built.join("allfold"), &prefix.join("share"))
}

/// The manual, the licences, completions, and what helps to deploy.
fn share(command: &Path, folder: &Path) -> Result<()> {
    for name in ["README.md", "CHANGELOG.md", "ARCHITECTURE.md", "docs", "LICENSE-APACHE", "LICENSE-MIT"] {
        copy_tree(&crate::workspace().join(name), &folder.join("doc/allfold").join(name))?;
    }
    for name in ["ansible", "modulefiles", "slurm"] {
        copy_tree(&crate::workspace().join("deploy").join(name), &folder.join("allfold").join(name))?;
    }
    crate::run(Command::new(command).arg("manual").arg(folder))
}

fn lay_out(product: &Product, built: &Path, prefix: &Path) -> Result<()> {
    let (own, name) = (prefix.join("lib/allfold"), &product.target.name);
    if let Some(soname) = &product.install.soname {
        let folder = own.join("lib");
        copy(&built.join(product.file()), &folder.join(soname))?;
        if product.target.is_staticlib() {
            let mut archive = built.join(format!("lib{name}.a"));
            if product.install.hide_symbols {
                archive = link::hide_symbols(&archive, &built.join(product.file()))?;
            }
            if !product.install.shared_only.is_empty() {
                archive = link::without_symbols(&archive, &product.install.shared_only)?;
            }
            copy(&archive, &folder.join(format!("lib{name}.a")))?;
        }
        for alias in &product.install.links {
            symlink(soname.clone(), &folder.join(alias))?;
        }
        for other in &product.install.link_names {
            redirect_linker(&folder, other, name)?;
        }
    } else {
        copy(&built.join(name), &prefix.join("bin").join(name))?;
        for alias in &product.install.aliases {
            symlink(format!("../../../bin/{name}"), &own.join("bin").join(alias))?;
        }
    }
    copy_tree(&product.folder.join("include"), &own.join("include"))?;
    copy_tree(&product.folder.join("files"), &own)?;
    let Some(package) = &product.install.pkg_config else { return Ok(()) };
    let text = format!(
        "prefix=${{pcfiledir}}/../allfold\nincludedir=${{prefix}}/include\nlibdir=${{prefix}}/lib\n\n\
         Name: {package}\nDescription: {}\nVersion: {VERSION}\nCflags: -I${{includedir}}\n\
         Libs: -L${{libdir}} -Wl,-rpath,${{libdir}} -l{name}\nLibs.private: -ldl -lpthread -lm\n",
        product.description
    );
    write(&prefix.join(format!("lib/pkgconfig/{package}.pc")), &text)
}

/// Makes `-l{other}` mean `-l{name}`, in shared and in static links.
///
/// COSMA's libraries have no version in their sonames. So the loader would take any `libcosta.so` in
/// `folder` for the real one, whose C++ interface a program may need. It never opens an archive, and the
/// linker accepts a script under that name.
fn redirect_linker(folder: &Path, other: &str, name: &str) -> Result<()> {
    let shared = folder.join(format!("lib{other}.so"));
    if shared.read_link().is_ok_and(|target| target.to_string_lossy().starts_with(&format!("lib{name}.so"))) {
        fs::remove_file(&shared).with_context(|| format!("cannot remove {}", shared.display()))?;
    }
    write(
        &folder.join(format!("lib{other}.a")),
        &format!("/* A linker script of allfold's. */\nINPUT(-l{name})\n"),
    )
}

fn describe_to_cmake(products: &[Product], folder: &Path) -> Result<()> {
    let mut text =
        "get_filename_component(_allfold \"${CMAKE_CURRENT_LIST_DIR}/../../allfold\" ABSOLUTE)\n".to_owned();
    for install in products.iter().map(|product| &product.install) {
        let (Some(package), Some(soname)) = (&install.pkg_config, &install.soname) else { continue };
        let target = package.replacen('-', "::", 1);
        text += &format!(
            "\nif(NOT TARGET {target})\n  add_library({target} SHARED IMPORTED)\n  \
             set_target_properties({target} PROPERTIES\n    IMPORTED_LOCATION \"${{_allfold}}/lib/{soname}\"\n    \
             IMPORTED_SONAME {soname}\n    INTERFACE_INCLUDE_DIRECTORIES \"${{_allfold}}/include\")\nendif()\n"
        );
    }
    write(&folder.join("allfold-config.cmake"), &text)?;
    // Every release keeps what the earlier ones offered.
    let version = format!(
        "set(PACKAGE_VERSION {VERSION})\nif(PACKAGE_FIND_VERSION VERSION_LESS_EQUAL PACKAGE_VERSION)\n  \
         set(PACKAGE_VERSION_COMPATIBLE TRUE)\nendif()\nif(PACKAGE_FIND_VERSION VERSION_EQUAL PACKAGE_VERSION)\n  \
         set(PACKAGE_VERSION_EXACT TRUE)\nendif()\n"
    );
    write(&folder.join("allfold-config-version.cmake"), &version)
}

/// Puts a new file at `path` in one step, so that running jobs keep the old one whole.
fn replace(path: &Path, make: impl FnOnce(&Path) -> std::io::Result<()>) -> Result<()> {
    let mut temporary = path.as_os_str().to_owned();
    temporary.push(format!(".{}", std::process::id()));
    let temporary = PathBuf::from(temporary);
    let folder = path.parent().context("a file has no folder")?;
    let made = fs::create_dir_all(folder)
        .and_then(|()| make(&temporary))
        .and_then(|()| fs::rename(&temporary, path));
    made.with_context(|| format!("cannot install {}", path.display()))
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    replace(to, |temporary| fs::copy(from, temporary).map(drop))
}

fn symlink(target: String, path: &Path) -> Result<()> {
    replace(path, |temporary| std::os::unix::fs::symlink(target, temporary))
}

pub(crate) fn write(path: &Path, text: &str) -> Result<()> {
    replace(path, |temporary| fs::write(temporary, text))
}

/// Copies the contents of `from`, which a crate need not have.
fn copy_tree(from: &Path, to: &Path) -> Result<()> {
    if from.is_file() {
        return copy(from, to);
    }
    if !from.is_dir() {
        return Ok(());
    }
    for entry in from.read_dir()? {
        let entry = entry?;
        copy_tree(&entry.path(), &to.join(entry.file_name()))?;
    }
    Ok(())
}
