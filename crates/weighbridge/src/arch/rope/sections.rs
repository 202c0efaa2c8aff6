//! M-RoPE, which shares the frequencies out among the axes of a token's position in a picture.

use super::settings::{Rope, rotary_size};
use crate::arch::config::Config;
use crate::arch::keys::{KeyReader, KeyWriter};
use crate::error::Result;
use crate::model::{Array, Losses, Settings, Value, bad_setting};

const KEY: &str = "rope.dimension_sections";
const SECTIONS: &str = "mrope_section";
/// Qwen3-VL's sections and frequencies. llama.cpp leaves two of the slowest out, and it works.
const TOLERATED: ([u64; 3], u64) = ([24, 20, 20], 64);

pub(super) fn write(
    can: &[Rope],
    config: &Config,
    rope: &Settings,
    keys: &mut KeyWriter,
    losses: &mut Losses,
) -> Result<()> {
    let takes_turns = can.contains(&Rope::Sections);
    if !takes_turns && !can.contains(&Rope::SectionBlocks) {
        return Ok(());
    }
    let stated = rope.list::<u16>(SECTIONS)?.or(takes_turns.then(|| vec![11, 11, 10]));
    let sections = match stated.as_deref() {
        None => return Ok(()),
        Some(&[time, height, width]) => [time, height, width, 0],
        Some(&[first, second, third, fourth]) if !takes_turns => [first, second, third, fourth],
        _ => return Err(bad_setting(SECTIONS, "this must list three small counts")),
    };
    keys.set(KEY, Array::from_iter(sections.map(i32::from)));
    let (sections, waves) = (sections.map(u64::from), rotary_size(can, config)? / 2);
    let total = sections.iter().sum::<u64>();
    if !takes_turns {
        let problem = format!("these must add up to the {waves} frequencies of a head");
        return if total == waves { Ok(()) } else { Err(bad_setting(SECTIONS, problem)) };
    }
    let is_left_out = |wave: u64| wave / 3 >= sections[(wave % 3) as usize];
    let is_tolerated = sections[..3] == TOLERATED.0 && waves == TOLERATED.1;
    if !is_tolerated && (0..waves.min(total.max(1))).any(is_left_out) {
        losses.lose(SECTIONS, "llama.cpp does not rotate the frequencies in no section");
    }
    Ok(())
}

pub(super) fn read(can: &[Rope], keys: KeyReader, scaling: &mut Settings) -> Result<()> {
    if can.contains(&Rope::Sections) {
        let sections = keys.list(KEY, 4, Value::as_u64)?;
        scaling.set(SECTIONS, &sections.ok_or_else(|| keys.missing(KEY))?[..3]);
        scaling.set("mrope_interleaved", true);
    } else if can.contains(&Rope::SectionBlocks)
        && let Some(mut sections) = keys.list(KEY, 4, Value::as_u64)?
    {
        sections.pop_if(|fourth| *fourth == 0);
        scaling.set(SECTIONS, sections);
    }
    Ok(())
}
