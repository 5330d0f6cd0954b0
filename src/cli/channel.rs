//! `failopen channel`: what the operator's commands run in a proxy's container.

use super::output;
use super::runtime::{Exit, block_on};
use crate::net::channel::Channel;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The proxy's admin port, which names its channel
    port: u16,
    /// In JSON
    request: String,
}

pub(super) fn run(args: &Args) -> Exit {
    block_on(async {
        let answer = Channel::ask(args.port, args.request.as_bytes()).await.map_err(|error| {
            format!("cannot reach a proxy with the admin port {} from here: {error}", args.port)
        })?;
        output::print_raw(&answer).map(|()| true)
    })
}
