//! Identifies equivalent reviews ("siblings"), such as those for two pods of one ReplicaSet. They
//! differ only in fields that Kubernetes generates.
//!
//! Those fields are listed under `remember` in docs/more.md. Keep that list in step.

use aws_lc_rs::digest;

use super::outcome::Reason;
use super::subject::Subject;
use crate::admission::tree::{Allowance, Node};
use crate::admission::{Verdict, patch};

const TOKEN_VOLUME: &str = "kube-api-access-";

/// The same for equivalent reviews, and for no others.
pub(crate) type Key = [u8; 32];

/// A verdict as `remember` keeps it.
#[derive(Clone, Debug)]
pub(crate) struct Remembered {
    verdict: Verdict,
    token_volume: Option<String>,
}

pub(super) struct Identity<'a> {
    pub(super) key: Key,
    /// The random name of the service account token's volume, which a patch may repeat.
    token_volume: Option<String>,
    /// Whether a generated name was left out of the key.
    generated_name: bool,
    object: &'a [u8],
}

impl<'a> Identity<'a> {
    /// `None` for a review that is never remembered. An error if its key cannot be computed.
    pub(super) fn of(subject: &Subject<'a>) -> Result<Option<Self>, Reason> {
        if subject.review.request.operation == "CONNECT" {
            return Ok(None);
        }
        let allowance = Allowance::new(subject.review.body().len());
        let request = allowance.node(&subject.objects_to_parse()?.request);
        Ok(allowance.check(Self::of_request(subject, &request))?)
    }

    fn of_request(subject: &Subject, request: &Node<'a>) -> Option<Self> {
        let review = subject.review;
        let (object, creates) = (request.get("object")?, review.request.operation == "CREATE");
        let metadata = |key| object.at(&["metadata", key]);

        let credential = ["userInfo", "extra", "authentication.kubernetes.io/credential-id"];
        let mut varying = vec![request.get("uid"), request.at(&credential)];
        varying.extend(each(metadata("managedFields")).map(|entry| entry.get("time")));
        let generated_name = creates && has_generated_name(request) == Some(true);
        if creates {
            varying.extend([metadata("uid"), metadata("creationTimestamp")]);
        }
        if generated_name {
            varying.extend([request.get("name"), metadata("name")]);
        }
        let spec = |key| object.at(&["spec", key]);
        let is_new_pod = creates && review.request.is_for_core("pods");
        let token_volume = is_new_pod.then(|| token_volume(spec("volumes"))).flatten();
        if let Some(name) = &token_volume {
            let containers = each(spec("containers")).chain(each(spec("initContainers")));
            let mounts = containers.flat_map(|container| each(container.get("volumeMounts")));
            let names = mounts.chain(each(spec("volumes"))).map(|entry| entry.get("name"));
            varying.extend(names.filter(|it| it.and_then(Node::as_str).as_deref() == Some(name)));
        }

        let varying = varying.into_iter().flatten().map(Node::text);
        let key = hash_without(subject.path, review.body(), varying.collect())?;
        Some(Self { key, token_volume, generated_name, object: object.text() })
    }

    /// `None` if the verdict cannot be reused for a sibling.
    pub(super) fn remember(self, verdict: &Verdict) -> Option<Remembered> {
        // A patch may contain values derived from the generated name, such as a hash.
        (!self.generated_name || verdict.patch.is_empty())
            .then(|| Remembered { verdict: verdict.clone(), token_volume: self.token_volume })
    }
}

impl Remembered {
    pub(crate) fn allows(&self) -> bool {
        self.verdict.allowed
    }

    /// The verdict adapted to a sibling; `None` if its patch does not apply to that object.
    pub(super) fn fit_to(self, sibling: Identity) -> Option<Verdict> {
        let mut verdict = self.verdict;
        if verdict.patch.is_empty() {
            return Some(verdict);
        }
        if let (Some(theirs), Some(ours)) = (&self.token_volume, &sibling.token_volume) {
            verdict.patch = str::from_utf8(&verdict.patch).ok()?.replace(theirs, ours).into_bytes();
        }
        patch::attempt(&verdict.patch, sibling.object).ok()?;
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

/// Hashes `text` without `gaps`, which are slices of it. Each remaining piece is prefixed with its
/// length, so that texts with gaps in different places cannot collide.
fn hash_without(path: &str, text: &[u8], mut gaps: Vec<&[u8]>) -> Option<Key> {
    let mut hash = digest::Context::new(&digest::SHA256);
    let mut add = |piece: &[u8]| {
        hash.update(&piece.len().to_le_bytes());
        hash.update(piece);
    };
    add(path.as_bytes());
    gaps.sort_unstable_by_key(|gap| gap.as_ptr());
    let mut from = 0;
    for gap in gaps {
        let start = text.element_offset(gap.first()?)?;
        add(text.get(from..start)?);
        from = start + gap.len();
    }
    add(&text[from..]);
    hash.finish().as_ref().try_into().ok()
}

fn each<'t, 'a>(list: Option<&'t Node<'a>>) -> impl Iterator<Item = &'t Node<'a>> {
    list.into_iter().flat_map(Node::elements)
}

/// Five characters of the alphabet of `k8s.io/apimachinery/pkg/util/rand`.
fn is_random_suffix(text: &str) -> bool {
    text.len() == 5 && text.chars().all(|c| "bcdfghjklmnpqrstvwxz2456789".contains(c))
}

fn has_generated_name(request: &Node) -> Option<bool> {
    let metadata = request.at(&["object", "metadata"])?;
    let (name, prefix) = (metadata.get("name")?.as_str()?, metadata.get("generateName")?.as_str()?);
    // The apiserver shortens the prefix to keep the name within 63 characters.
    let prefix = prefix.get(..58).unwrap_or(&prefix);
    Some(request.get("name")?.as_str()? == name && is_random_suffix(name.strip_prefix(prefix)?))
}

fn token_volume(volumes: Option<&Node>) -> Option<String> {
    let mut names = each(volumes).filter_map(|volume| volume.get("name")?.as_str());
    names.find(|name| name.strip_prefix(TOKEN_VOLUME).is_some_and(is_random_suffix)).map(Into::into)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::fixtures;

    const POD: &str = "pod-create-generate-name";

    fn key(path: &str, edit: impl FnOnce(&mut Value)) -> Option<[u8; 32]> {
        let mut document: Value = serde_json::from_slice(&fixtures::body(POD)).unwrap();
        edit(&mut document["request"]);
        let review = crate::admission::Review::read(&document.to_string().into())?;
        let subject = Subject { review: &review, path, namespace_labels: None, not_parsed: None };
        Identity::of(&subject).ok()?.map(|identity| identity.key)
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
            object: br#"{"mounts": []}"#,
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
