//! Reads a container's settings (flags, environment variables, and paths in mounted configuration
//! files) and the Secrets that it mounts.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use super::stream::Stream;
use super::tree::{self, list, pod, text};

/// One setting, such as `--tls-cert-file=/certs/cert`.
pub(super) struct Setting {
    pub(super) name: String,
    pub(super) value: String,
    /// The words of `name`, in lower case.
    words: Vec<String>,
}

/// A Secret that the container mounts.
pub(super) struct Mount<'a> {
    pub(super) secret: &'a str,
    pub(super) volume: &'a str,
    pub(super) path: &'a str,
    sub_path: &'a str,
    pub(super) items: &'a [Value],
}

pub(super) fn settings(stream: &Stream, workload: &Value, container: &Value) -> Vec<Setting> {
    let variables = list(&container["env"])
        .iter()
        .filter_map(|it| Some((it["name"].as_str()?, it["value"].as_str()?)));
    let mut settings: Vec<Setting> =
        variables.map(|(name, value)| Setting::new(name, value)).collect();

    // Split on whitespace, since with `sh -c` one argument holds the whole command line.
    let words = ["command", "args"].iter().flat_map(|key| list(&container[key]));
    let mut words = words.flat_map(|word| text(word).split_whitespace()).peekable();
    while let Some(word) = words.next() {
        let (name, value) = match word.split_once('=') {
            _ if !word.starts_with('-') => continue,
            Some(pair) => pair,
            None => (word, words.next_if(|next| !next.starts_with('-')).unwrap_or_default()),
        };
        let expand =
            |value: String, of: &Setting| value.replace(&format!("$({})", of.name), &of.value);
        let value = if value.contains("$(") {
            settings.iter().fold(value.into(), expand)
        } else {
            value.into()
        };
        settings.push(Setting::new(name, &value));
    }

    static PATH: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"([\w.-]+)["']?\s*[:=]\s*["']?(/[\w./-]+)"#).expect("a constant pattern")
    });
    let names: Vec<&Value> =
        volumes(workload, container).map(|(_, it)| &it["configMap"]["name"]).collect();
    let is_mounted = |map: &&Value| {
        map["kind"] == "ConfigMap"
            && names.contains(&&map["metadata"]["name"])
            && tree::same_namespace(tree::namespace(map), tree::namespace(workload))
    };
    let files = stream.objects.iter().filter(is_mounted).filter_map(|map| map["data"].as_object());
    let paths = files.flatten().flat_map(|(_, file)| PATH.captures_iter(text(file)));
    settings.extend(paths.map(|found| Setting::new(&found[1], &found[2])));
    settings
}

pub(super) fn mounts<'a>(workload: &'a Value, container: &'a Value) -> Vec<Mount<'a>> {
    let of = |(mount, volume): (&'a Value, &'a Value)| {
        let source = &volume["secret"];
        Some(Mount {
            secret: source["secretName"].as_str().or(source["name"].as_str())?,
            volume: text(&mount["name"]),
            path: text(&mount["mountPath"]).trim_end_matches('/'),
            sub_path: text(&mount["subPath"]),
            items: list(&source["items"]),
        })
    };
    volumes(workload, container).filter_map(of).collect()
}

/// Pairs each of the container's mounts with its volume. A projected volume also yields one pair
/// for each of its sources.
fn volumes<'a>(
    workload: &'a Value,
    container: &'a Value,
) -> impl Iterator<Item = (&'a Value, &'a Value)> {
    list(&container["volumeMounts"]).iter().flat_map(|mount| {
        let named = list(&pod(workload)["volumes"]).iter().filter(|it| it["name"] == mount["name"]);
        let sources =
            named.flat_map(|it| std::iter::once(it).chain(list(&it["projected"]["sources"])));
        sources.map(move |source| (mount, source))
    })
}

/// Splits a camelCase, snake_case or kebab-case name into words: `tlsCAFile` gives `tls`, `ca` and
/// `file`.
pub(super) fn words(name: &str) -> Vec<String> {
    static BORDER: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new("([a-z0-9])([A-Z])|([A-Z])([A-Z][a-z])").expect("a constant pattern")
    });
    let spaced = BORDER.replace_all(name, "$1$3 $2$4").to_lowercase();
    spaced
        .split(|c: char| !c.is_ascii_alphanumeric())
        .filter(|it| !it.is_empty())
        .map(Into::into)
        .collect()
}

impl Setting {
    fn new(name: &str, value: &str) -> Self {
        Self {
            name: name.into(),
            value: value.trim_matches(['"', '\'', ';']).into(),
            words: words(name),
        }
    }

    /// Whether its name has one of these words.
    pub(super) fn name_has(&self, any: &[&str]) -> bool {
        self.words.iter().any(|word| any.contains(&word.as_str()))
    }
}

impl Mount<'_> {
    /// The key of the Secret that is mounted at `path`.
    pub(super) fn key_at(&self, path: &str) -> Option<String> {
        let file = match path.strip_prefix(self.path)? {
            "" if !self.sub_path.is_empty() => self.sub_path,
            rest => rest.strip_prefix('/')?.trim_start_matches('/'),
        };
        match self.items {
            [] => (!file.is_empty() && !file.contains('/')).then(|| file.into()),
            items => {
                items.iter().find(|item| item["path"] == file).map(|item| text(&item["key"]).into())
            }
        }
    }
}
