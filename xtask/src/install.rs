//! Lays out a prefix. Every path in it is relative, so that it can be moved.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::metadata::{self, Product};

pub(crate) const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Clone, Copy)]
pub(crate) enum Build {
    Release,
    Dev,
    /// With the tests, so that running them builds nothing again.
    WithTests,
}

pub(crate) fn install(prefix: &Path, build: Build) -> Result<()> {
    let workspace = metadata::read()?;
    let packages = workspace.products.iter().flat_map(|product| ["--package", &product.package]);
    let mut cargo = crate::cargo();
    cargo.arg("build");
    let profile = match build {
        Build::Release => (cargo.args(packages).arg("--release"), "release").1,
        Build::Dev => (cargo.args(packages), "debug").1,
        Build::WithTests => (cargo.args(["--workspace", "--all-targets"]), "debug").1,
    };
    crate::run(&mut cargo)?;
    let built = workspace.target_folder.join(profile);
    workspace.products.iter().try_for_each(|product| lay_out(product, &built, prefix))?;
    describe_to_cmake(&workspace.products, &prefix.join("lib/cmake/allfold"))
}

fn lay_out(product: &Product, built: &Path, prefix: &Path) -> Result<()> {
    let (own, name) = (prefix.join("lib/allfold"), &product.target.name);
    if let Some(soname) = &product.wishes.soname {
        let folder = own.join("lib");
        copy(&built.join(format!("lib{name}.so")), &folder.join(soname))?;
        if product.target.is_staticlib() {
            copy(&built.join(format!("lib{name}.a")), &folder.join(format!("lib{name}.a")))?;
        }
        for alias in &product.wishes.links {
            link(
                if alias.ends_with(".a") { format!("lib{name}.a") } else { soname.clone() },
                &folder.join(alias),
            )?;
        }
    } else {
        copy(&built.join(name), &prefix.join("bin").join(name))?;
        let alias = |alias: &String| link(format!("../../../bin/{name}"), &own.join("bin").join(alias));
        product.wishes.aliases.iter().try_for_each(alias)?;
    }
    copy_tree(&product.folder.join("include"), &own.join("include"))?;
    copy_tree(&product.folder.join("files"), &own)?;
    let Some(package) = &product.wishes.pkg_config else { return Ok(()) };
    let text = format!(
        "prefix=${{pcfiledir}}/../allfold\nincludedir=${{prefix}}/include\nlibdir=${{prefix}}/lib\n\n\
         Name: {package}\nDescription: {}\nVersion: {VERSION}\nCflags: -I${{includedir}}\n\
         Libs: -L${{libdir}} -Wl,-rpath,${{libdir}} -l{name}\nLibs.private: -ldl -lpthread -lm\n",
        product.description
    );
    write(&prefix.join(format!("lib/pkgconfig/{package}.pc")), &text)
}

fn describe_to_cmake(products: &[Product], folder: &Path) -> Result<()> {
    let mut text =
        "get_filename_component(_allfold \"${CMAKE_CURRENT_LIST_DIR}/../../allfold\" ABSOLUTE)\n".to_owned();
    for wishes in products.iter().map(|product| &product.wishes) {
        let (Some(package), Some(soname)) = (&wishes.pkg_config, &wishes.soname) else { continue };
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
    let mut draft = path.as_os_str().to_owned();
    draft.push(format!(".{}", std::process::id()));
    let draft = PathBuf::from(draft);
    let folder = path.parent().context("a file has no folder")?;
    let made = fs::create_dir_all(folder).and_then(|()| make(&draft)).and_then(|()| fs::rename(&draft, path));
    made.with_context(|| format!("cannot install {}", path.display()))
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    replace(to, |draft| fs::copy(from, draft).map(drop))
}

fn link(target: String, path: &Path) -> Result<()> {
    replace(path, |draft| std::os::unix::fs::symlink(target, draft))
}

fn write(path: &Path, text: &str) -> Result<()> {
    replace(path, |draft| fs::write(draft, text))
}

/// Copies the contents of `from`, which a crate need not have.
fn copy_tree(from: &Path, to: &Path) -> Result<()> {
    if from.is_file() {
        return copy(from, to);
    }
    for entry in from.is_dir().then(|| from.read_dir()).transpose()?.into_iter().flatten() {
        let entry = entry?;
        copy_tree(&entry.path(), &to.join(entry.file_name()))?;
    }
    Ok(())
}
