//! What chat templates expect of Python, where minijinja lacks it or differs.

use minijinja::value::{Kwargs, ValueKind, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value};

/// A template can make a value that holds itself.
const DEEPEST: usize = 200;

pub(crate) fn imitate(environment: &mut Environment<'_>) {
    environment.set_unknown_method_callback(method);
    environment.add_filter("tojson", to_json);
    environment.add_test("iterable", is_collection);
    environment.add_test("sequence", is_collection);
}

pub(crate) fn fault(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

/// To Jinja, strings and dicts are sequences, and none is not iterable.
fn is_collection(value: &Value) -> bool {
    use ValueKind::{Iterable, Map, Seq, String, Undefined};
    matches!(value.kind(), Iterable | Map | Seq | String | Undefined)
}

fn method(state: &mut State, value: &Value, name: &str, args: &[Value]) -> Result<Value, Error> {
    match (value.as_str(), name) {
        (Some(text), "rsplit") => rsplit(text, args),
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, name, args),
    }
}

fn rsplit(text: &str, args: &[Value]) -> Result<Value, Error> {
    let (separator, cuts, named): (Option<String>, Option<i64>, Kwargs) = from_args(args)?;
    let separator = separator.or(named.get::<Option<String>>("sep")?);
    let cuts = cuts.or(named.get::<Option<i64>>("maxsplit")?);
    named.assert_all_used()?;
    let cuts = cuts.and_then(|cuts| usize::try_from(cuts).ok()).unwrap_or(text.len());
    let mut parts = Vec::new();
    match separator.as_deref() {
        Some("") => return Err(fault("the separator is empty")),
        Some(separator) => parts.extend(text.rsplitn(cuts.saturating_add(1), separator)),
        None => {
            let mut rest = text.trim_end();
            while !rest.is_empty() {
                let cut = rest.rsplit_once(char::is_whitespace).filter(|_| parts.len() < cuts);
                let (before, word) = cut.unwrap_or(("", rest));
                parts.push(word);
                rest = before.trim_end();
            }
        }
    }
    Ok(parts.into_iter().rev().map(String::from).collect())
}

/// As `json.dumps`. Jinja's own filter escapes HTML, which no model was trained on.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|width| " ".repeat(width.min(64)));
    let usual = || vec![if indent.is_some() { "," } else { ", " }.into(), ": ".into()];
    let separators = options.get::<Option<Vec<String>>>("separators")?.unwrap_or_else(usual);
    let [comma, colon] = separators.try_into().map_err(|_| fault("tojson takes two separators"))?;
    let is_set = |name| options.get::<Option<bool>>(name).map(|flag| flag == Some(true));
    let (sorts_keys, is_ascii) = (is_set("sort_keys")?, is_set("ensure_ascii")?);
    options.assert_all_used()?;
    Style { indent, comma, colon, sorts_keys, is_ascii }.json(value, 0)
}

struct Style {
    indent: Option<String>,
    comma: String,
    colon: String,
    sorts_keys: bool,
    is_ascii: bool,
}

impl Style {
    fn json(&self, value: &Value, depth: usize) -> Result<String, Error> {
        let inner = |value: &Value| self.json(value, depth + 1);
        let ([open, close], items): (_, Result<Vec<_>, _>) = match value.kind() {
            _ if depth > DEEPEST => return Err(fault("the value is nested too deeply")),
            ValueKind::Seq | ValueKind::Iterable => {
                (['[', ']'], value.try_iter()?.map(|item| inner(&item)).collect())
            }
            ValueKind::Map => {
                let mut keys = Vec::from_iter(value.try_iter()?);
                if self.sorts_keys {
                    keys.sort();
                }
                let entry = |key: &Value| {
                    let quote = if key.as_str().is_some() { "" } else { "\"" };
                    let (name, item) = (inner(key)?, inner(&value.get_item(key)?)?);
                    Ok(format!("{quote}{name}{quote}{}{item}", self.colon))
                };
                (['{', '}'], keys.iter().map(entry).collect())
            }
            ValueKind::Number if !value.is_integer() => return value.clone().try_into().map(float),
            _ => return serde_json::to_string(value).map(|text| self.escaped(text)).map_err(fault),
        };
        let items = items?;
        let indent = self.indent.as_ref().filter(|_| !items.is_empty());
        let line = |depth| indent.map_or(String::new(), |one| format!("\n{}", one.repeat(depth)));
        let items = items.join(&format!("{}{}", self.comma, line(depth + 1)));
        Ok(format!("{open}{}{items}{}{close}", line(depth + 1), line(depth)))
    }

    fn escaped(&self, text: String) -> String {
        let unit = |unit: u16| match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => char::from(byte).into(),
            _ => format!("\\u{unit:04x}"),
        };
        if self.is_ascii { text.encode_utf16().map(unit).collect() } else { text }
    }
}

/// Python gives an exponent a sign and at least two digits.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    let parts = text.split_once('e').and_then(|(x, power)| Some((x, power.parse::<i32>().ok()?)));
    parts.map_or(text.clone(), |(digits, power)| format!("{digits}e{power:+03}"))
}
