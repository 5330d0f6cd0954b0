//! Limits the cost of evaluating an expression, which the `cel` crate does not.
//!
//! A rewritten expression passes every value through one of these functions before it is copied or
//! read through. They count steps and not time, so that `explain` gives the proxy's answer. They
//! also refuse what the crate would accept and Kubernetes would not.

use std::any::Any;
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use cel::common::functions::Function;
use cel::common::types::{
    CelBool, CelBytes, CelDouble, CelInt, CelList, CelMap, CelOptional, CelString, DYN_TYPE, Type,
};
use cel::common::value::{CowVal, StaticVal, Val};
use cel::{Env, ExecutionError};

use super::pattern::Pattern;

/// For all of a rule's expressions on one review. A step is one node evaluated, or about 50 bytes copied.
const MAX_STEPS: isize = 500_000;

// These are not valid CEL identifiers, so a user's expression cannot refer to them.
pub(super) const METER: &str = "@meter";
pub(super) const CHARGE: &str = "@charge";
pub(super) const QUADRATIC: &str = "@quadratic";
pub(super) const ADDEND: &str = "@addend";
pub(super) const PRINTABLE: &str = "@printable";
pub(super) const OPTIONAL: &str = "@optional";
pub(super) const LOOP: &str = "@loop";
pub(super) const GET: &str = "@get";
pub(super) const MAYBE: &str = "@maybe";
pub(super) const HAS: &str = "@has";
pub(super) const MATCHES: &str = "@matches";

pub(super) static ENVIRONMENT: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let functions: [(_, _, Function); 10] = [
        (CHARGE, 2, |args| charge(args, |_, _| Some(0))),
        (QUADRATIC, 2, |args| charge(args, |value, _| Some(length(value).saturating_pow(2) / 64))),
        // Refuses `list + map`, for which the crate would append the map's keys.
        (ADDEND, 2, |args| {
            charge(args, |it, _| it.downcast_ref::<CelMap>().is_none().then_some(0))
        }),
        // Refuses `string(double)`: Go formats doubles differently, as in 1e+06.
        (PRINTABLE, 2, |args| {
            charge(args, |it, _| it.downcast_ref::<CelDouble>().is_none().then_some(0))
        }),
        (OPTIONAL, 2, |args| charge(args, |it, _| it.downcast_ref::<CelOptional>().map(|_| 0))),
        (LOOP, 3, |args| charge(args, |range, turn| length(range).checked_mul(number(turn?)?))),
        (GET, 3, |args| look_up(args, false)),
        (MAYBE, 3, |args| look_up(args, true)),
        (HAS, 3, has),
        (MATCHES, 3, matches),
    ];
    let mut environment = Env::stdlib();
    environment.add_extension(cel::extensions::strings).expect("new names");
    for (name, operands, function) in functions {
        let operands = (0..operands).map(|_| DYN_TYPE).collect();
        environment.add_overload(name, name, operands, function).expect("a new name");
    }
    environment.into()
});

/// The steps that one evaluation has left. The count is atomic only because the crate wants its
/// values to be `Sync`; it never leaves the evaluation.
#[derive(Clone, Debug)]
pub(super) struct Meter {
    left: Arc<AtomicIsize>,
    patterns: Arc<[Pattern]>,
}

type Operands<'b, 'v> = Vec<CowVal<'b, 'v>>;
type Resolved<'b, 'v> = Result<CowVal<'b, 'v>, ExecutionError>;

impl Default for Meter {
    fn default() -> Self {
        Self { left: Arc::new(MAX_STEPS.into()), patterns: Arc::new([]) }
    }
}

impl Meter {
    /// A CEL value that shares this meter's count and holds one expression's regex patterns.
    pub(super) fn with(&self, patterns: &Arc<[Pattern]>) -> Box<dyn Val> {
        Box::new(Self { left: self.left.clone(), patterns: patterns.clone() })
    }

    pub(super) fn is_spent(&self) -> bool {
        self.left.load(Relaxed) < 0
    }

    /// Charges `steps()`; `None` if that exceeds the limit. Computing the cost can itself be slow,
    /// so `steps` is not called once the limit is exceeded.
    pub(super) fn spend(&self, steps: impl FnOnce() -> usize) -> Option<()> {
        if !self.is_spent() {
            self.left.store(self.left.load(Relaxed).saturating_sub_unsigned(steps()), Relaxed);
        }
        (!self.is_spent()).then_some(())
    }
}

/// The steps for this many bytes of text.
pub(super) fn bytes(length: usize) -> usize {
    length / 32
}

/// The steps to copy a value.
fn weight(value: &dyn Val) -> usize {
    1 + if let Some(text) = value.downcast_ref::<CelString>() {
        bytes(text.len())
    } else if let Some(map) = value.downcast_ref::<CelMap>() {
        3 + map.iter().map(|(key, value)| weight(key.inner()) + weight(&**value)).sum::<usize>()
    } else if let Some(list) = value.downcast_ref::<CelList>() {
        list.inner().iter().map(|item| weight(&**item)).sum()
    } else if let Some(optional) = value.downcast_ref::<CelOptional>() {
        optional.option().map_or(0, weight)
    } else {
        value.downcast_ref::<CelBytes>().map_or(0, |text| bytes(text.len()))
    }
}

fn length(value: &dyn Val) -> usize {
    let text = value.downcast_ref::<CelString>().map(|text| text.len());
    text.or_else(|| number(&value.as_sizer()?.size())).unwrap_or(0)
}

fn number(value: &dyn Val) -> Option<usize> {
    (*value.downcast_ref::<CelInt>()?.inner()).try_into().ok()
}

fn refused() -> ExecutionError {
    ExecutionError::MissingArgumentOrTarget
}

fn meter<'a>(operands: &'a [CowVal]) -> Result<&'a Meter, ExecutionError> {
    operands[0].downcast_ref().ok_or_else(refused)
}

/// Charges the operand's `weight` plus `extra`, and returns the operand unchanged. Fails if `extra`
/// returns `None`.
fn charge<'b, 'v>(
    mut operands: Operands<'b, 'v>,
    extra: fn(&dyn Val, Option<&dyn Val>) -> Option<usize>,
) -> Resolved<'b, 'v> {
    let value = &*operands[1];
    let extra = extra(value, operands.get(2).map(AsRef::as_ref)).ok_or_else(refused)?;
    meter(&operands)?.spend(|| weight(value).saturating_add(extra)).ok_or_else(refused)?;
    Ok(operands.swap_remove(1))
}

/// What is under `key`, as cel-go finds it (`interpreter/attributes.go`): a key of the wrong type
/// is an error, where the crate's own `.?` would call it absent.
fn find<'b, 'v>(
    container: &'b (dyn Val + 'v),
    key: &dyn Val,
) -> Result<Option<CowVal<'b, 'v>>, ExecutionError> {
    if key.downcast_ref::<CelString>().is_none() && key.downcast_ref::<CelInt>().is_none() {
        return Err(refused());
    }
    let optional = container.downcast_ref::<CelOptional>();
    let container = optional.map_or(Some(container), CelOptional::option);
    match container.and_then(Val::as_indexer).map(|container| container.get(key)) {
        None | Some(Err(ExecutionError::NoSuchKey(_) | ExecutionError::IndexOutOfBounds(_))) => {
            Ok(None)
        }
        Some(found) => found.map(Some),
    }
}

fn look_up<'b, 'v>(operands: Operands<'b, 'v>, is_optional: bool) -> Resolved<'b, 'v> {
    let (meter, container, key) = (meter(&operands)?, &operands[1], &*operands[2]);
    let copy = |value: CowVal<'_, 'v>| {
        meter.spend(|| weight(&*value)).map(|()| value.into_owned()).ok_or_else(refused)
    };
    if is_optional || container.downcast_ref::<CelOptional>().is_some() {
        let found = find(&**container, key)?.map(copy).transpose()?;
        return Ok(CowVal::owned(CelOptional::from(found)));
    }
    let not_a_container =
        || ExecutionError::no_such_overload("_._", vec![container.get_type().name().into()]);
    match container {
        CowVal::Borrowed(container) => container.as_indexer().ok_or_else(not_a_container)?.get(key),
        CowVal::Owned(container) => {
            copy(container.as_indexer().ok_or_else(not_a_container)?.get(key)?).map(CowVal::Owned)
        }
    }
}

fn has<'b, 'v>(operands: Operands<'b, 'v>) -> Resolved<'b, 'v> {
    Ok(CowVal::owned(CelBool::from(find(&*operands[1], &*operands[2])?.is_some())))
}

fn matches<'b, 'v>(operands: Operands<'b, 'v>) -> Resolved<'b, 'v> {
    let meter = meter(&operands)?;
    let matched = || {
        let pattern = meter.patterns.get(number(&*operands[2])?)?;
        let text = operands[1].downcast_ref::<CelString>()?;
        meter.spend(|| pattern.steps(text)).map(|()| pattern.is_in(text))
    };
    Ok(CowVal::owned(CelBool::from(matched().ok_or_else(refused)?)))
}

impl Val for Meter {
    fn get_type(&self) -> &Type {
        Self::cel_type()
    }

    fn cel_type() -> &'static Type {
        static TYPE: Type = Type::new_unspecified_type(METER);
        &TYPE
    }

    fn clone_as_boxed<'v>(&self) -> Box<dyn Val + 'v> {
        Box::new(self.clone())
    }

    fn as_any(&self) -> Option<&dyn Any> {
        Some(self)
    }
}

impl StaticVal for Meter {}
