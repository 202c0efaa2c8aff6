//! From a pickle's graph to a flat list of tensors, each named by the keys that lead to it.
//!
//! An object that is shared is visited once for each way to it, which a small file can make
//! endless. So the walk has a budget, and a depth.

use std::collections::HashSet;

use indexmap::{IndexMap, IndexSet};

use super::pickle::{Item, Kind, Object, Pickle};
use super::storage::Reference;
use super::tensor::{Rebuilder, Rebuilt, is_rebuilder};
use super::{Placements, is_trainer_state, is_weight_name, placement};
use crate::error::{Error, Result};
use crate::format::{LONE_TENSOR, abridged};
use crate::model::{Model, Part, Tensor, limits};

/// In bytes of memory, roughly.
const COST_OF_ENTRY: u64 = 64;
const COST_OF_TENSOR: u64 = 512;

const STATE_DICT: &str = "state_dict";
const DICTS: [&str; 2] = ["collections.OrderedDict", "collections.defaultdict"];
/// How pickles spell plain values. They are skipped like any other, and need no warning.
#[rustfmt::skip]
const PLAIN_VALUES: [&str; 10] = [
    "torch.Size", "torch.device", "_codecs.encode", "collections.Counter", "builtins.set",
    "__builtin__.set", "builtins.complex", "__builtin__.complex", "builtins.bytes", "__builtin__.bytes",
];

/// The callables that `pickle` would have run, apart from those that make tensors and plain values.
pub(super) fn foreign_callables(pickle: &Pickle) -> Vec<String> {
    let callables = pickle.objects.iter().filter_map(|object| pickle.maker(object));
    let is_known =
        |name: &&str| is_rebuilder(name) || DICTS.contains(name) || PLAIN_VALUES.contains(name);
    let foreign: IndexSet<_> = callables.filter(|name| !is_known(name)).collect();
    foreign.into_iter().map(str::to_owned).collect()
}

/// The error for a pickle that has nothing to offer but calls.
pub(super) fn refusal(callables: &[String]) -> Error {
    let message = format!("the pickle calls {}, and nothing is run here", abridged(callables));
    Error::refused("pickle.callable", message)
        .with_hint("if you trust the file, load it in PyTorch and save the model's state_dict()")
}

/// Adds the pickle's tensors to `model`, with notes on everything else. With `placements`, a
/// distributed tensor is read as its local piece. Without, it is unreadable.
pub(super) fn flatten(
    rebuilder: Rebuilder,
    model: &mut Model,
    placements: Option<&mut Placements>,
) -> Result<()> {
    let (root, mut foreign) = (rebuilder.pickle.root, foreign_callables(rebuilder.pickle));
    let mut walk = Walk {
        rebuilder,
        model,
        placements,
        path: Vec::new(),
        state: Vec::new(),
        spent: 0,
        plain: Vec::new(),
        unknown: Vec::new(),
    };
    walk.visit(None, root)?;
    let Walk { plain, unknown, state, placements, .. } = walk;
    // Those calls describe meshes and placements, which have been understood.
    if placements.is_some_and(|placements| !placements.is_empty()) {
        foreign.clear();
    }
    let unreadable = Vec::from_iter(model.tensors().iter().filter_map(Tensor::why_unreadable));
    let unreadable = Vec::from_iter(unreadable.into_iter().map(str::to_owned));
    if unreadable.len() == model.tensors().len()
        && !(foreign.is_empty() && unknown.is_empty() && unreadable.is_empty())
    {
        let causes = unknown.into_iter().map(|(_, cause)| cause).chain(unreadable).chain(foreign);
        return Err(refusal(&Vec::from_iter(IndexSet::<_>::from_iter(causes))));
    }
    let named: IndexSet<_> = unknown.iter().map(|(_, cause)| cause).chain(&unreadable).collect();
    foreign.retain(|callable| !named.contains(callable));
    let unknown = Vec::from_iter(unknown.iter().map(|(name, cause)| format!("{name} ({cause})")));
    let notes = [
        ("skipped, as they are the trainer's state", state),
        ("skipped, as they are not tensors", plain),
        ("skipped, as they are objects that hold no tensor", unknown),
        ("its pickle also calls these, which were not run", foreign),
    ];
    for (what, names) in notes.iter().filter(|(_, names)| !names.is_empty()) {
        model.notes.push(format!("{}: {what}: {}", model.provenance.sources[0], abridged(names)));
    }
    Ok(())
}

struct Walk<'a> {
    rebuilder: Rebuilder<'a>,
    model: &'a mut Model,
    placements: Option<&'a mut Placements>,
    state: Vec<String>,
    /// The containers that lead here.
    path: Vec<Item>,
    spent: u64,
    plain: Vec<String>,
    /// Each with what is unknown about it.
    unknown: Vec<(String, String)>,
}

impl Walk<'_> {
    /// The root has no name.
    fn visit(&mut self, name: Option<&str>, item: Item) -> Result<()> {
        let pickle = self.rebuilder.pickle;
        let own_name = name.unwrap_or(LONE_TENSOR);
        let object = pickle.object(item).filter(|_| !self.path.contains(&item));
        let callable = object.and_then(|object| Some(pickle.call(object)?.0));
        let entries = match object.map(|object| (object, &object.kind)) {
            Some((object, Kind::Dict)) => self.entries(object, &[])?,
            Some((object, _)) if callable.is_some_and(|name| DICTS.contains(&name)) => {
                self.entries(object, pickle.call(object).map_or(&[], |call| call.1))?
            }
            Some((object, Kind::Sequence)) => {
                self.spend(object.items.len() as u64)?;
                let nested = object.items.iter().filter_map(|&item| pickle.object(item));
                // A list of numbers or words is one thing to skip.
                if nested.clone().all(|object| matches!(object.kind, Kind::Text(_))) {
                    self.plain.extend(name.map(str::to_owned));
                    return Ok(());
                }
                self.spend(object.items.len() as u64 * COST_OF_ENTRY)?;
                object.items.iter().enumerate().map(|(at, &item)| (at.to_string(), item)).collect()
            }
            Some((object, Kind::Call { .. }))
                if !callable.is_some_and(|c| PLAIN_VALUES.contains(&c)) =>
            {
                return self.rebuild(own_name, object).map_err(|error| error.in_tensor(own_name));
            }
            _ => {
                self.plain.push(name.unwrap_or("the whole").to_owned());
                return Ok(());
            }
        };
        let entries = if name.is_none() { self.unwrapped(entries)? } else { entries };
        self.descend(name, item, entries)
    }

    /// Lightning keeps the weights under `state_dict`. Loaders look there in a pickle and not in any
    /// other format, so the names must lose it.
    fn unwrapped(&mut self, root: Vec<(String, Item)>) -> Result<Vec<(String, Item)>> {
        let pickle = self.rebuilder.pickle;
        let is_dict = |object: &&Object| {
            object.kind == Kind::Dict || pickle.call(object).is_some_and(|c| DICTS.contains(&c.0))
        };
        let inner = root.iter().find(|entry| entry.0 == STATE_DICT);
        let Some(inner) = inner.and_then(|entry| pickle.object(entry.1)).filter(is_dict) else {
            return Ok(root);
        };
        let mut entries = self.entries(inner, pickle.call(inner).map_or(&[], |call| call.1))?;
        for (key, value) in root.into_iter().filter(|entry| entry.0 != STATE_DICT) {
            match is_trainer_state(&key) {
                true => self.state.push(key),
                false => entries.push((key, value)),
            }
        }
        Ok(entries)
    }

    fn descend(
        &mut self,
        name: Option<&str>,
        item: Item,
        entries: Vec<(String, Item)>,
    ) -> Result<()> {
        limits::PICKLE_NESTING.check(self.path.len() as u64 + 1)?;
        let (tensors, skipped) = (self.model.tensors().len(), self.plain.len());
        self.path.push(item);
        for (key, value) in entries {
            let inner = name.map_or(key.clone(), |name| format!("{name}.{key}"));
            self.spend(inner.len() as u64)?;
            self.visit(Some(&inner), value)?;
        }
        self.path.pop();
        // A container without a tensor is listed in place of all that it holds.
        if let Some(name) = name.filter(|_| self.model.tensors().len() == tensors)
            && self.plain.len() > skipped
        {
            self.plain.truncate(skipped);
            self.plain.push(name.to_owned());
        }
        Ok(())
    }

    fn rebuild(&mut self, name: &str, object: &Object) -> Result<()> {
        let (pickle, mut object) = (self.rebuilder.pickle, object);
        if let Some(placements) = &mut self.placements
            && let Some((placement, local)) = placement::of(pickle, object)?
        {
            let dtype = placement.dtype;
            placements.insert(name.to_owned(), placement);
            self.spend(COST_OF_TENSOR)?;
            match local.and_then(|local| pickle.object(local)) {
                Some(local) => object = local,
                None => {
                    return self.model.push(Tensor::dense(name, vec![0], Part::inline(dtype, [])));
                }
            }
        }
        match self.rebuilder.rebuild(name, object)? {
            Rebuilt::Tensor(tensor, storage) => {
                self.spend(COST_OF_TENSOR + 16 * tensor.shape.len() as u64)?;
                self.model.push_backed(*tensor, &storage)
            }
            Rebuilt::Unknown(cause) => {
                self.spend(cause.len() as u64)?;
                // A NumPy array or a meta tensor has no storage, and is a weight all the same.
                let is_weight = cause.starts_with("torch._utils._rebuild") || is_weight_name(name);
                let stored_len = self.storage_len(object)?;
                if is_weight || stored_len > 0 {
                    self.spend(COST_OF_TENSOR)?;
                    return self.model.push(Tensor::unreadable(name, cause, stored_len));
                }
                self.unknown.push((name.to_owned(), cause));
                Ok(())
            }
        }
    }

    /// The bytes of all storages within `object`.
    fn storage_len(&mut self, object: &Object) -> Result<u64> {
        let pickle = self.rebuilder.pickle;
        let (mut waiting, mut seen, mut len) = (vec![object], HashSet::new(), 0_u64);
        while let Some(object) = waiting.pop() {
            self.spend(1 + object.items.len() as u64)?;
            len = len.saturating_add(Reference::of(pickle, &object.kind).map_or(0, |r| r.len));
            let arguments = match object.kind {
                Kind::Call { arguments, .. } => Some(arguments),
                _ => None,
            };
            let inner = object.items.iter().copied().chain(arguments).chain(object.state);
            let unseen = inner.filter(|item| matches!(item, Item::Object(at) if seen.insert(*at)));
            waiting.extend(unseen.filter_map(|item| pickle.object(item)));
        }
        // The stated sizes have not been checked.
        Ok(len.min(self.model.provenance.sources[0].len()))
    }

    /// A dictionary's pairs. As in Python, a repeated key keeps its first place and its last value.
    fn entries(&mut self, dict: &Object, arguments: &[Item]) -> Result<Vec<(String, Item)>> {
        let pickle = self.rebuilder.pickle;
        // Python 2 passed an ordered dictionary's pairs as a list.
        let listed = arguments.first().and_then(|&list| pickle.sequence(list)).unwrap_or(&[]);
        let listed = listed.iter().map(|&pair| pickle.sequence(pair).unwrap_or(&[]));
        let mut entries = IndexMap::new();
        for (position, pair) in listed.chain(dict.items.chunks(2)).enumerate() {
            let &[key, value] = pair else {
                return Err(Error::malformed("pickle.syntax", "a dictionary has half a pair"));
            };
            let text = pickle.text(key);
            self.spend(COST_OF_ENTRY + text.map_or(0, str::len) as u64)?;
            let spelled = match (key, text) {
                (_, Some(text)) => text.to_owned(),
                (Item::Int(number), _) => number.to_string(),
                (Item::Float(number), _) => format!("{number:?}"),
                (Item::Bool(truth), _) => if truth { "True" } else { "False" }.to_owned(),
                (Item::None, _) => "None".to_owned(),
                _ => format!("#{position}"),
            };
            entries.insert((text.is_some(), spelled), value);
        }
        Ok(entries.into_iter().map(|((_, key), value)| (key, value)).collect())
    }

    fn spend(&mut self, cost: u64) -> Result<()> {
        self.spent = self.spent.saturating_add(cost);
        limits::PICKLE_ENTRIES.for_file(&self.model.provenance.sources[0]).check(self.spent)
    }
}
