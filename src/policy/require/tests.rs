//! The results and limits of CEL expressions. The cluster tests compare them with the apiserver's.

use serde_json::{Value, json};

use super::*;
use crate::fixtures;

fn compiled(sources: &[&str]) -> Result<Require, String> {
    let (mut require, mut room) = (Require::default(), 16 << 20);
    require.define("containers", "object.spec.containers", &mut room)?;
    require.define("broken", "object.nothing", &mut room)?;
    sources.iter().try_for_each(|source| require.add(source, None, &mut room)).map(|()| require)
}

/// On a real Pod's creation, with `extra` in its spec.
fn check(sources: &[&str], extra: Value) -> Result<(), Reason> {
    let review =
        fixtures::edited("pod-create", |request| request["object"]["spec"]["extra"] = extra);
    let subject = Subject { review: &review, path: "/", namespace_labels: None, not_parsed: None };
    compiled(sources).unwrap().check(&subject)
}

#[test]
fn a_condition_is_true_false_or_in_doubt() {
    let (holds, unmet, error) = (Ok(()), Err(Reason::Unmet(0)), Err(Reason::Unevaluable(0)));
    for (source, expected) in [
        ("variables.containers.all(c, has(c.image)) && oldObject == null", holds),
        ("request.operation == 'CREATE' && !has(request.object) && !has(request.uid)", holds),
        ("object.spec.?hostPID.orValue(false)", unmet),
        ("object.spec.?extra.list[5].hasValue()", unmet),
        ("object.spec.extra.list.map(n, n * 2).filter(n, n > 2) == [4]", holds),
        ("object.spec.hostPID", error),
        ("variables.broken == 1", error),
        ("variables.broken == 1 || true", holds),
        ("object.spec.extra.digit", error),
        (r"object.spec.extra.digit.matches(r'^[\d]$|\w')", unmet),
        (r"object.spec.extra.digit.matches(r'^\D$')", holds),
        // Without our rewriting, the `cel` crate would evaluate each of these to true.
        ("!object.spec.extra.list.?key.hasValue()", error),
        ("!object.spec.extra.large[?[]].hasValue()", error),
        ("size([1] + object.spec.extra) > 0", error),
        ("string(object.spec.extra.large) != '1e+21'", error),
        ("[?object.spec.extra.digit].size() == 1", error),
    ] {
        let extra = json!({"list": [1, 2], "digit": "٣", "large": 1e21});
        assert_eq!(check(&[source], extra), expected, "{source}");
    }
    assert_eq!(check(&["true", "object.nothing", "false"], json!(0)), Err(Reason::Unmet(2)));
}

#[test]
fn no_expression_outruns_the_meter_or_hides_that_it_ran_out() {
    let extra = json!({"list": vec![1; 5000], "text": "a".repeat(1 << 20)});
    for source in [
        "L.all(a, L.all(b, L.all(c, a + b + c > 0)))",
        "L.exists(a, L.exists(b, a.missing)) || true",
        "size(L.map(a, object)) > 0",
        "size(L.map(a, object.?spec)) > 0",
        "L.all(a, !(2 in L))",
        "L.all(a, size(T) > 0)",
        "size(T.split('')) > 0",
        "size(T.replace('', T)) > 0",
        "size(L.map(a, '').join(T)) > 0",
        "!T.matches('a{100}b')",
        "[T].map(a, a + a).map(a, a + a).map(a, a + a).map(a, a + a).size() == 1",
    ] {
        let source =
            source.replace('L', "object.spec.extra.list").replace('T', "object.spec.extra.text");
        assert_eq!(check(&[&source], extra.clone()), Err(Reason::TooCostly(0)), "{source}");
    }
    let linear = "object.spec.extra.list.all(a, a == 1) && object.spec.extra.text.endsWith('a')";
    assert_eq!(check(&[linear], extra), Ok(()));
}

#[test]
fn an_object_that_is_too_large_or_too_deep_is_in_doubt() {
    let deep = (0..200).fold(json!(1), |inner, _| json!([inner]));
    for extra in [json!(vec![json!({"k": 1}); 175_000]), json!(vec![1; 400_000]), deep] {
        assert_eq!(check(&["true"], extra), Err(Reason::TooComplex));
    }
}

#[test]
fn a_mistake_is_found_at_load() {
    for (source, said) in [
        ("true &&\n  object.spec.", "its line 2"),
        ("", "this is not CEL"),
        ("objet.spec", "did you mean `object`"),
        ("params.a", "unknown name `params`"),
        ("[1].all(a, a > 0) && a > 0", "unknown name `a`"),
        ("variables.later", "there is no variable `later`"),
        ("'a'.startWith('a')", "did you mean `startsWith`"),
        ("isQuantity('1')", "unknown function `isQuantity`"),
        ("'a'.matches(object.kind)", "write the pattern itself"),
        ("'a'.matches('(')", "unclosed group"),
        ("'a'.matches('[a&&b]')", "Go would read part of it differently"),
        (r"'a'.matches(r'\pL{1000}{1000}')", "too large"),
        ("'a'.matches('a{01}')", "Go would read part of it differently"),
        ("'a'.indexOf('', 9) == 1", "takes no offset"),
        ("Pod{a: 1} == null", "no message types"),
        (&"(".repeat(4000), "this is not CEL"),
        (&format!("1{}", "+1".repeat(4000)), "nested over 48"),
        (&format!("object{}", ".a".repeat(4000)), "nested over 48"),
        (&" ".repeat(9000), "over 8192 bytes"),
    ] {
        let error = compiled(&[source]).unwrap_err();
        assert!(error.contains(said), "{source}: {error}");
    }
    assert!(compiled(&["true"; 63]).unwrap_err().contains("may have 64"));
}
