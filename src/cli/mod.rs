//! The command line: arguments in, output and an exit code out.

mod channel;
mod check;
mod demo;
mod drain;
#[cfg(feature = "operator")]
mod operator;
mod output;
mod runtime;
mod serve;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::text;

/// It is also shown for a command that is not known.
#[cfg(not(feature = "operator"))]
const IMAGE_USAGE: &str = "failopen <COMMAND>

The image has only the commands that a pod runs. For the others, install failopen on your own machine.";

/// A TLS proxy that gives Kubernetes admission webhooks a per-rule fallback.
#[derive(Parser)]
#[command(name = "failopen", version)]
#[cfg_attr(not(feature = "operator"), command(override_usage = IMAGE_USAGE))]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

/// Apart from the operator's, these are what a pod runs.
#[derive(Subcommand)]
enum Command {
    #[cfg(feature = "operator")]
    #[command(flatten)]
    Operator(operator::Command),
    /// Try the real proxy in front of a built-in webhook, with no cluster and no set-up
    #[cfg_attr(not(feature = "operator"), command(about = "Run a webhook for trials"))]
    Demo(demo::Args),
    /// Validate a configuration, bare or inside a ConfigMap manifest
    Check(check::Args),
    /// Run the proxy
    Serve(serve::Args),
    /// Start the proxy's drain and wait for it (the preStop hook)
    Drain(drain::Args),
    /// Pass a request to the proxy in this container (what suggest, status and override run there)
    #[command(hide = true)]
    Channel(channel::Args),
}

/// Runs the command named by the process's arguments.
pub fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        #[cfg(feature = "operator")]
        Command::Operator(command) => {
            operator::run(command, <Cli as clap::CommandFactory>::command)
        }
        Command::Demo(args) => demo::run(args),
        Command::Check(args) => check::run(&args),
        Command::Serve(args) => serve::run(&args),
        Command::Drain(args) => drain::run(&args),
        Command::Channel(args) => channel::run(&args),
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
