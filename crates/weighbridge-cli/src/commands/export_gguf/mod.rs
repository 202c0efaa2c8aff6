//! `weigh export-gguf`: the flags of Fucina's exporter, resolved into a conversion.

mod memory;
mod report;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::Args;
use weighbridge::{ConvertOptions, Format, Lora, Model, Plan, Ptqtp, Type};

use self::memory::MemoryWatch;
use crate::console::Console;
use crate::failure::{Answer, Failure, Outcome};
use crate::jobs::{self, Digests, Host, Output, Resources, Source};

const DEFAULT_PLANES: usize = 2;

/// A type, or none for `verbatim`.
#[derive(Clone, Copy)]
struct Mode(Option<Type>);

/// Copy, quantize or merge adapters into a GGUF, with the flags of Fucina's exporter
#[derive(Args)]
pub(crate) struct ExportGguf {
    /// The model: a GGUF, or any part of a split one
    #[arg(long, value_name = "PATH")]
    from_gguf: PathBuf,

    /// The GGUF to write
    #[arg(long, value_name = "PATH", required_unless_present = "dry_run")]
    out: Option<PathBuf>,

    /// The type of every matrix: verbatim, f32, f16, bf16, q8_0, q4_k, q5_k, q6_k or tq2_0
    #[arg(long, value_name = "MODE", default_value = "verbatim", value_parser = parse_mode)]
    dtype: Mode,

    /// The type of the *_exps.weight tensors, which may be quantized already
    #[arg(long, value_name = "MODE", value_parser = parse_mode)]
    experts_dtype: Option<Mode>,

    /// Merge these Fucina adapters: a checkpoint folder, or a safetensors file
    #[arg(long, value_name = "DIR_OR_FILE")]
    adapters: Option<PathBuf>,

    /// The adapters' alpha, as in training
    #[arg(long, value_name = "F", allow_negative_numbers = true)]
    alpha: Option<f32>,

    /// Replace matrices by K ternary planes: 1, 2 or 3 [default: 2]
    #[arg(long, value_name = "K", require_equals = true)]
    ptqtp: Option<Option<usize>>,

    /// The same as --ptqtp=K
    #[arg(long, value_name = "K")]
    ptqtp_planes: Option<usize>,

    /// Lock the planes' scales to the ratio 3; implies --ptqtp
    #[arg(long)]
    ptqtp_tie: bool,

    /// Quantize only names that contain one of these, embeddings and head included
    #[arg(long, value_name = "SUB[,SUB]", value_delimiter = ',')]
    ptqtp_include: Vec<String>,

    /// Never quantize names that contain one of these
    #[arg(long, value_name = "SUB[,SUB]", value_delimiter = ',')]
    ptqtp_exclude: Vec<String>,

    /// Export although this is lost; the refusal gives its name
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    allow_loss: Vec<String>,

    /// With --ptqtp, print the plan for each tensor and write nothing
    #[arg(long)]
    dry_run: bool,

    #[command(flatten)]
    digests: Digests,

    #[command(flatten)]
    output: Output,

    /// Print the summary as JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    resources: Resources,
}

fn parse_mode(text: &str) -> Result<Mode, String> {
    match text {
        "verbatim" => Ok(Mode(None)),
        _ => text.parse().map(|dtype| Mode(Some(dtype))).map_err(|_| "this is no type".to_owned()),
    }
}

impl ExportGguf {
    pub(crate) fn run(self, console: &Console) -> Outcome {
        let ptqtp = self.ptqtp();
        self.check_modes(ptqtp.is_some()).map_err(Failure::usage)?;
        let source = Source::Path(self.from_gguf.clone());
        let model = source.open(&self.digests.opening(console), console)?;
        if model.format() != Some(Format::GGUF) {
            let path = self.from_gguf.display();
            return Err(Failure::usage(format!(
                "{path} is no GGUF; weigh convert takes other formats"
            )));
        }
        let memory = Arc::new(MemoryWatch::default());
        let (watch, listener) = (memory.clone(), console.listener());
        let workers = self.resources.workers(console).progress(move |progress| {
            watch.sample();
            listener(progress.done, progress.total)
        });
        let mut options = source
            .protected_in(self.output.options())
            .format(Format::GGUF)
            .raw(true)
            .transcode(self.dtype.0)
            .workers(workers);
        options = self.allow_loss.iter().fold(options, ConvertOptions::allow_loss);
        if let Some(Mode(dtype)) = self.experts_dtype {
            options = options.transcode_experts(dtype);
        }
        if let Some(ptqtp) = ptqtp {
            options = options.ptqtp(ptqtp);
        }
        let adapter = self.adapter(console)?;
        if let Some(adapter) = &adapter {
            options = options.lora(Lora::new(adapter));
        }

        let out = self.out.as_deref().unwrap_or(Path::new("dry-run.gguf"));
        let plan = Plan::new(&model, out, &options).map_err(reworded)?;
        let written = jobs::run_plan(plan, (!self.dry_run).then_some(out), Plan::run, console)?;
        let is_merged = |name: &&str| name.ends_with(".lora_a");
        let merged = adapter.iter().flat_map(Model::tensors).map(|t| t.name()).filter(is_merged);
        let paths = (&*self.from_gguf, self.out.as_deref());
        let report =
            report::Report::new(paths, self.dry_run, &model, &written, merged.count(), &memory);
        match (self.json, self.dry_run) {
            (true, _) => console.json(&report),
            (false, true) => console.print(&report.plan()),
            (false, false) => console.summary(&report.closing(), false),
        }?;
        Ok(Answer::Yes)
    }

    fn ptqtp(&self) -> Option<Ptqtp> {
        let has_filter = !(self.ptqtp_include.is_empty() && self.ptqtp_exclude.is_empty());
        let is_asked = self.ptqtp.is_some() || self.ptqtp_planes.is_some() || self.ptqtp_tie;
        let planes = self.ptqtp_planes.or(self.ptqtp.flatten()).unwrap_or(DEFAULT_PLANES);
        let ptqtp = (is_asked || has_filter).then(|| Ptqtp::new(planes).tied(self.ptqtp_tie))?;
        let include = self.ptqtp_include.iter().filter(|text| !text.is_empty());
        let exclude = self.ptqtp_exclude.iter().filter(|text| !text.is_empty());
        let ptqtp = include.fold(ptqtp, |ptqtp, text| ptqtp.include(text));
        Some(exclude.fold(ptqtp, |ptqtp, text| ptqtp.exclude(text)))
    }

    fn check_modes(&self, is_ptqtp: bool) -> Result<(), &'static str> {
        let (transcodes, merges) =
            (self.dtype.0.is_some() || self.experts_dtype.is_some(), self.adapters.is_some());
        if merges && transcodes {
            Err("--adapters cannot be combined with --dtype or --experts-dtype: merge, then \
                 transcode; or do both with weigh convert --lora")
        } else if merges && self.alpha.is_none() {
            Err("--adapters needs --alpha, which the file does not store; Fucina trains with 16")
        } else if !merges && self.alpha.is_some() {
            Err("--alpha needs --adapters")
        } else if is_ptqtp && (transcodes || merges) {
            Err("--ptqtp cannot be combined with --dtype, --experts-dtype or --adapters")
        } else if self.ptqtp.flatten().zip(self.ptqtp_planes).is_some_and(|(a, b)| a != b) {
            Err("--ptqtp=K and --ptqtp-planes give different numbers of planes")
        } else if self.dry_run && !is_ptqtp {
            Err("--dry-run needs --ptqtp")
        } else {
            Ok(())
        }
    }

    fn adapter(&self, console: &Console) -> Outcome<Option<Model>> {
        let Some((path, alpha)) = self.adapters.as_ref().zip(self.alpha) else { return Ok(None) };
        let file = if path.is_dir() { path.join("adapters.safetensors") } else { path.clone() };
        let mut adapter = Source::Path(file).open(&self.digests.opening(console), console)?;
        adapter.metadata_mut().set("adapter.lora.alpha", alpha);
        Ok(Some(adapter))
    }
}

/// The library's advice for a quantized base names a flag that this command lacks.
fn reworded(error: weighbridge::Error) -> Failure {
    match (error.rule(), error.tensor()) {
        (Some(rule @ "lora.quantized_base"), Some(tensor)) => Failure::usage(format!(
            "tensor '{tensor}' is quantized: merge into an f32, f16 or bf16 base, then transcode \
             with --dtype [{rule}]"
        )),
        _ => error.into(),
    }
}
