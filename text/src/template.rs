//! Chat templates, rendered as transformers does.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::io;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Kwargs;
use minijinja::{Environment, Error, ErrorKind, Value};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};
use tenfuse_ir::{Result, ensure, error};

/// One turn of a chat.
#[derive(Clone, Debug)]
pub struct Message(Value);

impl Message {
    /// What a role said. The usual roles are `system`, `user` and `assistant`.
    pub fn new(role: &str, content: &str) -> Self {
        Self(Value::from_pairs([("role", role), ("content", content)]))
    }

    /// A message with further fields, such as tool calls, from a JSON object that has a `role`.
    pub fn from_json(json: &str) -> Result<Self> {
        let message = parse(json)?;
        let has_role = message.get_attr("role").is_ok_and(|role| role.as_str().is_some());
        ensure!(has_role, Input, "a message must have a \"role\", such as \"user\"");
        Ok(Self(message))
    }
}

/// Unlike a `serde_json::Value`, this keeps the order of keys, which a template may print.
fn parse(json: &str) -> Result<Value> {
    serde_json::from_str(json).map_err(|cause| error!(Input, "not valid JSON: {cause}"))
}

/// What turns messages into the text that a model was trained on.
pub struct ChatTemplate {
    source: String,
    /// `bos_token` and the like.
    tokens: BTreeMap<String, Value>,
}

impl ChatTemplate {
    /// The template in `chat_template.jinja`, or else the one in `tokenizer_config.json`.
    pub fn new(file: Option<String>, config: &serde_json::Value) -> Option<Self> {
        let own = &config["chat_template"];
        let named = own.as_array().and_then(|all| all.iter().find(|x| x["name"] == "default"));
        let source =
            file.or_else(|| Some(named.map_or(own, |x| &x["template"]).as_str()?.into()))?;
        let fields = config.as_object().into_iter().flatten();
        let tokens = fields.filter(|(name, _)| name.ends_with("_token")).filter_map(|(name, x)| {
            Some((name.clone(), x.as_str().or(x["content"].as_str())?.into()))
        });
        Some(Self { source: without_generation_tags(&source), tokens: tokens.collect() })
    }

    /// The text of a chat. Unless its last message is the assistant's, it ends where that one's
    /// reply begins. Each variable is a name and a value in JSON.
    pub fn render(&self, messages: &[Message], variables: &[(String, String)]) -> Result<String> {
        let role = messages.last().and_then(|last| last.0.get_attr("role").ok());
        let is_answered = role.is_some_and(|role| role.as_str() == Some("assistant"));
        let mut context = self.tokens.clone();
        context.extend([
            ("messages".into(), messages.iter().map(|x| x.0.clone()).collect::<Vec<_>>().into()),
            ("add_generation_prompt".into(), (!is_answered).into()),
            ("tools".into(), ().into()),
            ("documents".into(), ().into()),
        ]);
        for (name, json) in variables {
            context.insert(name.clone(), parse(json).map_err(|error| error.at(name))?);
        }
        let text =
            environment().render_named_str("template", &self.source, Value::from_pairs(context));
        text.map_err(|cause| match cause.kind() {
            ErrorKind::SyntaxError => error!(Model, "the chat template is not valid: {cause}"),
            _ => error!(Input, "the chat template fails on these messages: {cause}"),
        })
    }
}

/// transformers has a tag of its own that marks what the assistant says, and prints its body.
fn without_generation_tags(source: &str) -> String {
    let mut parts = source.split("{%");
    let start = String::from(parts.next().unwrap_or_default());
    parts.fold(start, |all, part| {
        let tag = part.split("%}").next().unwrap_or_default();
        match tag.trim_matches(|c: char| c.is_whitespace() || "+-".contains(c)) {
            "generation" => all + "{%" + &part.replacen("generation", "if true", 1),
            "endgeneration" => all + "{%" + &part.replacen("endgeneration", "endif", 1),
            _ => all + "{%" + part,
        }
    })
}

fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.expect("the delimiters are the usual ones"));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", to_json);
    environment.add_function("raise_exception", |message: String| Err::<Value, _>(fault(message)));
    environment.add_function("strftime_now", |format: &str| {
        let mut text = String::new();
        write!(text, "{}", chrono::Local::now().format(format)).map_err(fault).map(|()| text)
    });
    environment
}

fn fault(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

/// As Python's `json.dumps`. Jinja's own filter escapes HTML, which no model was trained on.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let mut text = Vec::new();
    let written = match options.get::<Option<usize>>("indent")? {
        Some(width) => {
            let indent = vec![b' '; width.min(64)];
            let formatter = PrettyFormatter::with_indent(&indent);
            value.serialize(&mut Serializer::with_formatter(&mut text, formatter))
        }
        None => value.serialize(&mut Serializer::with_formatter(&mut text, Spaced)),
    };
    let is_ascii = options.get::<Option<bool>>("ensure_ascii")?;
    if is_ascii == Some(true) {
        return Err(fault("tojson cannot ensure ASCII"));
    }
    options.assert_all_used()?;
    written.map_err(fault).and_then(|()| String::from_utf8(text).map_err(fault))
}

/// JSON on one line, with a space after each comma and colon.
struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: ?Sized + io::Write>(
        &mut self,
        to: &mut W,
        first: bool,
    ) -> io::Result<()> {
        to.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + io::Write>(
        &mut self,
        to: &mut W,
        first: bool,
    ) -> io::Result<()> {
        self.begin_array_value(to, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, to: &mut W) -> io::Result<()> {
        to.write_all(b": ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(source: &str, message: &str) -> Result<String> {
        let config =
            serde_json::json!({"chat_template": "unused", "bos_token": {"content": "<s>"}});
        let template = ChatTemplate::new(Some(source.into()), &config).unwrap();
        template.render(&[Message::from_json(message)?], &[("think".into(), "false".into())])
    }

    #[test]
    fn templates_render_as_in_python() {
        let message = r#"{"role": "user", "content": " a<é ", "calls": {"z": [1, 2], "a": null}}"#;
        for (source, text) in [
            ("{{ bos_token }}{{ messages[0].content.strip().upper() }}", "<s>A<É"),
            ("  {% if think is false %}\nx\n  {% endif %}\ny", "x\ny"),
            ("{{ messages[0].calls | tojson }}", r#"{"z": [1, 2], "a": null}"#),
            ("{{ [messages[0].content] | tojson(indent=1) }}", "[\n \" a<é \"\n]"),
            ("a {%- generation -%} b {% endgeneration %}c", "ab c"),
            ("{% for x in [1, 2] %}{{ x }}{% break %}{% endfor %}", "1"),
            ("{{ strftime_now('%Y') | length }}{{ 1 if add_generation_prompt }}", "41"),
        ] {
            assert_eq!(render(source, message).unwrap(), text);
        }
        let refusal = render("{{ raise_exception('roles must alternate') }}", message).unwrap_err();
        assert!(refusal.to_string().contains("roles must alternate"), "{refusal}");
        assert!(render("", r#"{"content": "hi"}"#).is_err());
    }
}
