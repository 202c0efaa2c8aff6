//! The keys that the loader reads, and the rules that it holds their values to.

use indexmap::IndexSet;

use super::Findings;
use super::table::{Demand, Fact, Form, Key};
use crate::model::Value;

/// Returns the names of the keys that the loader reads.
pub(super) fn check<'a>(facts: &'a [Fact], found: &mut Findings) -> Vec<&'a str> {
    let mut read = Vec::new();
    for fact in facts {
        let mut layers = fact.layers().into_iter().flatten();
        let applies = |layer: &i64| fact.when.holds(*layer) == Some(true);
        match &fact.demand {
            Demand::Key { key, form, required } => {
                let Some(layer) = layers.find(applies) else { continue };
                if check_key(key, form, required.holds(layer) == Some(true), layer, found) {
                    read.push(key.name.as_str());
                }
            }
            Demand::Rule(rule) => {
                let is_broken = |layer: &i64| applies(layer) && rule.holds(*layer) == Some(false);
                let Some(layer) = layers.find(is_broken) else { continue };
                let mut settings = IndexSet::new();
                [rule, &fact.when].iter().for_each(|it| it.explain(layer, &mut settings));
                // Two rules that the same settings break then make one fault.
                settings.sort();
                let message = format!("llama.cpp refuses a model with {}", listed(settings));
                found.of_model("gguf.settings", message);
            }
            Demand::Tensor(_) => {}
        }
    }
    read
}

/// Whether the loader takes the key's value.
fn check_key(key: &Key, form: &Form, is_required: bool, layer: i64, found: &mut Findings) -> bool {
    let Some(value) = key.value else {
        if is_required {
            found.missing_key(&key.name);
        }
        return false;
    };
    let length = Value::as_array(value).map(|array| array.len() as i64);
    let problem = match (form, length) {
        (Form::OneIf, Some(_)) | (Form::List, None) if !is_required => return false,
        (Form::One | Form::OneIf, Some(_)) => "a single value here, not an array".into(),
        (Form::List, None) => "an array here".into(),
        (Form::Each(wanted), Some(length)) => match wanted.at(layer) {
            Some(wanted) if wanted != length => format!("{wanted} values here, not {length}"),
            _ => return true,
        },
        _ => return true,
    };
    found.of_key("gguf.key_length", &key.name, format!("llama.cpp needs {problem}"));
    false
}

pub(super) fn listed(settings: IndexSet<String>) -> String {
    Vec::from_iter(settings).join(", ")
}
