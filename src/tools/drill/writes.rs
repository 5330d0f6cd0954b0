//! The writes that a drill tries.

use std::path::PathBuf;

use http::Method;
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhook;
use serde_json::{Value, json};

use crate::admission::Review;
use crate::cluster::{Inventory, collection};
use crate::config::address::is_object_name;
use crate::tools::inject::tree::{self, text};
use crate::tools::inject::{self};
use crate::tools::webhook::{labels_of, selects};
use crate::tools::{Error, input, resources};

pub(super) struct Write {
    pub(super) title: String,
    pub(super) is_vital: bool,
    /// What the apiserver matches a webhook's rules and selectors with.
    pub(super) review: Review,
    pub(super) object: Value,
    writer: Inventory,
    method: Method,
    path: String,
    body: Value,
}

pub(super) async fn all(
    cluster: &Inventory,
    service: &str,
    webhooks: &[&ValidatingWebhook],
    options: &Options,
) -> Result<Vec<Write>, Error> {
    let caller = cluster.as_user(options.user.as_deref(), &options.groups);
    let namespace = match &options.namespace {
        Some(namespace) => namespace.clone(),
        None => checked_namespace(cluster, service, webhooks).await?,
    };
    if options.files.is_empty() {
        return Ok(built_in(cluster, caller, service, &namespace).await?);
    }
    let mut writes = Vec::new();
    for file in &options.files {
        let (name, bytes) = input::read(file)?;
        for object in inject::objects_in(&name, &bytes)? {
            let title = tree::title(&object);
            let write = Write::of_manifest(cluster, caller.clone(), object, &namespace).await;
            writes.push(write.map_err(|why| format!("{name}: {title}: {why}"))?);
        }
    }
    Ok(writes)
}

async fn checked_namespace(
    cluster: &Inventory,
    service: &str,
    webhooks: &[&ValidatingWebhook],
) -> Result<String, String> {
    let all: Vec<Value> = cluster.list("/api/v1/namespaces").await?;
    let is_checked = |it: &&Value| {
        !tree::name(it).starts_with("kube-")
            && !service.starts_with(&format!("{}/", tree::name(it)))
            && it["status"]["phase"] == "Active"
            && webhooks
                .iter()
                .any(|webhook| selects(&webhook.namespace_selector, &labels_of(&it["metadata"])))
    };
    Ok(all.iter().find(is_checked).map_or("default", tree::name).into())
}

/// Each is made by the user who really makes it.
async fn built_in(
    cluster: &Inventory,
    caller: Inventory,
    service: &str,
    namespace: &str,
) -> Result<Vec<Write>, String> {
    let (home, name) = service.split_once('/').unwrap_or_default();
    let slices = collection("discovery.k8s.io/v1", home, "endpointslices");
    let slices: Vec<Value> =
        cluster.list(&format!("{slices}?labelSelector=kubernetes.io/service-name={name}")).await?;
    let endpoints = slices.iter().flat_map(|it| tree::list(&it["endpoints"]));
    let own = endpoints.min_by_key(|it| it["hostname"] == crate::cluster::pods::STANDBY_HOSTNAME);
    let own = format!(
        "{}/{}",
        collection("v1", home, "pods"),
        own.map_or("", |it| text(&it["targetRef"]["name"]))
    );
    let own: Value = cluster
        .get(&own)
        .await?
        .filter(|it: &Value| it["kind"] == "Pod")
        .ok_or(format!("Service {service} has no pod"))?;
    let node = text(&own["spec"]["nodeName"]);
    let kubelet = cluster.as_user(Some(&format!("system:node:{node}")), &["system:nodes".into()]);

    let (mut writes, leader) = (Vec::new(), "kube-controller-manager");
    let lease = |namespace, name| {
        format!("{}/{name}", collection("coordination.k8s.io/v1", namespace, "leases"))
    };
    for (title, writer, path, resource) in [
        ("a node's lease", &kubelet, lease("kube-node-lease", node), "coordination.k8s.io/leases"),
        (
            "a leader's lease",
            &cluster.as_user(Some(&format!("system:{leader}")), &[]),
            lease("kube-system", leader),
            "coordination.k8s.io/leases",
        ),
        ("a node's status", &kubelet, format!("/api/v1/nodes/{node}/status"), "/nodes/status"),
        (
            "the status of the webhook's pod",
            &kubelet,
            format!("{}/{}/status", collection("v1", home, "pods"), tree::name(&own)),
            "/pods/status",
        ),
        (
            "the webhook's endpoints",
            &cluster.as_controller("EndpointSlice"),
            format!(
                "{}/{}",
                collection("discovery.k8s.io/v1", home, "endpointslices"),
                slices.first().map_or("", tree::name)
            ),
            "discovery.k8s.io/endpointslices",
        ),
    ] {
        if let Some(object) = cluster.get::<Value>(&path).await? {
            // These users may patch only a status.
            let method = if path.ends_with("/status") { Method::PATCH } else { Method::PUT };
            let write = Write::new(title, writer.clone(), (method, path), resource, object);
            writes.push(Write { is_vital: true, body: json!({}), ..write });
        }
    }

    let creation = |title, writer, namespace, mut pod: Value| {
        json_patch::merge(
            &mut pod,
            &json!({"metadata": {"generateName": "failopen-drill-", "namespace": namespace}}),
        );
        Write::new(title, writer, (Method::POST, collection("v1", namespace, "pods")), "/pods", pod)
    };
    let owner = &own["metadata"]["ownerReferences"][0];
    let kind = text(&owner["kind"]).to_lowercase();
    if ["replicaset", "statefulset", "daemonset"].contains(&&*kind) {
        let path = format!(
            "{}/{}",
            collection("apps/v1", home, &format!("{kind}s")),
            text(&owner["name"])
        );
        let mut pod = tree::pod_of(&cluster.get(&path).await?.unwrap_or_default());
        pod["metadata"]["ownerReferences"] = json!([owner]);
        let writer = cluster.as_controller(&kind);
        writes
            .push(Write { is_vital: true, ..creation("the webhook's own pod", writer, home, pod) });
    }

    let running: Vec<Value> = cluster
        .list(&format!(
            "{}?limit=1&fieldSelector=status.phase=Running",
            collection("v1", namespace, "pods")
        ))
        .await?;
    let evicted = running.first().unwrap_or(&own);
    let (place, name) = (tree::namespace(evicted), tree::name(evicted));
    // It says twice that it is a dry run, since an eviction has options of its own.
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name, "namespace": place}, "deleteOptions": {"dryRun": ["All"]}});
    let path = format!("{}/{name}/eviction", collection("v1", place, "pods"));
    writes.push(Write::new(
        &format!("an eviction in {place}"),
        caller,
        (Method::POST, path),
        "/pods/eviction",
        eviction,
    ));

    let context = json!({"runAsNonRoot": true, "allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"}});
    let pod = json!({"spec": {"containers": [{"name": "app", "image": "registry.invalid/app:1", "securityContext": context}]}});
    writes.push(creation(
        &format!("an ordinary pod in {namespace}"),
        cluster.as_controller("ReplicaSet"),
        namespace,
        pod,
    ));
    Ok(writes)
}

impl Write {
    /// `resource` is `GROUP/RESOURCE[/SUBRESOURCE]`.
    fn new(
        title: &str,
        writer: Inventory,
        (method, path): (Method, String),
        resource: &str,
        object: Value,
    ) -> Self {
        let operation = if method == Method::POST { "CREATE" } else { "UPDATE" };
        let namespace =
            if resource == "/namespaces" { tree::name(&object) } else { tree::namespace(&object) };
        let review = Review::of_write("", operation, resource, namespace);
        Self {
            title: title.into(),
            is_vital: false,
            review,
            body: object.clone(),
            object,
            writer,
            method,
            path,
        }
    }

    async fn of_manifest(
        cluster: &Inventory,
        writer: Inventory,
        mut object: Value,
        namespace: &str,
    ) -> Result<Self, String> {
        let (api_version, name) =
            (text(&object["apiVersion"]).to_owned(), tree::name(&object).to_owned());
        // These become a path, and what follows a `?` in it could undo the dry run.
        let is_plain = |part: &str| {
            part.chars().all(|c| c.is_ascii_alphanumeric() || "-.:_".contains(c)) && part != ".."
        };
        if !api_version.split('/').all(is_plain) || !is_plain(&name) {
            return Err("its apiVersion or its name has characters that are not allowed".into());
        }
        let served = resources::served(cluster, &api_version).await?;
        let resource = served.into_iter().find(|it| object["kind"] == it.kind);
        let resource = resource.ok_or("the cluster has no such kind; check apiVersion and kind")?;
        let namespace = match tree::namespace(&object) {
            _ if !resource.is_namespaced => String::new(),
            "" => namespace.into(),
            own if is_object_name(own) => own.into(),
            _ => return Err("metadata.namespace is no namespace's name".into()),
        };
        *tree::slot(&mut object, &["metadata", "namespace"]) = json!(namespace);
        let list = resource.path(Some(&namespace));
        let exists =
            !name.is_empty() && cluster.get::<Value>(&format!("{list}/{name}")).await?.is_some();
        let (verb, target) = if exists {
            ("update", (Method::PATCH, format!("{list}/{name}")))
        } else {
            ("create", (Method::POST, list))
        };
        let title = format!(
            "{verb} {}{}{namespace}",
            tree::title(&object),
            if namespace.is_empty() { "" } else { " in " }
        );
        let mut write = Self::new(
            &title,
            writer,
            target,
            &format!("{}/{}", resource.group, resource.name),
            object,
        );
        write.review.request.resource.version = resource.version.into();
        Ok(write)
    }

    /// As a dry run. The apiserver passes `manager` on to webhooks.
    pub(super) async fn send(&self, manager: &str) -> Result<(), String> {
        let path = format!("{}?dryRun=All&fieldManager={manager}", self.path);
        if self.method != Method::PUT {
            self.writer.write(self.method.clone(), &path, &self.body).await?;
            return Ok(());
        }
        // It must carry the latest resourceVersion, and a lease is renewed every two seconds.
        let mut retries = 0..3;
        loop {
            let now: Value = self.writer.get(&self.path).await?.ok_or("it is gone")?;
            match self.writer.write(Method::PUT, &path, &now).await {
                Err(why) if why.is_conflict() && retries.next().is_some() => {}
                done => return Ok(done.map(drop)?),
            }
        }
    }
}

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub(crate) struct Options {
    /// Manifests to create, or to update if they exist [default: what a cluster needs to live]
    #[arg(value_name = "FILE")]
    pub(super) files: Vec<PathBuf>,
    /// For the ordinary pod, and for manifests that have none [default: one that the webhook checks]
    #[arg(long, short, value_name = "NAME", value_parser = input::namespace)]
    pub(super) namespace: Option<String>,
    /// Write the files, or evict, as this user
    #[arg(long = "as", value_name = "USER")]
    pub(super) user: Option<String>,
    /// With this group; may be repeated
    #[arg(long = "as-group", value_name = "GROUP", requires = "user")]
    pub(super) groups: Vec<String>,
}
