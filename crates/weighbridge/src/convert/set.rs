//! Several mixes of one model, from one pass over it.

use std::path::Path;

use super::plan::Job;
use super::recipe::Recipe;
use super::run::Share;
use super::{ConvertOptions, Report};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::quant::mix::Mix;
use crate::store::{Destination, Medium};

/// A conversion to a file for each of several mixes, which has been checked and laid out.
///
/// Running it reads the source once, and encodes a tensor once for all mixes that give it the same
/// type. Each file is the one that [`convert`](super::convert) would write.
///
/// ```
/// use weighbridge::{ConvertOptions, Mix, Model, SetPlan, Tensor, Type};
/// # let folder = tempfile::tempdir()?;
/// # let pattern = folder.path().join("model-{quant}.gguf");
/// # let bytes = Vec::from_iter((0..512).flat_map(|n| (n as f32).sin().to_le_bytes()));
/// # let mut model = Model::new();
/// # model.push(Tensor::new("w", Type::F32, &[2, 256], bytes)?)?;
///
/// let mixes = [Mix::Q8_0, Mix::Q4_K_M];
/// let reports = SetPlan::new(&model, pattern, &mixes, &ConvertOptions::new())?.run()?;
/// assert!(reports[0].relative_error() < reports[1].relative_error());
/// # Ok::<(), weighbridge::Error>(())
/// ```
pub struct SetPlan(Job);

impl SetPlan {
    /// Plans a file for each of `mixes`. In `pattern`, `{quant}` stands for the mix's name, and
    /// `{QUANT}` for it in capitals. If `options` have a [`Quantization`](crate::Quantization), its
    /// settings serve every mix, in place of its own.
    pub fn new(
        model: &Model,
        pattern: impl AsRef<Path>,
        mixes: &[Mix],
        options: &ConvertOptions,
    ) -> Result<Self> {
        let destinations = destinations(pattern.as_ref(), mixes, options)?;
        let pattern = Destination::new(pattern.as_ref())?;
        Job::new(Recipe::resolve(model, destinations, Some((&pattern, mixes)), options)?).map(Self)
    }

    /// What running would write, for each mix in turn.
    pub fn reports(&self) -> impl Iterator<Item = &Report> {
        self.0.targets.iter().filter(|target| !target.is_projector).map(|target| &target.forecast)
    }

    /// Writes the files, and publishes all of them or none.
    pub fn run(self) -> Result<Vec<Report>> {
        self.0.run(Share::All)
    }

    /// Like [`Plan::write_shards`](super::Plan::write_shards), over the shards of all mixes.
    pub fn write_shards(self, worker: usize, workers: usize) -> Result<Vec<Report>> {
        self.0.run(Share::Worker { worker, workers })
    }

    /// Like [`Plan::finish`](super::Plan::finish).
    pub fn finish(self) -> Result<Vec<Report>> {
        self.0.run(Share::Finish)
    }
}

impl std::fmt::Debug for SetPlan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("SetPlan").field(&Vec::from_iter(self.reports())).finish()
    }
}

/// One for each mix, all different, and at least one.
fn destinations(
    pattern: &Path,
    mixes: &[Mix],
    options: &ConvertOptions,
) -> Result<Vec<Destination>> {
    let refusal = |fault: &str| Error::invalid(fault).with_rule("set.options");
    let has_placeholder = |text: &str| text.contains("{quant}") || text.contains("{QUANT}");
    let Some(text) = pattern.to_str().filter(|text| has_placeholder(text)) else {
        let names = Vec::from_iter(mixes.iter().map(Mix::to_string)).join(", ");
        let error = refusal(&format!("each of {names} needs an output file of its own"))
            .in_file(pattern.display())
            .with_hint("put {quant} in the name, as in 'model-{quant}.gguf'");
        let sizes = mixes.iter().filter(|mix| mix.budget().is_some()).count();
        return Err(match sizes == 1 && mixes.len() > 1 {
            true => error.with_hint("or give the size alone: it chooses the types itself"),
            false => error,
        });
    };
    if mixes.is_empty() {
        let error = refusal(
            "the output name has a placeholder for the quant type, but no quant type is \
             given",
        );
        return Err(error.with_option("to name the quant types", "quant", "MIX"));
    }
    if options.in_place || options.append {
        return Err(refusal("several quant types can be written only as new files"));
    }
    if text
        .strip_prefix("s3://")
        .and_then(|rest| rest.split('/').next())
        .is_some_and(has_placeholder)
    {
        return Err(refusal("the files of all quant types must go to the same bucket"));
    }
    let destination = |(position, mix): (usize, &Mix)| {
        if mixes[..position].contains(mix) {
            return Err(refusal(&format!("the quant type {mix} is named twice")));
        }
        let name = mix.to_string();
        let path = text.replace("{quant}", &name).replace("{QUANT}", &name.to_uppercase());
        match Destination::new(Path::new(&path))? {
            device if device.medium == Medium::Stream => {
                Err(refusal("several quant types need files, not a device").in_file(device))
            }
            destination => Ok(destination),
        }
    };
    mixes.iter().enumerate().map(destination).collect()
}
