//! Looks through one JSON value for records and audit events. It is streamed, and the objects in audit
//! events are skipped, since they may be Secrets.

use std::cell::Cell;
use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value};

use super::record::{EVENTS, Record};

/// The maps in an audit event. Azure's tables have them in another case, and GKE has `labels`.
const AUDIT_MAPS: [&str; 6] =
    ["user", "impersonateduser", "objectref", "responsestatus", "annotations", "labels"];
/// The most that is kept of one object. Neither a record nor an audit event has more.
const MAX_KEPT_BYTES: usize = 1 << 20;
const MAX_KEPT_KEYS: usize = 256;
/// The most that is skipped at once. A listing can be far larger than any object.
const LARGEST_SKIPPED: usize = 4 * LARGEST_VALUE;

pub(super) struct Walk<'a, 'b> {
    report: &'a mut (dyn FnMut(Part) + 'b),
    /// How many more bytes the present value may take.
    left: &'a Cell<usize>,
    /// A string of up to this length is returned, and not searched.
    keeps: usize,
}

/// What a walk comes across.
pub(super) enum Part<'a> {
    Found(Found),
    /// A string, which may hold a record in turn.
    Text(&'a str),
}

pub(super) enum Seen {
    Nothing,
    Scalar(Value),
    /// Some shippers move a record's time to the object around it.
    Untimed(Box<Record>),
}

/// An object's fields so far. Its strings are searched only if it proves to be no record and no audit
/// event, since a tenant chooses some of those.
#[derive(Default)]
struct Kept {
    scalars: Map<String, Value>,
    /// As text, which takes far less memory.
    maps: Vec<(String, Box<RawValue>)>,
    bytes: usize,
    is_cut: bool,
    untimed: Option<Box<Record>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Stored {
    metadata: Named,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Named {
    name: String,
}

/// The parts of a GKE entry that are kept.
#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Payload {
    method_name: String,
    resource_name: String,
    authentication_info: Option<Box<RawValue>>,
    status: Option<Box<RawValue>>,
}

impl<'a, 'b> Walk<'a, 'b> {
    pub(super) fn new(report: &'a mut (dyn FnMut(Part) + 'b), left: &'a Cell<usize>) -> Self {
        Self { report, left, keeps: 0 }
    }

    fn add(&mut self, found: Found) {
        (self.report)(Part::Found(found));
    }

    fn inner(&mut self, keeps: usize) -> Walk<'_, 'b> {
        self.left.set(LARGEST_VALUE);
        Walk { report: self.report, left: self.left, keeps }
    }

    fn conclude(mut self, Kept { scalars, maps, is_cut, untimed, .. }: Kept) -> Seen {
        let is = |key: &str, wanted: &str| key.eq_ignore_ascii_case(wanted);
        let is_audit = scalars.keys().any(|key| is(key, "auditid"))
            || maps.iter().any(|(key, _)| is(key, "protopayload"));
        let time = ["time", "timestamp", "@timestamp"]
            .iter()
            .find_map(|key| scalars.get(*key)?.as_str()?.parse().ok());
        let parse = |(key, text): (String, Box<RawValue>)| {
            Some((key, serde_json::from_str(text.get()).ok()?))
        };
        if let Some(mut record) = untimed {
            record.time = time;
            self.add(Found::Record(record));
        }
        if is_audit {
            let fields = maps.into_iter().filter_map(parse).chain(scalars);
            let event = fields.map(|(key, value)| (key.to_ascii_lowercase(), value)).collect();
            self.add(if is_cut { Found::Damaged } else { Found::Audit(event) });
        } else if Record::has_shape(&scalars) {
            let user = maps.into_iter().filter(|(key, _)| key == "user").filter_map(parse);
            let fields = user.chain(scalars).filter(|(key, _)| key != "time").collect();
            match serde_json::from_value::<Box<Record>>(fields) {
                Ok(record) if time.is_none() => return Seen::Untimed(record),
                Ok(record) => self.add(Found::Record(Record { time, ..*record }.into())),
                Err(_) => self.add(Found::Damaged),
            }
        } else {
            for (key, text) in scalars.iter().filter_map(|(key, it)| Some((key, it.as_str()?))) {
                // A record that has been taken apart into flat keys, or into pairs of name and value.
                if EVENTS.contains(&text) && ["event", "alue"].iter().any(|it| key.contains(it)) {
                    self.add(Found::Damaged);
                } else {
                    (self.report)(Part::Text(text));
                }
            }
        }
        Seen::Nothing
    }
}

impl Kept {
    fn room(&self) -> usize {
        let is_full = self.scalars.len() + self.maps.len() >= MAX_KEPT_KEYS;
        if is_full { 0 } else { MAX_KEPT_BYTES.saturating_sub(self.bytes) }
    }

    fn add_map(&mut self, key: String, text: Box<RawValue>) {
        if text.get().len() > self.room() {
            self.is_cut = true;
        } else {
            self.bytes += text.get().len();
            self.maps.push((key, text));
        }
    }
}

impl<'de> DeserializeSeed<'de> for Walk<'_, '_> {
    type Value = Seen;

    fn deserialize<D: Deserializer<'de>>(self, d: D) -> Result<Seen, D::Error> {
        d.deserialize_any(self)
    }
}

macro_rules! visit_scalars {
    ($($method:ident($type:ty)),+) => {
        $(fn $method<E>(self, value: $type) -> Result<Seen, E> { Ok(Seen::Scalar(value.into())) })+
    };
}

impl<'de> Visitor<'de> for Walk<'_, '_> {
    type Value = Seen;

    visit_scalars!(visit_bool(bool), visit_i64(i64), visit_u64(u64));

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<Seen, E> {
        Ok(Seen::Nothing)
    }

    /// Protocol buffers make a float of every number.
    fn visit_f64<E>(self, number: f64) -> Result<Seen, E> {
        Ok(Seen::Scalar((number as u64).into()))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Seen, E> {
        if text.len() <= self.keeps {
            return Ok(Seen::Scalar(text.into()));
        }
        (self.report)(Part::Text(text));
        Ok(Seen::Nothing)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Seen, A::Error> {
        while let Some(seen) = list.next_element_seed(self.inner(0))? {
            if let Seen::Untimed(record) = seen {
                self.add(Found::Record(record));
            }
        }
        Ok(Seen::Nothing)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Seen, A::Error> {
        let mut kept = Kept::default();
        while let Some(mut key) = map.next_key::<String>()? {
            key = key[..key.floor_char_boundary(64)].into();
            self.left.set(LARGEST_SKIPPED);
            match key.to_ascii_lowercase().as_str() {
                name if AUDIT_MAPS.contains(&name) => kept.add_map(key, map.next_value()?),
                "protopayload" => {
                    let payload = to_raw_value(&map.next_value::<Payload>()?);
                    kept.add_map(key, payload.map_err(de::Error::custom)?);
                }
                "requestobject" => map.next_value().map(|IgnoredAny| ())?,
                // For a name that the apiserver generated.
                "responseobject" => {
                    let text = map.next_value::<Box<RawValue>>()?;
                    let name =
                        serde_json::from_str::<Stored>(text.get()).map(|it| it.metadata.name);
                    kept.scalars
                        .extend(name.ok().filter(|it| it.len() < 1024).map(|it| (key, it.into())));
                }
                _ => match map.next_value_seed(self.inner(kept.room()))? {
                    Seen::Scalar(value) if kept.room() > 0 => {
                        kept.bytes += value.as_str().map_or(0, str::len);
                        kept.scalars.insert(key, value);
                    }
                    Seen::Untimed(record) => {
                        kept.untimed
                            .replace(record)
                            .into_iter()
                            .for_each(|it| self.add(Found::Record(it)));
                    }
                    _ => {}
                },
            }
            self.left.set(LARGEST_VALUE);
        }
        Ok(self.conclude(kept))
    }
}

pub(super) enum Found {
    Record(Box<Record>),
    /// With its keys in lower case.
    Audit(Value),
    Damaged,
}

/// The most that is read for one string or number. No audit event is larger.
pub(super) const LARGEST_VALUE: usize = 16 << 20;
