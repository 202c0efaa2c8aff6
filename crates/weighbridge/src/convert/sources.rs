//! The one model that a conversion starts from: its sources, with tensors left out or renamed, and
//! merged.

use super::merge::{self, Angles};
use super::recipe::conflict;
use super::{ConvertOptions, selection};
use crate::error::Result;
use crate::model::{Model, Notes};

pub(super) struct Sources {
    /// As they were opened: the converted model, then those that it is merged with.
    pub(super) opened: Vec<Model>,
    /// The first with its tensors selected, which still lie in their files.
    pub(super) selected: Model,
    pub(super) model: Model,
    pub(super) angles: Angles,
    pub(super) notes: Notes,
}

impl Sources {
    pub(super) fn of(first: &Model, options: &ConvertOptions) -> Result<Self> {
        let others = options.merge.iter().flat_map(|merge| merge.models());
        let opened = Vec::from_iter([first].into_iter().chain(others).cloned());
        let (mut models, mut notes) = (opened.clone(), Notes::default());
        selection::apply(&mut models, options, &mut notes)?;
        let selected = models[0].clone();
        let (model, angles) = match &options.merge {
            Some(_) if options.quant.as_ref().is_some_and(|quant| quant.keep_split) => {
                return Err(conflict(
                    "keep_split",
                    "a merge has several sources, so there is no single shard layout to keep",
                ));
            }
            Some(merge) => merge::merged(models, merge, options, &mut notes)?,
            None => (selected.clone(), Angles::default()),
        };
        Ok(Self { opened, selected, model, angles, notes })
    }
}
