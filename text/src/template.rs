//! Chat templates, rendered as transformers does.

use std::collections::BTreeMap;
use std::fmt::Write as _;

use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, ErrorKind, Value};
use tenfuse_ir::{Result, ensure, error};

use crate::python::{self, fault};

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
    /// The usual template, and the one for chats with tools. It has at least one.
    sources: [Option<String>; 2],
    /// `bos_token` and the like.
    tokens: BTreeMap<String, Value>,
}

impl ChatTemplate {
    /// The usual template and the one for tools: from their files, or if there are none, from
    /// `tokenizer_config.json`.
    pub fn new(files: [Option<String>; 2], config: &serde_json::Value) -> Option<Self> {
        let own = &config["chat_template"];
        let named = |name: &str| match own.as_array() {
            Some(all) => all.iter().find(|x| x["name"] == name)?["template"].as_str(),
            None => own.as_str().filter(|_| name == "default"),
        };
        let inline = ["default", "tool_use"].map(|name| named(name).map(String::from));
        let sources = [files, inline].into_iter().find(|both| both.iter().any(Option::is_some))?;
        // Jinja reads every kind of line break as one.
        let plain =
            |x: String| without_generation_tags(&x.replace("\r\n", "\n").replace('\r', "\n"));
        let fields = config.as_object().into_iter().flatten();
        let tokens = fields.filter(|(name, _)| name.ends_with("_token")).filter_map(|(name, x)| {
            Some((name.clone(), x.as_str().or(x["content"].as_str())?.into()))
        });
        Some(Self { sources: sources.map(|source| source.map(plain)), tokens: tokens.collect() })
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
        let [usual, for_tools] = &self.sources;
        let source = for_tools.as_ref().filter(|_| !context["tools"].is_none()).or(usual.as_ref());
        let source =
            source.ok_or_else(|| error!(Input, "the model's chat template needs tools"))?;
        let text = environment().render_named_str("template", source, Value::from_pairs(context));
        text.map_err(|cause| match cause.kind() {
            ErrorKind::SyntaxError => error!(Model, "the chat template is not valid: {cause}"),
            _ if is_lacking(&cause) => error!(
                Unsupported,
                "the chat template uses a feature that tenfuse lacks: {cause}; give the prompt as text or tokens"
            ),
            _ => error!(Input, "the chat template fails on these messages: {cause}"),
        })
    }
}

/// Whether no messages would have fared better. A method of anything but a string may be missing
/// because a message has the wrong type.
fn is_lacking(cause: &minijinja::Error) -> bool {
    match cause.kind() {
        ErrorKind::UnknownMethod => cause.detail().is_some_and(|text| text.starts_with("string")),
        ErrorKind::UnknownFilter | ErrorKind::UnknownTest | ErrorKind::TooManyArguments => true,
        _ => false,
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
    python::imitate(&mut environment);
    environment.add_function("raise_exception", |message: String| Err::<Value, _>(fault(message)));
    environment.add_function("strftime_now", |format: &str| {
        let mut text = String::new();
        write!(text, "{}", chrono::Local::now().format(format)).map_err(fault).map(|()| text)
    });
    environment
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(source: &str, message: &str) -> Result<String> {
        let config =
            serde_json::json!({"chat_template": "unused", "bos_token": {"content": "<s>"}});
        let template = ChatTemplate::new([Some(source.into()), None], &config).unwrap();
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
            ("{% if true %}\r\na\r\nb\rc{% endif %}\r\n", "a\nb\nc"),
            (
                "{% for x in ['a', {}, [], none, 1] %}{{ (x is sequence) | int }}{% endfor %}",
                "11100",
            ),
            ("{{ 'T' if tools is iterable and tools | length > 0 else 'N' }}", "N"),
            (
                "{{ 'a/b/c'.rsplit('/', 1) + ' a b  c '.rsplit(maxsplit=1) }}",
                "['a/b', 'c', ' a b', 'c']",
            ),
            (
                "{{ messages[0].calls | tojson(separators=(',', ':'), sort_keys=true) }}",
                r#"{"a":null,"z":[1,2]}"#,
            ),
            ("{{ 'é🦀' | tojson(ensure_ascii=true) }}", r#""\u00e9\ud83e\udd80""#),
            ("{{ {1: [1e-7, 1e21, 2.0, true]} | tojson }}", r#"{"1": [1e-07, 1e+21, 2.0, true]}"#),
            (
                "{{ {'a': [], 'b': [1]} | tojson(indent=1) }}",
                "{\n \"a\": [],\n \"b\": [\n  1\n ]\n}",
            ),
        ] {
            assert_eq!(render(source, message).unwrap(), text);
        }
        let refusal = render("{{ raise_exception('roles must alternate') }}", message).unwrap_err();
        assert!(refusal.to_string().contains("roles must alternate"), "{refusal}");
        let lack = render("{{ 'a'.casefold() }}", message).unwrap_err();
        assert_eq!(lack.kind(), tenfuse_ir::ErrorKind::Unsupported);
        assert!(render("", r#"{"content": "hi"}"#).is_err());
    }
}
