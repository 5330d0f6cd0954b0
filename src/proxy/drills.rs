//! Answers a drill's dry runs as if the webhook hung.
//!
//! Only whoever may exec into the proxy can set a token, and it ends by itself. Even with the token,
//! nothing but a dry run is treated so.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::admission::Review;
use crate::wire::Drilled;

const LONGEST: Duration = Duration::from_secs(600);
const MAX_DRILLS: usize = 8;
const MAX_SEEN: usize = 4096;

#[derive(Default)]
pub(crate) struct Drills {
    /// So that a review takes no lock while there is none.
    has_any: AtomicBool,
    running: Mutex<Vec<Drill>>,
}

struct Drill {
    token: String,
    until: Instant,
    seen: Vec<Drilled>,
}

/// A drill's token, and the number of one of its writes.
pub(super) type DrillMark = (String, usize);

impl Drills {
    /// Starts a drill, or with no `length` ends it. Returns what it has seen.
    pub(crate) fn set(&self, token: String, length: Duration) -> Result<Vec<Drilled>, String> {
        let running = &mut *self.running.lock();
        let seen = running.extract_if(.., |it| it.token == token).flat_map(|it| it.seen).collect();
        running.retain(|it| it.until > Instant::now());
        if token.len() < 32 || running.len() >= MAX_DRILLS {
            return Err("its token is too short, or too many drills are running".into());
        }
        running.push(Drill {
            token,
            until: Instant::now() + length.min(LONGEST),
            seen: Vec::new(),
        });
        self.has_any.store(true, Relaxed);
        Ok(seen)
    }

    pub(super) fn ticket(&self, review: &Review) -> Option<DrillMark> {
        if !self.has_any.load(Relaxed) {
            return None;
        }
        let tokens = {
            let running = &mut *self.running.lock();
            running.retain(|it| it.until > Instant::now());
            self.has_any.store(!running.is_empty(), Relaxed);
            Vec::from_iter(running.iter().map(|it| it.token.clone()))
        };
        let text = str::from_utf8(review.body()).ok()?;
        let number_after = |token: &str| text.split_once(token)?.1.get(..4)?.parse().ok();
        let (write, token) =
            tokens.into_iter().find_map(|token| Some((number_after(&token)?, token)))?;
        review.is_dry_run().then_some((token, write))
    }

    pub(super) fn note(&self, token: &str, drilled: Drilled) {
        let running = &mut *self.running.lock();
        if let Some(drill) =
            running.iter_mut().find(|it| it.token == token && it.seen.len() < MAX_SEEN)
        {
            drill.seen.push(drilled);
        }
    }
}
