//! Builds the command, the libraries and the Python module, in one run of cargo.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::link;
use crate::metadata::{self, Workspace};

/// The package of the Python module, and the name of its crate.
const PYTHON_PACKAGE: &str = "allfold-python";
const PYTHON_CRATE: &str = "_native";

#[derive(Clone, Copy)]
pub(crate) enum Profile {
    Release,
    Dev,
    /// With the tests, so that running them builds nothing again.
    WithTests,
}

impl Profile {
    pub(crate) fn dev_if(dev: bool) -> Self {
        if dev { Self::Dev } else { Self::Release }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Build {
    pub profile: Profile,
    /// Whether everything must run on the oldest glibc that packages promise.
    pub portable: bool,
    pub with_python: bool,
}

/// A finished build.
pub(crate) struct Built {
    pub build: Build,
    pub workspace: Workspace,
    /// Where cargo has put the programs and libraries.
    pub folder: PathBuf,
}

impl Build {
    pub(crate) fn run(self) -> Result<Built> {
        let workspace = metadata::read()?;
        let folder = if matches!(self.profile, Profile::Release) { "release" } else { "debug" };
        let built = Built { build: self, folder: workspace.target_folder.join(folder), workspace };
        crate::run(&mut built.command()?)?;
        // An earlier build may have linked them, which cargo cannot tell.
        if self.portable && built.needs_newer_glibc()? {
            crate::run(crate::cargo().args(["clean", "--profile", built.profile()]).args(built.packages()))?;
            crate::run(&mut built.command()?)?;
            ensure!(
                !built.needs_newer_glibc()?,
                "a program needs a glibc after 2.{}: is cargo set to use another linker than cc?",
                link::GLIBC
            );
        }
        Ok(built)
    }
}

impl Built {
    /// The `cargo build` that makes it.
    pub(crate) fn command(&self) -> Result<Command> {
        let mut cargo = crate::cargo();
        cargo.args(["build", "--profile", self.profile()]);
        match self.build.profile {
            Profile::WithTests => cargo.args(["--workspace", "--all-targets"]),
            _ => cargo.args(self.packages()),
        };
        if self.build.portable {
            let products = self.workspace.products.iter().map(|product| &*product.target.name);
            let crates: Vec<&str> = products.chain([PYTHON_CRATE]).collect();
            link::against_old_glibc(&mut cargo, &crates, &self.workspace.target_folder)?;
        }
        Ok(cargo)
    }

    fn profile(&self) -> &'static str {
        if matches!(self.build.profile, Profile::Release) { "release" } else { "dev" }
    }

    /// The arguments that select its packages.
    fn packages(&self) -> impl Iterator<Item = &str> {
        let products = self.workspace.products.iter().map(|product| &*product.package);
        products.chain(self.build.with_python.then_some(PYTHON_PACKAGE)).flat_map(|name| ["--package", name])
    }

    fn needs_newer_glibc(&self) -> Result<bool> {
        let products = self.workspace.products.iter().map(|product| product.file());
        for file in products.chain(self.build.with_python.then(|| format!("lib{PYTHON_CRATE}.so"))) {
            if link::glibc_needed(&self.folder.join(file))? > link::GLIBC {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
