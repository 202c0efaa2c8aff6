//! The embeddings and the output head, which may be one tensor and may change their number of rows.
//!
//! In training, an update or a saved copy of one of a tied pair leaves the other as it was. The
//! merged model can do the same only if the two are untied.

use serde_json::Value as Json;

use super::Edits;
use super::adapter::{Adapter, OTHER_BASE, Saved};
use super::base::{Base, unwrapped};
use super::suffixed::EMBEDDINGS;
use crate::arch::Places;
use crate::error::{Error, Result};
use crate::model::{Model, Notes, Value};
use crate::ops;

const CHECKPOINT_EMBEDDINGS: [&str; 5] = [
    "embed_tokens.weight",
    "decoder.embed_tokens.weight",
    "wte.weight",
    "word_embeddings.weight",
    "embeddings.word_embeddings.weight",
];
const CHECKPOINT_HEAD: &str = "lm_head.weight";
const GGUF_HEAD: &str = "output.weight";

pub(super) struct Vocabulary {
    embeddings: Option<String>,
    /// The name that it has, or would have once untied.
    head: String,
    is_tied: bool,
    has_head: bool,
}

/// What the model's settings must now say.
#[derive(Default)]
pub(super) struct Change {
    /// The number of embeddings, if that is new.
    pub rows: Option<u64>,
    pub is_untied: bool,
}

impl Vocabulary {
    pub(super) fn of(model: &Model, is_gguf: bool, places: Option<&Places>) -> Result<Self> {
        let find =
            |names: &[&str]| model.tensors().iter().find(|t| names.contains(&unwrapped(&t.name)));
        let (embeddings, head) = match is_gguf {
            true => (&[EMBEDDINGS][..], GGUF_HEAD),
            false => (&CHECKPOINT_EMBEDDINGS[..], CHECKPOINT_HEAD),
        };
        // An encoder-decoder has its embeddings in several modules, and scales a tied head.
        let placed = |name: &str| {
            let places = places.filter(|places| !is_gguf && !places.has_encoder_stack())?;
            model.get(&places.hugging_face(places.of_gguf(name)?, None))
        };
        let stored_head = find(&[head]).or_else(|| placed(GGUF_HEAD));
        let embeddings = find(embeddings).or_else(|| placed(EMBEDDINGS));
        let config = model.config()?.unwrap_or_default();
        let is_tied = embeddings.is_some_and(|embeddings| match stored_head {
            // As in transformers, two stored matrices are tied only if they are equal.
            Some(head) if is_gguf || config["tie_word_embeddings"] == true => {
                ops::are_equal(head, embeddings).unwrap_or(false)
            }
            Some(head) => ops::are_aliases(head, embeddings),
            None => has_logits(model, &config, &embeddings.name),
        });
        let is_in = |nest: &&str| embeddings.is_some_and(|tensor| tensor.name.starts_with(nest));
        let nest = ["language_model.", "thinker."].into_iter().find(is_in).unwrap_or_default();
        let unstored = || format!("{nest}{head}");
        Ok(Self {
            embeddings: embeddings.map(|tensor| tensor.name().to_owned()),
            head: stored_head.map_or_else(unstored, |tensor| tensor.name().to_owned()),
            is_tied,
            has_head: is_tied || stored_head.is_some(),
        })
    }

    pub(super) fn has_head(&self) -> bool {
        self.has_head
    }

    pub(super) fn is_head(&self, name: &str) -> bool {
        name == self.head
    }

    pub(super) fn tied_head(&self) -> Option<&str> {
        self.is_tied.then_some(&self.head)
    }

    /// The embeddings, if `name` is a head that is tied to them.
    pub(super) fn stand_in(&self, name: &str) -> Option<&str> {
        self.embeddings.as_deref().filter(|_| self.tied_head() == Some(name))
    }

    /// Gives a tied head the changes to the embeddings that it shared in training.
    pub(super) fn share(&self, adapter: &mut Adapter) {
        let Some(embeddings) = self.stand_in(&self.head) else { return };
        // peft shares trained rows with a tied head, unless that has been trained apart.
        let rows = |name| adapter.rows.iter().find(|rows| rows.target == name).cloned();
        let is_copied = adapter.saved.iter().any(|it| it.is_own_copy && it.target == self.head);
        if let (Some(mut rows), None, false) = (rows(embeddings), rows(&self.head), is_copied) {
            rows.target.clone_from(&self.head);
            adapter.rows.push(rows);
        }
        if !adapter.keeps_tie {
            return;
        }
        let update = |name| adapter.updates.iter().find(|update| update.target == name).cloned();
        if let (Some(mut update), None) = (update(embeddings), update(&self.head)) {
            update.target.clone_from(&self.head);
            adapter.updates.push(update);
        }
        adapter.saved.iter_mut().for_each(|saved| saved.is_own_copy &= saved.target != embeddings);
    }

    /// Completes `edits` for a tied pair, and checks the shape of every saved tensor.
    pub(super) fn settle(
        &self,
        base: &Base,
        edits: &mut Edits,
        notes: &mut Notes,
    ) -> Result<Change> {
        let mut change = Change::default();
        if let Some(embeddings) = self.stand_in(&self.head) {
            change.is_untied = self.settle_tie(embeddings, base, edits)?;
        }
        if change.is_untied {
            if base.is_gguf && base.places.as_ref().is_some_and(|places| !places.can_untie()) {
                let message = "the adapter unties the head from it, and llama.cpp cannot run that";
                return Err(Error::refused("lora.untie", message).in_tensor(EMBEDDINGS));
            }
            notes.push(format!("'{}' is no longer tied to the embeddings", self.head));
        }
        change.rows = self.check_shapes(base, edits)?;
        if let Some(rows) = change.rows {
            notes.push(format!("the adapter resizes the vocabulary to {rows} tokens"));
        }
        Ok(change)
    }

    /// Says whether the pair has come apart.
    fn settle_tie(&self, embeddings: &str, base: &Base, edits: &mut Edits) -> Result<bool> {
        let names = [embeddings, &self.head];
        let mut pair = names.map(|name| edits.get(name).cloned().unwrap_or_default());
        let saved = pair.iter().filter_map(|edit| edit.saved.clone());
        let shared = saved.into_iter().find(|saved: &Saved| !saved.is_own_copy);
        let must_not_requantize = pair.iter().any(|edit| edit.must_not_requantize);
        for edit in &mut pair {
            edit.saved = edit.saved.take().or(shared.clone());
            edit.must_not_requantize = must_not_requantize;
        }

        let original = base.tensor(embeddings)?;
        let [first, second] =
            pair.each_ref().map(|edit| edit.saved.as_ref().map_or(&original, |s| &s.tensor));
        let [one, other] =
            pair.each_ref().map(|edit| edit.rows.iter().map(|rows| &rows.tensor.name));
        let is_untied = pair.iter().any(|edit| !edit.updates.is_empty())
            || one.ne(other)
            || !ops::are_equal(first, second)?;
        for (name, edit) in names.into_iter().zip(pair) {
            let is_wanted =
                if base.model.get(name).is_some() { edit.is_change() } else { is_untied };
            if is_wanted {
                edits.insert(name.to_owned(), edit);
            } else {
                edits.shift_remove(name);
            }
        }
        Ok(is_untied)
    }

    /// Only tensors with a row for each token may change shape, and only together. Gives their new
    /// number of rows.
    fn check_shapes(&self, base: &Base, edits: &Edits) -> Result<Option<u64>> {
        let saved = |name: &str| Some(&edits.get(name)?.saved.as_ref()?.tensor);
        let rows = self.embeddings.as_deref().and_then(|name| {
            let (old, new) = (base.model.get(name)?.shape.first(), saved(name)?.shape.first());
            new.copied().filter(|_| new != old)
        });
        let bias = self.head.replace(".weight", ".bias");
        let by_token = Vec::from_iter(self.embeddings.iter().chain([&self.head, &bias]));
        let is_written =
            |name: &&String| base.model.get(name).is_some() && !edits.contains_key(*name);
        let mut faults = Vec::new();
        for name in edits.keys().chain(by_token.iter().copied().filter(is_written)) {
            let original = base.tensor(name)?;
            let mut expected = original.shape.clone();
            if let (Some(rows), Some(first), true) =
                (rows, expected.first_mut(), by_token.contains(&name))
            {
                *first = rows;
            }
            let found = &saved(name).unwrap_or(&original).shape;
            if *found != expected {
                let message = format!("with the adapter it is {found:?}, but must be {expected:?}");
                faults.push(
                    Error::malformed("lora.shape", message).with_hint(OTHER_BASE).in_tensor(name),
                );
            }
        }
        Error::all(faults, "tensors do not fit their adapter")?;
        Ok(rows)
    }
}

/// Whether a model that stores no head uses its embeddings for one.
fn has_logits(model: &Model, config: &Json, embeddings: &str) -> bool {
    let architecture = model.metadata.string("general.architecture").unwrap_or_default();
    let is_causal = model.metadata.get(&format!("{architecture}.attention.causal"));
    let heads = ["CausalLM", "LMHeadModel", "ConditionalGeneration"];
    match config["architectures"][0].as_str() {
        Some(class) if class.contains("For") || class.ends_with("Model") => {
            heads.iter().any(|head| class.contains(head))
        }
        // A wrapper's class says nothing.
        Some(_) => config["tie_word_embeddings"] == true,
        None => is_causal != Some(&Value::Bool(false)) && !embeddings.contains("embeddings.word"),
    }
}
