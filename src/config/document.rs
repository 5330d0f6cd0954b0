//! Reads YAML or JSON into typed values, with errors that show their line.

use std::cell::OnceCell;
use std::fmt;

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use serde::de::{self, Deserialize, DeserializeOwned, Deserializer, Visitor};
use serde_json::Value;
use serde_saphyr::Spanned;

use super::quota::{self, Quota};
use crate::text;
use crate::words::unknown;

/// One YAML document, which remembers where each of its fields was written.
pub(crate) struct Document<'a> {
    pub(crate) value: Value,
    source: &'a Source,
    places: Positions,
}

/// The children of a map or a list: each one's key, if it has one, where it was written, and its own.
#[derive(Default)]
struct Positions(Vec<(String, LineColumn, Positions)>);

/// A file's name and text.
pub(crate) struct Source {
    pub(crate) name: String,
    pub(crate) text: String,
    /// Where each line starts, since a file may have a warning for each of its rules.
    line_starts: OnceCell<Vec<usize>>,
    /// How many lines of the file come before `text`.
    first_line: usize,
    pub(super) quota: Quota,
}

/// Something to fix in a file, ready to print.
#[derive(Debug)]
pub(crate) struct Problem {
    summary: String,
    snippet: String,
}

/// A line and a column, both from 1.
type LineColumn = (usize, usize);

/// About 25,000 rules.
const MAX_NODES: usize = 250_000;
/// How much of a line is shown to either side of a problem.
const SHOWN_CHARS: usize = 200;

impl Source {
    /// Takes UTF-8, or UTF-16 with a byte order mark, as PowerShell writes it.
    pub(crate) fn new(name: &str, bytes: &[u8]) -> Result<Self, Problem> {
        match text::decode(bytes) {
            (text, false) => Ok(Self::of_text(name, text.into())),
            (_, true) => Err(Problem::new(name, "this is not UTF-8 text; save it as UTF-8")),
        }
    }

    pub(crate) fn of_text(name: &str, text: String) -> Self {
        let quota = Quota::new(text.len(), MAX_NODES);
        Self { name: name.into(), text, line_starts: OnceCell::new(), first_line: 0, quota }
    }

    /// A part of this input, which comes after `first_line` lines of the file called `name`.
    pub(crate) fn part(&self, name: &str, text: String, first_line: usize) -> Self {
        Self { first_line, quota: self.quota.clone(), ..Self::of_text(name, text) }
    }

    /// Counted from 0.
    pub(super) fn line(&self, index: usize) -> Option<&str> {
        let starts = self.line_starts.get_or_init(|| {
            [0].into_iter().chain(self.text.match_indices('\n').map(|(at, _)| at + 1)).collect()
        });
        self.text[*starts.get(index)?..].lines().next()
    }

    /// Every document that is not empty.
    pub(crate) fn documents(&self) -> Result<Vec<Document<'_>>, Problem> {
        let options = serde_saphyr::options! {
            strict_booleans: true,
            legacy_octal_numbers: true,
            with_snippet: false,
        };
        let nodes: Vec<Node> =
            serde_saphyr::from_str_multiple_with_options(&self.text, self.quota.limit(options))
                .map_err(|error| self.syntax_problem(&error))?;
        let documents = nodes.into_iter().map(|node| {
            let (value, places) = node.split();
            Document { value, source: self, places }
        });
        Ok(documents.filter(|document| !document.value.is_null()).collect())
    }

    pub(crate) fn syntax_problem(&self, error: &serde_saphyr::Error) -> Problem {
        let message = match error.without_snippet() {
            _ if self.quota.is_spent() => quota::SPENT.into(),
            serde_saphyr::Error::DuplicateMappingKey { key, .. } => {
                format!("duplicate key `{}`; keep one of the two", key.as_deref().unwrap_or("?"))
            }
            other => {
                let message = other.render_with_formatter(&serde_saphyr::UserMessageFormatter);
                let message = message.split(" at line ").next().unwrap_or_default();
                format!(
                    "this is not valid YAML: {message}; check indentation, brackets and quotes (`*` needs quotes)"
                )
            }
        };
        self.problem(error.location().map(place), &message, true)
    }

    fn problem(&self, place: Option<LineColumn>, message: &str, shows_line: bool) -> Problem {
        let Some((line, column)) = place.filter(|(line, _)| *line > 0) else {
            return Problem::new(&self.name, message);
        };
        let number = self.first_line + line;
        let mut problem = Problem::new(&format!("{}:{number}:{column}", self.name), message);
        if shows_line && let Some(whole) = self.line(line - 1) {
            let skipped = column.saturating_sub(SHOWN_CHARS);
            let code = &String::from_iter(whole.chars().skip(skipped).take(2 * SHOWN_CHARS));
            let at = code.char_indices().nth((column - skipped).saturating_sub(1));
            let span = at.map_or(code.len()..code.len(), |(at, c)| at..at + c.len_utf8());
            let snippet = Snippet::source(code)
                .line_start(number)
                .annotation(AnnotationKind::Primary.span(span));
            let shown =
                Renderer::plain().render(&[Group::with_level(Level::ERROR).element(snippet)]);
            // Its first line is an empty gutter.
            problem.snippet =
                shown.lines().skip(1).map(|row| format!("\n {}", text::inert(row))).collect();
        }
        problem
    }
}

impl Document<'_> {
    pub(crate) fn read<T: DeserializeOwned>(&self) -> Result<T, Problem> {
        serde_path_to_error::deserialize(&self.value).map_err(|error| {
            self.problem(&error.path().to_string(), &reword(&error.inner().to_string()))
        })
    }

    /// A problem with `field`, a path such as `rules[0].timeout`. One that is not in the file
    /// is shown at its nearest parent.
    pub(crate) fn problem(&self, field: &str, message: &str) -> Problem {
        self.problem_at(field, message, true)
    }

    pub(super) fn problem_at(&self, field: &str, message: &str, shows_line: bool) -> Problem {
        let field = field.trim_start_matches('.');
        let place = self.places.nearest(field).or(self.places.0.first().map(|it| it.1));
        let field = text::clip(field, 200);
        let message = if field.is_empty() { message.into() } else { format!("{field}: {message}") };
        self.source.problem(place, &message, shows_line)
    }

    pub(crate) fn line_of(&self, field: &str) -> Option<usize> {
        self.places.nearest(field).map(|(line, _)| line)
    }
}

impl Positions {
    /// Where `field` was written, or else its nearest parent.
    fn nearest(&self, field: &str) -> Option<LineColumn> {
        let indexed = || {
            let (index, rest) = field.strip_prefix('[')?.split_once(']')?;
            Some((self.0.get(index.parse::<usize>().ok()?)?, rest))
        };
        // A key may have dots of its own.
        let named = || {
            let rests = self.0.iter().filter_map(|it| Some((it, field.strip_prefix(&it.0)?)));
            let whole = rests.filter(|(_, rest)| rest.is_empty() || rest.starts_with(['.', '[']));
            whole.min_by_key(|(_, rest)| rest.len())
        };
        let ((_, place, children), rest) = indexed().or_else(named)?;
        let rest = rest.strip_prefix('.').unwrap_or(rest);
        Some(if rest.is_empty() { *place } else { children.nearest(rest).unwrap_or(*place) })
    }
}

/// Turns serde's stock messages into ones that give a remedy.
fn reword(message: &str) -> String {
    if let Some((found, known)) =
        message.strip_prefix("unknown field `").and_then(|m| m.split_once("`, "))
    {
        let known: Vec<&str> = known.split('`').skip(1).step_by(2).collect();
        return unknown("key", found, &known);
    }
    if let Some(key) = message.strip_prefix("missing field ") {
        return format!("the key {key} is required; add it");
    }
    match message.strip_prefix("invalid type: ").and_then(|m| m.rsplit_once(", expected ")) {
        Some(("map" | "sequence", "a string" | "path string")) => {
            "write a single value here".into()
        }
        Some((found, "a string" | "path string")) => {
            format!("YAML reads this as the {found}; put it in quotes")
        }
        Some((_, "a sequence" | "a list")) => "write a list here, as in [a, b]".into(),
        Some((_, wanted)) if wanted.starts_with("struct") || wanted == "a map" => {
            "write `key: value` pairs here".into()
        }
        _ => message.into(),
    }
}

impl Problem {
    pub(crate) fn new(file: &str, message: &str) -> Self {
        let summary = text::inert(&format!("{file}: {}", text::clip(message, 600))).into_owned();
        Self { summary, snippet: String::new() }
    }

    /// Without the snippet, for a log record.
    pub(crate) fn summary(&self) -> &str {
        &self.summary
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{}", self.summary, self.snippet)
    }
}

impl std::error::Error for Problem {}

fn place(location: serde_saphyr::Location) -> LineColumn {
    (location.line() as usize, location.column() as usize)
}

enum Node {
    Scalar(Value),
    List(Vec<Spanned<Node>>),
    Map(Vec<(Spanned<String>, Node)>),
}

impl Node {
    fn split(self) -> (Value, Positions) {
        let mut places = Vec::new();
        let mut child = |key: String, at, node: Node| {
            let (value, own) = node.split();
            places.push((key, place(at), own));
            value
        };
        let value = match self {
            Self::Scalar(value) => value,
            Self::List(items) => {
                items.into_iter().map(|it| child(String::new(), it.defined, it.value)).collect()
            }
            Self::Map(entries) => (entries.into_iter())
                .map(|(key, node)| (key.value.clone(), child(key.value, key.defined, node)))
                .collect(),
        };
        (value, Positions(places))
    }
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(d: D) -> Result<Self, D::Error> {
        d.deserialize_any(NodeVisitor)
    }
}

struct NodeVisitor;

macro_rules! visit_scalars {
    ($($method:ident($kind:ty)),+) => {$(
        fn $method<E>(self, value: $kind) -> Result<Node, E> {
            Ok(Node::Scalar(value.into()))
        }
    )+};
}

impl<'de> Visitor<'de> for NodeVisitor {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a YAML value")
    }

    visit_scalars!(
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );

    fn visit_unit<E>(self) -> Result<Node, E> {
        Ok(Node::Scalar(Value::Null))
    }

    fn visit_none<E>(self) -> Result<Node, E> {
        Ok(Node::Scalar(Value::Null))
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut seq: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| seq.next_element().transpose())
            .collect::<Result<_, _>>()
            .map(Node::List)
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(Node::Map)
    }
}
