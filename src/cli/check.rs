//! `failopen check`.

use std::path::PathBuf;

use super::output;
use super::runtime::Exit;
use crate::config::load_all;
use crate::text::counted;
use crate::tools::input;

#[derive(clap::Args)]
pub(super) struct Args {
    /// A configuration file (complete, or with only `rules`), or manifests with a configuration in a ConfigMap; - for standard input
    file: PathBuf,
    /// Fail on warnings too
    #[arg(long)]
    strict: bool,
}

pub(super) fn run(args: &Args) -> Exit {
    let (name, bytes) = input::read(&args.file)?;
    let mut clean = true;
    for ((config, warnings), _) in load_all(&name, &bytes)? {
        warnings.iter().for_each(|warning| output::note(&format!("warning: {warning}")));
        let warned = if warnings.is_empty() {
            String::new()
        } else {
            format!(", {}", counted(warnings.len(), "warning"))
        };
        output::print(&format!("{name}: ok, {}{warned}", counted(config.rules.len(), "rule")))?;
        clean &= warnings.is_empty();
    }
    Ok(clean || !args.strict)
}
