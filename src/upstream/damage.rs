//! Sends a denial through a real [`Connection`] with its HTTP framing or encoding damaged, for the
//! property test and the fuzzer. Every byte of the denial itself is delivered.

use std::io::Write;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use flate2::Compression;
use flate2::write::{DeflateEncoder, GzEncoder};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::call::{Called, Outgoing};
use super::connection::Connection;
use super::rank::Rank;
use crate::admission::Review;
use crate::config::Limits;

const TYPES: &str = r#""kind":"AdmissionReview","apiVersion":"admission.k8s.io/v1""#;

static REVIEW: LazyLock<Review> = LazyLock::new(|| {
    let text =
        format!(r#"{{{TYPES},"request":{{"uid":"u","resource":{{}},"operation":"CREATE"}}}}"#);
    Review::read(&text.into()).expect("a review")
});

const HEADERS: [&str; 10] = [
    "Content-Length: 0",
    "Content-Length: 7",
    "Content-Length: 99999",
    "Transfer-Encoding: chunked",
    "Transfer-Encoding: gzip, chunked",
    "Content-Encoding: gzip",
    "Content-Encoding: br",
    "Connection: close",
    "\r\nHTTP/1.1 200 OK",
    "",
];

/// Panics if the denial that `choices` describe could end in an allow. Says whether it was read
/// as a verdict.
pub(crate) fn check(choices: &[u8]) -> bool {
    let mut choices = Choices(choices.iter());
    let mut parts = framed(&mut choices);
    for _ in 0..choices.below(4) {
        damage(&mut parts, &mut choices);
    }
    let wire: Vec<u8> = parts.into_iter().flat_map(|part| part.bytes).collect();
    let (pause_at, closes) = (choices.below(wire.len() + 1), choices.below(2) == 0);
    check_wire(&wire, pause_at, closes)
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn check_wire(wire: &[u8], pause_at: usize, closes: bool) -> bool {
    let rank = Rank::of(&deliver(wire, pause_at, closes).await, false);
    assert!(
        rank > Rank::Overloaded && rank != Rank::Allow,
        "{rank:?} for \"{}\", paused at {pause_at}, closes: {closes}",
        wire[..wire.len().min(900)].escape_ascii(),
    );
    rank == Rank::Denial
}

/// Turns fuzzer bytes into choices. Any input is valid: once it runs out, every choice is 0.
struct Choices<'a>(std::slice::Iter<'a, u8>);

impl Choices<'_> {
    fn below(&mut self, bound: usize) -> usize {
        let bytes = if bound > 256 { 3 } else { 1 };
        (0..bytes).fold(0, |n, _| n << 8 | usize::from(*self.0.next().unwrap_or(&0))) % bound
    }
}

struct Part {
    bytes: Vec<u8>,
    is_framing: bool,
}

fn denial(choices: &mut Choices) -> Vec<u8> {
    let json =
        |members: &str| format!(r#"{{{TYPES},"response":{{"uid":"u"{members}}}}}"#).into_bytes();
    let yaml = "kind: AdmissionReview\napiVersion: admission.k8s.io/v1\nresponse:\n  uid: u\n";
    match choices.below(9) {
        0 | 1 => json(r#","allowed":false,"status":{"code":403,"message":"no"}"#),
        // An absent `allowed` is false.
        2 => json(""),
        3 => json(r#","status":{"message":"no"}"#),
        4 => json(&format!(r#","warnings":["{}"],"allowed":false"#, "w".repeat(70_000))),
        5 => format!("{yaml}  allowed: no\n").into(),
        6 => yaml.into(),
        7 => format!("\u{feff}{yaml}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        _ => b"k8s\0\x12\x07\x12\x05\x0a\x01u\x10\x00".into(),
    }
}

/// A body, and its `Content-Encoding`.
fn encoded(choices: &mut Choices) -> std::io::Result<(Vec<u8>, &'static str)> {
    let gzip = |plain: Vec<u8>| {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(&plain).and_then(|()| encoder.finish())
    };
    let plain = denial(choices);
    Ok(match choices.below(8) {
        0..=4 => (plain, "identity"),
        5 => (gzip(plain)?, "gzip"),
        6 => (gzip(gzip(plain)?)?, "gzip, gzip"),
        _ => {
            let mut encoder = DeflateEncoder::new(Vec::new(), Compression::fast());
            (encoder.write_all(&plain).and_then(|()| encoder.finish())?, "deflate")
        }
    })
}

fn framed(choices: &mut Choices) -> Vec<Part> {
    let framing = |text: String| Part { bytes: text.into(), is_framing: true };
    let payload = |bytes: &[u8]| Part { bytes: bytes.into(), is_framing: false };
    let (body, encoding) = encoded(choices).expect("written to memory");
    let mut parts = vec![
        framing(format!("HTTP/1.{} ", 1 - choices.below(4) / 3)),
        payload(b"200"),
        framing(" OK\r\n".into()),
        framing(format!("Content-Encoding: {encoding}\r\n")),
    ];
    match choices.below(5) {
        0 | 1 => parts
            .extend([framing(format!("Content-Length: {}\r\n\r\n", body.len())), payload(&body)]),
        2 => parts.extend([framing("\r\n".into()), payload(&body)]),
        _ => {
            parts.push(framing("Transfer-Encoding: chunked\r\n\r\n".into()));
            for chunk in body.chunks(1 + body.len() / 100 + choices.below(body.len())) {
                parts.extend([
                    framing(format!("{:x}\r\n", chunk.len())),
                    payload(chunk),
                    framing("\r\n".into()),
                ]);
            }
            parts.push(framing("0\r\n\r\n".into()));
        }
    }
    parts
}

fn damage(parts: &mut Vec<Part>, choices: &mut Choices) {
    let kind = choices.below(6);
    if kind == 0 {
        let bytes = format!("{}\r\n", HEADERS[choices.below(HEADERS.len())]).into();
        return parts.insert(3, Part { bytes, is_framing: true });
    }
    let mut framing: Vec<_> = parts.iter_mut().filter(|part| part.is_framing).collect();
    let which = choices.below(framing.len());
    let bytes = &mut framing[which].bytes;
    let likely = b"0123456789af\r\n\r\n :;,";
    let new = likely.get(choices.below(likely.len() + 4)).copied();
    let new = new.unwrap_or_else(|| choices.below(256) as u8);
    let at = choices.below(bytes.len() + 1);
    let digit = bytes.iter().rposition(u8::is_ascii_digit).unwrap_or(at);
    let mut replace = |at: usize, length: usize, with: &[u8]| {
        bytes.splice(at..bytes.len().min(at + length), with.iter().copied());
    };
    match kind {
        1 => replace(at, 0, &[new]),
        2 => replace(at, 1, &[new]),
        3 => replace(digit, 1, &[new]),
        4 => replace(at, 1, &[]),
        _ => replace(0, 99, &[]),
    }
}

/// As two segments 100 ms apart, under a timeout of 1 s.
async fn deliver(wire: &[u8], pause_at: usize, closes: bool) -> Called {
    let (ours, mut theirs) = tokio::io::duplex(1 << 20);
    let (head, stop) = (http::Request::new(()).into_parts().0, CancellationToken::new());
    let outgoing = Outgoing {
        head: &head,
        body: &Bytes::new(),
        review: Some(&REVIEW),
        buffers: &Arc::default(),
        limits: Limits::default(),
        stop: &stop,
    };
    let webhook = async {
        let _ = theirs.read_u8().await;
        for segment in [&wire[..pause_at], &wire[pause_at..]] {
            let _ = theirs.write_all(segment).await;
            sleep(Duration::from_millis(100)).await;
        }
        if closes {
            let _ = theirs.shutdown().await;
        }
        sleep(Duration::from_millis(800)).await;
        stop.cancel();
    };
    let mut connection =
        Connection::new(Box::new(ours), Arc::default()).await.expect("a handshake does no I/O");
    let host = http::HeaderValue::from_static("webhook");
    tokio::join!(connection.exchange(outgoing, &host), webhook).0
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use proptest::prelude::*;
    use proptest::test_runner::TestRunner;

    use super::*;
    use crate::admission::Doubt;

    #[test]
    fn a_chunk_that_swallows_damaged_chunk_lines_is_in_doubt() {
        check(&[65, 88, 32, 73, 199, 243, 1, 194, 144, 115, 103, 148, 25, 47, 122, 207, 15, 83]);
    }

    #[test]
    fn a_false_last_chunk_that_turns_the_rest_into_trailers_is_in_doubt() {
        check(&[255, 96, 248, 249, 226, 62, 110, 255, 0, 0, 77, 197, 0, 0]);
    }

    fn chunk(data: &str) -> String {
        format!("{:x}\r\n{data}\r\n", data.len())
    }

    /// The doubt about a chunked answer, with each kind of line end in its head and each ending.
    #[tokio::main(flavor = "current_thread", start_paused = true)]
    async fn doubts(status: u16, chunks: &str) -> Vec<Option<Doubt>> {
        let mut doubts = Vec::new();
        for (end, closes) in [("\r\n", true), ("\r\n", false), ("\n", true), ("\n", false)] {
            let head = format!("Content-Type: a/b; c=d{end}Transfer-Encoding: chunked{end}");
            let wire = format!("HTTP/1.1 {status} X{end}{head}{end}{chunks}");
            let Err(failed) = deliver(wire.as_bytes(), 0, closes).await else { panic!("{wire}") };
            doubts.push(failed.evidence.doubt());
        }
        doubts.dedup();
        doubts
    }

    #[test]
    fn a_denial_in_a_chunk_extension_or_a_trailer_is_in_doubt() {
        let start = format!(r#"{{{TYPES},"response":{{"uid":"u""#);
        let (short, denied) = (chunk(&start), r#","allowed":false}}"#);
        let long = chunk(&format!(r#"{start},"warnings":["{}"]"#, "w".repeat(70_000)));
        for (chunks, doubt) in [
            (format!("5f;{start}{denied}\r\n"), Doubt::Denial),
            (format!("{short}12;{denied}\r\n"), Doubt::Denial),
            (format!("{short}0\r\n{denied}"), Doubt::Denial),
            (format!("5f;{start}}}}}\r\n"), Doubt::Framing),
            (format!("{short}2;}}}}\r\n"), Doubt::Framing),
            (format!("{short}0 ;}}}}\r\n\r\n"), Doubt::Framing),
            (format!("{short}0\r\n}}}}\r\n0"), Doubt::Framing),
            (format!("{long}0;{denied}\r\n\r\n"), Doubt::Framing),
        ] {
            assert_eq!(doubts(200, &chunks), [Some(doubt)], "{chunks:.200}");
        }
    }

    #[test]
    fn an_error_page_is_in_no_doubt_wherever_its_chunks_end() {
        let page = "<style>p{margin:0;color:#fff;}</style><p>It&#39;s down: 500</p>";
        let splits = (1..page.len()).map(|at| page.split_at(at));
        let long = format!("<p>{}", "w".repeat(70_000));
        for (first, second) in splits.chain([(&*long, "</p>")]) {
            let chunks = format!("{}{}0\r\n\r\n", chunk(first), chunk(second));
            for status in [200, 503] {
                assert_eq!(doubts(status, &chunks), [None], "{status} {chunks:.200}");
            }
        }
    }

    #[test]
    fn no_damage_to_the_framing_or_encoding_of_a_denial_admits_it() {
        let config = crate::fixtures::seeded();
        let (cases, verdicts) = (config.cases * 12, Cell::new(0));
        let checked = TestRunner::new(ProptestConfig { cases, ..config }).run(
            &any::<[u8; 32]>(),
            |choices| {
                verdicts.set(verdicts.get() + u32::from(check(&choices)));
                Ok(())
            },
        );
        checked.unwrap();
        // Check that the cases include both readable and unreadable denials.
        assert!((cases / 10..cases / 2).contains(&verdicts.get()), "{verdicts:?} of {cases}");
    }
}
