//! The rules that `install` writes when it is given none. They admit no tenant's write.

use std::time::Duration;

use serde_json::Value;

use super::callers;
use super::stream::Stream;
use crate::config::value::Span;
use crate::policy::deadline;

pub(super) fn rules(stream: &Stream, service: &Value) -> String {
    let webhooks = || callers::webhooks(stream, service);
    let seconds = webhooks().map(|it| it["timeoutSeconds"].as_u64().unwrap_or(10)).min();
    let usable = deadline::usable(Duration::from_secs(seconds.unwrap_or(10)));
    let [short, usual] = [1, 2].map(|seconds| Span(usable.min(Duration::from_secs(seconds))));
    let mut rules = format!(
        "rules:
  - name: control-plane     # keep nodes Ready and leaders elected
    match: {{preset: control-plane}}
    timeout: {short}
    fallback: allow
  - name: webhook-itself    # let the webhook come back
    match: {{preset: own}}
    timeout: {usual}
    fallback: allow
"
    );
    // Under `Ignore` this would refuse what gets in today, which is for the operator to choose.
    if webhooks().all(|it| it["failurePolicy"] != "Ignore") {
        rules += &format!(
            "  - name: everything-else   # refuse promptly, and say why
    timeout: {usual}
    fallback: deny
"
        );
    }
    rules
}
