//! `weigh architectures`.

use clap::Args;

use crate::console::Console;
use crate::failure::{Answer, Outcome};
use crate::table;

/// List the classes of transformers that convert to a GGUF for llama.cpp
#[derive(Args)]
pub(crate) struct Architectures {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Architectures {
    pub(crate) fn run(self, console: &Console) -> Outcome {
        let all = weighbridge::architectures();
        if self.json {
            return console.json(&all).map(|()| Answer::Yes);
        }
        let Some((projectors, models)) = all.split_last() else { return Ok(Answer::Yes) };
        let mut rows = Vec::new();
        for model in models {
            rows.extend(model.classes.iter().map(|class| (class, model.name)));
        }
        // These wrap any text model.
        let is_listed = |class| rows.iter().any(|row| row.0 == class);
        let others = Vec::from_iter(projectors.classes.iter().filter(|class| !is_listed(*class)));
        rows.extend(others.into_iter().map(|class| (class, "that of its text model")));
        rows.sort();
        let cells = rows.into_iter().map(|(class, name)| {
            let projector = if projectors.classes.contains(class) { "yes" } else { "" };
            [*class, name, projector].map(String::from)
        });
        console.print(&table::render(["class", "architecture", "projector"], cells))?;
        Ok(Answer::Yes)
    }
}
