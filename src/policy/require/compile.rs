//! Parses an expression, checks its names, and rewrites it to run under a [`super::Meter`].

use std::sync::Arc;

use cel::IdedExpr;
use cel::common::ast::{CallExpr, EntryExpr, Expr, LiteralValue, SelectExpr, operators};
use cel::parser::PrattParser;

use super::meter::{self, METER};
use super::pattern::Pattern;
use crate::words::unknown;

pub(super) const INPUTS: [&str; 3] = ["object", "oldObject", "request"];
pub(super) const VARIABLE_PREFIX: &str = "variables.";
const TYPES: [&str; 10] =
    ["bool", "bytes", "double", "int", "list", "map", "null_type", "string", "type", "uint"];
/// The name of the accumulator variable in the `cel` crate's macros.
const ACCUMULATOR: &str = "@result";

const LONGEST: usize = 8 << 10;
const MAX_DEPTH: usize = 48;
/// Approximate memory used by one rewritten node.
const NODE_BYTES: usize = 512;

/// Supported functions, tested to agree with Kubernetes, whose cost is linear in their operands.
const LINEAR: [&str; 20] = [
    "charAt",
    "contains",
    "dyn",
    "endsWith",
    "hasValue",
    "int",
    "lowerAscii",
    "matches",
    "optional.none",
    "optional.of",
    "or",
    "orValue",
    "size",
    "startsWith",
    "string",
    "substring",
    "trim",
    "type",
    "upperAscii",
    "value",
];
/// Supported functions whose cost is the product of two operands' sizes.
const QUADRATIC: [&str; 5] = ["indexOf", "join", "lastIndexOf", "replace", "split"];

#[derive(Debug)]
pub(super) struct Program {
    /// On one line.
    pub(super) source: String,
    pub(super) tree: IdedExpr,
    pub(super) patterns: Arc<[Pattern]>,
    /// Those of [`INPUTS`] that it reads.
    pub(super) inputs: Vec<&'static str>,
}

impl Program {
    pub(super) fn new(source: &str, variables: &[&str], room: &mut usize) -> Result<Self, String> {
        if source.len() > LONGEST {
            return Err(format!("this is over {LONGEST} bytes; split it into several"));
        }
        let parser =
            PrattParser::new().enable_optional_syntax(true).max_recursion_depth(MAX_DEPTH as u16);
        let mut tree = parser.parse(source).map_err(|errors| {
            let first = errors.errors.first();
            let ((line, column), why) = first.map_or(((1, 1), ""), |it| (it.pos, &it.msg));
            let text = source.lines().nth(line.max(1) as usize - 1).unwrap_or_default();
            let near: String = text.chars().skip((column - 16).max(0) as usize).take(32).collect();
            let why = why.trim_start_matches("Syntax error: ");
            format!(
                "this is not CEL: {why}; look at its line {line}, column {column}, near `{}`",
                near.trim()
            )
        })?;
        let (bound, patterns, inputs) = Default::default();
        let mut rewriter = Rewriter { variables, room, bound, patterns, inputs, steps: 0 };
        // Charge for the result too: a variable's value is stored, and a condition's costs little.
        rewriter.operand(&mut tree, meter::CHARGE, 0)?;
        let Rewriter { patterns, inputs, steps, .. } = rewriter;
        *room = room.checked_sub(steps * NODE_BYTES).ok_or(
            "with this one, the file's expressions and waivers need more than 16 MiB; use fewer",
        )?;
        let source = source.lines().map(str::trim).collect::<Vec<_>>().join(" ");
        Ok(Self { source, tree, patterns: patterns.into(), inputs })
    }
}

impl PartialEq for Program {
    fn eq(&self, other: &Self) -> bool {
        self.source == other.source && self.tree == other.tree
    }
}

struct Rewriter<'a> {
    variables: &'a [&'a str],
    room: &'a mut usize,
    /// The loop variables of the macros that enclose the current node.
    bound: Vec<String>,
    patterns: Vec<Pattern>,
    inputs: Vec<&'static str>,
    /// The steps needed to evaluate each node seen so far once.
    steps: usize,
}

impl Rewriter<'_> {
    fn node(&mut self, node: &mut IdedExpr, depth: usize) -> Result<(), String> {
        if depth > MAX_DEPTH {
            return Err(format!(
                "this is nested over {MAX_DEPTH} deep; move a part to `variables`"
            ));
        }
        self.steps += 1;
        let depth = depth + 1;
        match &mut node.expr {
            Expr::Literal(LiteralValue::String(text)) => self.steps += meter::bytes(text.len()),
            Expr::Literal(LiteralValue::Bytes(text)) => self.steps += meter::bytes(text.len()),
            Expr::Literal(_) => {}
            Expr::Ident(name) => self.name(name)?,
            Expr::Select(select) => *node = self.select(std::mem::take(select), depth)?,
            Expr::Call(call) => *node = self.call(std::mem::take(call), depth)?,
            Expr::List(list) => {
                for (index, element) in list.elements.iter_mut().enumerate() {
                    let is_optional = list.optional_indices.contains(&index);
                    self.operand(
                        element,
                        if is_optional { meter::OPTIONAL } else { meter::CHARGE },
                        depth,
                    )?;
                }
            }
            Expr::Map(map) => {
                for entry in &mut map.entries {
                    let EntryExpr::MapEntry(entry) = &mut entry.expr else {
                        return Err(no_types());
                    };
                    self.operand(&mut entry.key, meter::CHARGE, depth)?;
                    self.operand(
                        &mut entry.value,
                        if entry.optional { meter::OPTIONAL } else { meter::CHARGE },
                        depth,
                    )?;
                }
            }
            // A loop is charged for all iterations up front, so that it cannot run past the limit.
            Expr::Comprehension(each) => {
                self.node(&mut each.iter_range, depth)?;
                let before = self.steps;
                self.bound.push(each.iter_var.clone());
                self.node(&mut each.loop_cond, depth)?;
                self.node(&mut each.loop_step, depth)?;
                self.bound.pop();
                let turn = literal(LiteralValue::Int(((self.steps - before) as i64).into()));
                each.iter_range =
                    metered(meter::LOOP, [std::mem::take(&mut each.iter_range), turn]);
            }
            Expr::Struct(_) | Expr::Unspecified => return Err(no_types()),
        }
        Ok(())
    }

    /// Rewrites a value that is about to be copied or scanned, and wraps it in the meter function
    /// named by `charge`.
    fn operand(&mut self, node: &mut IdedExpr, charge: &str, depth: usize) -> Result<(), String> {
        // Literals, lists and the accumulator are charged as they are built. The last two must stay
        // unwrapped, because the `cel` crate recognises `map` and `filter` by them.
        let is_paid =
            matches!(&node.expr, Expr::Literal(_) | Expr::List(_)) || is_name(node, ACCUMULATOR);
        self.node(node, depth)?;
        if !is_paid || ![meter::CHARGE, meter::ADDEND].contains(&charge) {
            *node = metered(charge, [std::mem::take(node)]);
        }
        Ok(())
    }

    fn name(&mut self, name: &str) -> Result<(), String> {
        if name == ACCUMULATOR || self.is_bound(name) || TYPES.contains(&name) {
            return Ok(());
        }
        let input = INPUTS.into_iter().find(|input| *input == name).ok_or_else(|| {
            let bound = self.bound.iter().map(String::as_str);
            unknown("name", name, &INPUTS.into_iter().chain(bound).collect::<Vec<_>>())
        })?;
        self.inputs.push(input);
        Ok(())
    }

    fn select(&mut self, select: SelectExpr, depth: usize) -> Result<IdedExpr, String> {
        let SelectExpr { mut operand, field, test } = select;
        if is_name(&operand, "variables") && !self.is_bound("variables") && !test {
            if !self.variables.contains(&field.as_str()) {
                return Err(format!(
                    "there is no variable `{field}`; define it above, in `variables`"
                ));
            }
            return Ok(expression(Expr::Ident(format!("{VARIABLE_PREFIX}{field}"))));
        }
        self.node(&mut operand, depth)?;
        self.steps += meter::bytes(field.len());
        let key = literal(LiteralValue::String(field.into()));
        Ok(metered(if test { meter::HAS } else { meter::GET }, [*operand, key]))
    }

    fn call(&mut self, mut call: CallExpr, depth: usize) -> Result<IdedExpr, String> {
        if call.target.take_if(|it| is_name(it, "optional") && !self.is_bound("optional")).is_some()
        {
            call.func_name.insert_str(0, "optional.");
        }
        let name = call.func_name.as_str();
        let charge = match name {
            operators::INDEX | operators::OPT_INDEX | operators::OPT_SELECT => {
                let [mut container, mut key] = call.args.try_into().map_err(|_| no_types())?;
                self.node(&mut container, depth)?;
                self.operand(&mut key, meter::CHARGE, depth)?;
                let function = if name == operators::INDEX { meter::GET } else { meter::MAYBE };
                return Ok(metered(function, [container, key]));
            }
            // The crate and Kubernetes differ on an offset past the end.
            "indexOf" | "lastIndexOf" if call.args.len() > 1 => {
                return Err(format!("`{name}` takes no offset here; use `substring` first"));
            }
            "matches" => return self.matches(call, depth),
            operators::LOGICAL_AND
            | operators::LOGICAL_OR
            | operators::LOGICAL_NOT
            | operators::CONDITIONAL
            | operators::NOT_STRICTLY_FALSE => None,
            operators::ADD => Some(meter::ADDEND),
            "string" => Some(meter::PRINTABLE),
            _ if QUADRATIC.contains(&name) => Some(meter::QUADRATIC),
            _ if LINEAR.contains(&name) || is_operator(name) => Some(meter::CHARGE),
            _ => return Err(unknown("function", name, &[&LINEAR[..], &QUADRATIC].concat())),
        };
        for operand in call.target.as_deref_mut().into_iter().chain(&mut call.args) {
            match charge {
                Some(charge) => self.operand(operand, charge, depth)?,
                None => self.node(operand, depth)?,
            }
        }
        Ok(expression(Expr::Call(call)))
    }

    /// The pattern is compiled now, so that its size is known and no review can choose it.
    fn matches(&mut self, call: CallExpr, depth: usize) -> Result<IdedExpr, String> {
        let operands: Vec<IdedExpr> =
            call.target.map(|it| *it).into_iter().chain(call.args).collect();
        let Ok([mut text, IdedExpr { expr: Expr::Literal(LiteralValue::String(pattern)), .. }]) =
            <[_; 2]>::try_from(operands)
        else {
            return Err("write the pattern itself in `matches`, as in name.matches('^a')".into());
        };
        self.node(&mut text, depth)?;
        let index = literal(LiteralValue::Int((self.patterns.len() as i64).into()));
        self.patterns.push(Pattern::new(&pattern, self.room)?);
        Ok(metered(meter::MATCHES, [text, index]))
    }

    fn is_bound(&self, name: &str) -> bool {
        self.bound.iter().any(|bound| bound == name)
    }
}

/// The parser gives operators names that no function can have: `_+_`, `-_`, `@in`.
fn is_operator(name: &str) -> bool {
    name.contains(|c: char| c.is_ascii_punctuation() && !matches!(c, '_' | '.'))
}

fn no_types() -> String {
    "there are no message types here; write a map, as in {'key': 1}".into()
}

fn is_name(node: &IdedExpr, wanted: &str) -> bool {
    matches!(&node.expr, Expr::Ident(name) if name == wanted)
}

fn expression(expr: Expr) -> IdedExpr {
    IdedExpr { id: 0, expr }
}

fn literal(value: LiteralValue) -> IdedExpr {
    expression(Expr::Literal(value))
}

/// A call of one of the meter's functions.
fn metered(function: &str, operands: impl IntoIterator<Item = IdedExpr>) -> IdedExpr {
    let args = [expression(Expr::Ident(METER.into()))].into_iter().chain(operands).collect();
    expression(Expr::Call(CallExpr { func_name: function.into(), target: None, args }))
}
