//! Random faults, rotations and reloads under load. `tests/soak` runs the long form.

use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::json;

use crate::support::*;

/// The webhook's behaviour is the review's name, so each caller knows what it must get.
const CASES: [(&str, &str); 10] = [
    ("allow", "allowed"),
    ("allow-large", "allowed"),
    ("deny", "denied"),
    ("deny-and-close", "denied"),
    ("deny-cut-off", "HTTP 502"),
    ("deny-as-500", "HTTP 500"),
    ("hang", "allowed by soak allow timeout"),
    ("drip", "allowed by soak allow timeout"),
    ("reset", "allowed by soak allow unavailable"),
    ("html", "allowed by soak allow badResponse"),
];

fn act(seen: &Seen) -> Act {
    let answer = |status, allowed| http(status, "", seen.body_with(json!({"allowed": allowed})));
    match seen.name() {
        "deny-and-close" => Act::Close(answer(200, false)),
        "deny-cut-off" => Act::Close(answer(200, false).split_last().unwrap().1.into()),
        "deny-as-500" => Act::Send(answer(500, false)),
        "drip" => Act::Drip(answer(200, true)),
        "reset" => Act::Close(answer(200, true)[..60].into()),
        "html" => Act::Send(http(200, "", "<html>")),
        _ => seen.by_name(),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn every_request_gets_one_right_answer_in_time() {
    let (seconds, seed) = (setting("SOAK_SECONDS", 15), setting("SOAK_SEED", 1));
    let rules = |n: u64| {
        format!(
            "rules: [{{name: other-{}, match: {{namespaces: x}}}}, {{name: soak, timeout: 3s, fallback: {{action: allow, confirm: false}}}}]",
            n % 3
        )
    };
    let (webhook, proxy) = start(&rules(0)).await;
    webhook.script(act);
    let (mut chaos, choices) =
        (fastrand::Rng::with_seed(seed), Arc::new(Mutex::new(fastrand::Rng::with_seed(!seed))));
    let load = Load::of(24, ms(20), &proxy.server, move |mut caller| {
        let choices = choices.clone();
        async move {
            let (name, expected) = choices.lock().choice(CASES).unwrap();
            let mut review = review_in("soak", name);
            review["request"]["object"]["data"] =
                json!({"pad": "x".repeat(if name == "allow-large" { 150_000 } else { 10 })});
            let outcome = match caller.post("/?timeout=5s", review.to_string()).await {
                Ok(reply) if reply.took >= ms(5000) => format!("{name}: late"),
                Ok(reply) if reply.summary() != expected => format!("{name}: {}", reply.summary()),
                Ok(reply)
                    if reply.status == 200
                        && reply.json["response"]["uid"] != review["request"]["uid"] =>
                {
                    format!("{name}: another's uid")
                }
                Ok(_) => "ok".into(),
                Err(error) => format!("{name}: {error}"),
            };
            (caller, outcome)
        }
    });
    let (start, mut samples) = (Instant::now(), Vec::new());
    while start.elapsed().as_secs() < seconds {
        let leaf = proxy.plan.ca.issue(NAME);
        match chaos.u8(..4) {
            0 => swap(&proxy.plan.path("tls"), &leaf.files()),
            1 => swap(&proxy.plan.path("tls"), &Leaf { key: "broken".into(), ..leaf }.files()),
            2 => swap(
                &proxy.plan.path("config"),
                &[("config.yaml", &proxy.config(&rules(chaos.u64(..))))],
            ),
            _ => swap(&proxy.plan.path("config"), &[("config.yaml", "rules: [")]),
        }
        sleep(ms(chaos.u64(50..500))).await;
        webhook.state.seen.lock().clear();
        samples.push((proxy.memory("VmRSS"), proxy.descriptors() as u64));
    }
    let outcomes = load.finish().await;
    outcomes
        .report(&format!("{seconds} s of soak with seed {seed} and {} updates", samples.len()))
        .assert_all_ok();
    assert_eq!(proxy.metric("reviews_total", &[]).await, outcomes.0.len() as f64);

    let peak = |quarter: usize| {
        samples
            .chunks(samples.len() / 4)
            .nth(quarter)
            .unwrap()
            .iter()
            .fold((0, 0), |a, b| (a.0.max(b.0), a.1.max(b.1)))
    };
    let (early, late) = (peak(1), peak(3));
    println!("figure: peak KiB and descriptors: second quarter {early:?}, last quarter {late:?}");
    assert!(late.0 <= early.0 + early.0 / 4 && late.1 <= early.1 + 24);
}
