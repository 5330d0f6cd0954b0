//! The real `failopen serve`, in a folder laid out as a pod's volumes are.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::Value;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::{Ca, Reply, Server, Webhook, eventually, proxy_binary, run, swap, trusting};

/// What the tests' certificates are for, unless a test says otherwise.
pub(crate) const NAME: &str = "webhook.test.svc";

/// A proxy that has not started yet.
pub(crate) struct Plan {
    pub(crate) folder: TempDir,
    pub(crate) ca: Ca,
    name: String,
    /// More keys for `upstream` and for `tls`, each with a leading comma.
    pub(crate) upstream: String,
    pub(crate) tls: String,
    /// Shell commands to run first, such as `ulimit`.
    pub(crate) before: String,
}

pub(crate) struct Proxy {
    pub(crate) plan: Plan,
    pub(crate) server: Server,
    pub(crate) admin: SocketAddr,
    pub(crate) process: Child,
    url: String,
    lines: Arc<Mutex<Vec<String>>>,
    /// Told of each new line.
    logged: Arc<tokio::sync::Notify>,
    /// While this is locked, nobody reads the proxy's output.
    pub(crate) reading: Arc<tokio::sync::Mutex<()>>,
}

impl Plan {
    pub(crate) fn new(name: &str) -> Self {
        let (folder, ca) = (TempDir::new().unwrap(), Ca::new());
        swap(&folder.path().join("tls"), &ca.issue(name).files());
        Self {
            folder,
            ca,
            name: name.into(),
            upstream: String::new(),
            tls: String::new(),
            before: String::new(),
        }
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, text: &str) {
        std::fs::write(self.path(name), text).unwrap();
    }

    fn config(&self, url: &str, rest: &str) -> String {
        let Self { upstream, tls, .. } = self;
        format!(
            "version: 1\nlisten: 127.0.0.1:0\nadmin: 127.0.0.1:0\ntls: {{certFile: ../tls/tls.crt, keyFile: ../tls/tls.key{tls}}}\n\
             upstream: {{url: '{url}'{upstream}}}\n{rest}\n"
        )
    }

    /// Starts it without waiting for readiness. `rest` is the rest of the configuration.
    pub(crate) fn spawn(self, url: &str, rest: &str) -> Proxy {
        swap(&self.path("config"), &[("config.yaml", &self.config(url, rest))]);
        let script = format!("{}\nexec \"$0\" serve --config \"$1\"", self.before);
        let mut command = Command::new("sh");
        command.args(["-ec", &script]).arg(proxy_binary()).arg(self.path("config/config.yaml"));
        let mut process = command.stdout(Stdio::piped()).spawn().unwrap();
        let mut output =
            BufReader::new(process.stdout.take().unwrap()).lines().map_while(Result::ok);
        let (lines, reading) =
            (Arc::new(Mutex::new(Vec::new())), Arc::new(tokio::sync::Mutex::new(())));
        let records = output.by_ref().inspect(|line| lines.lock().push(line.clone()));
        let listening = records
            .map(|line| serde_json::from_str::<Value>(&line).unwrap())
            .find(|record| record["event"] == "listening");
        let [address, admin] = ["listen", "admin"].map(|key| {
            listening.as_ref().expect("it exited")[key].as_str().unwrap().parse().unwrap()
        });
        let logged = Arc::new(tokio::sync::Notify::new());
        let (kept, may_read, told) = (lines.clone(), reading.clone(), logged.clone());
        std::thread::spawn(move || {
            for line in output {
                drop(may_read.blocking_lock());
                kept.lock().push(line);
                told.notify_waiters();
            }
        });
        let server =
            Server { address, name: self.name.clone(), tls: trusting(&self.ca.pem()).into() };
        Proxy { plan: self, server, admin, process, url: url.into(), lines, logged, reading }
    }

    pub(crate) async fn start(self, webhook: &Webhook, rest: &str) -> Proxy {
        let proxy = self.spawn(&webhook.url(), rest);
        proxy.until_readyz(200).await;
        proxy
    }
}

/// A webhook that speaks TLS, and a ready proxy before it.
pub(crate) async fn start(rest: &str) -> (Webhook, Proxy) {
    start_with("", rest).await
}

/// The same, with more keys for `upstream`.
pub(crate) async fn start_with(upstream: &str, rest: &str) -> (Webhook, Proxy) {
    let webhook = Webhook::start(Some(Ca::new().issue(NAME).server()));
    let proxy = Plan { upstream: upstream.into(), ..Plan::new(NAME) }.start(&webhook, rest).await;
    (webhook, proxy)
}

/// One plain HTTP request: the status and the body.
pub(crate) async fn plain(address: SocketAddr, request: &str) -> std::io::Result<(u16, String)> {
    let (mut tcp, mut response) = (TcpStream::connect(address).await?, String::new());
    tcp.write_all(format!("{request} HTTP/1.0\r\n\r\n").as_bytes()).await?;
    tcp.read_to_string(&mut response).await?;
    let (head, body) = response.split_once("\r\n\r\n").ok_or(std::io::ErrorKind::UnexpectedEof)?;
    Ok((head[9..12].parse().unwrap(), body.into()))
}

/// The sum of the series of `failopen_{name}` that have all these labels; `None` if there is none.
pub(crate) async fn metric_if_any(admin: SocketAddr, name: &str, labels: &[&str]) -> Option<f64> {
    let (text, name) = (plain(admin, "GET /metrics").await.unwrap().1, format!("failopen_{name}"));
    let series = text.lines().filter(|line| {
        line.split(['{', ' ']).next() == Some(&name)
            && labels.iter().all(|label| line.contains(label))
    });
    series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).reduce(|a, b| a + b)
}

/// A series that is absent, or misspelt here, is an error and not a zero.
pub(crate) async fn metric(admin: SocketAddr, name: &str, labels: &[&str]) -> f64 {
    metric_if_any(admin, name, labels)
        .await
        .unwrap_or_else(|| panic!("no series of {name} has {labels:?}"))
}

impl Proxy {
    pub(crate) async fn ask(&self, review: &Value) -> Reply {
        self.server.caller().ask(review).await.unwrap()
    }

    pub(crate) async fn admin(&self, request: &str) -> (u16, String) {
        plain(self.admin, request).await.unwrap()
    }

    /// What the operator's commands would get through `pods/exec`.
    pub(crate) fn channel(&self, request: Value) -> Value {
        super::failopen(&["channel", &self.admin.port().to_string(), &request.to_string()], "")
            .json()
    }

    pub(crate) async fn until_readyz(&self, status: u16) {
        eventually("readiness to change", async || self.admin("GET /readyz").await.0 == status)
            .await;
    }

    /// Waits for the end of an outage on `/validate`, with dry runs that spend no budget.
    pub(crate) async fn until_verdicts(&self) {
        let is_verdict = |reply: Reply| ["allowed", "denied"].contains(&reply.summary().as_str());
        eventually("verdicts", async || {
            is_verdict(self.ask(&super::review("configmap-create-dry-run")).await)
        })
        .await;
    }

    pub(crate) async fn metric(&self, name: &str, labels: &[&str]) -> f64 {
        metric(self.admin, name, labels).await
    }

    pub(crate) fn config(&self, rest: &str) -> String {
        self.plan.config(&self.url, rest)
    }

    /// Swaps the configuration, and waits until it is in force.
    pub(crate) async fn configure(&self, rest: &str) {
        let in_force = self.events("configured").len();
        swap(
            &self.plan.path("config"),
            &[("config.yaml", &format!("{}# {in_force}\n", self.config(rest)))],
        );
        self.until_events("configured", in_force + 1).await;
    }

    pub(crate) fn log(&self) -> String {
        self.lines.lock().join("\n")
    }

    pub(crate) fn events(&self, event: &str) -> Vec<Value> {
        let (lines, marker) = (self.lines.lock(), format!(r#""event":"{event}""#));
        lines
            .iter()
            .filter(|line| line.contains(&marker))
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    pub(crate) async fn until_events(&self, event: &str, count: usize) -> Vec<Value> {
        let marker = format!(r#""event":"{event}""#);
        let has_all =
            || self.lines.lock().iter().filter(|it| it.contains(&marker)).count() >= count;
        super::when(&format!("{count} {event} records"), &self.logged, has_all).await;
        self.events(event)
    }

    pub(crate) fn terminate(&self) {
        self.signal("TERM");
    }

    pub(crate) fn signal(&self, name: &str) {
        run("sh", &["-c", &format!("kill -{name} {}", self.process.id())], "").ok();
    }

    pub(crate) async fn exit_code(&mut self) -> Option<i32> {
        eventually("the proxy to exit", async || self.process.try_wait().unwrap().is_some()).await;
        self.process.wait().unwrap().code()
    }

    /// A line of `/proc/PID/status`, such as `VmRSS`, in KiB.
    pub(crate) fn memory(&self, key: &str) -> u64 {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        status
            .lines()
            .find(|line| line.starts_with(key))
            .unwrap()
            .split_whitespace()
            .nth(1)
            .unwrap()
            .parse()
            .unwrap()
    }

    pub(crate) fn descriptors(&self) -> usize {
        std::fs::read_dir(format!("/proc/{}/fd", self.process.id())).unwrap().count()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
        if std::thread::panicking() {
            self.lines.lock().iter().rev().take(8).rev().for_each(|line| eprintln!("{line}"));
        }
    }
}
