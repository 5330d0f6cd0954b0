//! Adds the sidecar and its standby to a stream of manifests, or takes them out.

mod add;
mod advice;
mod aggregated;
mod args;
mod assemble;
pub(crate) mod bridge;
mod by_policy;
mod callers;
mod cel;
mod certificate;
mod clues;
mod component;
mod discover;
mod edit;
mod job;
mod listen;
pub(crate) mod live;
mod marking;
mod mesh;
mod names;
mod neighbours;
mod policies;
mod ports;
mod probe;
mod rbac;
mod remove;
mod settings;
mod sidecar;
mod standby;
mod starter;
mod stream;
pub(crate) mod tree;
mod unfit;
mod verify;

use std::path::Path;

use serde_json::Value;

pub(crate) use self::args::{Args, Job};
pub(crate) use self::by_policy::KINDS as POLICY_KINDS;
use self::job::change;
pub(crate) use self::names::STANDBY_LABEL;
pub(crate) use self::remove::is_marked;
use self::stream::Stream;
pub(crate) use self::tree::is_edited;
use super::Error;
use crate::config::KEY;

/// The manifests to print, and a line for each change.
pub(crate) type Transformed = Result<(String, Vec<String>), Error>;

/// Adds the proxy to the manifests in `bytes`, or `removes` it.
pub(crate) fn transform(args: &Args, removes: bool, name: &str, bytes: &[u8]) -> Transformed {
    let mut stream = Stream::parse(name, bytes)?;
    if let Job::Kustomize(folder) = &args.job {
        return Ok((String::new(), write_component(stream, args, name, folder)?));
    }
    let summary = change(&mut stream, args, removes, name)?;
    Ok((render(stream, args)?, summary))
}

pub(crate) fn transform_live(args: &Args, removes: bool, live: &live::Live) -> Transformed {
    if removes {
        live.check_removable()?;
    }
    let mut stream = Stream::of_changes(live.objects.clone());
    let summary = change(&mut stream, &live.args(args), removes, &live.service)?;
    let changed = live.objects.iter().zip(&stream.objects).filter(|(old, new)| old != new);
    let workloads = changed.map(|(old, _)| old).filter(|it| tree::is_workload(it));
    let owned = workloads.filter_map(|it| Some((it, live::Owner::of(it)?)));
    let warnings = Vec::from_iter(owned.map(|(it, owner)| owner.warning(it)));
    Ok((render(stream, args)?, [summary, warnings].concat()))
}

fn render(stream: Stream, args: &Args) -> Result<String, Error> {
    if args.policy.is_none() {
        return stream.render();
    }
    let mut added = Stream::of_changes(Vec::new());
    added.objects.extend(stream.objects.into_iter().filter(tree::is_added));
    added.render()
}

fn write_component(
    mut stream: Stream,
    args: &Args,
    name: &str,
    folder: &Path,
) -> Result<Vec<String>, Error> {
    if let Some(marked) = stream.objects.iter().find(|object| tree::mark(object).is_some()) {
        return Err(format!("{name}: {} has been injected; give --kustomize the manifests as they are without the component", tree::title(marked)).into());
    }
    let (mut args, before) = (args.clone(), stream.objects.clone());
    // The user edits the configuration in the folder, and a component keeps what it has.
    if folder.join(KEY).exists() {
        args.config.get_or_insert(folder.join(KEY));
    }
    if let Ok((config, _)) = super::input::read_config(&folder.join(KEY)) {
        args.earlier_port = Some(config.listen.port);
        args.mount_secret |= config.tls.secret.is_none() && !args.watch_secret;
        args.standby.get_or_insert(component::standbys(folder));
    }
    let mut summary = change(&mut stream, &args, false, name)?;
    summary.push(component::write(folder, &before, &stream.objects)?);
    Ok(summary)
}

/// The objects in a file of manifests, read as kubectl would.
pub(crate) fn objects_in(name: &str, bytes: &[u8]) -> Result<Vec<Value>, Error> {
    Ok(Stream::parse(name, bytes)?.objects.into_iter().filter(|it| !it.is_null()).collect())
}

#[cfg(fuzzing)]
pub(crate) fn fuzz(manifests: &[u8]) {
    let args = Args { image: Some("i".into()), replace_prestop: true, ..Args::default() };
    let _ = transform(&args, true, "-", manifests);
    let namespace = (manifests.len() % 2 == 0).then(|| "n".into());
    let policy = (manifests.len() % 3 == 0).then(|| "v1".into());
    let args = Args { namespace, policy, ..args };
    if let Ok((once, _)) = transform(&args, false, "-", manifests) {
        let _ = transform(&args, false, "-", once.as_bytes());
        let _ = transform(&args, true, "-", once.as_bytes());
        let _ = transform(&Args { job: Job::Prepare, ..args }, true, "-", once.as_bytes());
    }
}
