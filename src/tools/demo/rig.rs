//! The demo's certificates, configuration, webhook and proxy process.

use std::fs;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use http::Method;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::Value;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};

use super::Print;
use super::webhook::{self, Behaviour, Fault, Webhook};
use crate::net::tls::Chain;
use crate::tools::{Error, client};

pub(super) const RULES: &str = "\
rules:
  - name: control-plane
    match: {namespaces: [kube-system]}
    timeout: 500ms
    fallback: allow
  - name: payments
    match: {namespaces: [payments]}
    timeout: 1s
    fallback: {action: deny, message: payments are frozen until validation is back}
";

const TIMEOUT: Duration = Duration::from_secs(20);

pub(super) struct Rig {
    pub(super) webhook: Arc<Webhook>,
    folder: TempDir,
    ca: CertifiedIssuer<'static, KeyPair>,
}

/// A `failopen serve` process, which is killed when this is dropped.
pub(super) struct Proxy {
    pub(super) listen: String,
    pub(super) admin: String,
    _process: Child,
}

impl Rig {
    pub(super) fn new() -> Result<Self, Error> {
        let folder = tempfile::Builder::new().prefix("failopen-demo-").tempdir()?;
        let mut ca = CertificateParams::default();
        ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        ca.distinguished_name.push(DnType::CommonName, "failopen demo CA");
        let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate()?)?;
        fs::write(folder.path().join("ca.crt"), ca.pem())?;
        issue(&ca, &folder)?;
        let loopback = "127.0.0.1:0".parse()?;
        let webhook = Webhook::start(webhook::Args {
            listen: loopback,
            control: loopback,
            cert_file: Some(folder.path().join("tls.crt")),
            key_file: Some(folder.path().join("tls.key")),
            warm_up: Default::default(),
            behaviour: Behaviour::HEALTHY,
        })?;
        let config = format!(
            "version: 1\nlisten: 127.0.0.1:0\nadmin: 127.0.0.1:0\ntls: {{certFile: tls.crt, keyFile: tls.key}}\n\
             upstream: {{url: \"https://{}\"}}\n{RULES}",
            webhook.address
        );
        fs::write(folder.path().join("config.yaml"), config)?;
        Ok(Self { webhook, folder, ca })
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(super) fn set_fault(&self, fault: Fault) {
        self.webhook.behaviour.send_modify(|behaviour| behaviour.fault = fault);
    }

    /// Overwrites the serving pair, and returns the new serial number.
    pub(super) fn rotate(&self) -> Result<String, Error> {
        issue(&self.ca, &self.folder)
    }

    /// Starts the real proxy and waits until it is ready. With `echo`, its log is shown.
    pub(super) async fn start_proxy(&self, echo: Option<Print>) -> Result<Proxy, Error> {
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args(["serve", "--log-format=json", "--log-level=info", "--config"])
            .arg(self.path("config.yaml"));
        // Its own process group keeps Ctrl-C from reaching the proxy. The demo kills it on exit.
        let mut process =
            command.stdout(Stdio::piped()).process_group(0).kill_on_drop(true).spawn()?;
        let mut log =
            BufReader::new(process.stdout.take().ok_or("the proxy has no output")?).lines();
        let (listen, admin) = loop {
            let line =
                timeout(TIMEOUT, log.next_line()).await??.ok_or("the proxy exited at start")?;
            let record: Value = serde_json::from_str(&line)?;
            if let (Some(listen), Some(admin)) =
                (record["listen"].as_str(), record["admin"].as_str())
            {
                break (listen.to_owned(), admin.to_owned());
            }
        };
        tokio::spawn(async move {
            while let Ok(Some(line)) = log.next_line().await {
                if let Some(print) = echo {
                    let _ = print(&line);
                }
            }
        });
        let proxy = Proxy { listen, admin, _process: process };
        proxy.until_ready(true).await?;
        Ok(proxy)
    }
}

impl Proxy {
    pub(super) async fn until_ready(&self, ready: bool) -> Result<(), Error> {
        let reached = async {
            while client::ask(Method::GET, &self.admin, "/readyz")
                .await
                .is_ok_and(|r| r.status().is_success())
                != ready
            {
                sleep(Duration::from_millis(20)).await;
            }
        };
        Ok(timeout(TIMEOUT, reached).await.map_err(|_| "the proxy's readiness did not change")?)
    }
}

fn issue(ca: &CertifiedIssuer<KeyPair>, folder: &TempDir) -> Result<String, Error> {
    let (key, mut leaf) =
        (KeyPair::generate()?, CertificateParams::new(["localhost".into(), "127.0.0.1".into()])?);
    leaf.serial_number = Some(fastrand::u64(1 << 24..1 << 31).into());
    let pem = leaf.signed_by(&key, ca)?.pem();
    fs::write(folder.path().join("tls.crt"), &pem)?;
    fs::write(folder.path().join("tls.key"), key.serialize_pem())?;
    Ok(Chain::from_pem(pem.as_bytes())?.serial)
}
