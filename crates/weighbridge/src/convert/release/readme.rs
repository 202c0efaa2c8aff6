//! The README of a release, with the table of its files.

use std::collections::BTreeMap;
use std::fmt::Write;

use super::{CHECKSUMS, MODELFILE, Member, Release, is_card};
use crate::error::escape;
use crate::exec::WrittenFile;
use crate::model::{Metadata, Model, SideFile, Tensor};

/// The table stands between these, so that a later release of the same card can replace it.
const START: &str = "<!-- weigh: files -->\n";
const END: &str = "<!-- weigh: end of files -->\n";
/// The keys under `general` that the Hub reads from the head of a card, with its names for them.
const CARD_FIELDS: [(&str, &str); 3] =
    [("license", "license"), ("license.name", "license_name"), ("license.link", "license_link")];
const CARD_LISTS: [(&str, &str); 2] = [("languages", "language"), ("tags", "tags")];

pub(super) fn text(release: &Release, written: &[Vec<WrittenFile>]) -> String {
    let card = release.card.clone().unwrap_or_else(|| new_card(release.members[0].keys()));
    let (before, after) = around_table(&card).unwrap_or((&card, ""));

    let mut text = format!("{}\n\n{START}\n## Files\n\n", before.trim_end());
    text += "| File | Type | Bits per weight | Size |\n|---|---|--:|--:|\n";
    for (member, files) in release.members.iter().zip(written) {
        let (kind, bits) = contents(member);
        for ((path, file), output) in member.paths.iter().zip(files).zip(&member.target.outputs) {
            let (kind, bits) = if output.is_shard { (&*kind, &*bits) } else { ("", "") };
            let (name, link, size) = (as_text(path), as_link(path), size(file.len));
            let _ = writeln!(text, "| [{name}]({link}) | {kind} | {bits} | {size} |");
        }
    }
    if release.members.iter().any(|member| member.target.is_projector) {
        text += "\nFor images or audio, llama.cpp needs the projector (mmproj) as well.\n";
    }
    let _ = writeln!(text, "\nTo check the files: `sha256sum -c {CHECKSUMS}`");
    if release.modelfile.is_some() {
        let _ = writeln!(text, "\nTo import it into Ollama: `ollama create NAME -f {MODELFILE}`");
    }
    format!("{text}\n{END}{after}")
}

/// Empties the table of an earlier release, which tells of other weights. Its place stays marked.
pub(in crate::convert) fn clear_table(model: &mut Model) {
    for file in model.side_files.iter_mut().filter(|file| is_card(file.name())) {
        if let Some((before, after)) = file.text().ok().as_deref().and_then(around_table) {
            *file = SideFile::inline(file.name(), format!("{before}{START}{END}{after}"));
        }
    }
}

fn around_table(card: &str) -> Option<(&str, &str)> {
    let (before, rest) = card.split_once(START)?;
    Some((before, rest.split_once(END)?.1))
}

fn new_card(keys: &Metadata) -> String {
    let field = |&(key, field): &(&str, &str)| {
        Some(format!("{field}: {}\n", as_yaml(keys.string(&format!("general.{key}"))?)))
    };
    let list = |&(key, field): &(&str, &str)| {
        let items = keys.get(&format!("general.{key}"))?.as_array()?.strings()?;
        let items = Vec::from_iter(items.map(|item| as_yaml(&String::from_utf8_lossy(item))));
        Some(format!("{field}: [{}]\n", items.join(", ")))
    };
    let lists = CARD_LISTS.iter().filter_map(list);
    let fields = String::from_iter(CARD_FIELDS.iter().filter_map(field).chain(lists));
    let head = if fields.is_empty() { fields } else { format!("---\n{fields}---\n\n") };
    format!("{head}# {}", as_text(keys.string("general.name").unwrap_or("Model")))
}

/// The mix of `member`, or else the type of most of its weights, and its bits per weight.
fn contents(member: &Member) -> (String, String) {
    let tensors = member.target.forecast.tensors();
    let mut weights = BTreeMap::<_, f64>::new();
    for tensor in tensors {
        *weights.entry(tensor.storage()).or_default() += tensor.weights() as f64;
    }
    let bits = 8.0 * tensors.iter().map(Tensor::byte_len).map(|len| len as f64).sum::<f64>();
    let bits = bits / weights.values().sum::<f64>().max(1.0);
    let most = weights.into_iter().max_by(|a, b| a.1.total_cmp(&b.1));
    let mix = member.mix().map(|mix| mix.to_string().to_uppercase());
    let kind = as_text(&mix.unwrap_or(most.unwrap_or_default().0));
    let role = if member.target.is_projector { ", projector" } else { "" };
    (kind + role, format!("{bits:.2}"))
}

fn size(bytes: u64) -> String {
    let units = [(1e9, "GB"), (1e6, "MB"), (1e3, "kB")];
    match units.into_iter().find(|unit| bytes as f64 >= unit.0) {
        Some((unit, name)) => format!("{:.2} {name}", bytes as f64 / unit),
        None => format!("{bytes} B"),
    }
}

/// Markdown that shows `text` on one line, and makes no markup or link of it.
fn as_text(text: &str) -> String {
    let chars = Vec::from_iter(escape(text).chars());
    let mut markdown = String::new();
    for (at, &c) in chars.iter().enumerate() {
        let is_in_word = at > 0
            && chars[at - 1].is_ascii_alphanumeric()
            && chars.get(at + 1).is_some_and(char::is_ascii_alphanumeric);
        let is_inert = match c {
            '-' | '/' | ',' => true,
            '_' => is_in_word,
            '.' => !chars[..at].ends_with(&['w'; 3]),
            _ => !c.is_ascii_punctuation(),
        };
        markdown.extend((!is_inert).then_some('\\').into_iter().chain([c]));
    }
    markdown
}

/// A YAML string that is also no markup to a viewer that takes the head of a card for Markdown.
fn as_yaml(text: &str) -> String {
    let spelt = |c: char| match c.is_ascii_punctuation() && !"-./:+,?=%".contains(c) {
        true => format!("\\x{:02x}", u32::from(c)),
        false => c.to_string(),
    };
    format!("\"{}\"", String::from_iter(escape(text).chars().map(spelt)))
}

fn as_link(path: &str) -> String {
    let encoded = path.bytes().map(|byte| match byte {
        b'-' | b'.' | b'_' | b'/' => char::from(byte).to_string(),
        _ if byte.is_ascii_alphanumeric() => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    });
    encoded.collect()
}
