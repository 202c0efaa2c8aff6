//! Running one command on several models.
//!
//! One model gives the command's own output. With more, each result is labelled, a model that fails
//! does not stop the rest, and the exit code is the worst of all.

use serde::Serialize;
use weighbridge::escape;

use crate::console::Console;
use crate::failure::{Answer, Failure, Outcome};
use crate::jobs::Source;

pub(crate) const MORE_HELP: &str = "More models, each with a result of its own";

/// What a command has to say of one model.
pub(crate) struct Shown<R> {
    pub(crate) report: R,
    /// The report for people, escaped.
    pub(crate) text: String,
    pub(crate) is_yes: bool,
}

#[derive(Serialize)]
struct Labelled<'a, R> {
    source: &'a str,
    #[serde(flatten)]
    report: R,
}

/// Prints what `show` gives for each of `sources`, as soon as it is known.
pub(crate) fn each<R: Serialize>(
    sources: impl IntoIterator<Item = Source>,
    json: bool,
    console: &Console,
    mut show: impl FnMut(Source) -> Outcome<Shown<R>>,
) -> Outcome {
    let sources = Vec::from_iter(sources);
    if sources.iter().filter(|source| source.is_standard_input()).count() > 1 {
        return Err(Failure::usage("standard input can be read only once"));
    }
    let (is_alone, mut worst, mut gap) = (sources.len() == 1, Answer::Yes, "");
    for source in sources {
        let name = console.without_secrets(&source.name());
        let Shown { report, text, is_yes } = match show(source) {
            Ok(shown) => shown,
            Err(failure) if is_alone || failure.is_cancelled() => return Err(failure),
            Err(failure) => {
                console.error(&failure.naming(&name));
                worst = Answer::Failed;
                continue;
            }
        };
        let printed = match (json, is_alone) {
            (true, true) => console.json(&report),
            (true, false) => console.json(&Labelled { source: &name, report }),
            (false, true) => console.print(&text),
            // A result of one line is followed by its name, as in the output of `sha256sum`.
            (false, false) if is_yes && text.lines().count() == 1 => {
                console.print(&format!("{}  {}\n", text.trim_end(), escape(&name)))
            }
            (false, false) => console.print(&format!("{gap}==> {} <==\n{text}", escape(&name))),
        };
        gap = "\n";
        worst = worst.max(Answer::after(printed, is_yes)?);
    }
    Ok(worst)
}
