//! Walks JSON text without building anything, so that neither its size nor its depth matters.
//!
//! serde_json parses and skips the values. This only steps from one member to the next, which lets
//! a read stop half way and go on later.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Deserialize, Deserializer, IgnoredAny, Visitor};

/// A string without its escapes.
pub(crate) type Key<'a> = Cow<'a, [u8]>;

/// Each method returns `None` where the text is not what it expects.
pub(super) struct Reader<'a> {
    text: &'a [u8],
    pub(super) place: Cursor,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Cursor {
    pub(super) offset: usize,
    /// A bracket has just opened, so the next item has no comma before it.
    is_first: bool,
}

impl<'a> Reader<'a> {
    pub(super) fn new(text: &'a [u8]) -> Self {
        Self::resume(text, Cursor::default())
    }

    pub(super) fn resume(text: &'a [u8], place: Cursor) -> Self {
        Self { text, place }
    }

    /// The first byte of what comes next.
    pub(super) fn peek(&mut self) -> Option<u8> {
        loop {
            match *self.text.get(self.place.offset)? {
                b' ' | b'\t' | b'\r' | b'\n' => self.place.offset += 1,
                byte => return Some(byte),
            }
        }
    }

    pub(super) fn take(&mut self, token: u8) -> Option<()> {
        self.peek().filter(|next| *next == token)?;
        self.place = Cursor { offset: self.place.offset + 1, is_first: b"{[".contains(&token) };
        Some(())
    }

    pub(super) fn parse<T: Deserialize<'a>>(&mut self) -> Option<T> {
        let rest = &self.text[self.place.offset..];
        let mut values = serde_json::Deserializer::from_slice(rest).into_iter();
        let value = values.next()?.ok()?;
        self.place = Cursor { offset: self.place.offset + values.byte_offset(), is_first: false };
        Some(value)
    }

    /// The next value, as text.
    pub(super) fn skip(&mut self) -> Option<&'a [u8]> {
        self.peek()?;
        let start = self.place.offset;
        self.parse().map(|IgnoredAny| &self.text[start..self.place.offset])
    }

    /// The key of an object's next member, or `Some(None)` past its closing brace.
    pub(super) fn next_key(&mut self) -> Option<Option<Key<'a>>> {
        if !self.has_more(b'}')? {
            return Some(None);
        }
        let key = self.string()?;
        self.take(b':').map(|()| Some(key))
    }

    /// Goes to the value of the next member called `key`, and says whether there is one.
    pub(super) fn seek(&mut self, key: &str) -> Option<bool> {
        while let Some(next) = self.next_key()? {
            if *next == *key.as_bytes() {
                return Some(true);
            }
            self.skip()?;
        }
        Some(false)
    }

    /// Calls `read` for each member of an object. `read` must consume the member's value.
    pub(super) fn object(
        &mut self,
        mut read: impl FnMut(&mut Self, Key<'a>) -> Option<()>,
    ) -> Option<()> {
        self.take(b'{')?;
        while let Some(key) = self.next_key()? {
            read(self, key)?;
        }
        Some(())
    }

    /// As [`Self::object`], for an array.
    pub(super) fn array(&mut self, mut read: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        self.take(b'[')?;
        while self.has_more(b']')? {
            read(self)?;
        }
        Some(())
    }

    pub(super) fn end(&mut self) -> Option<()> {
        self.peek().is_none().then_some(())
    }

    fn string(&mut self) -> Option<Key<'a>> {
        // Asked for bytes, serde_json would take an array of numbers as well.
        self.peek().filter(|next| *next == b'"')?;
        let rest = &self.text[self.place.offset + 1..];
        let length = rest.iter().position(|byte| matches!(byte, b'"' | b'\\' | ..b' '))?;
        if rest[length] != b'"' {
            // Skipping refuses a bare control character, which reading as bytes does not.
            return serde_json::from_slice(self.skip()?).ok().map(|Unescaped(bytes)| bytes);
        }
        self.place = Cursor { offset: self.place.offset + length + 2, is_first: false };
        Some(rest[..length].into())
    }

    fn has_more(&mut self, closing: u8) -> Option<bool> {
        match self.take(closing) {
            Some(()) => Some(false),
            None if self.place.is_first => Some(true),
            None => self.take(b',').map(|()| true),
        }
    }
}

/// Visits an object's members in order, duplicates included, each value still as text. `None`
/// unless `text` is exactly one object and every visit succeeds.
pub(super) fn members<'a>(
    text: &'a [u8],
    mut visit: impl FnMut(Key<'a>, &'a [u8]) -> Option<()>,
) -> Option<()> {
    let mut reader = Reader::new(text);
    reader.object(|reader, key| visit(key, reader.skip()?))?;
    reader.end()
}

/// As [`members`], for an array.
pub(super) fn elements<'a>(
    text: &'a [u8],
    mut visit: impl FnMut(&'a [u8]) -> Option<()>,
) -> Option<()> {
    let mut reader = Reader::new(text);
    reader.array(|reader| visit(reader.skip()?))?;
    reader.end()
}

/// Decodes a JSON string. As in Go, a lone surrogate is replaced rather than refused.
pub(super) fn string(text: &[u8]) -> Option<Cow<'_, str>> {
    Some(match Reader::new(text).string()? {
        Cow::Borrowed(bytes) => String::from_utf8_lossy(bytes),
        Cow::Owned(bytes) => String::from_utf8_lossy(&bytes).into_owned().into(),
    })
}

struct Unescaped<'a>(Key<'a>);

impl<'de> Deserialize<'de> for Unescaped<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_bytes(UnescapedVisitor)
    }
}

struct UnescapedVisitor;

impl<'de> Visitor<'de> for UnescapedVisitor {
    type Value = Unescaped<'de>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Self::Value, E> {
        Ok(Unescaped(bytes.to_vec().into()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::Value;

    use super::*;

    #[test]
    fn a_key_may_hold_a_control_character_only_as_an_escape() {
        for (key, is_valid) in [("a\0", false), ("\\n\x1f", false), ("\\u0000\\n \x7f", true)] {
            let text = format!(r#"{{"{key}":1}}"#);
            assert_eq!(members(text.as_bytes(), |_, _| Some(())).is_some(), is_valid, "{text:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 20_000, ..crate::fixtures::seeded() })]

        #[test]
        fn it_takes_what_serde_json_takes(text in r#"[\[{]("a":|"a"|1|null|\{\}|[\[\]{},,: \x0c]){0,7}[\]}]"#) {
            let parsed = serde_json::from_str::<Value>(&text).unwrap_or_default();
            prop_assert_eq!(members(text.as_bytes(), |_, _| Some(())).is_some(), parsed.is_object());
            prop_assert_eq!(elements(text.as_bytes(), |_| Some(())).is_some(), parsed.is_array());
        }
    }
}
