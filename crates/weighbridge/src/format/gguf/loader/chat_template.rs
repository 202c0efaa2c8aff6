//! Whether a chat template is valid Jinja. It is parsed, and never run.

use minijinja::Environment;
use regex_lite::Regex;

use super::Findings;
use crate::model::Metadata;

const KEY: &str = "tokenizer.chat_template";
/// The parser limits nested blocks and brackets, but recurses freely on chains such as `a + b + c`
/// or `elif`. So it gets a stack with room for every operator of the template to be in one chain.
const STACK_FOR_NESTING: usize = 16 << 20;
const STACK_PER_OPERATOR: usize = 4 << 10;
/// The longest template in llama.cpp's collection, of 150 KB, has 28 thousand.
const MOST_OPERATORS: usize = 1 << 16;

/// Returns whether there is a template.
pub(super) fn check(keys: &Metadata, found: &mut Findings) -> bool {
    let is_template =
        |key: &str| key.strip_prefix(KEY).is_some_and(|it| it.is_empty() || it.starts_with('.'));
    let mut has_any = false;
    for (key, value) in keys.iter().filter(|(key, _)| is_template(key)) {
        let Some(text) = value.as_str() else { continue };
        match parse(text) {
            Outcome::Valid => {}
            Outcome::Invalid(why) => {
                found.of_key("gguf.chat_template", key, format!("it is not valid Jinja: {why}"));
            }
            Outcome::Unchecked(why) => {
                found.warnings.push(format!("{key} is not checked: {why}"));
                continue;
            }
        }
        has_any = true;
    }
    has_any
}

enum Outcome {
    Valid,
    Invalid(String),
    Unchecked(String),
}

fn parse(text: &str) -> Outcome {
    let signs = text.bytes().filter(|byte| b"+-*/%~|.([<>=".contains(byte)).count();
    let words = ["not", "and", "or", "if", "is", "in"].map(|word| text.matches(word).count());
    let operators = signs + words.iter().sum::<usize>();
    if operators > MOST_OPERATORS {
        return Outcome::Unchecked("it is too long".into());
    }
    let stack = STACK_FOR_NESTING + operators * STACK_PER_OPERATOR;
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(stack);
        match thread.spawn_scoped(scope, || parse_here(text)).map(|thread| thread.join()) {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(_)) => Outcome::Unchecked("the parser failed".into()),
            Err(error) => Outcome::Unchecked(error.to_string()),
        }
    })
}

fn parse_here(text: &str) -> Outcome {
    // transformers adds this pair of tags to Jinja, and llama.cpp passes over them.
    let marks = Regex::new(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}").expect("it is valid");
    let text = marks.replace_all(text, " ");
    let environment = Environment::empty();
    let error = |text: &str| environment.template_from_str(text).err();
    // What parses is also compiled, which computes its constants at whatever cost. So the parser is
    // first stopped, by an unknown statement, just after the last tag has been closed.
    let stopped = error(&format!("{{% with %}}{text} {{% endwith %}}{{% end_of_template %}}"));
    if stopped.is_some_and(|it| it.detail() == Some("unknown statement end_of_template")) {
        return Outcome::Valid;
    }
    let Some(error) = error(&text) else { return Outcome::Valid };
    let why = error.detail().map_or_else(|| error.kind().to_string(), str::to_owned);
    match error.line() {
        // Jinja itself allows this.
        _ if why.starts_with("cannot assign to reserved") => Outcome::Unchecked(why),
        Some(line) => Outcome::Invalid(format!("{why}, in line {line}")),
        None => Outcome::Invalid(why),
    }
}

/// Why `text` is no valid template, if that is sure.
pub(crate) fn syntax_error(text: &str) -> Option<String> {
    match parse(text) {
        Outcome::Invalid(why) => Some(why),
        Outcome::Valid | Outcome::Unchecked(_) => None,
    }
}
