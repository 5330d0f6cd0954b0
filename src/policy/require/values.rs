//! A review's JSON as CEL values.

use std::collections::HashMap;

use cel::common::types::{
    CelBool, CelDouble, CelInt, CelList, CelMap, CelMapKey, CelNull, CelString,
};
use cel::common::value::Val;
use serde_json::Value;

use super::meter::Meter;
use crate::admission::tree::{Content, MAX_DEPTH, Node};

/// `object`, `oldObject` or `request`. `None` if it is too large or too deep.
pub(super) fn input<'v>(name: &str, request: &'v Node, meter: &Meter) -> Option<Box<dyn Val + 'v>> {
    if name == "request" {
        // A ValidatingAdmissionPolicy's `request` has none of these keys.
        return map(request, &["uid", "object", "oldObject"], meter, MAX_DEPTH);
    }
    request.get(name).map_or(Some(Box::new(CelNull)), |object| value(object, meter, MAX_DEPTH))
}

fn value<'v>(node: &'v Node, meter: &Meter, depth: usize) -> Option<Box<dyn Val + 'v>> {
    let depth = meter.spend(|| 2).and(depth.checked_sub(1))?;
    if let Some(text) = node.as_str() {
        return Some(Box::new(CelString::from(text)));
    }
    Some(match node.content() {
        Content::Object(_) => map(node, &[], meter, depth)?,
        Content::Array(items) => {
            let items = items.iter().map(|item| value(item, meter, depth));
            Box::new(CelList::from(items.collect::<Option<Vec<_>>>()?))
        }
        // A container that was past the allowance reads as a scalar.
        Content::Scalar if node.is_object() || node.is_array() => return None,
        Content::Scalar => match serde_json::from_slice(node.text()).ok()? {
            Value::Bool(flag) => Box::new(CelBool::from(flag)),
            Value::Number(number) => match number.as_i64() {
                Some(whole) => Box::new(CelInt::from(whole)),
                None => Box::new(CelDouble::from(number.as_f64()?)),
            },
            _ => Box::new(CelNull),
        },
    })
}

fn map<'v>(
    node: &'v Node,
    without: &[&str],
    meter: &Meter,
    depth: usize,
) -> Option<Box<dyn Val + 'v>> {
    let members = node.members().filter(|(key, _)| !without.contains(&key.as_ref()));
    let members = members
        .map(|(key, node)| Some((CelMapKey::String(key.into()), value(node, meter, depth)?)));
    Some(Box::new(CelMap::from(members.collect::<Option<HashMap<_, _>>>()?)))
}
