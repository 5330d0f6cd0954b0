//! Proves, through the apiserver, that calls reach a proxy and that the webhook's verdict comes back.

use http::Method;
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhook;
use serde_json::json;

use super::installer::Installer;
use super::plan::InstallPlan;
use crate::admission::Review;
use crate::config::KEY;
use crate::text::{counted, sha256};
use crate::tools::fleet::Fleet;
use crate::tools::inject::{Args, tree};
use crate::tools::question::{DryRunReply, Question};
use crate::tools::resources::{self, Resource};
use crate::tools::status::WebhookStatus;
use crate::tools::webhook::{self, Configuration, has_rule_for};
use crate::wire::{Request, Status};

/// A dry run for each webhook that answered it before anything changed, and whether with a verdict.
pub(super) struct Proof(Vec<(ValidatingWebhook, Review, bool)>);

impl Proof {
    pub(super) async fn before(
        run: &Installer<'_>,
        plan: &InstallPlan,
        args: &Args,
    ) -> Result<Self, String> {
        let (all, mut questions) = (Configuration::all(run.cluster).await?, Vec::new());
        for webhook in webhook::calling(&all, &plan.live.service) {
            let review = blank(run, webhook).await?;
            match Question::always(webhook).ask(run.cluster, &review).await {
                // New rules may be just what an outage needs. And no client certificate passes this way.
                DryRunReply::Unanswered(why) if !plan.rolls || args.client_secret().is_some() => {
                    (run.say)(&format!(
                        "warning: {} does not answer now, so its verdict cannot be proven: {why}",
                        webhook.name
                    ));
                }
                DryRunReply::Unanswered(why) => {
                    return Err(format!(
                        "nothing has changed, since {} does not answer now: {why}. `failopen doctor` may say why",
                        webhook.name
                    ));
                }
                reply => questions.push((
                    webhook.clone(),
                    review,
                    !matches!(reply, DryRunReply::Unusable(_)),
                )),
            }
        }
        Ok(Self(questions))
    }

    pub(super) async fn after(
        &self,
        run: &Installer<'_>,
        plan: &InstallPlan,
    ) -> Result<(), String> {
        let service = &plan.live.service;
        let reviews = until_configured(run, plan).await?;
        for (webhook, review, had_verdict) in &self.0 {
            let name = &webhook.name;
            match Question::always(webhook).ask(run.cluster, review).await {
                DryRunReply::Unusable(_) if !had_verdict => (run.say)(&format!(
                    "Proven: {name} answers a blank dry run with an error of its own, as it did before"
                )),
                DryRunReply::Unusable(why) | DryRunReply::Unanswered(why) => {
                    return Err(format!("through the proxy, {name} gives no verdict: {why}"));
                }
                _ => (run.say)(&format!("Proven: {name} gives its verdict through the apiserver")),
            }
        }
        if self.0.is_empty() {
            (run.say)("Not proven: that a verdict comes back");
            return Ok(());
        } else if until_configured(run, plan).await? < reviews + self.0.len() as u64 {
            return Err("the calls went around the proxies".into());
        }
        let all = Configuration::all(run.cluster).await?;
        let found = WebhookStatus::read(run.cluster, &all, service)
            .await
            .ok_or(Fleet::none_behind(service))?;
        found.findings.first().map_or(Ok(()), |it| Err(it.problem.clone()))?;
        found.unchecked.iter().for_each(|what| (run.say)(&format!("Not checked: {what}")));
        (run.say)(
            "Proven: those calls went through a proxy, and the Service leads to no pod without one",
        );
        Ok(())
    }
}

/// Until every proxy has the configuration. Returns how many reviews they have had in all.
async fn until_configured(run: &Installer<'_>, plan: &InstallPlan) -> Result<u64, String> {
    let hash = sha256(plan.config_map().map_or("", |it| tree::text(&it["data"][KEY])).as_bytes());
    let mut reviews = 0;
    let stalled = run.until(async || {
        let fleet = Fleet::behind(run.cluster, &plan.live.service).await?;
        let mut behind = 0;
        reviews = 0;
        for (pod, status) in fleet.ask::<Status>(run.cluster, &Request::Status).await {
            let status = status.map_err(|why| format!("cannot ask the proxy in pod {pod}: {why}"))?;
            reviews += status.reviews;
            if status.config_sha256 != hash {
                behind += 1;
                // The kubelet takes up to 90 s to update a volume, unless the pod changes.
                let patch = json!({"metadata": {"annotations": {"failopen/config": format!("{}-{}", &hash[..8], fastrand::u16(..))}}});
                let path = format!("/api/v1/namespaces/{}/pods/{pod}", plan.live.namespace());
                let _ = run.cluster.write(Method::PATCH, &path, &patch).await;
            }
        }
        Ok((behind > 0).then(|| format!("the new configuration has yet to reach {}", counted(behind, "pod"))))
    });
    stalled.await?.map_or(Ok(()), Err)?;
    Ok(reviews)
}

/// A dry run of a kind that the webhook is called for, with no content.
async fn blank(run: &Installer<'_>, webhook: &ValidatingWebhook) -> Result<Review, String> {
    let core = |name: &str, kind: &str| Resource {
        group: String::new(),
        version: "v1".into(),
        name: name.into(),
        kind: kind.into(),
        is_namespaced: true,
    };
    let [config_maps, pods] = [core("configmaps", "ConfigMap"), core("pods", "Pod")];
    let resource = match [&config_maps, &pods]
        .into_iter()
        .find(|it| has_rule_for(webhook, &it.request("CREATE", "any")))
    {
        Some(usual) => usual.clone(),
        None => resources::covered(run.cluster, webhook, &mut Vec::new())
            .await?
            .into_iter()
            .next()
            .unwrap_or(config_maps.clone()),
    };
    let object = json!({"metadata": {"name": "blank", "namespace": resource.is_namespaced.then_some("default")}});
    let model = Question::always(webhook).review(
        &resource,
        "CREATE",
        object,
        &json!({"username": "blank"}),
    );
    model
        .and_then(|it| it.blank_like())
        .ok_or(format!("{} takes no version of AdmissionReview that is known", webhook.name))
}
