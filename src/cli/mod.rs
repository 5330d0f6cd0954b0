//! The command line: arguments in, output and an exit code out.

mod channel;
mod check;
mod demo;
mod doctor;
mod drain;
mod drill;
mod explain;
mod inject;
mod install;
mod output;
mod overrides;
mod recheck;
mod report;
mod serve;
mod status;
mod suggest;
mod test;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use jiff::Timestamp;

use crate::config::Config;
use crate::config::value::Span;
use crate::text;
use crate::tools::Error;

/// Whether the command found all to be well, or why it could not tell.
type Outcome = Result<bool, Error>;

/// A TLS proxy that gives Kubernetes admission webhooks a per-rule fallback.
#[derive(Parser)]
#[command(name = "failopen", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Protect a running webhook, and prove that it worked. Run it again to change the image or the rules
    Install {
        #[command(flatten)]
        args: install::Args,
        #[command(flatten)]
        injection: Box<crate::tools::inject::Args>,
    },
    /// Take the proxy out of a running webhook, and leave nothing behind
    Uninstall(install::Args),
    /// Run the proxy
    Serve(serve::Args),
    /// Try the real proxy in front of a built-in webhook, with no cluster and no set-up
    Demo(demo::Args),
    /// Print a configuration that fits the traffic which a webhook's proxies have seen
    Suggest(suggest::Args),
    /// Validate a configuration, bare or inside a ConfigMap manifest
    Check(check::Args),
    /// Show which rule a review meets, and the answer it would get
    Explain(explain::Args),
    /// Run a file of cases against a configuration
    Test(test::Args),
    /// Start the proxy's drain and wait for it (the preStop hook)
    Drain(drain::Args),
    /// Add the proxy to a webhook's manifests, or remove it
    Inject(Box<inject::Args>),
    /// Check a live cluster's webhooks, with or without the proxy
    Doctor(doctor::Args),
    /// Show what writes would get in an outage, by dry runs through the real apiserver
    Drill(drill::Args),
    /// Show the live state of every proxy: its webhook, rules, budgets and overrides
    Status(status::Args),
    /// Replace one rule's action and budget for a time, at once and in every proxy
    Override(overrides::Args),
    /// Send recently changed objects to the webhook as dry runs, and list those that it denies
    Recheck(recheck::Args),
    /// From the proxy's logs or audit logs, list what got in unchecked and what the webhook said of it later
    Report(report::Args),
    /// Pass a request to the proxy in this container (what suggest, status and override run there)
    #[command(hide = true)]
    Channel(channel::Args),
    /// Print the configuration's JSON Schema
    Schema,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Output {
    Text,
    Json,
}

/// Runs the command named by the process's arguments.
pub fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Install { args, injection } => install::run(&args, Some(&injection)),
        Command::Uninstall(args) => install::run(&args, None),
        Command::Serve(args) => serve::run(&args),
        Command::Demo(args) => demo::run(args),
        Command::Suggest(args) => suggest::run(&args),
        Command::Channel(args) => channel::run(&args),
        Command::Check(args) => check::run(&args),
        Command::Explain(args) => explain::run(&args),
        Command::Test(args) => test::run(&args),
        Command::Drain(args) => drain::run(&args),
        Command::Inject(args) => inject::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Drill(args) => drill::run(&args),
        Command::Status(args) => status::run(&args),
        Command::Override(args) => overrides::run(&args),
        Command::Recheck(args) => recheck::run(&args),
        Command::Report(args) => report::run(&args),
        Command::Schema => output::print_json(&Config::schema()).map(|()| true),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "failopen", &mut script);
            output::print_raw(&script).map(|()| true)
        }
    };
    match outcome {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            output::note(&format!("error: {}", text::chain(&*error)));
            ExitCode::FAILURE
        }
    }
}

/// A time, given as such or by how long ago it was.
fn moment(text: &str) -> Result<Timestamp, &'static str> {
    let ago = text.parse::<Span>().map(|ago| Timestamp::now() - ago.0);
    ago.or(text.parse())
        .map_err(|_| "write a duration such as 2h, or a time such as 2027-01-31T09:00:00Z")
}

/// Runs `work` on as many threads as the CPU limit is worth. A sidecar has no use for more than four.
fn block_on(work: impl Future<Output = Outcome>) -> Outcome {
    let mut builder = match std::thread::available_parallelism().map_or(1, usize::from) {
        1 => tokio::runtime::Builder::new_current_thread(),
        cores => {
            let mut builder = tokio::runtime::Builder::new_multi_thread();
            builder.worker_threads(cores.min(4));
            builder
        }
    };
    // The blocking threads only resolve names, and parse one large review at a time.
    let runtime = builder.max_blocking_threads(8).enable_all().build()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome
}
