//! `install` and `uninstall`. `inject` says what the objects are to be; this adds order and proof.
//!
//! All that a run needs to know is in the cluster, so after Ctrl-C the next one carries on.

mod change;
mod installer;
mod owner;
mod permissions;
mod plan;
mod proof;
mod steps;
mod wait;

pub(crate) use self::installer::Installer;
use self::plan::InstallPlan;
use self::proof::Proof;
use super::Error;
use super::inject::live::{self, Live};
use super::inject::{Args, Job};

impl Installer<'_> {
    pub(crate) async fn install(&self, webhook: &str, args: &Args) -> Result<(), Error> {
        let mut args = args.clone();
        args.job = Job::Install;
        let mut live = self.read(webhook, &args).await?;
        let served = live::policy_version(self.cluster).await?;
        args.policy = owner::choose_policy(&live, &args, served)?;
        live.read_secret(self.cluster, &args).await?;
        let (wanted, summary) = live.injected(&args)?;
        let is_news = |line: &&String| {
            !(line.ends_with(": added")
                || line.contains(": replaced")
                || line.contains(": added, "))
        };
        summary.iter().filter(is_news).for_each(|line| (self.say)(line));
        let plan = InstallPlan::to_install(self.cluster, live, wanted).await?;
        if !self.present(&plan).await? {
            return Ok(());
        }

        let proof = Proof::before(self, &plan, &args).await?;
        let done = async {
            self.carry_out(&plan).await?;
            proof.after(self, &plan).await?;
            plan.finish(self.cluster).await
        };
        let Err(why) = done.await else {
            (self.say)(&format!("The webhook behind Service {} is protected.", plan.live.service));
            return Ok(());
        };
        (self.say)(&format!("That failed: {why}\nUndoing the earlier steps."));
        let undone = async { self.carry_out(&plan.to_undo(self.cluster).await?).await };
        Err(match undone.await {
            Ok(()) => format!("{why}. The earlier steps are undone").into(),
            Err(also) => format!("{why}. The undo failed too: {also}. Once that is fixed, run this again, or `failopen uninstall {webhook}`").into(),
        })
    }

    pub(crate) async fn uninstall(&self, webhook: &str) -> Result<(), Error> {
        let mut live = self.read(webhook, &Args::default()).await?;
        owner::check(&live)?;
        let mut args = Args::default();
        args.job = Job::Install;
        // The proxy must come out even if it could not be put in now. There is then no bridge.
        let _ = live.read_secret(self.cluster, &args).await;
        let injected = live.injected(&args).map(|(objects, _)| objects).unwrap_or_default();
        let plan = InstallPlan::to_uninstall(self.cluster, live, injected).await?;
        if self.present(&plan).await? {
            self.carry_out(&plan)
                .await
                .map_err(|why| format!("{why}. Once that is fixed, run this again"))?;
            (self.say)(&format!("The webhook behind Service {} has no proxy.", plan.live.service));
        }
        Ok(())
    }

    async fn read(&self, webhook: &str, args: &Args) -> Result<Live, String> {
        let service = live::service(self.cluster, webhook, args).await?;
        permissions::to_read(self.cluster, &service).await?;
        let live = Live::read(self.cluster, &service).await?;
        if !live.objects.iter().any(|it| live.is_its_service(it)) {
            return Err(format!(
                "there is no Service {service}; `failopen doctor` lists the webhooks"
            ));
        }
        Ok(live)
    }

    /// Shows the changes, and checks that they can be made. Returns whether to make them.
    async fn present(&self, plan: &InstallPlan) -> Result<bool, String> {
        (self.say)(&plan.describe());
        permissions::to_write(self.cluster, plan).await?;
        self.check_rollouts(plan).await?;
        let bridge = if plan.needs_bridge { &plan.bridge[..] } else { &[] };
        for change in plan.changes.iter().chain(bridge) {
            change.try_out(self.cluster).await?;
        }
        if self.is_dry {
            (self.say)("This was a dry run, so nothing has changed.");
        }
        Ok(!self.is_dry)
    }
}
