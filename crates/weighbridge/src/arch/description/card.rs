//! The YAML at the head of a model card.
//!
//! Scalars stay text, so the language `no` and the version `1.10` are what their author wrote.
//! Depth and size are bounded, with each use of an alias counted in full.

use std::collections::HashMap;

use saphyr_parser::{Event, Parser, ScalarStyle};

use crate::model::SideFile;

pub(super) const FILE: &str = "README.md";

const DEEPEST: usize = 64;
/// In bytes of memory, roughly. Cards that list every benchmark's result come to a few million.
const LARGEST: usize = 32 << 20;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) enum Node {
    #[default]
    Null,
    Text(String),
    List(Vec<Node>),
    /// Keys and values in turn.
    Map(Vec<Node>),
}

impl Node {
    /// Of a key that is given twice, the last value.
    pub(super) fn get(&self, key: &str) -> Option<&Node> {
        let Node::Map(nodes) = self else { return None };
        let mut pairs = nodes.as_chunks().0.iter().rev();
        pairs.find(|[name, _]| name.text() == Some(key)).map(|[_, value]| value)
    }

    /// Empty text counts as none.
    pub(super) fn text(&self) -> Option<&str> {
        match self {
            Node::Text(text) if !text.is_empty() => Some(text),
            _ => None,
        }
    }

    /// A list's items. A lone text stands for a list of one.
    pub(super) fn items(&self) -> &[Node] {
        match self {
            Node::List(items) => items,
            Node::Text(_) => std::slice::from_ref(self),
            Node::Null | Node::Map(_) => &[],
        }
    }
}

/// The card's fields, which are [`Node::Null`] if it has none, or why they cannot be read.
pub(super) fn read(file: &SideFile) -> Result<Node, String> {
    let yaml = match file.text() {
        Ok(text) => front_matter(&text)?,
        Err(error) => {
            // In an older encoding, it is mostly the prose that is not ASCII.
            let bytes = file.read().unwrap_or_default();
            let yaml = front_matter(&String::from_utf8_lossy(&bytes))?;
            if yaml.is_empty() || yaml.contains(char::REPLACEMENT_CHARACTER) {
                return Err(error.to_string());
            }
            yaml
        }
    };
    match parse(&yaml)? {
        fields @ (Node::Map(_) | Node::Null) => Ok(fields),
        _ => Err("its YAML is no mapping".into()),
    }
}

/// The lines between the two `---`. Tabs become spaces, as some published cards indent with them.
fn front_matter(card: &str) -> Result<String, String> {
    let is_fence = |line: &str| line.trim_end() == "---";
    let (mut lines, mut yaml) = (card.trim_start().lines(), String::new());
    if !lines.next().is_some_and(is_fence) {
        return Ok(yaml);
    }
    for line in lines {
        if is_fence(line) {
            return Ok(yaml);
        }
        yaml.extend([&line.replace('\t', "  "), "\n"]);
    }
    Err("its YAML has no closing ---".into())
}

/// A node with what it costs.
#[derive(Clone)]
struct Counted {
    node: Node,
    size: usize,
    depth: usize,
}

fn parse(yaml: &str) -> Result<Node, String> {
    // The collections that have begun, each with its anchor.
    let mut open = Vec::<(Counted, usize)>::new();
    let (mut anchored, mut spent) = (HashMap::<usize, Counted>::new(), 0);
    let mut spend = |size| {
        spent += size;
        if spent > LARGEST {
            Err("its YAML is too large, once aliases are expanded")
        } else {
            Ok(())
        }
    };
    for event in Parser::new_from_str(yaml) {
        let event = event.map_err(|error| {
            format!("line {} is no valid YAML: {}", error.marker().line() + 1, error.info())
        });
        let counted = |node, len| Counted { node, size: size_of::<Node>() + len, depth: 0 };
        let (done, anchor) = match event?.0 {
            Event::SequenceStart(anchor, _) if open.len() < DEEPEST => {
                open.push((counted(Node::List(Vec::new()), 0), anchor));
                continue;
            }
            Event::MappingStart(anchor, _) if open.len() < DEEPEST => {
                open.push((counted(Node::Map(Vec::new()), 0), anchor));
                continue;
            }
            Event::SequenceStart(..) | Event::MappingStart(..) => return Err(too_deep()),
            Event::SequenceEnd | Event::MappingEnd => {
                spend(size_of::<Node>())?;
                open.pop().ok_or("its YAML is unbalanced")?
            }
            Event::Scalar(text, style, anchor, _) => {
                spend(size_of::<Node>() + text.len())?;
                let is_null = matches!(&*text, "" | "~" | "null" | "Null" | "NULL");
                match is_null && style == ScalarStyle::Plain {
                    true => (counted(Node::Null, 0), anchor),
                    false => (counted(Node::Text(text.to_string()), text.len()), anchor),
                }
            }
            Event::Alias(anchor) => {
                let target = anchored.get(&anchor).ok_or("its YAML contains itself")?;
                spend(target.size)?;
                (target.clone(), 0)
            }
            _ => continue,
        };
        if open.len() + done.depth > DEEPEST {
            return Err(too_deep());
        }
        if anchor != 0 {
            spend(done.size)?;
            anchored.insert(anchor, done.clone());
        }
        let Some((parent, _)) = open.last_mut() else { return Ok(done.node) };
        (parent.size, parent.depth) = (parent.size + done.size, parent.depth.max(done.depth + 1));
        if let Node::List(nodes) | Node::Map(nodes) = &mut parent.node {
            nodes.push(done.node);
        }
    }
    Ok(Node::Null)
}

fn too_deep() -> String {
    format!("its YAML is nested more than {DEEPEST} deep")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_bytes(bytes: impl Into<Vec<u8>>) -> Result<Node, String> {
        read(&SideFile::inline(FILE, bytes))
    }

    #[test]
    fn a_card_reads_the_same_however_it_was_saved() {
        let card =
            "---\nlanguage: &all\n\t- no\n\t- 1.10\ntags: *all\nlicense:\n---\n# Café\n---\n";
        let fields = read_bytes(card).unwrap();
        let tags = fields.get("tags").unwrap().items().iter().map(Node::text);
        assert_eq!(Vec::from_iter(tags), [Some("no"), Some("1.10")]);
        assert_eq!(fields.get("license"), Some(&Node::Null));
        let marked = format!("\u{feff}{}", card.replace('\n', "\r\n"));
        let saved: [Vec<u8>; 4] = [
            format!("\n{}", card.replace("---", "--- ")).into(),
            card.chars().map(|latin| latin as u8).collect(),
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            marked.into(),
        ];
        saved.into_iter().for_each(|bytes| assert_eq!(read_bytes(bytes).unwrap(), fields));
        assert_eq!(read_bytes("# No fields\n"), Ok(Node::Null));
    }

    #[test]
    fn what_would_exhaust_memory_or_the_stack_is_refused() {
        let chain = |count, items: &dyn Fn(usize) -> String| {
            let levels = (1..count).map(|n| format!("a{n}: &a{n} [{}]\n", items(n - 1)));
            format!("a0: &a0 {}\n{}", "x".repeat(1000), String::from_iter(levels))
        };
        let cases = [
            (chain(30, &|n| format!("*a{n},").repeat(9)), "too large"),
            (chain(500, &|n| format!("*a{n}")), "nested"),
            ("- ".repeat(10_000), "nested"),
            ("a: &a [*a]".into(), "itself"),
            ("a: b\nc: d: e".into(), "line 3"),
            ("text".into(), "no mapping"),
        ];
        for (yaml, reason) in cases {
            let fault = read_bytes(format!("---\n{yaml}\n---\n")).unwrap_err();
            assert!(fault.contains(reason), "{fault}");
        }
    }
}
