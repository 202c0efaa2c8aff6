//! `trainer_state.json`: where training stands. A folder is a checkpoint once this file parses.

use std::fmt::{Display, Write as _};

use serde_json::{Map, Value as Json};

use crate::error::{Error, ErrorKind, Result};
use crate::model::{SideFile, Value};

/// The value of `format`. Hugging Face's trainer has a file of the same name without it.
pub(crate) const MARKER: &str = "fucina.training_checkpoint";
const RULE: &str = "checkpoint.trainer_state";

macro_rules! trainer_state {
    ($($field:ident: $number:ident, $doc:literal;)*) => {
        /// The counters and settings of a training run.
        ///
        /// ```
        /// let mut state = weighbridge::checkpoint::TrainerState::new(12, 42);
        /// state.learning_rate = Some(1e-7);
        /// assert!(state.to_json()?.contains("\"learning_rate\": 0.0000001\n"));
        /// # Ok::<(), weighbridge::Error>(())
        /// ```
        #[derive(Clone, Debug, Default, PartialEq)]
        #[non_exhaustive]
        pub struct TrainerState {
            /// Micro-batches done.
            pub step: u64,
            /// The run's seed.
            pub seed: u64,
            $(#[doc = $doc] pub $field: Option<$number>,)*
        }

        impl TrainerState {
            /// The fields that are set, in written order.
            pub(crate) fn fields(&self) -> Vec<(&'static str, Value)> {
                let mut fields = vec![("step", self.step.into()), ("seed", self.seed.into())];
                $(fields.extend(self.$field.map(|value| (stringify!($field), value.into())));)*
                fields
            }

            fn from_object(object: &Map<String, Json>) -> Result<Self> {
                Ok(Self {
                    step: required(object, "step")?,
                    seed: required(object, "seed")?,
                    $($field: optional(object, stringify!($field))?,)*
                })
            }
        }
    };
}

trainer_state! {
    lora_rank: u64, "The adapters' rank. With it, the weights are `adapters.safetensors`.";
    lora_alpha: f64, "The adapters' alpha.";
    lora_dropout_p: f64, "The adapters' dropout.";
    learning_rate: f64, "The learning rate.";
    accum_steps: u64, "Micro-batches to an update.";
    data_seed: u64, "The data loader's seed.";
    data_epoch: u64, "The data loader's epoch.";
    data_index: u64, "The data loader's position in its epoch.";
    es_sigma: f64, "Evolution strategies: the scale of the noise.";
    es_alpha: f64, "Evolution strategies: the step size.";
    es_population: u64, "Evolution strategies: the population's size.";
    es_noise: u64, "Evolution strategies: 0 for independent noise, 1 for correlated.";
    es_antithetic: u64, "Evolution strategies: 1 for mirrored pairs.";
    es_anchor_decay: u64, "Evolution strategies: 0 for no decay, 1 for L1, 2 for L2.";
    es_anchor_lambda: f64, "Evolution strategies: the strength of that decay.";
    es_ternary_flip_rate: f64, "Evolution strategies: the share of trits that are flipped.";
    es_ternary_update_fraction: f64, "Evolution strategies: the share of trits that are updated.";
    es_ternary_update_decay: f64, "Evolution strategies: the decay of that share.";
    es_iteration: u64, "Evolution strategies: iterations done.";
}

impl TrainerState {
    /// A state with none of the optional fields.
    pub fn new(step: u64, seed: u64) -> Self {
        Self { step, seed, ..Self::default() }
    }

    /// Parses the file's text. Unknown keys are ignored.
    pub fn from_json(text: &str) -> Result<Self> {
        let object: Map<String, Json> = serde_json::from_str(text)
            .map_err(|error| SideFile::bad_json(text, &error).with_rule(RULE))?;
        if object.get("format").and_then(Json::as_str) != Some(MARKER) {
            return Err(Error::malformed(RULE, format!("it must be {MARKER}")).at_key("format"));
        }
        match required(&object, "version")? {
            1 => Self::from_object(&object),
            other => {
                Err(Error::new(ErrorKind::UnknownVersion, format!("version {other} is unknown"))
                    .with_rule("checkpoint.trainer_state_version"))
            }
        }
    }

    /// The file's text, as Fucina writes it. A float that is not finite is an error.
    pub fn to_json(&self) -> Result<String> {
        let mut text = format!("{{\n  \"format\": \"{MARKER}\",\n  \"version\": 1");
        for (key, value) in self.fields() {
            // Rust too prints the shortest digits, with no exponent and no forced fraction.
            let number: &dyn Display = match &value {
                Value::U64(number) => number,
                Value::F64(number) if number.is_finite() => number,
                _ => return Err(Error::invalid("it must be finite").with_rule(RULE).at_key(key)),
            };
            let _ = write!(text, ",\n  \"{key}\": {number}");
        }
        Ok(text + "\n}\n")
    }
}

fn optional<T: serde::de::DeserializeOwned>(
    object: &Map<String, Json>,
    key: &str,
) -> Result<Option<T>> {
    let number = object.get(key).map(T::deserialize).transpose();
    number.map_err(|error| Error::malformed(RULE, error.to_string()).at_key(key))
}

fn required(object: &Map<String, Json>, key: &str) -> Result<u64> {
    optional(object, key)?.ok_or_else(|| Error::malformed(RULE, "it is missing").at_key(key))
}
