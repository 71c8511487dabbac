//! Checks each line against the table of keys, and layers defaults, file and overrides.

use std::collections::BTreeSet;
use std::sync::Arc;

use config::{FileStoredFormat, Format, Map, Value};
use parking_lot::Mutex;

use super::keys::{Config, KEYS, Key, TENANT_KEYS, Tenant};
use super::{Environment, syntax};

/// Past this, further errors or warnings are only counted.
const MAX_MESSAGES: usize = 20;
/// The longest name of a tenant, which handshakes carry.
const MAX_TENANT_NAME: usize = 32;

/// Settings, and what was odd about their source.
#[derive(Clone, Debug)]
pub struct Loaded {
    /// The settings.
    pub config: Config,
    /// A line each, starting with the file and line.
    pub warnings: Vec<String>,
}

/// Everything that is wrong with a configuration, a line each.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", .0.join("\n"))]
pub struct Invalid(pub Vec<String>);

#[derive(Debug, Default)]
struct Findings {
    environment: Environment,
    tenants: BTreeSet<String>,
    errors: Vec<String>,
    warnings: Vec<String>,
}

/// The `name value` format.
#[derive(Clone, Debug)]
struct NameValue {
    file: String,
    findings: Arc<Mutex<Findings>>,
}

impl Format for NameValue {
    fn parse(
        &self,
        _uri: Option<&String>,
        text: &str,
    ) -> Result<Map<String, Value>, Box<dyn std::error::Error + Send + Sync>> {
        let (mut values, mut findings) = (Map::new(), self.findings.lock());
        for (text, number) in text.lines().zip(1..) {
            if let Some(line) = syntax::split(text) {
                let origin = format!("{}:{number}", self.file);
                findings.accept(&origin, &line.key, line.value, &mut values);
            }
        }
        Ok(values)
    }
}

impl FileStoredFormat for NameValue {
    fn file_extensions(&self) -> &'static [&'static str] {
        &["conf"]
    }
}

/// Outside text for a message: escaped, and cut short.
fn excerpt(text: &str) -> String {
    match text.char_indices().nth(120) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

fn nearest<T>(keys: &[Key<T>], name: &str) -> &'static str {
    let name: String = name.chars().take(64).collect();
    let likeness = |key: &Key<T>| {
        let longer = name.chars().count().max(key.name.len());
        strsim::jaro_winkler(&name, key.name)
            - strsim::osa_distance(&name, key.name) as f64 / longer as f64
    };
    let rated = keys.iter().rev().map(|key| (likeness(key), key.name));
    rated.max_by(|a, b| a.0.total_cmp(&b.0)).map_or("", |(_, name)| name)
}

/// Splits off words that follow a value, which uDAPL's daemon ignores. Not if they might be the
/// rest of a number or its unit: `1 024` and `2 GB` must not be read as 1 and 2.
fn without_remark(text: &str) -> Option<(&str, &str)> {
    const UNITS: &str = "k m g t kb mb gb tb kib mib gib tib kilobytes megabytes gigabytes \
                         s sec secs second seconds min minute minutes h us";
    let (value, remark) = text.split_at(text.find(|c: char| c.is_whitespace() || c == '#')?);
    let remark = remark.trim_start();
    let word = remark.split_whitespace().next()?.to_lowercase();
    let words = word.starts_with(|c: char| c.is_alphabetic() || c == '#' || c == '(');
    (words && !UNITS.split(' ').any(|unit| unit == word)).then_some((value, remark))
}

impl Findings {
    fn accept(
        &mut self,
        origin: &str,
        name: &str,
        text: Result<&str, &str>,
        values: &mut Map<String, Value>,
    ) {
        let value = match name.strip_prefix("tenant.").map(|rest| rest.rsplit_once('.')) {
            None if name.contains('\0') => Err("this is not UTF-8 text; save it as such".into()),
            None => self.setting(origin, KEYS, "", name, text),
            Some(None) => Err(format!("{} is not tenant.NAME.KEY", excerpt(name))),
            Some(Some((tenant, key))) => self.tenant(tenant).and_then(|()| {
                self.setting(origin, TENANT_KEYS, &format!("tenant.{tenant}."), key, text)
            }),
        };
        match value {
            Ok(value) => {
                if (name, value.as_str()) == ("mcm_affinity", "2") {
                    values.insert("mcm_op_poll".into(), "1".into());
                }
                values.insert(name.into(), value.into());
            }
            Err(problem) => self.errors.push(format!("{origin}: {problem}")),
        }
    }

    fn tenant(&mut self, name: &str) -> Result<(), String> {
        let plain = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
        if !(1..=MAX_TENANT_NAME).contains(&name.len()) || !name.chars().all(plain) {
            return Err(format!(
                "bad tenant name {}; it must be 1 to {MAX_TENANT_NAME} letters, digits, - and _",
                excerpt(name)
            ));
        }
        self.tenants.insert(name.into());
        Ok(())
    }

    /// The usual spelling of the value of the key `name` of `keys`, whose names follow `prefix`.
    fn setting<T>(
        &mut self,
        origin: &str,
        keys: &[Key<T>],
        prefix: &str,
        name: &str,
        text: Result<&str, &str>,
    ) -> Result<String, String> {
        let Some(key) = keys.iter().find(|key| key.name == name) else {
            let whole = excerpt(&format!("{prefix}{name}"));
            if KEYS.iter().any(|key| key.name == name) {
                return Err(format!("{whole}: {name} can be set only for the whole daemon"));
            }
            // The search is slow, and a file that is no configuration has thousands of such lines.
            let nearest = if self.errors.len() < MAX_MESSAGES { nearest(keys, name) } else { "" };
            return Err(format!("unknown key {whole}; the nearest is {prefix}{nearest}"));
        };
        let origin = format!("{origin}: {prefix}{name}");
        let checked = text.map_err(String::from).and_then(|text| self.check(&origin, key, text));
        checked
            .map_err(|problem| format!("{prefix}{name}: {problem}; it must be {}", (key.allowed)()))
    }

    fn check<T>(&mut self, origin: &str, key: &Key<T>, text: &str) -> Result<String, String> {
        if text.is_empty() {
            return Err("the value is missing".into());
        }
        let read = |value: &str| {
            let bad = format!("bad value {}", excerpt(text));
            let value =
                (key.expand)(value, &self.environment).map_err(|why| format!("{bad}: {why}"));
            (key.check)(&value?).ok_or(bad)
        };
        let mut warn = |warning| self.warnings.push(format!("{origin}: {warning}"));
        let (value, adjusted) = read(text).or_else(|problem| {
            let (value, remark) =
                without_remark(text).filter(|_| !(key.spaces)()).ok_or(problem)?;
            let checked = read(value)?;
            if !remark.starts_with('#') {
                warn(format!("{} after the value is ignored", excerpt(remark)));
            }
            Ok::<_, String>(checked)
        })?;
        if adjusted {
            warn(format!("{} is taken as {value}", excerpt(text)));
        }
        Ok(value)
    }
}

fn abridged(mut messages: Vec<String>) -> Vec<String> {
    if messages.len() > MAX_MESSAGES {
        let rest = messages.split_off(MAX_MESSAGES).len();
        messages.push(format!("and {rest} more"));
    }
    messages
}

/// Reads the contents of a file, which messages call `file`, and then `KEY=VALUE` overrides. It
/// looks no host name up.
///
/// # Errors
/// Names every unknown key and bad value, with its place and the allowed range.
pub fn parse(file: &str, contents: &[u8], overrides: &[String]) -> Result<Loaded, Invalid> {
    parse_in(&Environment::default(), file, contents, overrides)
}

/// The same, with the paths and host names of `environment`.
pub(super) fn parse_in(
    environment: &Environment,
    file: &str,
    contents: &[u8],
    overrides: &[String],
) -> Result<Loaded, Invalid> {
    let findings = Findings { environment: environment.clone(), ..Findings::default() };
    let format = NameValue { file: file.into(), findings: Arc::new(findings.into()) };
    let layered = |error: config::ConfigError| Invalid(vec![format!("{file}: {error}")]);
    let source = config::File::from_str(&syntax::decode(contents), format.clone());
    let from_file = config::Config::builder().add_source(source).build().map_err(layered)?;

    let mut findings = std::mem::take(&mut *format.findings.lock());
    let mut values = Map::new();
    for setting in overrides {
        match setting.split_once('=') {
            Some((name, text)) => {
                findings.accept("--set", &syntax::normal_key(name), Ok(text.trim()), &mut values);
            }
            None => findings.errors.push(format!("--set: {} is not KEY=VALUE", excerpt(setting))),
        }
    }
    if !findings.errors.is_empty() {
        return Err(Invalid(abridged(findings.errors)));
    }
    let mut layers = config::Config::builder().add_source(from_file);
    for (name, value) in values {
        layers = layers.set_override(name, value).map_err(layered)?;
    }
    let merged = layers.build().map_err(layered)?;
    let unusable = |name| Invalid(vec![format!("{file}: {name}: the value cannot be used")]);
    let mut config = Config::from_text(|name| merged.get_string(name).ok()).map_err(unusable)?;
    for name in findings.tenants {
        let text = |key: &str| merged.get_string(&format!("tenant.{name}.{key}")).ok();
        let tenant = Tenant::from_text(text).map_err(unusable)?;
        config.tenants.insert(name, tenant);
    }
    Ok(Loaded { config, warnings: abridged(findings.warnings) })
}
