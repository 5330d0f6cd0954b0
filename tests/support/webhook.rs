//! A webhook that writes whatever bytes its script says.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use base64::Engine;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpSocket;
use tokio::sync::{Notify, Semaphore};
use tokio::task::{JoinHandle, JoinSet};
use tokio_rustls::TlsAcceptor;

use super::{Instant, ms, sleep, when};

pub(crate) struct Webhook {
    pub(crate) port: u16,
    pub(crate) tls: Option<Arc<rustls::ServerConfig>>,
    pub(crate) state: Arc<State>,
    task: Mutex<Option<JoinHandle<()>>>,
    /// Bound and never listening, so that the port stays ours while connections are refused.
    _reserved: TcpSocket,
}

type Script = Arc<dyn Fn(&Seen) -> Act + Send + Sync>;

pub(crate) struct State {
    script: Mutex<Script>,
    pub(crate) seen: Mutex<Vec<Arc<Seen>>>,
    pub(crate) connections: AtomicUsize,
    /// Probes are not counted.
    pub(crate) in_flight: AtomicUsize,
    pub(crate) most_in_flight: AtomicUsize,
    /// Told when a call begins or ends.
    changed: Notify,
}

pub(crate) struct Seen {
    pub(crate) head: String,
    pub(crate) body: Vec<u8>,
    /// Null unless the body is a small review.
    pub(crate) review: Value,
    /// Counts from 0 over the webhook's life.
    pub(crate) connection: usize,
    /// Counts from 0 on each connection.
    pub(crate) turn: usize,
}

#[derive(Clone)]
pub(crate) enum Act {
    Send(Vec<u8>),
    After(Duration, Box<Act>),
    /// Waits for one of the [`Workers`], and keeps it for this long.
    Work(Workers, Duration, Box<Act>),
    Drip(Vec<u8>),
    /// Sends this much and closes, with no TLS goodbye.
    Close(Vec<u8>),
    /// Sends this much and waits for the caller to leave.
    Stall(Vec<u8>),
}

/// A webhook's finite capacity. It finishes a review even if the caller has left.
#[derive(Clone)]
pub(crate) struct Workers {
    count: u32,
    /// They share their time among all reviews, as goroutines do. Otherwise it is first come, first served.
    is_time_sliced: bool,
    free: Arc<Semaphore>,
    active: Arc<AtomicU32>,
}

impl Workers {
    pub(crate) fn new(count: u32, is_time_sliced: bool) -> Self {
        let free = Semaphore::new(count as usize).into();
        Self { count, is_time_sliced, free, active: Arc::default() }
    }

    async fn work(&self, mut left: Duration) {
        if !self.is_time_sliced {
            let _worker = self.free.acquire().await;
            return sleep(left).await;
        }
        self.active.fetch_add(1, SeqCst);
        while !left.is_zero() {
            let start = Instant::now();
            sleep(ms(15)).await;
            let share = start.elapsed() * self.count / self.active.load(SeqCst).max(self.count);
            left = left.saturating_sub(share);
        }
        self.active.fetch_sub(1, SeqCst);
    }
}

pub(crate) const HANG: Act = Act::Stall(Vec::new());

pub(crate) fn http(status: u16, headers: &str, body: impl AsRef<[u8]>) -> Vec<u8> {
    let head = format!(
        "HTTP/1.1 {status} Status\r\n{headers}Content-Length: {}\r\n\r\n",
        body.as_ref().len()
    );
    [head.as_bytes(), body.as_ref()].concat()
}

/// From a body to a whole HTTP answer.
pub(crate) type Frame = fn(String) -> Vec<u8>;

/// Answers that deliver all of a body, but that hyper or Go cannot read it out of.
pub(crate) const MISFRAMINGS: [(&str, Frame); 7] = [
    ("HTTP/1.0 with chunks", |body| chunked("1.0", body.len(), &body)),
    ("a chunk size that is too small", |body| chunked("1.1", 9, &body)),
    ("a chunk size that is too large", |body| chunked("1.1", body.len() + 3, &body)),
    ("two lengths", |body| http(200, "Content-Length: 3\r\n", body)),
    ("too short a length", |body| {
        format!("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n{body}").into()
    }),
    ("an unknown encoding", |body| http(200, "Content-Encoding: base64\r\n", base64(body))),
    ("deflate", |body| {
        let mut encoder = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::best());
        std::io::Write::write_all(&mut encoder, body.as_bytes()).unwrap();
        http(200, "Content-Encoding: deflate\r\n", encoder.finish().unwrap())
    }),
];

fn chunked(version: &str, size: usize, body: &str) -> Vec<u8> {
    format!(
        "HTTP/{version} 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n{size:x}\r\n{body}\r\n0\r\n\r\n"
    )
    .into()
}

pub(crate) fn base64(bytes: impl AsRef<[u8]>) -> String {
    base64::engine::general_purpose::STANDARD.encode(bytes)
}

impl Seen {
    pub(crate) fn request(&self) -> &Value {
        &self.review["request"]
    }

    pub(crate) fn name(&self) -> &str {
        self.request()["name"].as_str().unwrap_or_default()
    }

    /// Whether it is the proxy's own dry run.
    pub(crate) fn is_probe(&self) -> bool {
        self.request()["uid"] == "failopen-confirm"
    }

    pub(crate) fn path(&self) -> &str {
        self.head.split([' ', '?']).nth(1).unwrap()
    }

    /// A review in Go's order with these `fields` in its response, and the uid unless they have one.
    pub(crate) fn body_with(&self, fields: Value) -> String {
        let mut response = json!({"uid": self.request()["uid"]});
        response.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        json!({"kind": self.review["kind"], "apiVersion": self.review["apiVersion"], "response": response}).to_string()
    }

    pub(crate) fn answer(&self, response: Value) -> Act {
        Act::Send(http(200, "Content-Type: application/json\r\n", self.body_with(response)))
    }

    pub(crate) fn allow(&self) -> Act {
        self.answer(json!({"allowed": true}))
    }

    pub(crate) fn deny(&self, message: &str) -> Act {
        self.answer(json!({"allowed": false, "status": {"code": 403, "message": message}}))
    }

    pub(crate) fn patch(&self, patch: Value) -> Act {
        self.answer(
            json!({"allowed": true, "patchType": "JSONPatch", "patch": base64(patch.to_string())}),
        )
    }

    /// The healthy default: names that start with `deny` are denied, and with `hang` never answered.
    pub(crate) fn by_name(&self) -> Act {
        match self.name() {
            name if name.starts_with("deny") => self.deny(&format!("{name} is refused")),
            name if name.starts_with("hang") => HANG,
            _ => self.allow(),
        }
    }
}

impl Act {
    pub(crate) fn after(self, millis: u64) -> Self {
        Self::After(ms(millis), self.into())
    }

    pub(crate) fn by(self, workers: &Workers, millis: u64) -> Self {
        Self::Work(workers.clone(), ms(millis), self.into())
    }
}

fn bound(port: u16) -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(([127, 0, 0, 1], port).into()).unwrap();
    socket
}

impl Webhook {
    pub(crate) fn start(tls: Option<rustls::ServerConfig>) -> Self {
        let state = State {
            script: Mutex::new(Arc::new(Seen::by_name)),
            seen: Mutex::default(),
            connections: 0.into(),
            in_flight: 0.into(),
            most_in_flight: 0.into(),
            changed: Notify::new(),
        };
        let reserved = bound(0);
        let port = reserved.local_addr().unwrap().port();
        let webhook = Self {
            port,
            tls: tls.map(Arc::new),
            state: state.into(),
            task: Mutex::default(),
            _reserved: reserved,
        };
        webhook.listen();
        webhook
    }

    pub(crate) fn url(&self) -> String {
        format!("{}://127.0.0.1:{}", if self.tls.is_some() { "https" } else { "http" }, self.port)
    }

    /// Also forgets what has been seen.
    pub(crate) fn script(&self, script: impl Fn(&Seen) -> Act + Send + Sync + 'static) {
        *self.state.script.lock() = Arc::new(script);
        self.state.seen.lock().clear();
    }

    /// Without the probes.
    pub(crate) fn seen(&self) -> Vec<Arc<Seen>> {
        self.state.seen.lock().iter().filter(|seen| !seen.is_probe()).cloned().collect()
    }

    pub(crate) fn probes(&self) -> Vec<Arc<Seen>> {
        self.state.seen.lock().iter().filter(|seen| seen.is_probe()).cloned().collect()
    }

    pub(crate) fn in_flight(&self) -> usize {
        self.state.in_flight.load(SeqCst)
    }

    /// Waits for something about the calls that it has had.
    pub(crate) async fn until(&self, what: &str, holds: impl Fn(&Self) -> bool) {
        when(what, &self.state.changed, || holds(self)).await;
    }

    /// Closes the port and every connection.
    pub(crate) async fn refuse(&self) {
        let task = self.task.lock().take().unwrap();
        task.abort();
        let _ = task.await;
    }

    pub(crate) fn listen(&self) {
        let (listener, tls, state) =
            (bound(self.port).listen(4096).unwrap(), self.tls.clone(), self.state.clone());
        *self.task.lock() = Some(tokio::spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                let (tcp, (tls, state)) =
                    (listener.accept().await.unwrap().0, (tls.clone(), state.clone()));
                let number = state.connections.fetch_add(1, SeqCst);
                tcp.set_nodelay(true).unwrap();
                while connections.try_join_next().is_some() {}
                connections.spawn(async move {
                    match tls {
                        Some(tls) => {
                            serve(TlsAcceptor::from(tls).accept(tcp).await?, number, &state).await
                        }
                        None => serve(tcp, number, &state).await,
                    }
                });
            }
        }));
    }
}

impl Drop for Webhook {
    fn drop(&mut self) {
        self.task.lock().take().inspect(|task| task.abort());
    }
}

async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    connection: usize,
    state: &State,
) -> std::io::Result<()> {
    let mut stream = BufReader::new(stream);
    for turn in 0.. {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if stream.read_line(&mut head).await? == 0 {
                return Ok(());
            }
        }
        let length = head
            .lines()
            .find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
        let mut body = vec![0; length.unwrap_or(0)];
        stream.read_exact(&mut body).await?;
        let review = if body.len() < 200_000 {
            serde_json::from_slice(&body).unwrap_or_default()
        } else {
            Value::Null
        };
        let seen = Arc::new(Seen { head, body, review, connection, turn });
        let script = state.script.lock().clone();
        let mut act = script(&seen);
        let counts = usize::from(!seen.is_probe());
        state.seen.lock().push(seen);
        state.most_in_flight.fetch_max(state.in_flight.fetch_add(counts, SeqCst) + counts, SeqCst);
        state.changed.notify_waiters();
        if let Act::Work(workers, time, then) = act {
            workers.work(time).await;
            act = *then;
        }
        while let Act::After(delay, then) = act {
            sleep(delay).await;
            act = *then;
        }
        if let Act::Stall(bytes) = &act {
            let _ = (stream.write_all(bytes).await, stream.flush().await, stream.read_u8().await);
        }
        state.in_flight.fetch_sub(counts, SeqCst);
        state.changed.notify_waiters();
        match act {
            Act::Send(bytes) => stream.write_all(&bytes).await.and(stream.flush().await)?,
            Act::Close(bytes) => return stream.write_all(&bytes).await.and(stream.flush().await),
            Act::Drip(bytes) => {
                let (head, body) = bytes
                    .split_at(bytes.windows(4).position(|end| end == b"\r\n\r\n").unwrap() + 4);
                for part in [head].into_iter().chain(body.chunks(1)) {
                    stream.write_all(part).await.and(stream.flush().await)?;
                    sleep(ms(100)).await;
                }
            }
            Act::Stall(_) | Act::After(..) | Act::Work(..) => break,
        }
    }
    Ok(())
}
