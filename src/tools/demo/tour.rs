//! Walks the real proxy through an outage, checking each outcome.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use http::Method;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::Print;
use super::caller::{self, Caller};
use super::rig::{Proxy, RULES, Rig};
use super::webhook::Fault;
use crate::net::tls::Trust;
use crate::tools::{Error, client};

/// Time to read one step before the next.
const PAUSE: Duration = Duration::from_millis(1200);

struct Tour<'a> {
    rig: &'a Rig,
    proxy: Proxy,
    ca: Arc<Trust>,
    wrong: u32,
    print: Print,
}

pub(crate) async fn run(keep: bool, print: Print) -> Result<bool, Error> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let rig = Rig::new()?;
    let mut passed = false;
    let walk = async {
        let ca = Arc::new(Trust::from_pem(&fs::read(rig.path("ca.crt"))?)?);
        passed = Tour { rig: &rig, proxy: rig.start_proxy(None).await?, ca, wrong: 0, print }
            .walk()
            .await?;
        if keep && passed { keep_running(&rig, print).await } else { Ok(()) }
    };
    tokio::select! {
        walked = walk => walked?,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    Ok(passed)
}

impl Tour<'_> {
    async fn walk(mut self) -> Result<bool, Error> {
        let print = self.print;
        print(&format!(
            "caller --TLS--> failopen ({}) --TLS--> webhook ({})\n\n{RULES}",
            self.proxy.listen, self.rig.webhook.address
        ))?;
        print("1. The webhook is healthy, so its verdicts pass through.")?;
        self.create("kube-system", "settings", true, None).await?;
        self.create("kube-system", "deny-me", false, None).await?;

        step(
            print,
            "2. The webhook hangs. Kubernetes alone would wait 10 s, then refuse or admit both.",
        )
        .await?;
        self.rig.set_fault(Fault::Hang);
        self.create("kube-system", "leader-lock", true, Some("control-plane")).await?;
        self.create("payments", "card-limits", false, Some("payments")).await?;

        self.rig.set_fault(Fault::None);
        sleep(PAUSE).await;
        step(print, "3. The webhook recovers. A probe finds that out, and its verdicts are back.")
            .await?;
        self.create("payments", "card-limits", true, None).await?;
        self.create("kube-system", "deny-me", false, None).await?;

        step(print, "4. The certificate is replaced while eight callers send reviews.").await?;
        self.rotate().await?;
        step(print, "5. The proxy drains while eight callers keep sending reviews for 2 s more.")
            .await?;
        self.drain().await?;

        print(&if self.wrong == 0 {
            "\nEvery outcome was as promised.".into()
        } else {
            format!("\n{} WRONG.", self.wrong)
        })?;
        Ok(self.wrong == 0)
    }

    fn caller(&self) -> Caller {
        Caller::new(&self.proxy.listen, self.ca.clone())
    }

    fn show(&mut self, right: bool, line: &str) -> Result<(), Error> {
        self.wrong += u32::from(!right);
        (self.print)(&format!("   {} {line}", if right { "ok   " } else { "WRONG" }))
    }

    /// Sends one review and checks the verdict. `rule` is the rule that should answer, or `None` if
    /// the webhook should.
    async fn create(
        &mut self,
        namespace: &str,
        name: &str,
        allowed: bool,
        rule: Option<&str>,
    ) -> Result<(), Error> {
        let (start, object) = (Instant::now(), format!("{namespace}/{name}"));
        let answer = self.caller().create(namespace, name).await;
        let took = start.elapsed().as_secs_f64() * 1e3;
        let verdict = match answer {
            Ok(verdict) => verdict,
            Err(error) => return self.show(false, &format!("{object:24} failed: {error}")),
        };
        let by = verdict.annotations.get("failopen-rule").map(String::as_str);
        let word = if verdict.allowed { "allowed" } else { "denied" };
        let source = by.map_or("the webhook".into(), |rule| format!("rule {rule}"));
        self.show(
            verdict.allowed == allowed && by == rule,
            &format!("{object:24} {word:7} {took:6.1} ms  by {source}"),
        )?;
        let said = if verdict.allowed { verdict.warnings.first() } else { Some(&verdict.message) };
        said.map_or(Ok(()), |said| (self.print)(&format!("         > {said}")))
    }

    async fn rotate(&mut self) -> Result<(), Error> {
        let load = Load::start(self);
        sleep(PAUSE).await;
        let (serial, start) = (self.rig.rotate()?, Instant::now());
        let served = timeout(Duration::from_secs(10), async {
            loop {
                let mut caller = self.caller();
                if caller.create("shop", "probe").await.is_ok() && caller.serial == serial {
                    break;
                }
                sleep(Duration::from_millis(20)).await;
            }
        });
        let served = served.await.is_ok();
        self.show(
            served,
            &format!(
                "new connections got serial {serial} after {} ms",
                start.elapsed().as_millis()
            ),
        )?;
        sleep(PAUSE).await;
        load.finish(self).await
    }

    async fn drain(&mut self) -> Result<(), Error> {
        let load = Load::start(self);
        sleep(PAUSE).await;
        let (start, admin) = (Instant::now(), self.proxy.admin.clone());
        client::ask(Method::POST, &admin, "/drain").await.map_err(|error| error.to_string())?;
        let unready = self.proxy.until_ready(false).await.is_ok();
        self.show(
            unready,
            &format!("/readyz turned 503 after {} ms", start.elapsed().as_millis()),
        )?;
        sleep(Duration::from_secs(2)).await;
        load.finish(self).await?;
        let drained =
            timeout(Duration::from_secs(30), client::ask(Method::GET, &admin, "/drained")).await;
        let drained = matches!(drained, Ok(Ok(response)) if response.body() == "drained\n");
        self.show(
            drained,
            &format!("/drained answered after {:.1} s", start.elapsed().as_secs_f64()),
        )
    }
}

/// Eight keep-alive callers, each counting its calls and those that were lost.
struct Load {
    stop: CancellationToken,
    callers: JoinSet<(u32, u32)>,
}

impl Load {
    fn start(tour: &Tour) -> Self {
        let mut load = Self { stop: CancellationToken::new(), callers: JoinSet::new() };
        for _ in 0..8 {
            let (mut caller, stop) = (tour.caller(), load.stop.clone());
            load.callers.spawn(async move {
                let (mut calls, mut lost) = (0, 0);
                while !stop.is_cancelled() {
                    calls += 1;
                    lost += u32::from(
                        !caller.create("shop", "busy").await.is_ok_and(|verdict| verdict.allowed),
                    );
                    sleep(Duration::from_millis(20)).await;
                }
                (calls, lost)
            });
        }
        load
    }

    async fn finish(self, tour: &mut Tour<'_>) -> Result<(), Error> {
        self.stop.cancel();
        let (calls, lost) = self
            .callers
            .join_all()
            .await
            .into_iter()
            .fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1));
        tour.show(calls > 0 && lost == 0, &format!("{calls} calls, {lost} lost"))
    }
}

async fn step(print: Print, title: &str) -> Result<(), Error> {
    sleep(PAUSE).await;
    print(&format!("\n{title}"))
}

/// For `--keep`: starts a new proxy, since the first has drained, and runs until interrupted.
async fn keep_running(rig: &Rig, print: Print) -> Result<(), Error> {
    let proxy = rig.start_proxy(Some(print)).await?;
    fs::write(rig.path("review.json"), caller::review("kube-system", "settings"))?;
    let [ca, review, config] =
        ["ca.crt", "review.json", "config.yaml"].map(|name| rig.path(name).display().to_string());
    let (listen, admin, control) = (&proxy.listen, &proxy.admin, rig.webhook.control);
    let call = format!(
        "curl -s --cacert '{ca}' --data-binary '@{review}' 'https://{listen}/validate?timeout=10s'"
    );
    print(&format!(
        "\nA new proxy is up until Ctrl-C. Edits to {config} take effect at once. Try:\n\n  {call}\n  \
         curl -s -X POST 'http://{control}/?fault=hang'\n  {call}\n  curl -s -X POST 'http://{control}/?fault=none'\n  \
         curl -s 'http://{admin}/metrics'\n"
    ))?;
    std::future::pending().await
}
