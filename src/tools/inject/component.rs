//! Writes an injection as a Kustomize component, for tools that run no post-renderer.

use std::fs;
use std::path::Path;

use json_patch::PatchOperation;
use json_patch::jsonptr::Pointer;
use serde_json::{Value, json};

use super::sidecar::TLS_VOLUME;
use super::stream::{Stream, to_yaml};
use super::tree::{self, list, pod, text};
use crate::config::{Config, KEY};
use crate::tools::Error;

const HEAD: &str = "# Written by `failopen inject --kustomize`.";

/// `before` and `after` are the objects before and after the injection. Returns a line for the
/// summary.
pub(super) fn write(folder: &Path, before: &[Value], after: &[Value]) -> Result<String, Error> {
    let index = folder.join("kustomization.yaml");
    if fs::read_to_string(&index).is_ok_and(|text| !text.starts_with(HEAD)) {
        return Err(format!(
            "--kustomize: {} is not from inject; name a new folder",
            index.display()
        )
        .into());
    }
    let mut component =
        json!({"apiVersion": "kustomize.config.k8s.io/v1alpha1", "kind": "Component"});
    let (mut files, mut resources, mut watched) = (Vec::new(), String::new(), None);
    for added in &after[before.len()..] {
        if added["kind"] == "ConfigMap" {
            // A hashed name would roll the pods on every edit, and the proxy reloads live.
            let options = json!({"disableNameSuffixHash": true, "annotations": added["metadata"]["annotations"]});
            let mut generator =
                json!({"name": tree::name(added), "files": [KEY], "options": options});
            tree::set_or_remove(&mut generator, "namespace", &added["metadata"]["namespace"]);
            component["configMapGenerator"] = json!([generator]);
            let config = text(&added["data"][KEY]);
            watched = Config::parse(KEY, config.as_bytes())?.0.tls.secret.map(|it| it.name);
            files.push((KEY, config.to_owned()));
        } else {
            resources += &format!("---\n{}", to_yaml(added)?);
        }
    }
    if !resources.is_empty() {
        component["resources"] = json!(["resources.yaml"]);
        files.push(("resources.yaml", resources));
    }
    for (old, new) in before.iter().zip(after).filter(|(old, new)| old != new) {
        let mut target = json!({"kind": old["kind"], "name": regex::escape(tree::name(old))});
        tree::set_or_remove(&mut target, "namespace", &old["metadata"]["namespace"]);
        let lines: String =
            operations(old, new, watched.as_deref()).iter().map(|it| format!("- {it}\n")).collect();
        tree::push(&mut component, "patches", json!({"target": target, "patch": lines}));
    }
    let advice = "Your rules are in config.yaml, which it keeps.\n# Run it again when the webhook's manifests change. If a `test` below fails, they have.";
    files.push(("kustomization.yaml", format!("{HEAD} {advice}\n{}", to_yaml(&component)?)));
    let written = fs::create_dir_all(folder).and_then(|()| {
        files.iter().try_for_each(|(name, text)| fs::write(folder.join(name), text))
    });
    written.map_err(|error| {
        format!("--kustomize: {}: {error}; name a folder that can be written", folder.display())
    })?;
    Ok(format!(
        "wrote {}; list it under `components` in your kustomization, and keep your rules in its {KEY}",
        folder.display()
    ))
}

/// How many standbys the component in `folder` has.
pub(super) fn standbys(folder: &Path) -> u8 {
    let resources = fs::read(folder.join("resources.yaml")).unwrap_or_default();
    let objects = Stream::parse("", &resources).map(|it| it.objects).unwrap_or_default();
    let replicas = objects.iter().find_map(|it| it["spec"]["replicas"].as_u64());
    replicas.and_then(|count| count.try_into().ok()).unwrap_or(0)
}

/// A JSON Patch from `old` to `new`. It starts with `test` operations, so that if the manifests
/// have changed it fails instead of editing the wrong container. `watched` is the Secret that the
/// configuration names.
fn operations(old: &Value, new: &Value, watched: Option<&str>) -> Vec<Value> {
    // Kustomize adds its own annotations to each object while it builds, so the patch must add to
    // that map and not replace it.
    let mut old = old.clone();
    if old["metadata"]["annotations"].is_null() && new["metadata"]["annotations"].is_object() {
        *tree::slot(&mut old, &["metadata", "annotations"]) = json!({});
    }
    let (changes, mut tests) = (json_patch::diff(&old, new).0, Vec::new());
    let mut test = |path: String, value: &Value| {
        let test = json!({"op": "test", "path": path, "value": value});
        if !tests.contains(&test) {
            tests.push(test);
        }
    };
    // The proxy's volume or configuration repeats the name of the webhook's Secret, so the patch must fail if that
    // Secret is renamed.
    let ours = list(&pod(new)["volumes"]).iter().find(|it| it["name"] == TLS_VOLUME);
    let secret = watched.or(ours.and_then(|it| it["secret"]["secretName"].as_str()));
    for (index, volume) in list(&pod(&old)["volumes"]).iter().enumerate() {
        let name = &volume["secret"]["secretName"];
        if secret.is_some_and(|secret| name == secret) {
            test(format!("/spec/template/spec/volumes/{index}/secret/secretName"), name);
        }
    }
    for change in &changes {
        let is_in = |path: &Pointer| old.pointer(path.as_str());
        for element in std::iter::successors(change.path().parent(), |it| it.parent()) {
            if !element.parent().and_then(is_in).is_some_and(Value::is_array) {
                continue;
            }
            let keys = ["name", "containerPort", "port"].into_iter();
            for (key, value) in keys.filter_map(|key| Some((key, is_in(element)?.get(key)?))) {
                test(format!("{element}/{key}"), value);
            }
        }
        let is_appended = change.path().parent().and_then(is_in).is_some_and(Value::is_array);
        if !(is_appended && matches!(change, PatchOperation::Add(_))) {
            test(change.path().to_string(), is_in(change.path()).unwrap_or(&Value::Null));
        }
    }
    tests.into_iter().chain(changes.iter().map(|change| json!(change))).collect()
}
