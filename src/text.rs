//! Text helpers: decoding, formatting, and escaping untrusted text so that it is safe to display.

use std::borrow::Cow;
use std::fmt::Write;

/// Whether a terminal or log viewer might act on `c`, or reorder text around it.
fn is_active(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes control and bidirectional characters as `\uXXXX`. Inside a JSON string, the escape
/// decodes to the original character.
pub(crate) fn inert(text: &str) -> Cow<'_, str> {
    if !text.contains(is_active) {
        return text.into();
    }
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if is_active(c) {
            let _ = write!(escaped, "\\u{:04x}", u32::from(c));
        } else {
            escaped.push(c);
        }
    }
    escaped.into()
}

/// Decodes `bytes` as UTF-8, unless a byte order mark says otherwise. Also returns whether invalid
/// bytes were replaced.
pub(crate) fn decode(bytes: &[u8]) -> (Cow<'_, str>, bool) {
    let (text, _, replaced) = encoding_rs::UTF_8.decode(bytes);
    (text, replaced)
}

/// [`inert`] for text of several lines, such as indented JSON.
pub(crate) fn inert_lines(text: &str) -> String {
    text.split('\n').map(inert).collect::<Vec<_>>().join("\n")
}

/// The first `limit` characters of `text`, with an ellipsis if there were more.
pub(crate) fn clip(text: &str, limit: usize) -> Cow<'_, str> {
    match text.char_indices().nth(limit) {
        Some((end, _)) => format!("{}…", &text[..end]).into(),
        None => text.into(),
    }
}

/// An error and its sources on one line.
pub(crate) fn chain(error: &dyn std::error::Error) -> String {
    let mut line = error.to_string();
    for source in std::iter::successors(error.source(), |error| error.source()) {
        let source = source.to_string();
        if !line.contains(&source) {
            let _ = write!(line, ": {source}");
        }
    }
    line
}

/// A count with its noun: `1 rule`, `2 rules`.
pub(crate) fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    let count = count.try_into().unwrap_or(u64::MAX);
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// An indented table with aligned columns. Every line, including the first, starts with a newline.
pub(crate) fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = tabwriter::TabWriter::new(Vec::new());
    for row in [header.iter().map(|title| title.to_string()).collect()].into_iter().chain(rows) {
        let cells: Vec<_> = row.iter().map(|cell: &String| inert(cell)).collect();
        let _ = std::io::Write::write_all(&mut table, (cells.join("\t") + "\n").as_bytes());
    }
    let table = table.into_inner().unwrap_or_default();
    decode(&table).0.lines().map(|line| format!("\n  {}", line.trim_end())).collect()
}

/// The SHA-256 hash of `bytes`, in hexadecimal.
pub(crate) fn sha256(bytes: &[u8]) -> String {
    let hash = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes);
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}
