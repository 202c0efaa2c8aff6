//! Refusing, by name, the checkpoints in pieces that only their own trainer can join.

use crate::error::{Error, Result};
use crate::open::listing::Listing;

/// Without model parallelism and before ZeRO's stage 3, DeepSpeed has the whole model in this file.
const FIRST_RANK: &str = "mp_rank_00_model_states.pt";
const SECOND_RANK: &str = "mp_rank_01_model_states.pt";

/// The refusal for the file `name`, if it is of such a checkpoint.
pub(in crate::open) fn refusal(name: &str) -> Option<Error> {
    let (what, hint) = if name.ends_with("_states.pt") && name.contains("mp_rank_")
        || name.ends_with("-model_states.pt")
    {
        (
            "DeepSpeed's ZeRO",
            "join it with the script saved beside it: `python zero_to_fp32.py . OUTPUT`",
        )
    } else if name.starts_with("mp_rank_") && name.ends_with(".pt") && name.contains('/') {
        ("Megatron", "join it with Megatron-LM's `python tools/checkpoint/convert.py`")
    } else {
        return None;
    };
    let message = format!("this is a checkpoint of {what}, in pieces such as {name}");
    Some(Error::unsupported("pieces.foreign", message).with_hint(hint))
}

/// Succeeds unless the named file would give one rank's pieces for the model.
pub(in crate::open) fn check_named(listing: &dyn Listing, name: &str) -> Result<()> {
    if name == FIRST_RANK && !listing.has(SECOND_RANK)? {
        return Ok(());
    }
    let in_its_folder = || refusal(&format!("{}/{name}", listing.label()?));
    refusal(name).or_else(in_its_folder).map_or(Ok(()), |error| Err(error.in_file(listing)))
}
