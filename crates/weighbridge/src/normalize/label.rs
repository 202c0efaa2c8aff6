//! What a model is called, if its folder is only named after a step of training.

use std::sync::LazyLock;

use regex_lite::Regex;

use crate::model::Model;

/// The folders that trainers make within a run's: one for each save, and those inside that.
static WITHIN_A_RUN: LazyLock<Regex> = LazyLock::new(|| {
    let save = r"(checkpoint|ckpt|(global[-_]?)?step|epoch|iter)[-_=]?(\d+|best|final|last)";
    let others = r"(best|final|last)[-_]checkpoint|checkpoints|actor|huggingface";
    Regex::new(&format!(r"^({save}|{others}|pytorch_model_fsdp_\d+)$")).expect("it is valid")
});

/// The name of the model's folder or repository. That of a trainer's save is its run's.
pub(crate) fn label(model: &Model) -> Option<String> {
    let own = model.provenance.label.as_ref()?;
    if !WITHIN_A_RUN.is_match(own) {
        return Some(own.clone());
    }
    let folder = model.provenance.sources.first()?.path()?.parent()?.join(".");
    let folder = folder.canonicalize().ok()?;
    let run = folder.ancestors().find(|folder| {
        folder.file_name().is_some_and(|name| !WITHIN_A_RUN.is_match(&name.to_string_lossy()))
    })?;
    // A home folder's name is a login.
    let is_home = std::env::home_dir().is_some_and(|home| home == run)
        || run.parent().is_some_and(|above| above.ends_with("home") || above.ends_with("Users"));
    Some(run.file_name().filter(|_| !is_home)?.to_string_lossy().into_owned())
}
