//! A plain HTTP/1.1 client for the commands. Like the apiserver, it never retries.

use bytes::Bytes;
use http::{Method, Request, Response};
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

pub(crate) type Sender = http1::SendRequest<Full<Bytes>>;
pub(crate) type Error = Box<dyn std::error::Error + Send + Sync>;

/// Starts HTTP/1.1 over `stream`. The connection's task ends when the sender is dropped.
pub(crate) async fn over(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> Result<Sender, Error> {
    let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    Ok(sender)
}

pub(crate) async fn send(
    sender: &mut Sender,
    method: Method,
    host: &str,
    target: &str,
    body: Bytes,
) -> Result<Response<Bytes>, Error> {
    let request = Request::builder()
        .method(method)
        .uri(target)
        .header("host", host)
        .header("content-type", "application/json");
    sender.ready().await?;
    let (head, body) = sender.send_request(request.body(Full::new(body))?).await?.into_parts();
    Ok(Response::from_parts(head, Limited::new(body, 4 << 20).collect().await?.to_bytes()))
}

/// One request without a body, on a connection of its own.
pub(crate) async fn ask(
    method: Method,
    address: &str,
    target: &str,
) -> Result<Response<Bytes>, Error> {
    send(
        &mut over(TcpStream::connect(address).await?).await?,
        method,
        address,
        target,
        Bytes::new(),
    )
    .await
}
