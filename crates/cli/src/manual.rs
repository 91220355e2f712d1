//! `allfold manual`: shell completions and man pages, from the command's own definition.

use std::path::PathBuf;
use std::process::ExitCode;

use allfold_core::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// A prefix's `share` folder
    share: PathBuf,
}

pub(crate) fn main(Arguments { share }: &Arguments) -> Result<ExitCode> {
    let folder = |name: &str| std::fs::create_dir_all(share.join(name)).map(|()| share.join(name));
    let write = || {
        for (shell, name, file) in [
            (Shell::Bash, "bash-completion/completions", "allfold"),
            (Shell::Zsh, "zsh/site-functions", "_allfold"),
            (Shell::Fish, "fish/vendor_completions.d", "allfold.fish"),
        ] {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut crate::Command::command(), "allfold", &mut script);
            std::fs::write(folder(name)?.join(file), script)?;
        }
        clap_mangen::generate_to(crate::Command::command(), folder("man/man1")?)
    };
    write().context(format_args!("write to {}", share.display())).map(|()| ExitCode::SUCCESS)
}
