//! A replica of finite capacity, on paused time.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep, timeout};

use super::setup::{Fault, Setup};
use crate::admission::Verdict;
use crate::upstream::call::{Answered, Called, Outgoing, Transport};
use crate::upstream::failure::{Failure, Stage};
use crate::upstream::presence::Standing;

#[derive(Clone, Copy, Debug)]
pub(super) struct Work {
    /// Which write it is. `None` for a probe.
    pub(super) write: Option<usize>,
    pub(super) fault: Option<Fault>,
    /// In seconds.
    pub(super) cost: f64,
}

pub(super) struct SimulatedWebhook {
    case: Arc<Setup>,
    start: Instant,
    /// In seconds.
    down: Option<(Fault, Range<f64>)>,
    jobs: Mutex<Vec<Job>>,
    changed: Notify,
    /// From its last answer before it was down, until it had worked off what it got while it hung.
    pub(super) silent: Mutex<Range<f64>>,
    /// Each write that it gave a verdict on, and when.
    pub(super) answered: Mutex<Vec<(usize, f64)>>,
}

struct Job {
    write: Option<usize>,
    given: f64,
    left: f64,
    done: oneshot::Sender<()>,
}

impl SimulatedWebhook {
    pub(super) fn start(case: &Arc<Setup>, index: usize) -> Arc<Self> {
        let down =
            case.outage.clone().filter(|it| index < it.replicas).map(|it| (it.fault, it.during));
        let (jobs, changed, silent, answered) = Default::default();
        let webhook = Arc::new(Self {
            case: case.clone(),
            start: Instant::now(),
            down,
            jobs,
            changed,
            silent,
            answered,
        });
        tokio::spawn(webhook.clone().work());
        webhook
    }

    /// `None` is a reset.
    pub(super) async fn call(&self, Work { write, fault, cost }: Work) -> Option<()> {
        sleep(Duration::from_millis(1)).await;
        let given = self.start.elapsed().as_secs_f64();
        let is_resetting =
            matches!(&self.down, Some((Fault::Reset, during)) if during.contains(&given));
        let is_hung = !is_resetting && self.down.as_ref().is_some_and(|it| it.1.contains(&given));
        let (done, is_done) = oneshot::channel();
        match fault {
            _ if is_resetting => return None,
            Some(Fault::Hang) => std::future::pending().await,
            Some(Fault::Reset) if !is_hung => return None,
            _ => self.jobs.lock().push(Job {
                write: if fault.is_none() { write } else { None },
                given,
                left: cost,
                done,
            }),
        }
        self.changed.notify_one();
        is_done.await.ok()?;
        // After a stall, the proxy's timers fire before it has read this.
        sleep(Duration::from_millis(2)).await;
        fault.is_none().then_some(())
    }

    async fn work(self: Arc<Self>) {
        let (mut worked_to, Setup { workers, is_time_sliced, .. }) = (0.0, &*self.case);
        let hang = self.down.clone().filter(|it| it.0 == Fault::Hang).map_or(0.0..0.0, |it| it.1);
        loop {
            let now = self.start.elapsed().as_secs_f64();
            // From one event to the next, since a stall of the proxy makes the time jump.
            let next = loop {
                let jobs = &mut *self.jobs.lock();
                jobs.retain(|job| !(self.case.drops_abandoned && job.done.is_closed()));
                let given = jobs.partition_point(|job| job.given <= worked_to);
                let active = if hang.contains(&worked_to) {
                    0
                } else if *is_time_sliced {
                    given
                } else {
                    given.min(*workers)
                };
                let speed = (*workers as f64 / active as f64).min(1.0);
                let ends = jobs[..active].iter().map(|job| worked_to + job.left / speed);
                let changes =
                    [hang.start, hang.end].into_iter().chain(jobs.get(given).map(|job| job.given));
                let next =
                    ends.chain(changes.filter(|at| *at > worked_to)).fold(now + 60.0, f64::min);
                let step = next.min(now) - worked_to;
                jobs[..active].iter_mut().for_each(|job| job.left -= step * speed);
                worked_to = next.min(now);
                for job in jobs.extract_if(.., |job| job.left < 1e-9) {
                    if job.given < hang.end {
                        self.silent.lock().end = worked_to;
                    }
                    if self.down.as_ref().is_some_and(|it| it.1.contains(&worked_to)) {
                        self.silent.lock().start = worked_to;
                    }
                    self.answered.lock().extend(job.write.map(|write| (write, worked_to)));
                    let _ = job.done.send(());
                }
                if next > now {
                    break next;
                }
            };
            let _ =
                timeout(Duration::from_secs_f64(next - now + 1e-6), self.changed.notified()).await;
        }
    }
}

impl Transport for Arc<SimulatedWebhook> {
    async fn send(&self, outgoing: Outgoing<'_>, _: bool) -> Called {
        let (case, sent) = (&self.case, Instant::now());
        let is_probe = outgoing.review.is_some_and(|it| it.request.uid.starts_with("failopen"));
        let work = match outgoing.head.extensions.get() {
            Some(review) if !is_probe => *review,
            _ => Work { write: None, fault: case.probe_fault, cost: case.probe_cost },
        };
        match outgoing.stop.run_until_cancelled(self.call(work)).await {
            Some(Some(())) => {
                Ok(Answered { took: sent.elapsed(), ..Answered::for_test(Verdict::default()) })
            }
            Some(None) => {
                Err(Failure::Handshake(std::io::ErrorKind::ConnectionReset.into()).unsent())
            }
            None => Err(Failure::Stopped(Stage::Answer).unsent()),
        }
    }

    fn standing(&self) -> Standing {
        Standing::Present
    }
}
