//! Stands in for the apiserver during the demo.

use std::sync::Arc;
use std::time::Duration;

use http::Method;
use serde_json::json;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::admission::{Answer, Review, Verdict};
use crate::net::tls::{self, Trust};
use crate::tools::client::{self, Error, Sender};

/// Keeps one connection alive until it is told to close it, and never retries.
pub(super) struct Caller {
    address: String,
    tls: TlsConnector,
    connection: Option<Sender>,
    /// The serial number of the certificate on the latest connection.
    pub(super) serial: String,
}

impl Caller {
    pub(super) fn new(address: &str, ca: Arc<Trust>) -> Self {
        Self {
            address: address.into(),
            tls: tls::client_config(Some(ca), None).into(),
            connection: None,
            serial: String::new(),
        }
    }

    pub(super) async fn create(&mut self, namespace: &str, name: &str) -> Result<Verdict, Error> {
        timeout(Duration::from_secs(10), self.call(review(namespace, name))).await?
    }

    async fn call(&mut self, body: String) -> Result<Verdict, Error> {
        let review = Review::read(&body.into()).ok_or("not a review")?;
        let mut sender = match self.connection.take() {
            Some(sender) => sender,
            None => self.connect().await?,
        };
        let response = client::send(
            &mut sender,
            Method::POST,
            "localhost",
            "/validate?timeout=10s",
            review.body().clone(),
        )
        .await?;
        let stays_open = response.headers().get("connection").is_none_or(|value| value != "close");
        self.connection = stays_open.then_some(sender);
        match Answer::judge(&review, response.status(), response.headers(), response.body()) {
            Ok(Answer::Verdict(verdict)) => Ok(verdict),
            _ => Err(format!("HTTP {}", response.status()).into()),
        }
    }

    async fn connect(&mut self) -> Result<Sender, Error> {
        let tcp = TcpStream::connect(&self.address).await?;
        tcp.set_nodelay(true)?;
        let stream = self.tls.connect("localhost".try_into()?, tcp).await?;
        let leaf = stream
            .get_ref()
            .1
            .peer_certificates()
            .and_then(<[_]>::first)
            .ok_or("no certificate")?;
        self.serial = x509_parser::parse_x509_certificate(leaf)?.1.raw_serial_as_string();
        client::over(stream).await
    }
}

/// An AdmissionReview for the creation of a ConfigMap.
pub(super) fn review(namespace: &str, name: &str) -> String {
    let request = json!({
        "uid": format!("{:032x}", fastrand::u128(..)),
        "kind": {"group": "", "version": "v1", "kind": "ConfigMap"},
        "resource": {"group": "", "version": "v1", "resource": "configmaps"},
        "name": name, "namespace": namespace, "operation": "CREATE", "userInfo": {"username": "demo"},
        "object": {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "namespace": namespace}},
    });
    json!({"kind": "AdmissionReview", "apiVersion": "admission.k8s.io/v1", "request": request})
        .to_string()
}
