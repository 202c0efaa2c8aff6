//! Telling the read-ahead what a pass will read, and in which order.

use super::Meter;
use crate::io::remote::{Need, ReadAhead, Remote};
use crate::model::{Part, Stretch};

/// Of the pass's own progress. It is small, since one byte of output may take twenty of input.
const STEP: u64 = 256 << 10;
/// Whole blocks would be several times what a smaller pass needs.
const LEAST_PASS: u64 = 1 << 20;

impl Meter {
    /// Reads ahead for a pass that does `stages` in order, where their parts are on a server. Each
    /// stage counts as so many bytes, and reads its parts from front to back, in step.
    pub(crate) fn reading<'a, Parts: IntoIterator<Item = &'a Part>>(
        mut self,
        stages: impl IntoIterator<Item = (u64, Parts)>,
    ) -> Self {
        if !Remote::any_is_open() || self.total() < LEAST_PASS {
            return self;
        }
        let mut end = self.done();
        let stages = Vec::from_iter(stages.into_iter().map(|(len, parts)| {
            let start = end;
            end = end.saturating_add(len);
            (start, len, Vec::from_iter(parts.into_iter().cloned()))
        }));
        // A stated length may be absurd, so a stage that reads nothing remote is not walked.
        let stages = stages.into_iter().filter(|(_, len, parts)| {
            *len > 0 && !needs(parts, Stretch::new(0..*len.min(&STEP), *len), 0).is_empty()
        });
        let needs = stages.flat_map(|(start, len, parts)| {
            (0..len).step_by(STEP as usize).flat_map(move |from| {
                let to = len.min(from.saturating_add(STEP));
                needs(&parts, Stretch::new(from..to, len), start.saturating_add(to))
            })
        });
        self.ahead = Some(ReadAhead::new(needs, self.budget, self.watch()));
        self
    }
}

fn needs(parts: &[Part], stretch: Stretch, until: u64) -> Vec<Need> {
    let mut needs = Vec::new();
    for part in parts {
        part.inputs(stretch.of(part), &mut |source, range| {
            let remote = source.as_remote().filter(|_| !range.is_empty()).cloned();
            needs.extend(remote.map(|remote| Need { remote, range, until }));
        });
    }
    needs
}
