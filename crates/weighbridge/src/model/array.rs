//! A metadata array, packed until its elements are asked for.
//!
//! A vocabulary has some hundred thousand strings; one allocation for each would dominate opening.

use std::fmt;
use std::sync::Arc;

use super::{Value, ValueType};

/// Metadata elements of one type. Collect one from an iterator of numbers, bools, strings or
/// arrays.
#[derive(Clone, PartialEq, Eq)]
pub struct Array {
    element: ValueType,
    items: Arc<Items>,
}

#[derive(PartialEq, Eq)]
enum Items {
    /// Numbers or bools, little-endian.
    Fixed {
        bytes: Vec<u8>,
        width: usize,
    },
    /// Strings or byte strings one after another, and where each ends.
    Varying {
        bytes: Vec<u8>,
        ends: Vec<usize>,
    },
    Nested(Vec<Value>),
}

impl Array {
    /// The number of elements.
    pub fn len(&self) -> usize {
        match &*self.items {
            Items::Fixed { bytes, width } => bytes.len() / width,
            Items::Varying { ends, .. } => ends.len(),
            Items::Nested(values) => values.len(),
        }
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A copy of one element.
    pub fn get(&self, index: usize) -> Option<Value> {
        match &*self.items {
            Items::Fixed { bytes, width } => {
                Value::from_le_bytes(self.element, bytes.chunks_exact(*width).nth(index)?)
            }
            Items::Varying { bytes, ends } => {
                let end = *ends.get(index)?;
                let start = index.checked_sub(1).map_or(0, |before| ends[before]);
                let item = bytes[start..end].to_vec();
                let is_text = self.element == ValueType::String;
                Some(if is_text { Value::String(item) } else { Value::Bytes(item) })
            }
            Items::Nested(values) => values.get(index).cloned(),
        }
    }

    /// Copies of the elements, in order.
    pub fn iter(&self) -> impl Iterator<Item = Value> + '_ {
        (0..self.len()).filter_map(|index| self.get(index))
    }

    /// The elements of an array of strings or byte strings, without copies. `None` for any other.
    pub fn strings(&self) -> Option<impl Iterator<Item = &[u8]>> {
        let Items::Varying { bytes, ends } = &*self.items else { return None };
        let starts = [0].into_iter().chain(ends.iter().copied());
        Some(starts.zip(ends).map(|(start, &end)| &bytes[start..end]))
    }

    /// Packs `values`, which must all be of type `element`.
    pub(crate) fn of(element: ValueType, values: impl IntoIterator<Item = Value>) -> Self {
        let values = values.into_iter().inspect(|value| assert_eq!(value.value_type(), element));
        let mut bytes = Vec::new();
        let items = if let Some(width) = element.width() {
            values.for_each(|value| value.write_le_bytes(&mut bytes));
            Items::Fixed { bytes, width }
        } else if matches!(element, ValueType::String | ValueType::Bytes) {
            let ends = values.map(|value| {
                if let Value::String(item) | Value::Bytes(item) = value {
                    bytes.extend(item);
                }
                bytes.len()
            });
            Items::Varying { ends: ends.collect(), bytes }
        } else {
            Items::Nested(values.collect())
        };
        Self { element, items: Arc::new(items) }
    }

    /// Like [`of`](Self::of), unless one of `values` is missing.
    pub(crate) fn try_of(
        element: ValueType,
        values: impl IntoIterator<Item = Option<Value>>,
    ) -> Option<Self> {
        let mut is_whole = true;
        let values = values.into_iter().inspect(|value| is_whole &= value.is_some());
        let array = Self::of(element, values.map_while(|value| value));
        is_whole.then_some(array)
    }

    /// Takes packed little-endian numbers or bools. `None` unless all are whole and valid.
    pub(crate) fn from_le_bytes(element: ValueType, bytes: Vec<u8>) -> Option<Self> {
        let width = element.width()?;
        let valid = element != ValueType::Bool || bytes.iter().all(|&byte| byte <= 1);
        (valid && bytes.len().is_multiple_of(width))
            .then(|| Self { element, items: Arc::new(Items::Fixed { bytes, width }) })
    }

    /// Takes strings laid one after another. `ends` must rise to `bytes.len()`.
    pub(crate) fn from_joined_strings(bytes: Vec<u8>, ends: Vec<usize>) -> Self {
        Self { element: ValueType::String, items: Arc::new(Items::Varying { bytes, ends }) }
    }

    /// The packed form of an array of numbers or bools.
    pub(crate) fn le_bytes(&self) -> Option<&[u8]> {
        match &*self.items {
            Items::Fixed { bytes, .. } => Some(bytes),
            _ => None,
        }
    }

    pub(crate) fn element_type(&self) -> ValueType {
        self.element
    }
}

macro_rules! collect_from {
    ($($item:ty => $element:ident),*) => {$(
        impl<'a> FromIterator<$item> for Array {
            fn from_iter<I: IntoIterator<Item = $item>>(items: I) -> Self {
                Self::of(ValueType::$element, items.into_iter().map(Value::from))
            }
        }
    )*};
}

collect_from!(bool => Bool, &'a str => String, String => String, Array => Array);

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}
