//! A connection that gives up its buffers between requests loses nothing by it.

use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};

use crate::support::*;

fn request(name: &str) -> Vec<u8> {
    let body = review_in("a", name).to_string();
    format!("POST / HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len()).into()
}

async fn answer(stream: &mut BufReader<impl AsyncRead + Unpin>) -> String {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        assert_ne!(stream.read_line(&mut head).await.unwrap(), 0, "it closed");
    }
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
    let mut body = vec![0; length.unwrap().parse().unwrap()];
    stream.read_exact(&mut body).await.unwrap();
    String::from_utf8(body).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn in_a_crowd_pipelined_requests_and_slow_readers_are_served_whole() {
    rlimit::increase_nofile_limit(8192).unwrap();
    let (webhook, mut plan) = (Webhook::start(None), Plan::new(NAME));
    plan.upstream = ", maxInFlight: 400".into();
    let proxy = plan.start(&webhook, "").await;
    webhook.script(|seen| match seen.name() {
        "long" => seen.answer(json!({"allowed": true, "warnings": ["w".repeat(12 << 20)]})),
        _ => seen.by_name(),
    });
    // These take all of the large buffers.
    let mut crowd = Vec::new();
    for _ in 0..260 {
        let mut stream = proxy.server.connect().await.unwrap();
        let hang = String::from_utf8(request("hang")).unwrap().replacen("/ ", "/?timeout=10m ", 1);
        stream.write_all(hang.as_bytes()).await.and(stream.flush().await).unwrap();
        crowd.push(stream);
    }
    webhook.until("the crowd's calls", |it| it.in_flight() == 260).await;

    let mut stream = BufReader::new(proxy.server.connect().await.unwrap());
    let pipeline = ["deny-1", "deny-2", "long", "deny-3"].map(request);
    // Each write ends a few bytes into the next request's head.
    let mut rest = &pipeline.concat()[..];
    for (index, expected) in ["deny-1", "deny-2", "www", "deny-3"].iter().enumerate() {
        let now;
        (now, rest) =
            rest.split_at(rest.len().min(pipeline[index].len() + if index == 0 { 9 } else { 0 }));
        stream.write_all(now).await.and(stream.flush().await).unwrap();
        sleep(ms(500)).await;
        assert!(answer(&mut stream).await.contains(expected), "{expected}");
    }
    stream.write_all(&[request("deny-4"), request("deny-5")].concat()).await.unwrap();
    stream.flush().await.unwrap();
    for expected in ["deny-4", "deny-5"] {
        assert!(answer(&mut stream).await.contains(expected));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_connection_that_has_been_idle_still_serves_and_still_closes_in_a_drain() {
    let (_webhook, mut proxy) = start("shutdown: {minDelay: 0s, quietPeriod: 0s}").await;
    let mut stream = BufReader::new(proxy.server.connect().await.unwrap());
    for name in ["deny-1", "deny-2"] {
        stream.write_all(&request(name)).await.and(stream.flush().await).unwrap();
        assert!(answer(&mut stream).await.contains(name));
        // Two samples of its activity.
        sleep(ms(5500)).await;
    }
    proxy.terminate();
    assert_eq!(stream.read(&mut [0]).await.expect("a TLS goodbye"), 0);
    assert_eq!(proxy.exit_code().await, Some(0));
}
