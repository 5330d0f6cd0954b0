//! Finds the apiserver's audit events in a JSON document, as it writes them or as a cloud exports
//! them. The document is streamed, and the objects in its events are skipped, since they may be Secrets.

use std::fmt;

use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value, json};

/// The keys that lead to events, or to events as text: in an EventList; in CloudWatch's answers,
/// subscriptions and Insights; in Google's `entries.list`; and in Azure's diagnostics.
const WRAPPERS: [&str; 11] = [
    "items",
    "events",
    "logevents",
    "message",
    "results",
    "value",
    "entries",
    "records",
    "properties",
    "log",
    "log_s",
];
/// Azure's tables have these in another case, and GKE has the last three and a [`Payload`].
const FIELDS: [&str; 14] = [
    "auditid",
    "stage",
    "verb",
    "requesturi",
    "user",
    "impersonateduser",
    "objectref",
    "responsestatus",
    "annotations",
    "requestreceivedtimestamp",
    "requestreceivedtime",
    "labels",
    "timestamp",
    "insertid",
];
/// Text within text has a parser of its own, which would not know how deep it is.
const MAX_DEPTH: usize = 12;

/// Calls its function with each event, as a map of [`FIELDS`] in lower case, or null for a damaged one.
pub(super) struct Events<'a> {
    found: &'a mut dyn FnMut(Value),
    depth: usize,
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
#[derive(Default, Deserialize, serde::Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Payload {
    method_name: String,
    resource_name: String,
    authentication_info: Value,
    status: Value,
}

impl<'a> Events<'a> {
    pub(super) fn new(found: &'a mut dyn FnMut(Value)) -> Self {
        Self { found, depth: 0 }
    }

    pub(super) fn inner(&mut self) -> Events<'_> {
        Events { found: self.found, depth: self.depth + 1 }
    }
}

impl<'de> DeserializeSeed<'de> for Events<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, d: D) -> Result<(), D::Error> {
        if self.depth > MAX_DEPTH {
            IgnoredAny::deserialize(d).map(drop)
        } else {
            d.deserialize_any(self)
        }
    }
}

macro_rules! ignore {
    ($($method:ident($($type:ty)?)),+) => {
        $(fn $method<E>(self $(, _: $type)?) -> Result<(), E> { Ok(()) })+
    };
}

impl<'de> Visitor<'de> for Events<'_> {
    type Value = ();

    ignore!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64));

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_str<E: de::Error>(mut self, text: &str) -> Result<(), E> {
        let is_event = text.starts_with('{') && text.contains("auditID");
        // A cloud cuts long events short, which loses their annotations.
        if is_event
            && self.inner().deserialize(&mut serde_json::Deserializer::from_str(text)).is_err()
        {
            (self.found)(Value::Null);
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<(), A::Error> {
        while list.next_element_seed(self.inner())?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<(), A::Error> {
        let mut event = Map::new();
        while let Some(key) = map.next_key::<String>()? {
            let key = key.to_ascii_lowercase();
            let value = match key.as_str() {
                key if WRAPPERS.contains(&key) => {
                    map.next_value_seed(self.inner()).map(|()| None)?
                }
                key if FIELDS.contains(&key) => Some(map.next_value()?),
                "protopayload" => Some(json!(map.next_value::<Payload>()?)),
                // For a name that the apiserver generated.
                "responseobject" => {
                    let text = map.next_value::<Box<serde_json::value::RawValue>>()?;
                    serde_json::from_str::<Stored>(text.get())
                        .ok()
                        .map(|it| it.metadata.name.into())
                }
                _ => map.next_value().map(|IgnoredAny| None)?,
            };
            event.extend(value.map(|value| (key, value)));
        }
        if event.contains_key("auditid") || event.contains_key("protopayload") {
            (self.found)(event.into());
        }
        Ok(())
    }
}
