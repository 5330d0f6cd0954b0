//! Generates CEL expressions, and objects for them to read.

use std::sync::LazyLock;

use fastrand::Rng;
use regex::Regex;
use serde_json::{Value, json};

/// In each, a capital letter in braces stands for an expression of one of these kinds.
const GRAMMAR: [(char, &[&str]); 6] = [
    (
        'B',
        &[
            "{S} == {S}",
            "{X} == {X}",
            "{X} != {X}",
            "{N} < {N}",
            "{N} >= {N}",
            "{S} <= {S}",
            "({B} && {B})",
            "({B} || {B})",
            "!({B})",
            "!({B})",
            "({B} ? {B} : {B})",
            "{S}.startsWith({S})",
            "{S}.endsWith({S})",
            "{S}.contains({S})",
            r"{S}.matches(r'^\w+$')",
            r"{S}.matches(r'\d|\s')",
            r"!{S}.matches(r'(?i)\bA')",
            "{S}.matches('^[^,]*(/.)?$')",
            "{X} in {L}",
            "!({X} in {M})",
            "has({M}.a)",
            "!has(object.spec.any.a)",
            "!has(object.spec.m.b.c)",
            "!{X}.?a.hasValue()",
            "!{X}[?{X}].hasValue()",
            "!object.spec.?any.a.hasValue()",
            "{L}.all(x, x != {X})",
            "{L}.all(x, x > 0)",
            "{L}.exists(x, x.startsWith('a'))",
            "!{L}.exists_one(x, x == {X})",
            "{M}.all(k, k.size() < {N})",
            "{L}.all(x, {L}.exists(y, x == y))",
            "type({X}) != string",
            "type({X}) == type({X})",
            "oldObject == null",
            "!has(oldObject.spec)",
            "request.operation == 'CREATE' && 'system:masters' in request.userInfo.groups",
            "request.?subResource.orValue('') == '' && request.dryRun",
        ],
    ),
    (
        'S',
        &[
            "object.spec.s",
            "object.spec.t",
            "'a'",
            "''",
            "'A,é'",
            "object.spec.any",
            "({S} + {S})",
            "{S}.lowerAscii()",
            "{S}.upperAscii()",
            "{S}.trim()",
            "{S}.replace({S}, {S})",
            "{S}.substring({N})",
            "{S}.substring({N}, {N})",
            "{S}.charAt({N})",
            "{L}.join({S})",
            "string({X})",
            "object.spec.?gone.orValue({S})",
            "request.kind.kind",
        ],
    ),
    (
        'N',
        &[
            "object.spec.n",
            "object.spec.f",
            "0",
            "1",
            "2",
            "dyn(1.5)",
            "object.spec.any",
            "size({X})",
            "{S}.size()",
            "({N} + {N})",
            "({N} - {N})",
            "({N} * {N})",
            "({N} / {N})",
            "({N} % {N})",
            "-({N})",
            "int({X})",
            "{S}.indexOf({S})",
            "{S}.lastIndexOf({S})",
        ],
    ),
    (
        'L',
        &[
            "object.spec.l",
            "object.spec.words",
            "object.spec.any",
            "dyn([dyn({X}), dyn({X})])",
            "dyn({L} + {L})",
            "dyn({S}.split({S}))",
            "dyn({S}.split({S}, {N}))",
            "dyn({L}.map(x, dyn(x + x)))",
            "{L}.filter(x, x != {X})",
            "dyn([?{X}.?a])",
        ],
    ),
    (
        'M',
        &[
            "object.spec.m",
            "object.spec.any",
            "dyn({'a': dyn({X})})",
            "object.spec.?m.?b.orValue(object.spec.m)",
        ],
    ),
    (
        'X',
        &[
            "dyn({S})",
            "dyn({N})",
            "dyn({L})",
            "dyn({M})",
            "object.spec.any",
            "dyn(null)",
            "dyn({L}[{N}])",
            "{M}[{S}]",
            "dyn({B})",
        ],
    ),
];

pub(crate) fn expression(rng: &mut Rng) -> String {
    expand('B', rng, 4)
}

fn expand(kind: char, rng: &mut Rng, depth: u8) -> String {
    static HOLE: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\{([A-Z])\}").unwrap());
    let forms = GRAMMAR.iter().find(|(name, _)| *name == kind).unwrap().1.iter();
    let ends = depth == 0 || (kind != 'B' && kind != 'X' && rng.bool());
    let forms: Vec<_> = forms.filter(|form| !(ends && HOLE.is_match(form))).collect();
    let form = rng.choice(forms).unwrap();
    let fill = |found: &regex::Captures| expand(found[1].parse().unwrap(), rng, depth - 1);
    HOLE.replace_all(form, fill).into()
}

pub(crate) fn spec(rng: &mut Rng) -> Value {
    let mut one_of = |values: Value| rng.choice(values.as_array().unwrap()).unwrap().clone();
    let texts = json!(["a", "", "abc", " A,b ", "12", "é٣", "a\u{b}", "-1", "\u{a0}a/b"]);
    let (numbers, lists) = (
        json!([0, 1, 2, -1, i64::MAX, i64::MIN]),
        json!([[], [1], [2, 0, 1], ["a", 1, null], [[1], {"a": 1}]]),
    );
    let maps = json!([{}, {"a": "a"}, {"a": 1, "b": {"c": null}}, {"b": [1], "": "x"}]);
    let any = json!([
        one_of(texts.clone()),
        one_of(numbers.clone()),
        one_of(lists.clone()),
        one_of(maps.clone()),
        null,
        true,
        0.5
    ]);
    json!({
        "s": one_of(texts.clone()), "t": one_of(texts.clone()), "words": [one_of(texts.clone()), one_of(texts)], "n": one_of(numbers),
        "f": one_of(json!([1, 2, 0.5, -1e300])), "l": one_of(lists), "m": one_of(maps), "any": one_of(any),
    })
}
