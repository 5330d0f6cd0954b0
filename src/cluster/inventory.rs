//! The commands' requests to a cluster.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::OptionFuture;
use http::header::CONTENT_TYPE;
use http::{Method, StatusCode};
use http_body_util::{BodyExt, Limited};
use k8s_openapi::api::core::v1::Pod;
use kube::api::AttachParams;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};

use super::error::ApiError;
use crate::text;

const TIMEOUT: Duration = Duration::from_secs(20);

/// A hung webhook may hold a write for 30 s.
const WRITE_TIMEOUT: Duration = Duration::from_secs(35);

#[derive(Clone)]
pub(crate) struct Inventory {
    client: Client,
    /// Those that impersonate another user.
    headers: Vec<(&'static str, String)>,
}

#[derive(clap::Args, Clone, Default)]
#[command(about = None, long_about = None)]
pub(crate) struct Access {
    /// Default: $KUBECONFIG, then ~/.kube/config, then the pod's service account
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
}

/// What came of a request that the apiserver was to pass on to a Service.
pub(crate) enum Reached {
    Answer,
    /// The message of an error from something on the way.
    Status(String),
    /// For this many seconds.
    Silence(u64),
}

#[derive(serde::Deserialize)]
struct List<T> {
    items: Vec<T>,
}

impl Inventory {
    pub(crate) async fn connect(access: &Access) -> Result<Self, String> {
        let connected = async {
            let options =
                KubeConfigOptions { context: access.context.clone(), ..Default::default() };
            let mut config = match &access.kubeconfig {
                Some(path) => {
                    Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await?
                }
                None if options.context.is_some() => Config::from_kubeconfig(&options).await?,
                None => Config::infer().await?,
            };
            if is_loopback(&config.cluster_url) {
                config.proxy_url.take_if(|proxy| is_from_environment(proxy));
            }
            Ok::<_, Box<dyn std::error::Error>>(client(config)?)
        };
        let unusable = |error: Box<dyn std::error::Error>| {
            format!("no cluster to look at: {}; name one with --kubeconfig", text::chain(&*error))
        };
        connected.await.map(Self::of).map_err(unusable)
    }

    pub(super) fn of(client: Client) -> Self {
        Self { client, headers: Vec::new() }
    }

    /// For writes as this user, or with none as the caller.
    pub(crate) fn as_user(&self, user: Option<&str>, groups: &[String]) -> Self {
        let user = user.map(|user| ("impersonate-user", user.to_owned()));
        let groups = groups.iter().map(|group| ("impersonate-group", group.clone()));
        Self { client: self.client.clone(), headers: user.into_iter().chain(groups).collect() }
    }

    /// For writes as the controller of this kind of object.
    pub(crate) fn as_controller(&self, kind: &str) -> Self {
        let name = kind.to_lowercase().replace("daemonset", "daemon-set");
        self.as_user(Some(&format!("system:serviceaccount:kube-system:{name}-controller")), &[])
    }

    /// `path` is under the `proxy` of a Service or a pod.
    pub(crate) async fn reach(&self, path: &str, seconds: u64) -> Reached {
        match tokio::time::timeout(Duration::from_secs(seconds), self.send(path, None, 1 << 20))
            .await
        {
            Err(_) => Reached::Silence(seconds),
            Ok(Err(error)) => Reached::Status(error),
            Ok(Ok(answer)) => {
                status_message(answer.body()).map_or(Reached::Answer, Reached::Status)
            }
        }
    }

    /// A GET, or a POST of this JSON, and an answer of up to `most` bytes. The caller bounds the time.
    pub(crate) async fn send(
        &self,
        path: &str,
        json: Option<Vec<u8>>,
        most: usize,
    ) -> Result<http::Response<Bytes>, String> {
        let method = if json.is_some() { Method::POST } else { Method::GET };
        self.exchange(method, path, json.unwrap_or_default(), most).await
    }

    /// The answer to a POST, PUT, DELETE or merge patch, whatever its status.
    pub(crate) async fn try_write(
        &self,
        method: Method,
        path: &str,
        body: &Value,
    ) -> Result<http::Response<Bytes>, String> {
        let body = if body.is_null() { Vec::new() } else { body.to_string().into() };
        let answer =
            tokio::time::timeout(WRITE_TIMEOUT, self.exchange(method, path, body, 8 << 20));
        answer.await.map_err(|_| format!("no answer in {} s", WRITE_TIMEOUT.as_secs()))?
    }

    /// The object as it was written. To delete what is not there is no error.
    pub(crate) async fn write(
        &self,
        method: Method,
        path: &str,
        body: &Value,
    ) -> Result<Value, ApiError> {
        let is_deletion = method == Method::DELETE;
        let answer = self.try_write(method, path, body).await.map_err(ApiError::Unanswered)?;
        if answer.status().is_success() || (is_deletion && answer.status() == 404) {
            return Ok(serde_json::from_slice(answer.body()).unwrap_or_default());
        }
        let status = answer.status();
        let message = status_message(answer.body()).unwrap_or(format!("HTTP {status}"));
        Err(ApiError::Refused { status, message })
    }

    async fn exchange(
        &self,
        method: Method,
        path: &str,
        body: Vec<u8>,
        most: usize,
    ) -> Result<http::Response<Bytes>, String> {
        let media = match method {
            Method::PATCH => "application/merge-patch+json",
            _ => "application/json",
        };
        let answer = async {
            let request =
                http::Request::builder().method(method).uri(path).header(CONTENT_TYPE, media);
            let request = self
                .headers
                .iter()
                .fold(request, |request, (name, value)| request.header(*name, value));
            let (head, body) = self.client.send(request.body(body.into())?).await?.into_parts();
            let body = Limited::new(body, most).collect().await?.to_bytes();
            Ok::<_, Box<dyn std::error::Error + Send + Sync>>(http::Response::from_parts(
                head, body,
            ))
        };
        answer.await.map_err(|error| text::chain(&*error))
    }

    /// A connection to a port of a pod, from inside that pod. The caller bounds the time.
    pub(crate) async fn forward(
        &self,
        [namespace, pod]: [&str; 2],
        port: u16,
    ) -> Result<impl AsyncRead + AsyncWrite + Unpin + use<>, String> {
        let pods = Api::<Pod>::namespaced(self.client.clone(), namespace);
        let mut forwarder = pods.portforward(pod, &[port]).await.map_err(|error| {
            format!(
                "{}; this needs the rights to get and create pods/portforward",
                text::chain(&error)
            )
        })?;
        forwarder.take_stream(port).ok_or("the port was not forwarded".into())
    }

    /// The caller's name, as the apiserver knows it. A webhook on all resources is asked about this
    /// too, so it may hang.
    pub(crate) async fn user(&self) -> Option<String> {
        let question = br#"{"apiVersion":"authentication.k8s.io/v1","kind":"SelfSubjectReview"}"#;
        let answer = self.send(
            "/apis/authentication.k8s.io/v1/selfsubjectreviews",
            Some(question.into()),
            1 << 20,
        );
        let answer: Value = serde_json::from_slice(answer.await.ok()?.body()).ok()?;
        answer["status"]["userInfo"]["username"].as_str().map(String::from)
    }

    /// What `command` prints in a container, up to `most` bytes. This writes no object.
    pub(crate) async fn exec(
        &self,
        [namespace, pod, container]: [&str; 3],
        command: &[&str],
        most: u64,
    ) -> Result<Vec<u8>, String> {
        let pods = Api::<Pod>::namespaced(self.client.clone(), namespace);
        let read = async |stream: Option<Box<dyn AsyncRead + Unpin>>| {
            let mut bytes = Vec::new();
            stream?.take(most).read_to_end(&mut bytes).await.ok().map(|_| bytes)
        };
        let run = async {
            let options = AttachParams::default().container(container);
            let mut process = pods.exec(pod, command.to_vec(), &options).await.map_err(|error| match error {
                kube::Error::UpgradeConnection(error) => {
                    format!("{error}; this needs the rights to get and create pods/exec, and a webhook that sees pods/exec must admit it, as `preset: control-plane` does")
                }
                other => text::chain(&other),
            })?;
            let (out, err) = (
                process.stdout().map(|it| Box::new(it) as _),
                process.stderr().map(|it| Box::new(it) as _),
            );
            let (out, err) = tokio::join!(read(out), read(err));
            match out.filter(|out| !out.is_empty()) {
                Some(out) => Ok(out),
                None => {
                    let err = String::from_utf8_lossy(&err.unwrap_or_default())
                        .lines()
                        .next()
                        .map(String::from);
                    let status = OptionFuture::from(process.take_status()).await.flatten();
                    Err(err
                        .or(status.and_then(|status| status.message))
                        .unwrap_or("it printed nothing".into()))
                }
            }
        };
        tokio::time::timeout(TIMEOUT, run)
            .await
            .map_err(|_| format!("no answer in {} s", TIMEOUT.as_secs()))?
    }

    /// The object at an API path; `None` if there is none.
    pub(crate) async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>, String> {
        Ok(self.try_get(path).await?)
    }

    /// The same, for a caller that tells failures apart.
    pub(crate) async fn try_get<T: DeserializeOwned>(
        &self,
        path: &str,
    ) -> Result<Option<T>, ApiError> {
        self.read(path, |request| self.client.request(request)).await
    }

    /// The same, for what is not an object, such as a log.
    pub(crate) async fn text(&self, path: &str) -> Result<Option<String>, String> {
        Ok(self.read(path, |request| self.client.request_text(request)).await?)
    }

    async fn read<T, F: Future<Output = kube::Result<T>>>(
        &self,
        path: &str,
        send: impl FnOnce(http::Request<Vec<u8>>) -> F,
    ) -> Result<Option<T>, ApiError> {
        let unanswered = |why: String| ApiError::Unanswered(format!("{path}: {why}"));
        let request = http::Request::get(path).body(Vec::new());
        let request = request.map_err(|error| unanswered(error.to_string()))?;
        match tokio::time::timeout(TIMEOUT, send(request)).await {
            Ok(Ok(object)) => Ok(Some(object)),
            Ok(Err(kube::Error::Api(status))) if status.code == 404 => Ok(None),
            Ok(Err(kube::Error::Api(status))) => Err(ApiError::Refused {
                status: StatusCode::from_u16(status.code).unwrap_or_default(),
                message: status.message,
            }),
            Ok(Err(error)) => Err(unanswered(text::chain(&error))),
            Err(_) => Err(unanswered(format!("no answer in {} s", TIMEOUT.as_secs()))),
        }
    }

    pub(crate) async fn list<T: DeserializeOwned>(&self, path: &str) -> Result<Vec<T>, String> {
        Ok(self.get::<List<T>>(path).await?.map(|list| list.items).unwrap_or_default())
    }
}

impl Access {
    /// What the kubeconfig calls its user.
    pub(crate) fn user(&self) -> Option<String> {
        let config =
            self.kubeconfig.as_ref().map_or_else(Kubeconfig::read, Kubeconfig::read_from).ok()?;
        let name = self.context.clone().or(config.current_context)?;
        config.contexts.into_iter().find(|it| it.name == name)?.context?.user
    }
}

/// By default, kube retries a 429, 503 or 504 for longer than any of our timeouts, which hides the error.
fn client(mut config: Config) -> kube::Result<Client> {
    config.default_retry = false;
    Client::try_from(config)
}

/// For the proxy's own account.
pub(super) async fn own_client() -> kube::Result<Client> {
    client(Config::infer().await.map_err(kube::Error::InferConfig)?)
}

/// The API path of a list. `namespace` is empty for the whole cluster.
pub(crate) fn collection(api_version: &str, namespace: &str, resource: &str) -> String {
    let root = if api_version.contains('/') { "apis" } else { "api" };
    let within =
        if namespace.is_empty() { String::new() } else { format!("/namespaces/{namespace}") };
    format!("/{root}/{api_version}{within}/{resource}")
}

/// The message of a body that is a `Status`.
pub(crate) fn status_message(body: &[u8]) -> Option<String> {
    let status = serde_json::from_slice::<Value>(body).ok().filter(|it| it["kind"] == "Status")?;
    Some(status["message"].as_str().unwrap_or_default().into())
}

/// kubectl never sends these through the proxy that its environment names.
fn is_loopback(server: &http::Uri) -> bool {
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

fn is_from_environment(proxy: &http::Uri) -> bool {
    let mut named =
        ["HTTPS_PROXY", "https_proxy"].into_iter().filter_map(|it| std::env::var(it).ok());
    named.any(|url| url.parse::<http::Uri>().is_ok_and(|url| url == *proxy))
}
