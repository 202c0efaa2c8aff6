//! A command line as words, which need not be ours, to mend and to quote.

use std::ffi::OsString;

use clap::Command;
use weighbridge::escape;

/// Other tools' flags that take a value.
const FOREIGN: [&str; 5] = ["-o", "--output", "--outfile", "--outtype", "--split-max-size"];

#[derive(Clone, PartialEq)]
pub(super) struct Line {
    pub(super) command: String,
    pub(super) operands: Vec<String>,
    /// Each with its dashes, and its value if it has one.
    pub(super) flags: Vec<(String, Option<String>)>,
}

impl Line {
    /// `arguments` start with the program's name. `None` if one could not be shown as it is.
    pub(super) fn read(arguments: &[OsString], cli: &Command) -> Option<Self> {
        let words = arguments.iter().map(|word| word.to_str().filter(|it| escape(it) == *it));
        let mut words = words.skip(1).collect::<Option<Vec<_>>>()?.into_iter();
        let takes_value = |flag: &str| {
            let commands = cli.get_subcommands().chain([cli]);
            FOREIGN.contains(&flag)
                || commands.flat_map(Command::get_arguments).any(|own| {
                    own.get_long().is_some_and(|long| Some(long) == flag.strip_prefix("--"))
                        && own.get_action().takes_values()
                        && !own.is_require_equals_set()
                })
        };
        let (mut operands, mut flags) = (Vec::new(), Vec::new());
        while let Some(word) = words.next() {
            match word.split_once('=') {
                _ if word == "--" => operands.extend(words.by_ref().map(String::from)),
                _ if word == "-" || !word.starts_with('-') => operands.push(word.to_owned()),
                Some((flag, value)) => flags.push((flag.into(), Some(value.into()))),
                None if takes_value(word) => flags.push((word.into(), Some(words.next()?.into()))),
                None => flags.push((word.into(), None)),
            }
        }
        let command = (!operands.is_empty()).then(|| operands.remove(0))?;
        Some(Self { command, operands, flags })
    }

    pub(super) fn has(&self, names: &[&str]) -> bool {
        self.flags.iter().any(|flag| names.contains(&&*flag.0))
    }

    pub(super) fn value(&self, name: &str) -> Option<&str> {
        self.flags.iter().find(|flag| flag.0 == name)?.1.as_deref()
    }

    /// Removes the first flag that has one of `names`, and gives its value or else "".
    pub(super) fn take(&mut self, names: &[&str]) -> Option<String> {
        let position = self.flags.iter().position(|flag| names.contains(&&*flag.0))?;
        Some(self.flags.remove(position).1.unwrap_or_default())
    }

    pub(super) fn set(&mut self, name: &str, value: impl Into<String>) {
        self.flags.push((name.into(), Some(value.into())));
    }

    pub(super) fn words(&self) -> Vec<String> {
        let is_like_a_flag = |word: &str| word.starts_with('-') && word != "-";
        let mut words = vec!["weigh".to_owned(), self.command.clone()];
        words.extend(self.operands.iter().map(|operand| match is_like_a_flag(operand) {
            true => format!("./{operand}"),
            false => operand.clone(),
        }));
        for (flag, value) in &self.flags {
            match value {
                Some(value) if is_like_a_flag(value) => words.push(format!("{flag}={value}")),
                value => words.extend([flag].into_iter().chain(value).cloned()),
            }
        }
        words
    }
}

/// `word` as a POSIX shell takes it literally.
pub(super) fn quoted(word: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-./:,@+".contains(c);
    match !word.is_empty() && word.chars().all(is_plain) {
        true => word.to_owned(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}
