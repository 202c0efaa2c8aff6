//! Several mixes of one model, from one pass over it.
//!
//! Each mix is planned as it would be alone, over one transformed model. Only the writing is joint.

use std::path::Path;

use super::{ConvertOptions, Plan, Report, digests, read_back};
use crate::error::{Error, Result};
use crate::exec::{self, Member};
use crate::model::{Format, Model};
use crate::ops::Original;
use crate::quant::mix;
use crate::quant::mix::Mix;
use crate::schemes;
use crate::store::Destination;

/// A conversion to a GGUF for each of several mixes, which has been checked and laid out.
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
pub struct SetPlan {
    plans: Vec<Plan>,
    originals: Vec<Original>,
}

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
        let quant = options.quant.clone().unwrap_or_else(|| mixes[0].into());
        let options = &options.clone().quant(quant.clone());
        let mut left = options.clone();
        let source = schemes::decoded(super::transformed(model, Format::GGUF, false, &mut left)?)?;

        let (mut plans, mut originals, mut faults) = (Vec::new(), Vec::new(), Vec::new());
        let all = mix::apply_each(source, &quant, mixes, Format::GGUF)?;
        for (mixed, destination) in all.into_iter().zip(destinations) {
            let (name, mut left) = (destination.to_string(), left.clone());
            let plan = mixed.and_then(|mut mixed| {
                originals = std::mem::take(&mut mixed.originals);
                let report = super::fitted(mixed, Format::GGUF, Some(&destination), &mut left)?;
                Plan::laid_out(model, destination, options, left, report)
            });
            match plan {
                Ok(plan) => plans.push(plan),
                Err(fault) => faults.push(fault.in_file(name)),
            }
        }
        Error::all(faults, "files of the set cannot be made")?;
        Ok(Self { plans, originals })
    }

    /// What running would write, for each mix in turn.
    pub fn reports(&self) -> impl Iterator<Item = &Report> {
        self.plans.iter().map(Plan::report)
    }

    /// Writes the files. None appears before all are whole.
    pub fn run(self) -> Result<Vec<Report>> {
        let Self { plans, originals } = self;
        let Plan { options, unchecked, .. } = &plans[0];
        let mut members = Vec::new();
        for plan @ Plan { destination, outputs, report, .. } in &plans {
            plan.check_room()?;
            members.push(Member { destination, outputs, tensors: report.tensors() });
        }
        digests::check(unchecked, &options.workers)?;
        let written =
            exec::stage_set(&originals, &members, options.publishing(), &options.workers)?;
        let (staged, errors): (Vec<_>, Vec<_>) = written.into_iter().unzip();

        // Before any reading back, which would count each finding again.
        let reports = Vec::from_iter(plans.iter().zip(errors).map(|(plan, errors)| {
            let mut report = plan.report.clone();
            report.errors = Some(errors);
            report.add_findings();
            report
        }));
        for (plan, staged) in plans.iter().zip(&staged).filter(|_| options.verify) {
            let start = plan.outputs.last().map_or("", |output| &output.name);
            let path = staged.folder().join(start);
            read_back::check(&path, &plan.destination, &plan.report.model, options)?;
        }
        staged.into_iter().try_for_each(|staged| staged.publish())?;
        Ok(reports)
    }
}

impl std::fmt::Debug for SetPlan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("SetPlan").field(&self.plans).finish()
    }
}

/// A GGUF file for each mix, all different, and at least one.
fn destinations(
    pattern: &Path,
    mixes: &[Mix],
    options: &ConvertOptions,
) -> Result<Vec<Destination>> {
    let refusal = |fault: &str| Error::invalid(fault).with_rule("set.options");
    let named = |text: &&str| text.contains("{quant}") || text.contains("{QUANT}");
    let Some(text) = pattern.to_str().filter(named) else {
        return Err(refusal("each mix needs a file of its own")
            .in_file(pattern.display())
            .with_hint("put {quant} in the name, as in 'model-{quant}.gguf'"));
    };
    if mixes.is_empty() || options.in_place {
        return Err(refusal("a set needs at least one mix, and cannot be written in place"));
    }
    if options.resume {
        return Err(
            refusal("a set of mixes cannot be resumed").with_hint("convert once for each mix")
        );
    }
    let destination = |(position, mix): (usize, &Mix)| {
        if mixes[..position].contains(mix) {
            return Err(refusal(&format!("the mix {mix} is named twice")));
        }
        let name = mix.to_string();
        let path = text.replace("{quant}", &name).replace("{QUANT}", &name.to_uppercase());
        let destination = Destination::new(Path::new(&path))?;
        destination.check_local("a set of mixes")?;
        if destination.format(options.format)? != Format::GGUF || destination.is_device() {
            return Err(refusal("a set of mixes is written as GGUF files")
                .in_file(path)
                .with_hint("for any other output, convert once for each mix"));
        }
        Ok(destination)
    };
    mixes.iter().enumerate().map(destination).collect()
}
