//! What the black-box tests share: the real binary, a scripted webhook and callers that never retry.
#![allow(dead_code, reason = "each test binary uses its own part")]

mod caller;
mod pki;
mod proxy;
mod webhook;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::Value;
pub(crate) use tokio::time::{Instant, sleep};

pub(crate) use self::{caller::*, pki::*, proxy::*, webhook::*};

pub(crate) const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// The command that users install.
pub(crate) fn binary() -> PathBuf {
    std::env::var_os("FAILOPEN_CLI").map_or(env!("CARGO_BIN_EXE_failopen").into(), Into::into)
}

/// What runs `serve`, which may be the image's build.
pub(crate) fn proxy_binary() -> PathBuf {
    std::env::var_os("FAILOPEN_BIN").map_or_else(binary, Into::into)
}

/// A path in the repository.
pub(crate) fn project(path: &str) -> String {
    format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))
}

pub(crate) fn read(path: &str) -> String {
    std::fs::read_to_string(project(path)).unwrap()
}

pub(crate) fn readme_rules() -> String {
    read("README.md").split("```yaml\n").nth(1).unwrap().split("```").next().unwrap().into()
}

/// A setting from the environment, for the long form of a test.
pub(crate) fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// A real review with a fresh uid.
pub(crate) fn review(name: &str) -> Value {
    let mut review: Value =
        serde_json::from_str(&read(&format!("tests/reviews/{name}.json"))).unwrap();
    review["request"]["uid"] = format!("{:032x}", fastrand::u128(..)).into();
    review
}

/// A small real review, renamed.
pub(crate) fn review_in(namespace: &str, name: &str) -> Value {
    let mut review = review("secret-create");
    (review["request"]["namespace"], review["request"]["name"]) = (namespace.into(), name.into());
    review
}

pub(crate) fn documents(yaml: &str) -> Vec<Value> {
    let options = serde_saphyr::options! { legacy_octal_numbers: true };
    serde_saphyr::from_str_multiple_with_options(yaml, options).unwrap()
}

/// Far longer than any wait should take.
const LONGEST_WAIT: Duration = Duration::from_secs(120);

/// Waits for a condition that can change only when `changed` is told.
pub(crate) async fn when(what: &str, changed: &tokio::sync::Notify, holds: impl Fn() -> bool) {
    let wait = async {
        while let (change, false) = (changed.notified(), holds()) {
            change.await;
        }
    };
    assert!(tokio::time::timeout(LONGEST_WAIT, wait).await.is_ok(), "timed out waiting for {what}");
}

/// Waits for a condition that has no event, and can only be asked about. It asks less and less often.
pub(crate) async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !holds().await {
        assert!(start.elapsed() < LONGEST_WAIT, "timed out waiting for {what}");
        sleep((start.elapsed() / 20).clamp(ms(5), ms(250))).await;
    }
}

pub(crate) struct Ran {
    pub(crate) code: Option<i32>,
    pub(crate) out: String,
    pub(crate) err: String,
}

impl Ran {
    #[track_caller]
    pub(crate) fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{}{}", self.out, self.err);
        self.out
    }

    #[track_caller]
    pub(crate) fn fails_with(&self, text: &str) {
        assert!(
            self.code == Some(1) && self.err.contains(text),
            "expected {text:?}, got {:?}: {}",
            self.code,
            self.err
        );
    }

    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|_| panic!("{}{}", self.out, self.err))
    }
}

/// Runs a program from the repository's root, with `input` on its standard input.
pub(crate) fn run(program: impl AsRef<Path>, args: &[&str], input: &str) -> Ran {
    let mut command = Command::new(program.as_ref());
    command
        .args(args)
        .current_dir(project(""))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child =
        command.spawn().unwrap_or_else(|error| panic!("{}: {error}", program.as_ref().display()));
    let (mut stdin, input) = (child.stdin.take().unwrap(), input.to_owned());
    std::thread::spawn(move || stdin.write_all(input.as_bytes()));
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Ran { code: output.status.code(), out: text(output.stdout), err: text(output.stderr) }
}

pub(crate) fn failopen(args: &[&str], input: &str) -> Ran {
    run(binary(), args, input)
}

/// The manifests for `inject`, each with flags that settle it.
pub(crate) const SHAPES: [(&str, &str); 10] = [
    ("tests/manifests/numbered.yaml", ""),
    ("tests/manifests/named.yaml", "--replace-prestop"),
    ("tests/manifests/named.yaml", "--keep-prestop --no-native-sidecar"),
    ("tests/manifests/unmounted.yaml", "--service admission --secret pair --watch-secret --rbac"),
    ("tests/manifests/numbered.yaml", "--standby --rbac"),
    ("tests/manifests/named.yaml", "--standby=3 --replace-prestop"),
    ("tests/manifests/crowded.yaml", "--standby"),
    ("tests/manifests/keys-named-in-args.yaml", "--client-secret client --image-pull-secret pull"),
    ("tests/manifests/mesh-exempts-the-port.yaml", "--standby --resources limits.cpu=500m"),
    ("tests/manifests/secret-read-through-the-api.yaml", "--secret webhook-certs --standby"),
];
