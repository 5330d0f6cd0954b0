//! `failopen drain`: the preStop hook of an image with no shell.

use std::time::Duration;

use http::Method;
use tokio::time::{sleep, timeout};

use super::runtime::{Exit, block_on};
use crate::config::value::Span;
use crate::tools::client;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The proxy's admin address, on loopback
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9544")]
    admin: String,
    /// Stop waiting after this long; the proxy's own shutdown.timeout normally comes first
    #[arg(long, value_name = "DURATION", default_value = "1h")]
    timeout: Span,
}

pub(super) fn run(args: &Args) -> Exit {
    let address = match args.admin.trim_start_matches("http://").trim_end_matches('/') {
        port if port.trim_start_matches(':').parse::<u16>().is_ok() => {
            format!("127.0.0.1:{}", port.trim_start_matches(':'))
        }
        address => address.into(),
    };
    block_on(async {
        let started =
            timeout(Duration::from_secs(5), client::ask(Method::POST, &address, "/drain")).await;
        let started = started.unwrap_or_else(|elapsed| Err(elapsed.into()));
        let started = started.map_err(|error| format!("cannot reach the proxy at {address}: {error}; give its `admin` address with --admin"))?;
        if !started.status().is_success() {
            return Err(format!(
                "{address} answered {}; give the proxy's `admin` port on loopback with --admin",
                started.status()
            )
            .into());
        }
        let drained = async {
            // Retry if the admin port drops the connection, as it may when it is full. "Connection
            // refused" means that the proxy has exited, so the drain is over.
            while let Err(error) = client::ask(Method::GET, &address, "/drained").await
                && error
                    .downcast_ref::<std::io::Error>()
                    .is_none_or(|e| e.kind() != std::io::ErrorKind::ConnectionRefused)
            {
                sleep(Duration::from_millis(100)).await;
            }
        };
        timeout(args.timeout.0, drained)
            .await
            .map_err(|_| format!("the drain has not finished after {}", args.timeout))?;
        Ok(true)
    })
}
