//! Groups are listed as their members. Their heads wait in one leftover, and go back in place if
//! the model that is written still has the same tensors in the same order.

use std::collections::VecDeque;

use super::descriptor::Descriptor;
use super::encode::{self, Entry};
use super::sections::GROUPS;
use super::wire;
use crate::error::Result;
use crate::model::{DigestAlgorithm, Layout, Model, Name, Tensor, Value};

/// A head, and how many listed tensors come before it.
type Head = (u64, Entry);

/// Adds `tensors` to `model`, with each group's members in its place.
pub(super) fn flatten(tensors: Vec<Tensor>, model: &mut Model) -> Result<()> {
    let (mut listed, mut heads) = (Vec::new(), Vec::new());
    let mut waiting = VecDeque::from(tensors);
    while let Some(tensor) = waiting.pop_front() {
        if tensor.layout != Layout::Group {
            listed.push(tensor);
            continue;
        }
        let fields = [
            (listed.len() as u64).into(),
            tensor.name().into(),
            Value::Bytes(encode::head(&tensor)?),
        ];
        heads.push(Value::List(fields.into()));
        tensor.members.into_iter().rev().for_each(|member| waiting.push_front(member));
    }
    if !heads.is_empty() && listed.is_empty() {
        model.notes.push("it holds only empty groups, which are left out");
    } else if !heads.is_empty() {
        heads.insert(0, digest_of_names(&listed));
        listed[0].leftovers.set(GROUPS, Value::List(heads));
    }
    listed.into_iter().try_for_each(|tensor| model.push(tensor))
}

/// Every descriptor to write, in order.
pub(super) fn entries(model: &Model) -> Result<Vec<Entry>> {
    let mut heads = heads(model).unwrap_or_default().into_iter().peekable();
    let mut entries = Vec::new();
    for (position, tensor) in (0..).zip(model.tensors()) {
        while let Some((_, head)) = heads.next_if(|head| head.0 <= position) {
            entries.push(head);
        }
        entries.extend(encode::entries(tensor).map_err(|error| error.in_tensor(&tensor.name))?);
    }
    entries.extend(heads.map(|(_, head)| head));
    Ok(entries)
}

pub(super) fn warning(model: &Model) -> Option<String> {
    let had_groups = model.tensors().iter().any(|tensor| tensor.leftovers.get(GROUPS).is_some());
    let are_lost = had_groups && heads(model).is_none();
    are_lost.then(|| "the tensors have changed, so they are no longer grouped".to_owned())
}

fn digest_of_names(tensors: &[Tensor]) -> Value {
    let mut hasher = DigestAlgorithm::XXH3.hasher();
    for tensor in tensors {
        hasher.update(tensor.name().as_bytes());
        hasher.update(&[0xff]);
    }
    hasher.finish().to_string().into()
}

/// The heads, if they still fit the model and every group gets all its members.
fn heads(model: &Model) -> Option<Vec<Head>> {
    let Value::List(items) = model.tensors().first()?.leftovers.get(GROUPS)? else { return None };
    let (digest, items) = items.split_first()?;
    (*digest == digest_of_names(model.tensors())).then_some(())?;
    let (mut heads, mut passed, mut owed) = (Vec::new(), 0, 0_u64);
    for item in items {
        let Value::List(fields) = item else { return None };
        let [position, name, Value::Bytes(descriptor)] = &fields[..] else { return None };
        let (position, name) = (position.as_u64()?, Name::from(name.as_str()?));
        let head = Descriptor::parse(descriptor).ok()?;
        let is_group = head.payload.layout == Layout::Group && head.buffer_lens.is_empty();
        (is_group && wire::holds_name(&name)).then_some(())?;
        owed = owed.saturating_sub(position.checked_sub(passed)?).saturating_sub(1)
            + head.member_count();
        passed = position;
        heads.push((position, Entry { name, descriptor: descriptor.clone(), buffers: Vec::new() }));
    }
    (owed <= (model.tensors().len() as u64).checked_sub(passed)?).then_some(heads)
}
