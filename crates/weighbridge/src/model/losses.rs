//! Settings that change a model's output and that do not reach the program that will run it.

use crate::error::{Error, Result};
use crate::model::Notes;

/// What a mapping had to give up, gathered so that all of it is reported at once.
#[derive(Default)]
pub(crate) struct Losses {
    pub lost: Vec<(&'static str, String)>,
    /// Files that cannot be read, each under the name of what is lost without it.
    pub unreadable: Vec<(&'static str, Error)>,
    pub notes: Notes,
}

impl Losses {
    /// `setting` is in effect and the output cannot express it. `effect` says what happens instead.
    pub(crate) fn lose(&mut self, setting: &'static str, effect: impl Into<String>) {
        self.lost.push((setting, effect.into()));
    }

    /// Refuses every loss that is not `allowed`. The others join the notes.
    pub(crate) fn settle(self, allowed: &[String]) -> Result<Notes> {
        self.settle_for("GGUF", allowed)
    }

    /// The same for another kind of `output`.
    pub(crate) fn settle_for(mut self, output: &str, allowed: &[String]) -> Result<Notes> {
        let mut refused = Vec::new();
        for (setting, error) in self.unreadable {
            match allowed.iter().any(|name| name == setting) {
                true => self.notes.push(format!("dropped {setting}: {}", error.without_hints())),
                false => refused.push(error.with_option("to do without it", "allow_loss", setting)),
            }
        }
        for (setting, effect) in self.lost {
            if allowed.iter().any(|name| name == setting) {
                self.notes.push(format!("dropped {setting}: {effect}"));
                continue;
            }
            let error =
                Error::refused("arch.loss", format!("{output} cannot express {setting}: {effect}"));
            refused.push(error.with_option("to convert all the same", "allow_loss", setting));
        }
        Error::all(refused, "settings would be lost")?;
        Ok(self.notes)
    }
}
