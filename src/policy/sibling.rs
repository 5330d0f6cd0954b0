//! Tells which reviews are equivalent: those that differ only as Kubernetes varies siblings.
//!
//! The list is documented under `remember` in docs/configuration.md. Keep the two in step.

use aws_lc_rs::digest;
use serde_json::{Value, json};

use super::Subject;
use crate::admission::{Patch, Verdict};

const TOKEN_VOLUME: &str = "kube-api-access-";

/// The same for equivalent reviews, and for no others.
pub(crate) type Key = [u8; 32];

/// A verdict as `remember` keeps it.
#[derive(Clone, Debug)]
pub(crate) struct Remembered {
    verdict: Verdict,
    token_volume: Option<String>,
}

pub(super) struct Identity {
    pub(super) key: Key,
    /// The random name of the service account token's volume, which a patch may repeat.
    token_volume: Option<String>,
    /// Whether a generated name was set aside.
    generated_name: bool,
    object: Value,
}

impl Identity {
    /// `None` for a review that is never remembered.
    pub(super) fn of(subject: &Subject) -> Option<Self> {
        let review = subject.review;
        if review.request.operation == "CONNECT" || subject.oversized {
            return None;
        }
        let mut document: Value = serde_json::from_slice(review.body()).ok()?;
        let request = document.get("request")?;
        let creates = review.request.operation == "CREATE";

        let mut varying = vec![
            "/uid".to_owned(),
            "/userInfo/extra/authentication.kubernetes.io~1credential-id".into(),
        ];
        varying
            .extend(each(request, "/object/metadata/managedFields").map(|entry| entry + "/time"));
        let generated_name = creates && has_generated_name(request);
        if creates {
            varying.extend([
                "/object/metadata/uid".into(),
                "/object/metadata/creationTimestamp".into(),
            ]);
        }
        if generated_name {
            varying.extend(["/name".into(), "/object/metadata/name".into()]);
        }
        let token_volume =
            token_volume(request).filter(|_| creates && review.request.is_for_core("pods"));
        if let Some(name) = &token_volume {
            let containers = each(request, "/object/spec/containers")
                .chain(each(request, "/object/spec/initContainers"));
            let mounts =
                containers.flat_map(|container| each(request, &(container + "/volumeMounts")));
            let names =
                mounts.chain(each(request, "/object/spec/volumes")).map(|entry| entry + "/name");
            varying
                .extend(names.filter(|at| request.pointer(at).is_some_and(|found| found == name)));
        }

        let object = request.get("object")?.clone();
        let request = document.get_mut("request")?;
        // Which fields were blanked is part of the key, so that no real value passes for a blank.
        varying.retain(|at| request.pointer_mut(at).map(Value::take).is_some());
        let text = json!([subject.path, varying, document]).to_string();
        let key = digest::digest(&digest::SHA256, text.as_bytes()).as_ref().try_into().ok()?;
        Some(Self { key, token_volume, generated_name, object })
    }

    /// `None` if the verdict is of no use to a sibling.
    pub(super) fn remember(self, verdict: &Verdict) -> Option<Remembered> {
        // A patch may have worked the name into anything, such as a hash.
        (!self.generated_name || verdict.patch.is_empty())
            .then(|| Remembered { verdict: verdict.clone(), token_volume: self.token_volume })
    }
}

impl Remembered {
    pub(super) fn allows(&self) -> bool {
        self.verdict.allowed
    }

    /// The verdict as it fits a sibling; `None` if its patch does not apply there.
    pub(super) fn fit_to(self, sibling: Identity) -> Option<Verdict> {
        let mut verdict = self.verdict;
        if verdict.patch.is_empty() {
            return Some(verdict);
        }
        if let (Some(theirs), Some(ours)) = (&self.token_volume, &sibling.token_volume) {
            verdict.patch = str::from_utf8(&verdict.patch).ok()?.replace(theirs, ours).into_bytes();
        }
        Patch::parse(&verdict.patch).ok()?.apply(sibling.object).ok()?;
        Some(verdict)
    }

    /// About how much memory it takes.
    pub(crate) fn size(&self) -> usize {
        let Verdict { reason, message, patch, warnings, annotations, .. } = &self.verdict;
        let texts = warnings.iter().chain(annotations.keys()).chain(annotations.values());
        512 + patch.len()
            + texts.chain([reason, message]).map(|text| 48 + text.len()).sum::<usize>()
    }
}

#[cfg(test)]
impl From<Verdict> for Remembered {
    fn from(verdict: Verdict) -> Self {
        Self { verdict, token_volume: None }
    }
}

/// Pointers to the elements of the list at `list`.
fn each(request: &Value, list: &str) -> impl Iterator<Item = String> + use<> {
    let length = request.pointer(list).and_then(Value::as_array).map_or(0, Vec::len);
    let list = list.to_owned();
    (0..length).map(move |index| format!("{list}/{index}"))
}

/// Five characters of the alphabet of `k8s.io/apimachinery/pkg/util/rand`.
fn is_random_suffix(text: &str) -> bool {
    text.len() == 5 && text.chars().all(|c| "bcdfghjklmnpqrstvwxz2456789".contains(c))
}

fn has_generated_name(request: &Value) -> bool {
    let metadata = &request["object"]["metadata"];
    let (Some(name), Some(prefix)) = (metadata["name"].as_str(), metadata["generateName"].as_str())
    else {
        return false;
    };
    // The apiserver shortens the prefix to keep the name within 63 characters.
    let prefix = prefix.get(..58).unwrap_or(prefix);
    request["name"] == name && name.strip_prefix(prefix).is_some_and(is_random_suffix)
}

fn token_volume(request: &Value) -> Option<String> {
    let volumes = request.pointer("/object/spec/volumes")?.as_array()?;
    let mut names = volumes.iter().filter_map(|volume| volume["name"].as_str());
    names.find(|name| name.strip_prefix(TOKEN_VOLUME).is_some_and(is_random_suffix)).map(Into::into)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fixtures;

    const POD: &str = "pod-create-generate-name";

    fn key(path: &str, edit: impl FnOnce(&mut Value)) -> Option<[u8; 32]> {
        let mut document: Value = serde_json::from_slice(&fixtures::body(POD)).unwrap();
        edit(&mut document["request"]);
        let review = crate::admission::Review::read(&document.to_string().into())?;
        let subject = Subject { review: &review, path, namespace_labels: None, oversized: false };
        Identity::of(&subject).map(|identity| identity.key)
    }

    fn pointers(value: &Value, at: String, found: &mut Vec<String>) {
        match value {
            Value::Object(members) => members.iter().for_each(|(key, value)| {
                pointers(
                    value,
                    format!("{at}/{}", key.replace('~', "~0").replace('/', "~1")),
                    found,
                );
            }),
            Value::Array(items) => {
                items.iter().enumerate().for_each(|(i, v)| pointers(v, format!("{at}/{i}"), found))
            }
            _ => {}
        }
        found.push(at);
    }

    #[test]
    fn siblings_share_a_key_but_not_across_paths() {
        let sibling = |request: &mut Value| {
            let text =
                request.to_string().replace("55trk", "x9bcd").replace("10:27:34", "11:00:00");
            *request = serde_json::from_str(&text).unwrap();
            request["uid"] = json!("another");
        };
        assert_eq!(key("/a", sibling).unwrap(), key("/a", |_| {}).unwrap());
        assert_ne!(key("/b", |_| {}), key("/a", |_| {}));
    }

    #[test]
    fn a_patch_is_refitted_and_must_still_apply() {
        let identity = |volume: &str| Identity {
            key: [0; 32],
            token_volume: Some(volume.into()),
            generated_name: false,
            object: json!({"mounts": []}),
        };
        let patched = |path: &str, value: &str| Verdict {
            patch: json!([{"op": "add", "path": path, "value": value}]).to_string().into(),
            ..Verdict::allow()
        };
        let refitted = |path| {
            identity("volume-a").remember(&patched(path, "volume-a"))?.fit_to(identity("volume-b"))
        };
        assert_eq!(refitted("/mounts/-"), Some(patched("/mounts/-", "volume-b")));
        assert_eq!(refitted("/absent/-"), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 1000, ..fixtures::seeded() })]

        #[test]
        fn a_difference_outside_the_list_never_hits(
            pick: prop::sample::Index, value in fixtures::json_value(), adds: bool,
        ) {
            let document: Value = serde_json::from_slice(&fixtures::body(POD)).unwrap();
            let mut all = Vec::new();
            pointers(&document["request"], String::new(), &mut all);
            all.retain(|at| !["", "/uid", "/object/metadata/managedFields/0/time"].contains(&at.as_str()));
            let at = pick.get(&all);
            prop_assume!(document["request"].pointer(at) != Some(&value));
            let changed = key("/a", |request| match request.pointer_mut(at).unwrap() {
                Value::Object(members) if adds => drop(members.insert("extra".into(), value)),
                slot => *slot = value,
            });
            prop_assert_ne!(changed, key("/a", |_| {}), "{}", at);
        }
    }
}
