//! Looking into the inert objects of a pickle: their classes, attributes and sizes.

use super::pickle::{Item, Kind, Object, Pickle};
use super::storage::natural;

const MOST_AXES: usize = 64;
/// An object may be shared, so the search of one must be short.
const MOST_FIELDS: usize = 64;

impl Pickle {
    /// The function or class that would make `object`. Protocol 1 has a helper make instances.
    pub(super) fn maker(&self, object: &Object) -> Option<&str> {
        match (self.call(object), &object.kind) {
            (Some(("copy_reg._reconstructor", &[class, ..])), _) => self.global(class),
            (_, &Kind::Call { callable, .. }) => self.global(callable),
            _ => None,
        }
    }

    /// The name, without its module, of a class in `torch.distributed`. They have often moved.
    pub(super) fn distributed_class(&self, class: Item) -> Option<&str> {
        self.global(class)?.strip_prefix("torch.distributed.")?.rsplit('.').next()
    }

    /// The same, for the class that `item` is an instance of.
    pub(super) fn class_of(&self, item: Item) -> Option<&str> {
        let Kind::Call { callable, .. } = self.object(item)?.kind else { return None };
        self.distributed_class(callable)
    }

    /// The keys and values of a dictionary, ordered or not.
    pub(super) fn pairs(&self, dict: Item) -> impl Iterator<Item = (Item, Item)> {
        let dict = self.object(dict).filter(|object| object.kind != Kind::Sequence);
        dict.into_iter().flat_map(|dict| dict.items.chunks_exact(2)).map(|pair| (pair[0], pair[1]))
    }

    /// The attribute `name` of an instance.
    pub(super) fn field(&self, item: Item, name: &str) -> Option<Item> {
        self.in_state(self.object(item)?.state?, name)
    }

    /// A state is a dictionary or, for a class with slots, a pair of them.
    pub(super) fn in_state(&self, state: Item, name: &str) -> Option<Item> {
        let dicts = self.sequence(state).unwrap_or(std::slice::from_ref(&state)).iter().take(2);
        let mut pairs = dicts.flat_map(|&dict| self.pairs(dict).take(MOST_FIELDS));
        pairs.find(|&(key, _)| self.text(key) == Some(name)).map(|(_, value)| value)
    }

    /// A `torch.Size`, or a tuple or list of numbers.
    pub(super) fn axes(&self, item: Item) -> Option<Vec<u64>> {
        let items = self.sequence(item).or_else(|| match self.call(self.object(item)?)? {
            ("torch.Size", &[axes]) => self.sequence(axes),
            _ => None,
        })?;
        (items.len() <= MOST_AXES).then(|| items.iter().copied().map(natural).collect())?
    }
}
