//! Lets one named denial through, as a warning.

use std::collections::BTreeSet;
use std::str::FromStr;

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::Offset;
use regex_automata::nfa::thompson::pikevm::PikeVM;
use regex_automata::nfa::thompson::{NFA, WhichCaptures};
use regex_automata::{Anchored, Input};
use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Look, Repetition};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Waiver {
    pub(crate) message: WholeMessage,
    pub(crate) until: Option<Until>,
}

impl Waiver {
    pub(super) fn applies(&self, message: &str, now: Timestamp) -> bool {
        self.until.is_none_or(|until| now <= until.0) && self.message.matches(message)
    }
}

/// A regular expression that must match the whole message.
///
/// Compiled for all of Unicode, `\w{1,63}` takes over a megabyte, so that a sidecar would have room
/// for a dozen waivers. For ASCII it takes under 32 KiB, so that is how it is compiled. For a message with other characters, it is recompiled for ASCII plus those.
#[derive(Clone, Debug)]
pub(crate) struct WholeMessage {
    source: String,
    ascii: PikeVM,
}

impl WholeMessage {
    /// The memory limit for all of a configuration's patterns together.
    pub(crate) const MAX_BYTES: usize = 16 << 20;

    /// Subtracts the compiled pattern's size from `room`, the memory that is left.
    pub(crate) fn new(source: &str, room: &mut usize) -> Result<Self, String> {
        let ascii = compile(source, "", *room)?;
        *room = room.saturating_sub(ascii.get_nfa().memory_usage());
        Ok(Self { source: source.into(), ascii })
    }

    pub(crate) fn is_open_ended(&self) -> bool {
        let source = self.source.replace(r"\\", "").replace(r"\.", "");
        source.contains(".*") || source.contains(".+")
    }

    /// Also false if the message has so many distinct characters that recompiling exceeds the
    /// memory limit.
    fn matches(&self, message: &str) -> bool {
        let input = Input::new(message).anchored(Anchored::Yes);
        let run = |regex: &PikeVM| regex.is_match(&mut regex.create_cache(), input);
        if message.is_ascii() {
            return run(&self.ascii);
        }
        compile(&self.source, message, Self::MAX_BYTES / 4).is_ok_and(|regex| run(&regex))
    }
}

impl PartialEq for WholeMessage {
    fn eq(&self, other: &Self) -> bool {
        self.source == other.source
    }
}

/// Compiles `source` for ASCII plus the characters of `message`, in at most `room` bytes.
fn compile(source: &str, message: &str, room: usize) -> Result<PikeVM, String> {
    let pattern = regex_syntax::parse(source).map_err(|error| {
        let error = error.to_string();
        let reason = error.lines().last().unwrap_or_default().trim_start_matches("error: ");
        format!(
            "this is not a regular expression ({reason}); put a backslash before a literal bracket"
        )
    })?;
    let others: BTreeSet<char> = message.chars().filter(|c| !c.is_ascii()).collect();
    let ranges = others.into_iter().map(|c| (c, c)).chain([('\0', '\x7f')]);
    let alphabet = ClassUnicode::new(ranges.map(|(from, to)| ClassUnicodeRange::new(from, to)));
    let whole = Hir::concat(vec![narrow(pattern, &alphabet), Hir::look(Look::End)]);
    let config = NFA::config().nfa_size_limit(Some(room)).which_captures(WhichCaptures::Implicit);
    let compiled = NFA::compiler().configure(config).build_from_hir(&whole);
    compiled.and_then(PikeVM::new_from_nfa).map_err(|_| {
        format!(
            "with this pattern the waivers need more than {} MiB; write `+` in place of a large count such as {{1,1000}}, or use fewer",
            WholeMessage::MAX_BYTES >> 20
        )
    })
}

/// Restricts the pattern's character classes to `alphabet`. On text in that alphabet, the result
/// matches exactly as the original does.
fn narrow(pattern: Hir, alphabet: &ClassUnicode) -> Hir {
    let each = |parts: Vec<Hir>| parts.into_iter().map(|part| narrow(part, alphabet)).collect();
    match pattern.into_kind() {
        HirKind::Class(Class::Unicode(mut class)) => {
            class.intersect(alphabet);
            Hir::class(Class::Unicode(class))
        }
        HirKind::Class(bytes) => Hir::class(bytes),
        HirKind::Repetition(it) => {
            Hir::repetition(Repetition { sub: narrow(*it.sub, alphabet).into(), ..it })
        }
        HirKind::Capture(group) => narrow(*group.sub, alphabet),
        HirKind::Concat(parts) => Hir::concat(each(parts)),
        HirKind::Alternation(parts) => Hir::alternation(each(parts)),
        HirKind::Literal(text) => Hir::literal(text.0),
        HirKind::Look(look) => Hir::look(look),
        HirKind::Empty => Hir::empty(),
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Until(Timestamp);

impl FromStr for Until {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let end_of_day = || {
            if text.len() != "2027-03-31".len() {
                return None;
            }
            let date: Date = text.parse().ok()?;
            Offset::UTC.to_timestamp(date.at(23, 59, 59, 999_999_999)).ok()
        };
        let until = text.parse().ok().or_else(end_of_day);
        until.map(Self).ok_or_else(|| {
            format!("`{text}` is not a date; write it like 2027-03-31 or 2027-03-31T12:00:00Z")
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn pattern(source: &str) -> Result<WholeMessage, String> {
        WholeMessage::new(source, &mut { WholeMessage::MAX_BYTES })
    }

    #[test]
    fn it_takes_the_whole_message_and_holds_through_its_last_day() {
        let waiver =
            Waiver { message: pattern("a|b c").unwrap(), until: "2027-03-31".parse().ok() };
        let applies = |message, at: &str| waiver.applies(message, at.parse().unwrap());
        assert!(applies("b c", "2027-03-31T23:59:59Z"));
        assert!(!applies("b c", "2027-04-01T00:00:00Z"));
        for joined in ["a, d", "d, b c", "a\nd", "a\n"] {
            assert!(!applies(joined, "2027-01-01T00:00:00Z"), "{joined}");
        }
        assert!(pattern("a)|(b").is_err());
    }

    #[test]
    fn patterns_are_small_and_their_total_is_bounded() {
        let mut room = WholeMessage::MAX_BYTES;
        WholeMessage::new(r"pod \w{1,63} is refused", &mut room).unwrap();
        assert!((1..32 << 10).contains(&(WholeMessage::MAX_BYTES - room)));
        let unnarrowed = NFA::new(r"pod \w{1,63} is refused").unwrap().memory_usage();
        assert!(unnarrowed > 1 << 20, "{unnarrowed}");
        assert!(WholeMessage::new(r"\w{1,63}", &mut 1000).unwrap_err().contains("16 MiB"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 500, ..crate::fixtures::seeded() })]

        #[test]
        fn it_matches_as_the_whole_of_unicode_would(
            source in r"(\(\?i\))?((\\w|\\d|\\W|\.|é|k|\[\^a\]|\(a\|\\pL\)|\(\\b\))(\+|\*|\{1,2\})?){1,3}",
            messages in prop::collection::vec("[akéÉ\u{212a}٣漢 ]{0,3}", 30),
        ) {
            let (ours, full) = (pattern(&source).unwrap(), regex::Regex::new(&format!(r"\A(?:{source})\z")).unwrap());
            for message in messages {
                prop_assert_eq!(ours.matches(&message), full.is_match(&message), "{}", message);
            }
        }
    }
}
