//! What each crate's `[package.metadata.install]` asks for.

use std::path::PathBuf;

use anyhow::{Context, Result};
use cargo_metadata::{MetadataCommand, Target};
use serde::Deserialize;

/// The `install` table.
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) struct InstallTable {
    /// The shared library's file name. A crate without one is a command.
    pub soname: Option<String>,
    /// Other names for the library.
    #[serde(default)]
    pub links: Vec<String>,
    /// Names of other projects' libraries, for which the linker's `-l` finds this one, but the loader does not.
    #[serde(default)]
    pub link_names: Vec<String>,
    /// The name of its pkg-config file: `allfold-`, then the name of its CMake target.
    pub pkg_config: Option<String>,
    /// Whether the static library hides all but its interface, so that it links beside another Rust library.
    #[serde(default)]
    pub hide_symbols: bool,
    /// Whether only linkers use its `links`. The wheel then has scripts for them, instead of copies.
    #[serde(default)]
    pub linked_only: bool,
    /// Patterns of the symbols that the archive leaves undefined.
    #[serde(default)]
    pub shared_only: Vec<String>,
    /// Other names for the command, in `lib/allfold/bin`.
    #[serde(default)]
    pub aliases: Vec<String>,
}

/// A crate that is installed.
pub(crate) struct Product {
    pub package: String,
    pub description: String,
    /// Its `include` goes to `lib/allfold/include`, and the contents of its `files` to `lib/allfold`.
    pub folder: PathBuf,
    pub target: Target,
    pub install: InstallTable,
}

impl Product {
    /// What cargo calls the program or the shared library.
    pub(crate) fn file(&self) -> String {
        if self.install.soname.is_some() {
            format!("lib{}.so", self.target.name)
        } else {
            self.target.name.clone()
        }
    }
}

pub(crate) struct Workspace {
    pub products: Vec<Product>,
    pub target_folder: PathBuf,
}

pub(crate) fn read() -> Result<Workspace> {
    let metadata = MetadataCommand::new().current_dir(crate::workspace()).no_deps().exec()?;
    let mut products = Vec::new();
    for package in metadata.packages {
        let Some(table) = package.metadata.get("install") else { continue };
        let built = |target: &&Target| target.is_cdylib() || target.is_bin();
        products.push(Product {
            install: InstallTable::deserialize(table)
                .with_context(|| format!("in {}", package.manifest_path))?,
            target: package.targets.iter().find(built).context("an installed crate builds nothing")?.clone(),
            folder: package.manifest_path.parent().context("a manifest has no folder")?.into(),
            description: package.description.unwrap_or_default(),
            package: package.name.to_string(),
        });
    }
    Ok(Workspace { products, target_folder: metadata.target_directory.into() })
}
