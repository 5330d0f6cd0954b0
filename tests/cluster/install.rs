//! `install` and `uninstall`, under steady writes with new connections forced. They run on a cluster
//! that serves MutatingAdmissionPolicy, and on one that does not.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::api::*;
use crate::installation::*;
use crate::support::*;

const INSTALL: &str = "install --image failopen:local";

fn has_policies() -> bool {
    kubectl("api-resources -o name", "").contains("mutatingadmissionpolicies")
}

impl Installation {
    /// Runs a command on this webhook. With `rules`, it is given those as `--config`.
    pub(crate) fn command(&self, words: &str, rules: &str) -> Ran {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, rules).unwrap();
        let config = if rules.is_empty() {
            String::new()
        } else {
            format!("--config {}", file.path().display())
        };
        let ran = failopen(
            &Vec::from_iter(format!("{words} {} {config}", self.name).split_whitespace()),
            "",
        );
        println!("$ failopen {words}\n{}{}", ran.out, ran.err);
        ran
    }

    /// Every object that an install could add or change, without what differs between two reads.
    fn objects(&self) -> Value {
        let nearby = "deploy,rs,svc,cm,sa,role,rolebinding,pdb,netpol";
        let policies = if has_policies() {
            ",mutatingadmissionpolicies,mutatingadmissionpolicybindings"
        } else {
            ""
        };
        let list: Value = serde_json::from_str(&self.kubectl(&format!("get {nearby},clusterrole,clusterrolebinding,validatingadmissionpolicies{policies} -o json"))).unwrap();
        let is_near = |it: &&Value| {
            (it["metadata"]["namespace"].is_string()
                && !(it["kind"] == "ConfigMap" && it["data"].is_null()))
                || it["metadata"]["annotations"]
                    .to_string()
                    .contains(&format!("{}/webhook", self.name))
        };
        let revisions = json!({"deployment.kubernetes.io/revision": null, "deployment.kubernetes.io/revision-history": null});
        let changing = json!({"status": null, "metadata": {"resourceVersion": null, "generation": null, "annotations": revisions}});
        list["items"]
            .as_array()
            .unwrap()
            .iter()
            .filter(is_near)
            .map(|it| merged(it.clone(), &changing))
            .collect()
    }

    fn assert_objects_are(&self, before: &Value) {
        assert_eq!(json_patch::diff(before, &self.objects()).to_string(), "[]");
    }

    async fn assert_a_hang_loses_no_write(&self) {
        let (load, pods) = (writers(&self.name), self.pods("webhook").await);
        signal(&pods, "STOP");
        self.until_ready("webhook", 0).await;
        sleep(ms(3000)).await;
        let harm = load.finish().await.harm(&format!("{}, every replica hung", self.name));
        signal(&pods, "CONT");
        assert!(harm.failed.is_empty() && harm.silent == 0 && harm.fell_back > 0, "{harm:?}");
        self.until_ready("webhook", pods.len()).await;
        self.until_verdicts().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn install_new_rules_and_uninstall_fail_no_write_and_leave_every_object_as_it_was() {
    let mut site = Installation::new("whole", 2).await;
    site.use_opa().await;
    site.add_probes();
    site.install(&site.manifests).await;
    let (before, load, connections) = (site.objects(), writers("whole"), site.force_connections());

    assert!(
        site.command(&format!("{INSTALL} --dry-run"), "")
            .ok()
            .contains("create  Deployment/webhook-standby")
    );
    site.assert_objects_are(&before);
    let start = Instant::now();
    assert!(site.command(INSTALL, "").ok().contains("Proven: those calls went through a proxy"));
    println!("figure: install takes {:.0?}", start.elapsed());
    assert!(site.command("status", "").ok().contains("webhook-itself"));
    let pods = site.pods("webhook").await;
    assert!(site.command("install", "").ok().contains("No object needs a change"));
    site.command("install", ALLOWING).ok();
    assert!(!site.command("status", "").ok().contains("webhook-itself"));
    assert_eq!(name(&site.pods("webhook").await[0]), name(&pods[0]), "new rules restart no pod");
    assert!(!site.command("doctor", "").ok().contains("not checked"));
    site.command("uninstall", "").ok();

    load.finish().await.report("install, new rules and uninstall, for OPA").assert_all_ok();
    connections.finish().await;
    site.assert_objects_are(&before);
    assert!(!site.pods("webhook").await[0]["spec"].to_string().contains("failopen-config"));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_install_that_fails_names_the_cause_and_leaves_nothing_and_one_that_is_cut_short_carries_on()
 {
    let site = Installation::new("failing", 2).await;
    site.install(&site.manifests).await;
    let (before, load, connections) =
        (site.objects(), writers("failing"), site.force_connections());

    site.command("install --image failopen:absent", "")
        .fails_with("the image failopen:absent does not run");
    site.assert_objects_are(&before);
    let firewall = "table inet failing { chain out { type filter hook output priority 0; tcp dport 10999 drop; }; }";
    run("nft", &["-f", "-"], firewall).ok();
    site.command(INSTALL, "listen: ':10999'\nrules: []").fails_with("does not reach port 10999");
    run("nft", &["delete", "table", "inet", "failing"], "").ok();
    site.assert_objects_are(&before);

    kubectl("-n failing create serviceaccount reader", "");
    kubectl("create clusterrole failing-reader --verb=get,list --resource=*.*", "");
    kubectl(
        "create clusterrolebinding failing-reader --clusterrole=failing-reader --serviceaccount=failing:reader",
        "",
    );
    let (file, token) =
        (tempfile::NamedTempFile::new().unwrap(), kubectl("-n failing create token reader", ""));
    fs::write(
        &file,
        fs::read_to_string(std::env::var("KUBECONFIG").unwrap())
            .unwrap()
            .replace(&API.1, token.trim()),
    )
    .unwrap();
    let lacking = site.command(&format!("{INSTALL} --kubeconfig {}", file.path().display()), "");
    lacking.fails_with("create pods/exec, in namespace failing");
    lacking.fails_with("create clusterroles.rbac.authorization.k8s.io, in the whole cluster");
    kubectl("-n failing delete serviceaccount reader", "");
    site.assert_objects_are(&before);

    for step in [
        "Checking that",
        "Pointing Service/webhook at the bridge",
        "Waiting: Deployment/webhook has",
        "at the new pods",
    ] {
        let mut command = Command::new(binary());
        let mut child =
            command.args(INSTALL.split(' ')).arg("failing").stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().contains(step)), "{step}");
        child.kill().and_then(|()| child.wait()).unwrap();
    }
    site.command(INSTALL, "").ok();
    let installed = site.objects();
    assert!(!installed.to_string().contains("bridge"));
    site.command("install --image failopen:absent", "").fails_with("The earlier steps are undone");
    site.assert_objects_are(&installed);
    load.finish().await.report("installs that fail or are cut short").assert_all_ok();
    connections.finish().await;
}

/// A release whose Service targets numbers, and whose pods do not name their ports.
async fn release(label: &str) -> (Installation, impl Fn(&str) -> String + use<>) {
    let (mut site, home) = (Installation::new(label, 2).await, tempfile::tempdir().unwrap());
    let ports = json!([{"name": "https", "port": 443, "targetPort": 9443}, {"name": "control", "port": 9080}]);
    site.edit("Service", |service| service["spec"]["ports"] = ports);
    site.edit_container(json!({"ports": [{"containerPort": 9443}]}));
    site.add_probes();
    site.edit("Deployment", |it| it["spec"]["template"]["spec"]["initContainers"] = "INIT".into());
    let first = r#"[{{ if .Values.init }}{"name": "first", "image": "failopen:local", "args": ["--version"], "securityContext": SECURITY}{{ end }}]"#;
    let security = &documents(&site.manifests)
        .into_iter()
        .find(|it| it["kind"] == "Deployment")
        .unwrap()["spec"]["template"]["spec"]["containers"][0]["securityContext"];
    let (chart, others): (Vec<_>, Vec<_>) = documents(&site.manifests)
        .into_iter()
        .partition(|it| it["kind"] != "ValidatingWebhookConfiguration");
    let template = String::from_iter(chart.iter().map(|it| format!("---\n{it}\n")))
        .replace("\"INIT\"", &first.replace("SECURITY", &security.to_string()))
        .replace("9443", "{{ .Values.port | default 9443 }}")
        .replace("}}}", "}} }");
    fs::create_dir_all(home.path().join("chart/templates")).unwrap();
    fs::write(home.path().join("chart/Chart.yaml"), "apiVersion: v2\nname: chart\nversion: 1.0.0")
        .unwrap();
    fs::write(home.path().join("chart/templates/all.yaml"), template).unwrap();
    let start = format!(
        "cd '{}'; mkdir -p bin; ln -sf '{}' bin/failopen; ln -sf $(command -v helm4) bin/helm
         export PATH=$PWD/bin:$PATH HELM_DATA_HOME=$PWD/data HELM_NAMESPACE={label}",
        home.path().display(),
        binary().display()
    );
    let shell =
        move |script: &str| (&home, run("sh", &["-ec", &format!("{start}\n{script}")], "").ok()).1;
    shell("helm install hook chart");
    // Not in the chart, since forcing new connections rewrites it.
    site.install(&others[0].to_string()).await;
    (site, shell)
}

#[tokio::test(flavor = "multi_thread")]
async fn the_protection_outlasts_helms_upgrades_or_its_loss_is_not_silent() {
    let (site, shell) = release("owned").await;
    if !has_policies() {
        let refusal = site.command(INSTALL, "");
        refusal.fails_with("belongs to the Helm release hook");
        let command = refusal.err.lines().rfind(|line| line.starts_with("  helm upgrade")).unwrap();
        let rules = refusal.err.split_once("Start rules.yaml with:\n").unwrap().1;
        shell(&format!(
            "helm plugin install '{}'\ncat >rules.yaml <<END\n{rules}\nEND",
            project("deploy/helm-plugin")
        ));
        shell(&command.replace("CHART", "chart"));
        site.settle("webhook").await;
        site.settle("webhook-standby").await;
        site.command("status", "").ok();
        site.command("uninstall", "").fails_with("the proxy came with it");
        shell("helm upgrade hook chart");
        site.settle("webhook").await;
        for command in ["doctor", "status"] {
            let ran = site.command(command, "");
            assert!(ran.code == Some(1) && ran.out.contains("had the proxy"));
        }
        site.command("uninstall", "").ok();
        site.command("doctor", "").ok();
        return;
    }
    let (before, load, connections) = (site.objects(), writers("owned"), site.force_connections());
    site.command(INSTALL, ALLOWING).ok();
    for change in ["helm upgrade hook chart --set init=1", "helm rollback hook"] {
        shell(change);
        site.settle("webhook").await;
        site.command("doctor", "").ok();
    }
    load.finish().await.report("install, helm upgrade and helm rollback").assert_all_ok();
    site.assert_a_hang_loses_no_write().await;

    let (load, ca, start) = (writers("owned"), Ca::new(), Instant::now());
    sleep(ms(2000)).await;
    site.issue(&ca).await;
    site.set_webhook("clientConfig/caBundle", base64(ca.pem()).into()).await;
    site.hurry_volumes();
    sleep(ms(8000)).await;
    let outcomes = load.finish().await;
    let in_a_minute = outcomes.0.len() as f64 * 60.0 / start.elapsed().as_secs_f64();
    assert!(
        (outcomes.report("a new CA, on default settings").bad().len() as f64) < in_a_minute / 100.0
    );
    site.set_webhook("clientConfig/caBundle", base64(Ca::new().pem()).into()).await;
    for command in ["doctor", "status"] {
        let ran = site.command(command, "");
        assert!(ran.code == Some(1) && ran.out.contains("is not trusted by the caBundle"));
    }
    site.set_webhook("clientConfig/caBundle", base64(ca.pem()).into()).await;
    site.until_ready("webhook-standby", 2).await;

    // The policy does not fit a webhook on another port, whose pods must serve all the same.
    shell("helm upgrade hook chart --set port=8443");
    site.settle("webhook").await;
    site.until_verdicts().await;
    assert!(site.command("status", "").out.contains("had the proxy"));
    shell("helm rollback hook");
    site.settle("webhook").await;
    site.until_ready("webhook-standby", 2).await;
    site.until_verdicts().await;

    let load = writers("owned");
    site.command("uninstall", "").ok();
    load.finish().await.report("uninstall from a Helm release").assert_all_ok();
    connections.finish().await;
    let but_revisions = |all: &Value| {
        Value::from_iter(
            all.as_array().unwrap().iter().filter(|it| it["kind"] != "ReplicaSet").cloned(),
        )
    };
    assert_eq!(
        json!(json_patch::diff(&but_revisions(&before), &but_revisions(&site.objects()))),
        json!([])
    );
    shell("helm upgrade hook chart --set port=8443");
}
