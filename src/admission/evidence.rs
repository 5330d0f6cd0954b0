//! Whether a failed call can be shown to hold no denial.
//!
//! A rule may allow only on that evidence. So the question is never "is this a denial?" but "were
//! all of its bytes inspected, and is there no trace of one?".

use std::sync::LazyLock;

use http::header::{CONTENT_ENCODING, TRANSFER_ENCODING};
use http::{HeaderMap, StatusCode};
use regex::bytes::Regex;
use serde::de::IgnoredAny;

use super::answer::{decode, inflate, is_json, pattern, verify};
use super::review::Review;
use super::verdict::Verdict;
use crate::text;

/// What is known about a failed call: either it holds no denial, or there is a [`Doubt`]. The field
/// is private so that only this file can construct the first case.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Evidence(Option<Doubt>);

/// Why a failed call may hide a denial.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub(crate) enum Doubt {
    #[error("the webhook's answer may be a denial")]
    Denial,
    #[error("the answer's HTTP status blames the request, so this is no outage")]
    RequestBlamed,
    #[error("the webhook has never given a verdict on this path, so this is no outage")]
    NoSuchPath,
    #[error("the answer's HTTP head is malformed, so its body was not inspected")]
    Head,
    #[error("the answer's framing is broken, so not all of it was inspected")]
    Framing,
    #[error("the answer is in an encoding that the proxy cannot inspect")]
    Encoding,
    #[error("the webhook's answer was not read")]
    AnswerUnread,
    #[error("the review was not read")]
    ReviewUnread,
    #[error("the proxy could not send the request")]
    NotSent,
    #[error("the proxy is not ready")]
    NotReady,
    #[error("the proxy cannot reach the webhook, which may be healthy")]
    Unreached,
    #[error("the proxy failed")]
    ProxyFault,
}

/// All that came from the webhook in one attempt.
pub(crate) struct Received<'a> {
    /// The raw bytes from the connection, truncated unless `wire_is_whole`.
    pub(crate) wire: &'a [u8],
    pub(crate) wire_is_whole: bool,
    pub(crate) head: Option<(StatusCode, &'a HeaderMap)>,
    pub(crate) body: &'a [u8],
    pub(crate) ending: Ending,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Ending {
    Complete,
    /// The connection closed, or time ran out.
    CutShort,
    /// Bytes came that were neither head nor body.
    Misframed,
}

macro_rules! patterns {
    ($($(#[$doc:meta])* $name:ident = $source:literal;)+) => {
        $($(#[$doc])* static $name: LazyLock<Regex> = LazyLock::new(|| pattern($source));)+
    };
}

patterns! {
    /// `allowed: false` in JSON or YAML, even if it is inside a quoted string or truncated.
    SAYS_DENIED = r#"allowed[\\"']*\s*:\s*[\\"']*((false|no|n|off|0|deny|denied)\b|f(a(ls?)?)?\z)"#;
    SAYS_ALLOWED = r#""allowed"\s*:\s*true"#;
    HAS_STATUS = r#""status"\s*:"#;
    /// Any 4xx except 404 and 429. Those two describe the webhook (a lost route, or too busy)
    /// rather than the request.
    BLAMES_REQUEST = r"\A(\s*HTTP/\S+ +)?4(0[^4]|2[^9]|[^02]\d)";
    /// A `response` with no `allowed` in it is a denial too.
    HAS_RESPONSE = r#"(["']|(\A|[\r\n{,])\s*)response["']?\s*:"#;
    /// HTTP keywords, or a status code with more lines after it.
    LOOKS_LIKE_HTTP = r"HTTP/|content-(length|type)|transfer-encoding|(?s)\A[^{]*\d{3}.*\n.";
    HEADER_LINE = r"\A([ \t]|[-!#$%&'*+.^`|~\w]+[ \t]*:)";
    HEAD = r"(?s)\A\s*.*?\n\r?\n";
    CHUNK_LINE = r"(\A|\r\n)[0-9a-f]+[ \t]*(;(?<extension>[^\r\n]*))?\r\n";
}

impl Evidence {
    /// Nothing came from the webhook, or it was not asked.
    pub(crate) const NO_BYTES: Self = Self(None);

    pub(crate) fn of(received: &Received, review: &Review) -> Self {
        Self(received.inspect(review).err())
    }

    pub(crate) fn doubt(self) -> Option<Doubt> {
        self.0
    }

    /// Combines two attempts at one review. A doubt about either is kept, and `Denial` comes first.
    pub(crate) fn and(self, other: Self) -> Self {
        if other.0 == Some(Doubt::Denial) { other } else { Self(self.0.or(other.0)) }
    }
}

impl Doubt {
    /// Whether the webhook did send something for this review.
    pub(crate) fn is_about_the_answer(self) -> bool {
        use Doubt::{AnswerUnread, Denial, Encoding, Framing, Head, NoSuchPath, RequestBlamed};
        matches!(
            self,
            Denial | RequestBlamed | NoSuchPath | Head | Framing | Encoding | AnswerUnread
        )
    }
}

impl From<Doubt> for Evidence {
    fn from(doubt: Doubt) -> Self {
        Self(Some(doubt))
    }
}

fn doubt_if(holds: bool, doubt: Doubt) -> Result<(), Doubt> {
    if holds { Err(doubt) } else { Ok(()) }
}

impl Received<'_> {
    /// Whether this could be the start of a verdict whose framing ended too early, such as by a
    /// short `Content-Length`. If so, the rest is worth a brief wait.
    pub(crate) fn may_continue(&self) -> bool {
        match self.head {
            None => self.ending == Ending::Misframed,
            Some((status, _)) => {
                self.ending == Ending::Complete
                    && status.is_success()
                    && !(self.body.starts_with(b"<") && self.body.trim_ascii_end().ends_with(b">"))
                    && !(is_json(self.body) && parse_json(self.body).is_ok())
            }
        }
    }

    fn inspect(&self, review: &Review) -> Result<(), Doubt> {
        // Strip the chunk sizes, since a chunk boundary can split a keyword.
        let wire = CHUNK_LINE.replace_all(self.wire, &b"$extension"[..]);
        doubt_if(SAYS_DENIED.is_match(&wire), Doubt::Denial)?;
        let Some((status, headers)) = self.head else {
            // Go parses response headers more leniently, and might have found a denial after them.
            let has_response = HAS_RESPONSE.is_match(&wire);
            doubt_if(has_response && (is_json(&wire) || HAS_STATUS.is_match(&wire)), Doubt::Head)?;
            doubt_if(BLAMES_REQUEST.is_match(self.wire), Doubt::RequestBlamed)?;
            let is_more_than_a_head =
                self.ending == Ending::Misframed || has_stray_head_line(self.wire) || has_response;
            doubt_if(is_more_than_a_head && LOOKS_LIKE_HTTP.is_match(self.wire), Doubt::Head)?;
            return doubt_if(is_binary(self.wire) || !self.wire_is_whole, Doubt::Encoding);
        };

        let (body, intact) = inflate(headers, self.body);
        inspect_body(&body, status.is_success(), review)?;
        doubt_if(BLAMES_REQUEST.is_match(status.as_str().as_bytes()), Doubt::RequestBlamed)?;

        let is_broken_gzip = !intact && self.body.starts_with(&[0x1f]);
        let is_unknown = !self.body.is_empty() && !has_known_encodings(headers);
        doubt_if(is_broken_gzip || is_unknown, Doubt::Encoding)?;

        // A damaged head or chunk line can swallow the body without any parse error.
        let is_chunked = headers.contains_key(TRANSFER_ENCODING);
        let is_swallowed = has_stray_head_line(self.wire)
            || (is_chunked && has_text_between_chunks(self.wire, self.body))
            || (is_chunked && self.ending == Ending::CutShort && self.body.contains(&b'\r'))
            || (HAS_RESPONSE.is_match(&wire) && !HAS_RESPONSE.is_match(self.body))
            || (is_binary(self.wire) && !is_binary(self.body));
        let is_unseen = !self.wire_is_whole
            && (self.ending == Ending::CutShort || (is_chunked && self.may_continue()));
        doubt_if(self.ending == Ending::Misframed || is_swallowed || is_unseen, Doubt::Framing)
    }
}

fn inspect_body(body: &[u8], is_success: bool, review: &Review) -> Result<(), Doubt> {
    let text = text::decode(body).0;
    let text = text.as_bytes();
    doubt_if(SAYS_DENIED.is_match(text), Doubt::Denial)?;
    let has_chunk_lines = CHUNK_LINE.find(body).is_some_and(|line| line.end() < body.len());
    doubt_if(has_chunk_lines, Doubt::Framing)?;
    // Almost any text parses as YAML, so a YAML result counts only if it has a response.
    let fields = decode(body, review.version)
        .filter(|f| is_json(text) || f.response.is_some() || f.explicit_denial);
    if let Some(fields) = fields {
        let verdict = fields.response.as_ref().map(|response| &response.verdict);
        // An absent `allowed` means false. Such an answer is ruled out as a denial only if it gives
        // no reason and is clearly not a verdict: JSON with no kind at all, or with a mistyped
        // field.
        let is_stub = is_json(text)
            && !HAS_STATUS.is_match(text)
            && (fields.mistyped || (fields.kind.is_empty() && fields.api_version.is_empty()));
        let may_deny =
            |v: &Verdict| !v.allowed && (!is_stub || v.code != 0 || !v.message.is_empty());
        let denies = fields.explicit_denial
            || verdict.is_some_and(may_deny)
            || verify(fields, review).is_ok_and(|verdict| !verdict.allowed);
        return doubt_if(denies, Doubt::Denial);
    }
    doubt_if(is_binary(body), Doubt::Encoding)?;
    let may_deny = match parse_json(text) {
        // Go's YAML reader may manage what ours cannot.
        _ if !is_json(text) => is_success && HAS_RESPONSE.is_match(text),
        _ if SAYS_ALLOWED.is_match(text) => false,
        Err(error) if error.is_eof() => is_success && HAS_STATUS.is_match(text),
        _ => HAS_RESPONSE.is_match(text),
    };
    doubt_if(may_deny, Doubt::Denial)
}

/// Whether the response head has a complete line that is not a valid header. hyper is configured to
/// skip such lines, as Go does.
fn has_stray_head_line(wire: &[u8]) -> bool {
    let lines = wire.trim_ascii_start().split_inclusive(|byte| *byte == b'\n').skip(1);
    let mut head =
        lines.take_while(|line| line.ends_with(b"\n") && !matches!(*line, b"\n" | b"\r\n"));
    head.any(|line| !HEADER_LINE.is_match(line))
}

/// Whether a chunked answer holds more than its body and its chunk sizes. hyper drops extensions
/// and trailers, and a damaged chunk line can turn a denial into either.
fn has_text_between_chunks(wire: &[u8], body: &[u8]) -> bool {
    let is_framing = |byte: &u8| byte.is_ascii_hexdigit() || byte.is_ascii_whitespace();
    let text_in = |bytes: &[u8]| bytes.iter().filter(|byte| !is_framing(byte)).count();
    HEAD.find(wire).is_some_and(|head| text_in(&wire[head.end()..]) > text_in(body))
}

fn parse_json(text: &[u8]) -> serde_json::Result<IgnoredAny> {
    serde_json::from_slice(text)
}

/// Whether `bytes` is not text. A UTF-8 character that is truncated at the end still counts as
/// text.
fn is_binary(bytes: &[u8]) -> bool {
    str::from_utf8(bytes).is_err_and(|error| error.error_len().is_some())
        || bytes.iter().any(|byte| *byte < b' ' && !byte.is_ascii_whitespace())
}

fn has_known_encodings(headers: &HeaderMap) -> bool {
    let is_one_of = |name, known: &[&str]| match headers.get_all(name).iter().collect::<Vec<_>>()[..]
    {
        [] => true,
        [only] => known.iter().any(|known| only.as_bytes().eq_ignore_ascii_case(known.as_bytes())),
        _ => false,
    };
    is_one_of(CONTENT_ENCODING, &["", "identity", "gzip"])
        && is_one_of(TRANSFER_ENCODING, &["chunked"])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::admission::Answer;
    use crate::fixtures::{self, answer_v1 as v1};

    /// For an answer that came with sound framing.
    fn doubt(status: u16, body: &[u8], ending: Ending) -> Option<Doubt> {
        let (status, headers) = (status.try_into().unwrap(), HeaderMap::new());
        let head = Some((status, &headers));
        let received = Received { wire: body, wire_is_whole: true, head, body, ending };
        Evidence::of(&received, &fixtures::review_u()).doubt()
    }

    #[test]
    fn an_explicit_denial_survives_every_malformation() {
        for (status, body) in [
            (500, v1(r#""allowed":false"#)),
            (500, v1(r#""status":{"message":"no"}"#)),
            (200, v1(r#""allowed":"false""#)),
            (200, v1(r#""allowed":"denied""#)),
            (200, v1(r#""status":{"code":"403","reason":"Forbidden"}"#)),
            (200, v1(r#""status":"denied by policy""#)),
            (200, r#"{"response":{"uid":"u","status":{"reason":"Forbidden"}}}"#.into()),
            (200, v1(r#""\u0061llowed":false,"uid":"other""#)),
            (200, v1(r#""allowed":false"#) + "trailing"),
            (200, r#"{"response":{"allowed" : false"#.into()),
            (200, r#"{"response":{"allowed":fa"#.into()),
            (200, r#"{"response":{"status":{"code":403"#.into()),
            (200, "response:\n  allowed: No\n".into()),
            (200, "response:\n\t? unreadable".into()),
        ] {
            for ending in [Ending::Complete, Ending::CutShort] {
                assert_eq!(doubt(status, body.as_bytes(), ending), Some(Doubt::Denial), "{body}");
            }
        }
    }

    #[test]
    fn error_pages_and_broken_allows_do_not_read_as_denials() {
        let allow = v1(r#""allowed":true,"status":{"code":200}"#);
        let pages =
            ["<html>Method Not Allowed</html>", "<p>response: invalid</p>", "", "oops", "500\r\n"];
        let starts = (0..allow.len()).map(|length| &allow[..length]);
        for body in pages.into_iter().chain(starts) {
            assert_eq!(doubt(200, body.as_bytes(), Ending::CutShort), None, "{body}");
        }
        let status = br#"{"kind":"Status","status":"Failure","message":"bad response: EOF"}"#;
        assert_eq!(doubt(503, status, Ending::Complete), None);
    }

    #[test]
    fn a_status_that_blames_the_request_is_doubt() {
        for status in 400..600 {
            let blames = status < 500 && status != 404 && status != 429;
            assert_eq!(
                doubt(status, b"", Ending::Complete),
                blames.then_some(Doubt::RequestBlamed)
            );
        }
    }

    #[test]
    fn what_comes_without_a_whole_head_is_inspected_too() {
        for (wire, expected) in [
            (v1(r#""status":{"code":403}"#), Some(Doubt::Head)),
            ("HTTP/1.1 413 Too Large\r\n".into(), Some(Doubt::RequestBlamed)),
            ("HTTP/1.1 503 Busy\r\n".into(), None),
        ] {
            let (wire, ending) = (wire.as_bytes(), Ending::CutShort);
            let received = Received { wire, wire_is_whole: true, head: None, body: &[], ending };
            assert_eq!(Evidence::of(&received, &fixtures::review_u()).doubt(), expected);
        }
    }

    #[test]
    fn no_later_attempt_clears_a_doubt() {
        let (clear, framing, denial) =
            (Evidence::NO_BYTES, Doubt::Framing.into(), Doubt::Denial.into());
        for (a, b, both) in
            [(clear, clear, clear), (clear, framing, framing), (framing, denial, denial)]
        {
            assert_eq!((a.and(b), b.and(a)), (both, both));
        }
    }

    proptest! {
        #![proptest_config(fixtures::seeded())]

        #[test]
        fn no_damage_around_a_denial_admits_it(
            before in ".{0,20}", after in ".{0,20}", status in 200u16..600, cut in 0usize..3,
        ) {
            let denial = v1(r#""allowed":false "#);
            let body = format!("{before}{}{after}", &denial[..denial.len() - cut]);
            let judged = Answer::judge(
                &fixtures::review_u(), status.try_into().unwrap(), &HeaderMap::new(), body.as_bytes(),
            );
            let allows = matches!(judged, Ok(Answer::Verdict(Verdict { allowed: true, .. })));
            prop_assert!(!allows && doubt(status, body.as_bytes(), Ending::Complete).is_some());
        }
    }
}
