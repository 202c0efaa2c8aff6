//! The table of `docs/formats.md`, as the planner gives it.

use weighbridge::{ErrorKind, Format, Tensor};

use super::kinds::{KINDS, Kind, Maker, Random, Sample, assert_values};
use super::{model_of, open, stored, written};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/formats.md");
const COLUMNS: [(&str, Format); 5] = [
    ("safetensors", Format::SAFETENSORS),
    ("GGUF", Format::GGUF),
    ("`.zt`", Format::ZT),
    ("Hurray", Format::HURRAY),
    ("Hurray stream", Format::HURRAY_STREAM),
];

pub fn small(kind: &Kind, seed: u64) -> Sample {
    kind.1(&mut Maker { random: &mut Random::new(seed), name: "t", rows: 2, columns: 256 })
}

/// What becomes of `tensor`, and what is read back without `--wrap`.
pub fn verdict(tensor: &Tensor, format: Format) -> (&'static str, Option<Tensor>) {
    let model = model_of([tensor.clone()]);
    let back = |wrap| Ok(open(written(&model, format, wrap)?).unwrap().tensors()[0].clone());
    let outcome: weighbridge::Result<Tensor> = back(false);
    match outcome {
        Ok(back) if stored(&back) == stored(tensor) => ("copied", Some(back)),
        Ok(back) => ("repacked", Some(back)),
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::Refused, "{error}");
            let Ok(unwrapped) = back(true) else { return ("refused", None) };
            assert_eq!(stored(&unwrapped), stored(tensor));
            ("wrapped", None)
        }
    }
}

/// The committed page's word for a kind.
pub fn documented(kind: &Kind, format: Format) -> String {
    let page = std::fs::read_to_string(PAGE).unwrap();
    let row = page.lines().find_map(|line| line.strip_prefix(&format!("| {} | ", kind.0))).unwrap();
    let column = COLUMNS.iter().position(|column| column.1 == format).unwrap();
    row.split('|').nth(column).unwrap().trim().to_owned()
}

fn row(kind: &Kind) -> String {
    let cells = COLUMNS.map(|(_, format)| {
        // Enough seeds to meet each variant of a kind, which must all fare alike.
        let mut words = Vec::from_iter((0..12).map(|seed| {
            let sample = small(kind, seed);
            let (word, back) = verdict(&sample.tensor, format);
            back.inspect(|back| {
                assert_values(back, sample.values.as_deref(), &format!("{} to {format}", kind.0))
            });
            word
        }));
        words.dedup();
        assert_eq!(words.len(), 1, "{} to {format}: {words:?}", kind.0);
        words[0]
    });
    format!("| {} | {} |\n", kind.0, cells.join(" | "))
}

#[test]
fn the_page_of_formats_is_current() {
    let heading = format!("| Tensor | {} |\n", COLUMNS.map(|column| column.0).join(" | "));
    let table = format!(
        "{heading}{}|\n{}",
        "|---".repeat(COLUMNS.len() + 1),
        String::from_iter(KINDS.iter().map(row))
    );
    let page = std::fs::read_to_string(PAGE).unwrap().replace('\r', "");
    let start = page.find("| Tensor |").unwrap();
    let end = start + page[start..].find("\n\n").unwrap() + 1;
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return std::fs::write(PAGE, [&page[..start], &table, &page[end..]].concat()).unwrap();
    }
    assert_eq!(
        &page[start..end],
        table,
        "docs/formats.md is stale: run this test with UPDATE_DOCS=1"
    );
}
