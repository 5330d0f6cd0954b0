//! The commands that an operator runs. No pod needs them, so the image's build leaves them out.

mod doctor;
mod drill;
mod explain;
mod flags;
mod inject;
mod install;
mod overrides;
mod recheck;
mod report;
mod status;
mod suggest;
mod test;

use super::output;
use super::runtime::Exit;
use crate::config::Config;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Protect a running webhook, and prove that it worked. Run it again to change the image or the rules
    Install {
        #[command(flatten)]
        args: install::Args,
        #[command(flatten)]
        injection: Box<crate::tools::inject::Args>,
    },
    /// Take the proxy out of a running webhook, and leave nothing behind
    Uninstall(install::Args),
    /// Check a live cluster's webhooks, with or without the proxy
    Doctor(doctor::Args),
    /// Show what writes would get in an outage, by dry runs through the real apiserver
    Drill(drill::Args),
    /// Show the live state of every proxy: its webhook, rules, budgets and overrides
    Status(status::Args),
    /// Replace one rule's action and budget for a time, at once and in every proxy
    Override(overrides::Args),
    /// From the proxy's logs or audit logs, list what got in unchecked and what the webhook said of it later
    Report(report::Args),
    /// Send recently changed objects to the webhook as dry runs, and list those that it denies
    Recheck(recheck::Args),
    /// Print a configuration that fits the traffic which a webhook's proxies have seen
    Suggest(suggest::Args),
    /// Show which rule a review meets, and the answer it would get
    Explain(explain::Args),
    /// Run a file of cases against a configuration
    Test(test::Args),
    /// Add the proxy to a webhook's manifests, or remove it
    Inject(Box<inject::Args>),
    /// Print the configuration's JSON Schema
    Schema,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

/// `whole` describes the whole command line.
pub(super) fn run(command: Command, whole: fn() -> clap::Command) -> Exit {
    match command {
        Command::Install { args, injection } => install::run(&args, Some(&injection)),
        Command::Uninstall(args) => install::run(&args, None),
        Command::Doctor(args) => doctor::run(&args),
        Command::Drill(args) => drill::run(&args),
        Command::Status(args) => status::run(&args),
        Command::Override(args) => overrides::run(&args),
        Command::Report(args) => report::run(&args),
        Command::Recheck(args) => recheck::run(&args),
        Command::Suggest(args) => suggest::run(&args),
        Command::Explain(args) => explain::run(&args),
        Command::Test(args) => test::run(&args),
        Command::Inject(args) => inject::run(&args),
        Command::Schema => output::print_json(&Config::schema()).map(|()| true),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut whole(), "failopen", &mut script);
            output::print_raw(&script).map(|()| true)
        }
    }
}
