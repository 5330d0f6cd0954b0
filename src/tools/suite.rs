//! Runs the test cases of `failopen test`, with which users check their rules in CI.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::explain::{self, Scenario, WebhookBehaviour};
use super::{Error, input};
use crate::admission::Review;
use crate::config::Config;
use crate::config::document::{Problem, Source};
use crate::config::value::{Count, Flag, List, scalar};
use crate::policy::{Cause, Labels};
use crate::words::words;

/// One document of a test file. Paths in it are relative to that file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Suite {
    config: Option<PathBuf>,
    cases: Vec<TestCase>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct TestCase {
    name: String,
    /// `review`, `object` and `old_object` are each a file path or an inline value.
    review: Option<Value>,
    object: Option<Value>,
    old_object: Option<Value>,
    operation: Option<Operation>,
    resource: Option<String>,
    namespace: Option<String>,
    user: Option<String>,
    groups: Option<List<String>>,
    dry_run: Option<Flag>,
    path: Option<String>,
    namespace_labels: Option<Labels>,
    timeout_seconds: Option<Count>,
    time: Option<Timestamp>,
    failure: Option<Cause>,
    answer: Option<WebhookAnswer>,
    remembered: Option<WebhookAnswer>,
    expect: Expect,
}

words!(Operation { Create = "CREATE", Update = "UPDATE", Delete = "DELETE", Connect = "CONNECT" });

words!(Expected { Allow = "allow", Deny = "deny", Defer = "defer", Remembered = "remembered", Waive = "waive", Protect = "protect", Pass = "pass" });

scalar!(Operation);
scalar!(Expected);

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct WebhookAnswer {
    denial: Option<String>,
    #[serde(default)]
    patch: Vec<Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Expect {
    /// `null` expects that no rule matches. If the key is absent, the rule is not checked.
    #[serde(default, deserialize_with = "present")]
    rule: Option<Option<String>>,
    action: Expected,
    /// Text that the answer's message or one of its warnings must contain.
    says: Option<String>,
}

fn present<'de, D: serde::Deserializer<'de>>(d: D) -> Result<Option<Option<String>>, D::Error> {
    Option::deserialize(d).map(Some)
}

/// Runs the cases of one file. `report` gets each case's name and, if it failed, why.
pub(crate) fn run(
    file: &Path,
    config: Option<&Path>,
    mut report: impl FnMut(&str, Option<String>) -> Result<(), Error>,
) -> Result<(), Error> {
    let (name, bytes) = input::read(file)?;
    let (source, folder) = (Source::new(&name, &bytes)?, file.parent().unwrap_or(Path::new("")));
    let documents = source.documents()?;
    if documents.is_empty() {
        return Err(Problem::new(&name, "the file is empty; it needs `config` and `cases`").into());
    }
    let mut configs = HashMap::new();
    for document in documents {
        let suite: Suite = document.read()?;
        let config = config.map(Path::to_owned).or(suite.config.map(|path| folder.join(path)));
        let unnamed = || document.problem("config", "name the configuration here or with --config");
        let config = match configs.entry(config.ok_or_else(unnamed)?) {
            Entry::Occupied(read) => read.into_mut(),
            Entry::Vacant(unread) => {
                let (config, _) = input::read_config(unread.key())?;
                unread.insert(config)
            }
        };
        if suite.cases.is_empty() {
            return Err(document.problem("cases", "there are none; add one").into());
        }
        for (index, case) in suite.cases.iter().enumerate() {
            let scenario = case
                .scenario(folder)
                .map_err(|why| document.problem(&format!("cases[{index}]"), &why.to_string()))?;
            report(&case.name, case.expect.mismatch(&scenario, config))?;
        }
    }
    Ok(())
}

impl TestCase {
    fn scenario(&self, folder: &Path) -> Result<Scenario, Error> {
        let verdict = |answer: &Option<WebhookAnswer>| {
            answer.clone().and_then(|answer| explain::verdict(answer.denial, Some(answer.patch)))
        };
        Ok(Scenario {
            review: self.review(folder)?,
            path: self.path.clone().unwrap_or("/".into()),
            webhook: WebhookBehaviour::new(self.failure, verdict(&self.answer)).ok_or(
                "give `failure` or `answer`, not both; the one exception is `failure: internalError` with a `denial`",
            )?,
            earlier: verdict(&self.remembered),
            namespace_labels: self.namespace_labels.clone(),
            caller_timeout: Duration::from_secs(
                self.timeout_seconds.map_or(10, |seconds| seconds.0 as u64),
            ),
            date: self.time.unwrap_or_else(Timestamp::now),
        })
    }

    /// The given review, or one built from the manifests. The case's `operation`, `namespace`,
    /// `dryRun`, `user` and `groups` override its fields.
    fn review(&self, folder: &Path) -> Result<Review, Error> {
        let [review, object, old] =
            [&self.review, &self.object, &self.old_object].map(|given| resolve(given, folder));
        let mut review = match (review?, object?, old?) {
            (Some(review), None, None) => review,
            (None, object, old) if object.is_some() || old.is_some() => {
                self.review_of(object, old)?
            }
            _ => {
                return Err("give either `review`, or a manifest as `object` or `oldObject`".into());
            }
        };
        let user = self.user.as_ref().map(|user| json!({"username": user}));
        let groups = self.groups.as_ref().map(|groups| json!({"groups": groups.0}));
        let own = [
            ("operation", self.operation.map(|operation| json!(operation.as_str()))),
            ("namespace", self.namespace.as_ref().map(|namespace| json!(namespace))),
            ("dryRun", self.dry_run.map(|flag| json!(flag.0))),
            ("userInfo", user),
            ("userInfo", groups),
        ];
        for (key, value) in own.into_iter().filter_map(|(key, value)| Some((key, value?))) {
            json_patch::merge(&mut review, &json!({"request": {key: value}}));
        }
        Ok(Review::read_in_any_order(&review.to_string().into()).ok_or(
            "`review` is not an AdmissionReview with request.uid, .resource and .operation",
        )?)
    }

    fn review_of(&self, object: Option<Value>, old: Option<Value>) -> Result<Value, Error> {
        let operation = match (self.operation, &object, &old) {
            (Some(operation), ..) => operation,
            (None, Some(_), Some(_)) => Operation::Update,
            (None, None, _) => Operation::Delete,
            (None, _, None) => Operation::Create,
        };
        let (object, old) = match operation {
            Operation::Delete => (None, old.or(object)),
            Operation::Update => (object.clone().or(old.clone()), old.or(object)),
            Operation::Create | Operation::Connect => (object.or(old), None),
        };
        let manifest = object.as_ref().or(old.as_ref()).cloned().unwrap_or_default();
        let (Some(api_version), Some(kind)) =
            (manifest["apiVersion"].as_str(), manifest["kind"].as_str())
        else {
            return Err("the manifest needs `apiVersion` and `kind`".into());
        };
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let plural = kube::core::ApiResource::from_gvk(&kube::core::GroupVersionKind::gvk(
            group, version, kind,
        ))
        .plural;
        let resource = self.resource.as_deref().unwrap_or(&plural);
        let (resource, sub_resource) = resource.split_once('/').unwrap_or((resource, ""));
        let metadata = &manifest["metadata"];
        let request = json!({
            "uid": "test", "resource": {"group": group, "version": version, "resource": resource}, "subResource": sub_resource,
            "name": metadata["name"], "namespace": metadata[if kind == "Namespace" { "name" } else { "namespace" }],
            "operation": operation.as_str(), "userInfo": {"username": "test", "groups": ["system:authenticated"]},
            "object": object, "oldObject": old,
        });
        Ok(
            json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request}),
        )
    }
}

fn resolve(given: &Option<Value>, folder: &Path) -> Result<Option<Value>, Error> {
    let Some(Value::String(path)) = given else { return Ok(given.clone()) };
    let (name, bytes) = input::read(&folder.join(path))?;
    let source = Source::new(&name, &bytes)?;
    match source.documents().map_err(|problem| problem.summary().to_owned())?.as_mut_slice() {
        [only] => Ok(Some(only.value.take())),
        all => Err(format!("{name} holds {} documents; give a file with one", all.len()).into()),
    }
}

impl Expect {
    fn mismatch(&self, scenario: &Scenario, config: &Config) -> Option<String> {
        let explanation = scenario.explain(config);
        let (rule, decision) =
            (explanation.rule.map(|rule| rule.name.as_str()), explanation.decision.as_ref());
        let verdict = decision.and_then(|decision| decision.verdict.as_ref());
        let said: Vec<&String> = verdict
            .iter()
            .flat_map(|verdict| verdict.warnings.iter().chain([&verdict.message]))
            .collect();
        if let Some(wanted) =
            self.rule.as_ref().map(Option::as_deref).filter(|wanted| *wanted != rule)
        {
            Some(format!(
                "expected rule {}, got {}",
                wanted.unwrap_or("none"),
                rule.unwrap_or("none")
            ))
        } else if self.action.as_str() != explain::action(decision) {
            let reason = decision
                .and_then(|decision| decision.reason)
                .map(|reason| format!(" ({reason})"))
                .unwrap_or_default();
            let unmet = explanation.unmet.as_ref().map(|it| format!(": {it}")).unwrap_or_default();
            Some(format!(
                "expected {}, got {}{reason}{unmet}",
                self.action,
                explain::action(decision)
            ))
        } else {
            let missing =
                self.says.as_ref().filter(|part| !said.iter().any(|text| text.contains(*part)));
            missing.map(|part| format!("expected the answer to say {part:?}, got {said:?}"))
        }
    }
}
