//! The pattern of a CEL `matches`, with the meaning that Go's `regexp` gives it.

use regex_automata::nfa::thompson::pikevm::PikeVM;
use regex_automata::nfa::thompson::{NFA, WhichCaptures};
use regex_syntax::ast::{
    self, AssertionKind, Ast, ClassPerl, ClassPerlKind, ClassSetBinaryOp, ClassSetItem, Span,
    Visitor,
};

#[derive(Debug)]
pub(super) struct Pattern(PikeVM);

impl Pattern {
    /// Subtracts the compiled pattern's size from `room`, the memory that is left.
    pub(super) fn new(source: &str, room: &mut usize) -> Result<Self, String> {
        let invalid = |why: &dyn ToString| {
            format!("the pattern `{source}` cannot be used: {}", why.to_string())
        };
        let tree = ast::parse::Parser::new().parse(source).map_err(|error| {
            invalid(&format!(
                "{}; put a backslash before any bracket or `-` that is meant literally",
                error.kind()
            ))
        })?;
        let mut edited = source.to_owned();
        let edits = ast::visit(&tree, AsInGo(source, Vec::new())).map_err(|why| invalid(&why))?;
        for (span, text) in edits.into_iter().rev() {
            edited.replace_range(span.start.offset..span.end.offset, &text);
        }
        let config =
            NFA::config().nfa_size_limit(Some(*room)).which_captures(WhichCaptures::Implicit);
        let compiled = PikeVM::builder().thompson(config).build(&edited);
        let compiled = compiled
            .map_err(|_| invalid(&"it is too large, or names no known class; simplify it"))?;
        *room = room.saturating_sub(compiled.get_nfa().memory_usage());
        Ok(Self(compiled))
    }

    /// At worst, every state is tried at every byte.
    pub(super) fn steps(&self, text: &str) -> usize {
        (text.len() + 1).saturating_mul(self.0.get_nfa().states().len()) / 8
    }

    pub(super) fn is_in(&self, text: &str) -> bool {
        self.0.is_match(&mut self.0.create_cache(), text)
    }
}

/// Collects the edits that make `\d`, `\s`, `\w` and `\b` ASCII, and refuses what Go would read as
/// plain characters.
struct AsInGo<'a>(&'a str, Vec<(Span, String)>);

const AMBIGUOUS: &str = "Go would read part of it differently; inside a class put a backslash before `[`, `&&`, `--` and `~~`, and leave out `\\<`, `\\>` and spaces or leading zeros in a count";

fn is_odd_count(count: &str) -> bool {
    count.contains(char::is_whitespace)
        || count.split(['{', ',', '}']).any(|it| it.len() > 1 && it.starts_with('0'))
}

impl AsInGo<'_> {
    fn narrow(&mut self, class: &ClassPerl) {
        let members = match class.kind {
            ClassPerlKind::Digit => "0-9",
            ClassPerlKind::Space => r"\t\n\f\r ",
            ClassPerlKind::Word => "0-9A-Za-z_",
        };
        self.1.push((class.span, format!("[{}{members}]", if class.negated { "^" } else { "" })));
    }
}

impl Visitor for AsInGo<'_> {
    type Output = Vec<(Span, String)>;
    type Err = &'static str;

    fn finish(self) -> Result<Self::Output, Self::Err> {
        Ok(self.1)
    }

    fn visit_pre(&mut self, node: &Ast) -> Result<(), Self::Err> {
        let text = |span: Span| &self.0[span.start.offset..span.end.offset];
        match node {
            Ast::ClassPerl(class) => self.narrow(class),
            Ast::Repetition(it) if is_odd_count(text(it.op.span)) => {
                return Err(AMBIGUOUS);
            }
            Ast::Assertion(it) => match it.kind {
                AssertionKind::WordBoundary | AssertionKind::NotWordBoundary => {
                    self.1.push((it.span, format!("(?-u:{})", text(it.span))));
                }
                AssertionKind::StartLine | AssertionKind::EndLine => {}
                AssertionKind::StartText | AssertionKind::EndText => {}
                _ => return Err(AMBIGUOUS),
            },
            _ => {}
        }
        Ok(())
    }

    fn visit_class_set_item_pre(&mut self, item: &ClassSetItem) -> Result<(), Self::Err> {
        match item {
            ClassSetItem::Perl(class) => self.narrow(class),
            ClassSetItem::Bracketed(_) => return Err(AMBIGUOUS),
            _ => {}
        }
        Ok(())
    }

    fn visit_class_set_binary_op_pre(&mut self, _: &ClassSetBinaryOp) -> Result<(), Self::Err> {
        Err(AMBIGUOUS)
    }
}
