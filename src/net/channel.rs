//! The socket through which `failopen channel`, run in the proxy's own container, reaches the proxy.
//!
//! It is no TCP port, because a mesh or a webhook that makes calls for tenants can reach loopback.
//! It is an abstract Unix socket, because the container has no folder that it can write. The pod's
//! other containers can connect to that too, so each end checks who is at the other.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{sleep, timeout};

const LARGEST_REQUEST: u64 = 16 << 10;
pub(crate) const LARGEST_ANSWER: u64 = 16 << 20;
const TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Channel(UnixListener);

impl Channel {
    /// A pod may have two proxies, so each is known by its admin port.
    pub(crate) fn open(admin_port: u16) -> io::Result<Self> {
        UnixListener::bind(name(admin_port)?).map(Self)
    }

    /// Answers one request at a time, for as long as it is polled.
    pub(crate) async fn run(self, answer: impl Fn(&[u8]) -> Vec<u8>) {
        loop {
            let Ok((mut stream, _)) = self.0.accept().await else {
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            let exchange = async {
                check_peer(&stream)?;
                let request = receive(&mut stream, LARGEST_REQUEST).await?;
                stream.write_all(&answer(&request)).await
            };
            // The other end reports what went wrong.
            let _ = timeout(TIMEOUT, exchange).await;
        }
    }

    pub(crate) async fn ask(admin_port: u16, request: &[u8]) -> io::Result<Vec<u8>> {
        let exchange = async {
            let mut stream = UnixStream::connect(name(admin_port)?).await?;
            check_peer(&stream)?;
            stream.write_all(request).await?;
            stream.shutdown().await?;
            receive(&mut stream, LARGEST_ANSWER).await
        };
        timeout(2 * TIMEOUT, exchange).await?
    }
}

fn name(admin_port: u16) -> io::Result<String> {
    if cfg!(target_os = "linux") {
        Ok(format!("\0failopen/{admin_port}"))
    } else {
        Err(io::Error::new(io::ErrorKind::Unsupported, "only a proxy on Linux has this channel"))
    }
}

async fn receive(stream: &mut UnixStream, most: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    stream.take(most).read_to_end(&mut bytes).await.map(|_| bytes)
}

/// The same user, in the same container. Containers may share their network and their processes,
/// but never their mounts. A process that this one cannot see has the id 0, and no entry in /proc.
fn check_peer(stream: &UnixStream) -> io::Result<()> {
    let identity = |process: &str| {
        let owner =
            std::os::unix::fs::MetadataExt::uid(&std::fs::metadata(format!("/proc/{process}/"))?);
        Ok::<_, io::Error>((owner, std::fs::read_link(format!("/proc/{process}/ns/mnt"))?))
    };
    let peer = stream.peer_cred()?;
    let theirs =
        identity(&peer.pid().unwrap_or(0).to_string()).map(|(_, mounts)| (peer.uid(), mounts));
    if theirs.ok() == Some(identity("self")?) {
        Ok(())
    } else {
        Err(io::Error::new(
            io::ErrorKind::PermissionDenied,
            "it is another user's, or in another container",
        ))
    }
}
