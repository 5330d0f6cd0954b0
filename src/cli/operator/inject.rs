//! `failopen inject`.

use std::path::PathBuf;

use crate::cli::output;
use crate::cli::runtime::{Exit, block_on};
use crate::cluster::{Access, Inventory};
use crate::tools::inject::live::{self, Live};
use crate::tools::inject::{self, Job, Transformed, transform, transform_live};
use crate::tools::input;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    injection: inject::Args,
    /// Undo an earlier injection
    #[arg(long)]
    remove: bool,
    /// Print only the first step of a change that needs two applies to lose no call. Apply it, wait
    /// for the rollout, then run again without this flag
    #[arg(long)]
    prepare: bool,
    /// Write the change as a Kustomize component in this folder, and print nothing
    #[arg(long, value_name = "DIR", conflicts_with_all = ["remove", "from_cluster", "prepare"])]
    kustomize: Option<PathBuf>,
    /// Print only new objects, among them MutatingAdmissionPolicies that have the apiserver make the
    /// other changes [default VERSION: v1, or with --from-cluster the one that is served]
    #[arg(long, value_name = "VERSION", num_args = 0..=1, require_equals = true, value_parser = ["v1", "v1beta1"])]
    #[arg(conflicts_with_all = ["remove", "prepare", "kustomize"])]
    policy: Option<Option<String>>,
    /// Read the manifests from the cluster, and print only those that change. WEBHOOK is a webhook
    /// configuration, or a Service as NAMESPACE/NAME
    #[arg(long, value_name = "WEBHOOK", conflicts_with = "file")]
    from_cluster: Option<String>,
    #[command(flatten)]
    access: Access,
    /// The input: a file of YAML manifests, or - for standard input
    #[arg(default_value = "-")]
    file: PathBuf,
}

pub(super) fn run(args: &Args) -> Exit {
    let mut injection = args.injection.clone();
    injection.job = match &args.kustomize {
        Some(folder) => Job::Kustomize(folder.clone()),
        None if args.prepare => Job::Prepare,
        None => Job::Print,
    };
    injection.policy = args.policy.clone().map(|version| version.unwrap_or("v1".into()));
    let Some(webhook) = &args.from_cluster else {
        let (name, bytes) = input::read(&args.file)?;
        return print(transform(&injection, args.remove, &name, &bytes));
    };
    block_on(async {
        let cluster = &Inventory::connect(&args.access).await?;
        if args.policy == Some(None) {
            let version = live::policy_version(cluster).await?;
            let version = version.ok_or(
                "--policy: this cluster serves no MutatingAdmissionPolicy; leave the flag out",
            )?;
            injection.policy = Some(version.into());
        }
        let mut live =
            Live::read(cluster, &live::service(cluster, webhook, &injection).await?).await?;
        if !args.remove {
            live.read_secret(cluster, &injection).await?;
        }
        print(transform_live(&injection, args.remove, &live))
    })
}

fn print(transformed: Transformed) -> Exit {
    let (manifests, summary) = transformed?;
    output::print_raw(manifests.as_bytes())?;
    output::note(&summary.join("\n"));
    Ok(true)
}
