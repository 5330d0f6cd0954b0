//! Entry points for `tests/fuzz`. They exist only in a fuzzing build.

use std::sync::LazyLock;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};

use crate::admission::{Answer, Ending, Evidence, Received, Review, Verdict};
use crate::config::{self, Config};
use crate::policy::{self, Cause, Outcome, Selected, StateView, Subject};

static POD: LazyLock<Review> = LazyLock::new(|| {
    Review::read(&Bytes::from_static(include_bytes!(
        "../tests/reviews/pod-create-generate-name.json"
    )))
    .expect("a review")
});

/// A rule that uses every feature that reads a review or a patch.
static CONFIG: LazyLock<Config> = LazyLock::new(|| {
    let text = "{version: 1, upstream: {url: 'http://127.0.0.1:1'}, rules: [{name: r, timeout: 1s, \
        match: {paths: '*', names: '*', changed: [/spec/*/a, /data], objectSelector: {matchExpressions: [{key: a, operator: DoesNotExist}]}}, \
        protect: [/spec/containers/0/image, /metadata/labels], waive: [{message: 'a.c'}], \
        fallback: {action: allow, causes: [timeout, badPatch], remember: 1h, mutate: {labels: {a: b}, patch: [{op: add, path: /spec/a/-, value: 1}]}}}]}";
    Config::parse("fuzz", text.as_bytes()).expect("a configuration").0
});

/// Whatever we answer for a review, we would accept from a webhook.
fn decide(review: &Review, verdict: Option<&Verdict>) {
    let subject = Subject { review, path: "/", namespace_labels: None, not_parsed: None };
    let rule = &CONFIG.rules[0];
    rule.fit(&subject);
    let decide = |outcome, state| {
        policy::decide(Some(Selected { rule, doubt: None }), &subject, outcome, state)
    };
    let fresh = StateView::FRESH;
    let answered =
        verdict.map(|verdict| decide(Outcome::Verdict(verdict), fresh)).unwrap_or_default();
    let remembered = answered.remember.and_then(|(_, verdict)| verdict);
    let recall = |_: &_| remembered.clone();
    let failed = decide(Outcome::NoVerdict(Cause::Timeout), StateView { recall: &recall, ..fresh });
    for ours in
        [answered.decision, failed.decision].into_iter().filter_map(|decision| decision?.verdict)
    {
        let answer = Answer::judge(review, StatusCode::OK, &HeaderMap::new(), &ours.encode(review));
        assert!(matches!(answer, Ok(Answer::Verdict(read)) if read.allowed == ours.allowed));
    }
}

pub fn review(data: &[u8]) {
    if let Some(review) = Review::read(&Bytes::copy_from_slice(data)) {
        decide(&review, None);
        decide(&review, Some(&Verdict::allow()));
        if review.objects().is_some() {
            assert!(serde_json::from_slice::<serde::de::IgnoredAny>(data).is_ok());
            let dry_run = Review::read(&review.to_dry_run().expect("a dry run").into());
            assert!(dry_run.is_some_and(|it| it.is_dry_run()));
        }
    }
}

/// The input as a webhook's answer, plain and labelled gzip, and as its patch.
pub fn answer(data: &[u8]) {
    let gzip = HeaderMap::from_iter([(
        http::header::CONTENT_ENCODING,
        http::HeaderValue::from_static("gzip"),
    )]);
    for headers in [HeaderMap::new(), gzip] {
        match Answer::judge(&POD, StatusCode::OK, &headers, data) {
            Ok(Answer::Verdict(verdict)) => decide(&POD, Some(&verdict)),
            Ok(_) => {}
            Err(_) => {
                let (head, ending) = (Some((StatusCode::OK, &headers)), Ending::Complete);
                let received =
                    Received { wire: &[], wire_is_whole: true, head, body: data, ending };
                let says_denied = String::from_utf8_lossy(data).contains(r#""allowed":false,"#);
                assert!(
                    Evidence::of(&received, &POD).doubt().is_some()
                        || !says_denied
                        || !data.starts_with(b"{")
                );
            }
        }
    }
    if serde_json::from_slice::<Vec<serde_json::Map<_, _>>>(data).is_ok() {
        decide(&POD, Some(&Verdict { patch: data.into(), ..Verdict::allow() }));
    }
}

/// The input chooses a denial, and damage to its HTTP framing and encoding.
pub fn framing(data: &[u8]) {
    crate::upstream::damage::check(data);
}

pub fn config(data: &[u8]) {
    let _ = config::load_all("fuzz", data);
}

pub fn manifests(data: &[u8]) {
    crate::tools::inject::fuzz(data);
}

pub fn log(data: &[u8]) {
    crate::tools::report::fuzz(data);
}
