//! The order in which a run takes the steps of all its scripts.
//!
//! Each lane's steps keep their order. Where several lanes have come to forms of one tensor, they
//! take that step together, so that the tensor is read once and encoded once for each type.

use std::collections::{HashMap, HashSet};

use super::joint::Joint;
use super::run::Task;
use crate::format::{Script, Step, TieKey};
use crate::model::Part;
use crate::ops::Original;

pub(super) enum Stage<'a> {
    /// Something that one lane does alone.
    Lane(usize, Action<'a>),
    Joint(Box<Joint<'a>>),
}

#[derive(Clone, Copy)]
pub(super) enum Action<'a> {
    /// Each of these three has an output's place.
    Begin(usize),
    End(usize),
    PassOver(usize),
    Step(&'a Step),
    /// A blob that is the same as the lane's blob of this number, so that it need not be read.
    Tied(usize, &'a Step),
}

/// With `is_whole`, every encoded form of `originals` is measured, even one that no script takes
/// as it is because the format repacks or compresses it.
pub(super) fn schedule<'a>(
    lanes: &[&'a [(&'a Script, Task)]],
    originals: &'a [Original],
    is_whole: bool,
) -> Vec<Stage<'a>> {
    let variants = originals.iter().enumerate().flat_map(|(at, original)| {
        original
            .variants
            .iter()
            .enumerate()
            .map(move |(number, it)| (it.part.identity(), (at, number)))
    });
    let variants = HashMap::<_, _>::from_iter(variants);
    let variant_of = |action: &Action<'a>| match *action {
        Action::Step(step) if step.compression().is_none() => {
            Some((step, *variants.get(&step.part()?.identity())?))
        }
        _ => None,
    };
    let mut lanes = Vec::from_iter(lanes.iter().map(|files| actions(files).peekable()));
    let (mut stages, mut measured) = (Vec::new(), HashSet::new());
    loop {
        for (number, lane) in lanes.iter_mut().enumerate() {
            while let Some(action) = lane.next_if(|action| variant_of(action).is_none()) {
                stages.push(Stage::Lane(number, action));
            }
        }
        let waiting = lanes.iter_mut().filter_map(|lane| variant_of(lane.peek()?));
        let Some(first) = waiting.map(|(_, (at, _))| at).min() else { break };
        let mut joint = Joint::new(&originals[first]);
        for (number, lane) in lanes.iter_mut().enumerate() {
            let next = lane.peek().and_then(variant_of);
            if let Some((step, (_, variant))) = next.filter(|(_, (at, _))| *at == first) {
                joint.add(variant, Some((number, step)));
                measured.insert((first, variant));
                lane.next();
            }
        }
        stages.push(Stage::Joint(joint.into()));
    }
    for (at, original) in originals.iter().enumerate().filter(|_| is_whole) {
        let is_due =
            |&n: &usize| original.variants[n].encoder.is_some() && !measured.contains(&(at, n));
        let due = Vec::from_iter((0..original.variants.len()).filter(is_due));
        let mut joint = Joint::new(original);
        due.iter().for_each(|&variant| joint.add(variant, None));
        stages.extend((!due.is_empty()).then(|| Stage::Joint(joint.into())));
    }
    stages
}

fn actions<'a>(files: &'a [(&'a Script, Task)]) -> impl Iterator<Item = Action<'a>> {
    let each = files.iter().enumerate().flat_map(|(output, (script, task))| {
        let is_written = matches!(task, Task::Write);
        let first = if is_written { Action::Begin(output) } else { Action::PassOver(output) };
        // Padding is mostly empty. In a set, that of every lane would crowd real work out of the
        // window at the end of each tensor, and the threads would wait for its last span.
        let steps = script.steps().iter().filter(|step| !matches!(step, Step::Zeros(0)));
        let steps = steps.map(move |step| (Action::Step(step), is_written));
        [(first, true)].into_iter().chain(steps).chain([(Action::End(output), is_written)])
    });
    let mut ties = Ties::default();
    each.filter_map(move |(action, is_due)| {
        let tied =
            if let Action::Step(step) = action { ties.earlier(step).zip(Some(step)) } else { None };
        is_due.then(|| tied.map_or(action, |(earlier, step)| Action::Tied(earlier, step)))
    })
}

/// The blobs of a lane so far, by where they are read from.
#[derive(Default)]
pub(super) struct Ties {
    first: HashMap<TieKey, usize>,
    count: usize,
}

impl Ties {
    /// Counts `step` if it is a blob, and gives the number of an earlier one that is tied to it.
    fn earlier(&mut self, step: &Step) -> Option<usize> {
        let Step::Blob(blob) = step else { return None };
        let number = self.count;
        self.count += 1;
        Some(*self.first.entry(blob.tie_key()).or_insert(number)).filter(|&first| first != number)
    }

    /// For each blob of `scripts`, the number of an earlier one that is tied to it.
    pub(super) fn of<'a>(scripts: impl Iterator<Item = &'a Script>) -> Vec<Option<usize>> {
        let mut ties = Self::default();
        let blobs = scripts.flat_map(Script::steps).filter(|step| matches!(step, Step::Blob(_)));
        blobs.map(|step| ties.earlier(step)).collect()
    }
}

impl Stage<'_> {
    /// The lanes that take part in it.
    pub(super) fn lanes(&self) -> impl Iterator<Item = usize> {
        let (own, forms) = match self {
            Self::Lane(lane, _) => (Some(*lane), &[][..]),
            Self::Joint(joint) => (None, &joint.forms[..]),
        };
        own.into_iter().chain(forms.iter().flat_map(|form| &form.1).map(|taker| taker.0))
    }

    /// The bytes of progress that it stands for, and the parts that it reads.
    pub(super) fn work(&self) -> (u64, &[Part]) {
        match self {
            Self::Joint(joint) => joint.work(),
            Self::Lane(_, Action::Tied(_, step)) => (produced_len(step), &[]),
            Self::Lane(_, Action::Step(step)) => {
                (produced_len(step), step.part().map_or(&[], std::slice::from_ref))
            }
            Self::Lane(..) => (0, &[]),
        }
    }
}

/// The bytes that workers produce for a step.
pub(super) fn produced_len(step: &Step) -> u64 {
    match step {
        Step::Bytes(bytes) => bytes.len() as u64,
        Step::Zeros(len) => *len,
        _ => step.part().map_or(0, |part| part.len),
    }
}
