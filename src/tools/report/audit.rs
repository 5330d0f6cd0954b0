//! What an audit event says of fallbacks, and of webhooks that Kubernetes itself skipped.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::record::Record;

/// The action, rule and cause of a write that `failurePolicy: Ignore` let in.
pub(super) const FAILED_OPEN: &str = "failedOpen";

/// One request to the apiserver.
pub(super) struct Write {
    /// The same at each stage of the request. The client can choose `auditID`, so this has the time too.
    pub(super) id: String,
    pub(super) time: Option<Timestamp>,
    /// The apiserver went on to refuse it.
    pub(super) is_rejected: bool,
    /// One for each webhook that gave no verdict of its own.
    pub(super) records: Vec<Record>,
}

impl Write {
    /// `None` for an event that is not the apiserver's.
    pub(super) fn of(mut event: Value) -> Option<Self> {
        if event.get("protopayload").is_some() {
            event = from_gke(&event)?;
        }
        // Azure's command line gives nested values as text.
        for key in ["user", "impersonateduser", "objectref", "responsestatus", "annotations"] {
            if let Some(nested) =
                event[key].as_str().and_then(|text| serde_json::from_str(text).ok())
            {
                event[key] = nested;
            }
        }
        let time = text(&event["requestreceivedtimestamp"])
            .parse()
            .or(text(&event["requestreceivedtime"]).parse())
            .ok();
        let code = event["responsestatus"]["code"].as_u64();
        let annotations = if event["stage"] == "RequestReceived" {
            None
        } else {
            event["annotations"].as_object()
        };
        let records = annotations.into_iter().flatten().filter_map(|(key, value)| {
            let record = || Record { time, event: "fallback".into(), ..subject(&event) };
            if key.starts_with("failed-open.") && key.contains(".webhook.admission.k8s.io/") {
                let (action, cause) = (FAILED_OPEN.into(), "(Ignore)".into());
                return Some(Record {
                    action,
                    cause,
                    message: Some(format!("{} was skipped", text(value))),
                    ..record()
                });
            }
            let webhook = key.strip_suffix("/failopen-action")?;
            let field = |name| text(&event["annotations"][format!("{webhook}/failopen-{name}")]);
            Some(Record {
                action: text(value).into(),
                rule: Some(field("rule").into()),
                cause: field("cause").into(),
                uid: field("uid").into(),
                allowed: code < Some(400),
                ..record()
            })
        });
        // After a timeout, the write may have been made all the same.
        let is_rejected = code >= Some(400) && code != Some(504);
        Some(Self {
            id: format!("{} {time:?}", text(&event["auditid"])),
            time,
            is_rejected,
            records: records.collect(),
        })
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn subject(event: &Value) -> Record {
    let (object, query) =
        (&event["objectref"], text(&event["requesturi"]).split_once('?').unwrap_or_default().1);
    let first =
        |a: &Value, b: &Value| a.as_str().filter(|it| !it.is_empty()).unwrap_or(text(b)).into();
    let operation = match (text(&event["verb"]), text(&object["subresource"])) {
        (_, "exec" | "attach" | "portforward" | "proxy") => "CONNECT",
        // Server-side apply creates with a patch.
        ("patch" | "update", _) if event["responsestatus"]["code"] != 201 => "UPDATE",
        ("delete" | "deletecollection", _) => "DELETE",
        _ => "CREATE",
    };
    Record {
        operation: operation.into(),
        api_group: text(&object["apiGroup"]).into(),
        resource: text(&object["resource"]).into(),
        sub_resource: text(&object["subresource"]).into(),
        namespace: text(&object["namespace"]).into(),
        name: first(&object["name"], &event["responseobject"]),
        generate_name: if text(&object["name"]).is_empty() {
            text(&event["responseobject"])
        } else {
            ""
        }
        .into(),
        user: first(&event["impersonateduser"]["username"], &event["user"]["username"]),
        // The apiserver ignores the parameter in an exec, and in a DELETE that has a body.
        dry_run: !matches!(operation, "CONNECT" | "DELETE")
            && query.split('&').any(|pair| pair == "dryRun=All"),
        ..Record::default()
    }
}

/// Cloud Audit Logs have `GROUP/VERSION[/namespaces/NAMESPACE]/RESOURCE[/NAME[/SUBRESOURCE]]`, a gRPC
/// code, and the annotations as labels.
fn from_gke(entry: &Value) -> Option<Value> {
    let payload = &entry["protopayload"];
    let verb = text(&payload["methodName"]).rsplit('.').next()?;
    let parts: Vec<&str> = text(&payload["resourceName"]).split('/').collect();
    let (group, namespace, rest) = match &parts[..] {
        ["projects", ..] => return None,
        [group, _, "namespaces", namespace, rest @ ..]
            if !matches!(rest, [] | ["status" | "finalize"]) =>
        {
            (*group, *namespace, rest)
        }
        [group, _, rest @ ..] => (*group, "", rest),
        _ => return None,
    };
    let code = match payload["status"]["code"].as_u64() {
        None | Some(0) => 200,
        Some(4) => 504,
        Some(_) => 400,
    };
    let group = if group == "core" { "" } else { group };
    let query =
        if text(&entry["labels"]["command.gke.io/dryRun"]).is_empty() { "" } else { "?dryRun=All" };
    Some(json!({
        "auditid": entry["insertid"], "verb": verb, "requesturi": query, "requestreceivedtimestamp": entry["timestamp"], "annotations": entry["labels"],
        "user": {"username": payload["authenticationInfo"]["principalEmail"]}, "responsestatus": {"code": code},
        "objectref": {"apiGroup": group, "namespace": namespace, "resource": rest.first(), "name": rest.get(1), "subresource": rest.get(2)},
    }))
}
