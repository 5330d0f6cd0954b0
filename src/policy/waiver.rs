//! Lets one named denial through, as a warning.

use std::str::FromStr;

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::Offset;
use regex::Regex;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Waiver {
    pub(crate) message: WholeMessage,
    pub(crate) until: Option<Until>,
}

impl Waiver {
    pub(super) fn applies(&self, message: &str, now: Timestamp) -> bool {
        self.until.is_none_or(|until| now <= until.0) && self.message.0.is_match(message)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct WholeMessage(Regex);

impl WholeMessage {
    pub(crate) fn is_open_ended(&self) -> bool {
        let source = self.0.as_str().replace(r"\\", "").replace(r"\.", "");
        source.contains(".*") || source.contains(".+")
    }
}

impl PartialEq for WholeMessage {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_str() == other.0.as_str()
    }
}

impl FromStr for WholeMessage {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // Compiled alone first: `a)|(b` would otherwise slip out of the anchors.
        let regex = Regex::new(text).and_then(|_| Regex::new(&format!(r"\A(?:{text})\z")));
        regex.map(Self).map_err(|error| {
            let error = error.to_string();
            let reason = error.lines().last().unwrap_or_default().trim_start_matches("error: ");
            format!("this is not a regular expression ({reason}); put a backslash before a literal bracket")
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Until(Timestamp);

impl FromStr for Until {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let end_of_day = || {
            let date: Date = text.parse().ok().filter(|_| text.len() == 10)?;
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
    use super::*;

    #[test]
    fn it_takes_the_whole_message_and_holds_through_its_last_day() {
        let waiver = Waiver { message: "a|b c".parse().unwrap(), until: "2027-03-31".parse().ok() };
        let applies = |message, at: &str| waiver.applies(message, at.parse().unwrap());
        assert!(applies("b c", "2027-03-31T23:59:59Z"));
        assert!(!applies("b c", "2027-04-01T00:00:00Z"));
        for joined in ["a, d", "d, b c", "a\nd", "a\n"] {
            assert!(!applies(joined, "2027-01-01T00:00:00Z"), "{joined}");
        }
        assert!("a)|(b".parse::<WholeMessage>().is_err());
    }
}
