//! A conversion: its options, and how they become the library's.

use std::path::{Path, PathBuf};

use clap::Args;
use weighbridge::{
    ConvertOptions, EmbedType, Format, Lora, Merge, Model, OpenOptions, Plan, Report, SetPlan, Type,
};

use super::editing::{Editing, Layers};
use super::sharing::{Output, Sharing};
use crate::failure::{Failure, Outcome, exclude, need};
use crate::jobs::adapter::Adapter;
use crate::jobs::convert_report::{ConvertReport, distinct_notes};
use crate::jobs::host::{Digests, Host, Resources, SOURCE_HELP, SideFiles, Source};
use crate::jobs::quant::Quant;
use crate::units;

/// Convert a model to another format, casting or quantizing it on the way
#[derive(Args)]
pub struct Convert {
    /// The model to convert.
    #[arg(value_name = "SRC", help = SOURCE_HELP)]
    pub source: Source,

    /// Where to write: a file, whose extension names the format, or a Hugging Face folder, ending
    /// in /. Either may be at s3://. With --format, - is standard output
    #[arg(value_name = "DST")]
    pub destination: PathBuf,

    /// Write this format, whatever DST's extension
    #[arg(long)]
    pub format: Option<Format>,

    /// Store the weights as this type, such as f16, bf16 or f32. Quantized ones are decoded
    #[arg(long, value_name = "TYPE")]
    pub dtype: Option<Type>,

    /// How a .trit file stores the matrices that are not ternary; keep gives bf16 where the source
    /// has it [default: f32]
    #[arg(long, value_name = "f32|bf16|keep")]
    pub embed_dtype: Option<EmbedType>,

    /// Merge this LoRA adapter into the model: a PEFT or MLX folder, a GGUF, or a Fucina
    /// checkpoint. May be repeated
    #[arg(long, value_name = "PATH[:SCALE]")]
    pub lora: Vec<Adapter>,

    /// Keep the source's tensor names. llama.cpp cannot load a GGUF made from a folder this way
    #[arg(long)]
    pub raw: bool,

    /// Convert although the output would lose something. The error that refuses it gives NAME
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub allow_loss: Vec<String>,

    /// llama.cpp's name for the pre-tokenizer, where its structure is not recognised
    #[arg(long, value_name = "NAME")]
    pub pre_tokenizer: Option<String>,

    /// Take the config and the tokenizer from this folder, for weights that were saved without them
    #[arg(long, value_name = "FOLDER")]
    pub config: Option<PathBuf>,

    /// Take the tokenizer's files from this folder
    #[arg(long, value_name = "FOLDER")]
    pub tokenizer: Option<PathBuf>,

    /// Write the projector, llama.cpp's file for a vision or audio encoder, here [default:
    /// mmproj-NAME.gguf beside DST]
    #[arg(long, value_name = "FILE")]
    pub mmproj: Option<PathBuf>,

    /// Write only the text model
    #[arg(long)]
    pub no_mmproj: bool,

    /// The type of the projector's matrices [default: f16, or bf16 where that would overflow]
    #[arg(long, value_name = "f32|f16|bf16|q8_0")]
    pub mmproj_type: Option<Type>,

    /// If the format lacks a tensor's type, store its raw bytes, which weigh can convert back
    #[arg(long)]
    pub wrap: bool,

    /// Do not add the key in which weigh keeps what the format has no place for, such as a config
    #[arg(long)]
    pub no_envelope: bool,

    /// Split the output into files of at most this size
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    pub max_shard_size: Option<u64>,

    /// Start each tensor at a multiple of this many bytes
    #[arg(long, value_name = "N", value_parser = units::parse_size)]
    pub align: Option<u64>,

    /// Compress a .zt with seekable zstd
    #[arg(long)]
    pub compress: bool,

    /// For an adapter that is converted between PEFT and GGUF, the model that it was trained on.
    /// For a .zt, an older .zt, so that only what changed is stored
    #[arg(long, value_name = "BASE")]
    pub base: Option<Source>,

    /// Add the model to the existing .zt at DST, as its newest version
    #[arg(long)]
    pub append: bool,

    /// Read an hf:// source over the network, without saving it in the cache
    #[arg(long)]
    pub stream: bool,

    /// Print what would be written, and its size, but write nothing
    #[arg(long)]
    pub dry_run: bool,

    /// Read the output back and check every tensor, before it gets its name (on S3, after)
    #[arg(long)]
    pub verify: bool,

    /// Also write SHA256SUMS, a README.md with the table of files, and an Ollama Modelfile
    #[arg(long)]
    pub release: bool,

    /// Which other files belong to a model.
    #[command(flatten)]
    pub side_files: SideFiles,

    /// Whether the input's digests are checked.
    #[command(flatten)]
    pub digests: Digests,

    /// How the output is published.
    #[command(flatten)]
    pub output: Output,

    /// How to edit the model.
    #[command(flatten)]
    pub editing: Editing,

    /// How to quantize.
    #[command(flatten)]
    pub quant: Quant,

    /// Which part of the work this run does.
    #[command(flatten)]
    pub sharing: Sharing,

    /// How much of the machine it may use.
    #[command(flatten)]
    pub resources: Resources,
}

impl Convert {
    /// Runs it. A lone mix's error costs time, so it is reported only with `measure_error`.
    pub fn run(&self, measure_error: bool, host: &dyn Host) -> Outcome<ConvertReport> {
        self.run_with(None, measure_error, host)
    }

    /// A `merge` has yet to be given its other models, and the base.
    pub(super) fn run_with(
        &self,
        merge: Option<(Merge, &[Source])>,
        measure_error: bool,
        host: &dyn Host,
    ) -> Outcome<ConvertReport> {
        let adapters = self.lora.iter().map(|adapter| &adapter.source);
        let others = merge.iter().flat_map(|merge| merge.1).chain(&self.base).chain(adapters);
        let sources = Vec::from_iter(others.chain([&self.source]));
        self.check(&sources)?;
        let options = self.options(measure_error, host)?;
        let options = sources.iter().fold(options, |options, source| source.protected_in(options));
        let opening = self.digests.opening(host).stream(self.stream || self.dry_run);
        let open = |source: &Source| source.open(&opening, host);
        let own = self.config.iter().fold(opening.clone(), OpenOptions::config);
        let model = self.source.open(&self.side_files.added_to(own), host)?;
        let base = self.base.as_ref().map(open).transpose()?;
        let mut options = match merge {
            Some((merge, others)) => {
                let others = others.iter().map(open).collect::<Outcome<Vec<_>>>()?;
                options.merge(others.iter().fold(base.iter().fold(merge, Merge::base), Merge::with))
            }
            None => base.iter().fold(options, ConvertOptions::base),
        };
        for Adapter { source, scale } in &self.lora {
            let adapter = Lora::new(&open(source)?).scale(*scale);
            options = options.lora(adapter.allow_requantize(self.quant.allow_requantize));
        }
        if self.is_set() {
            let reports = self.run_set(&model, &options, host)?;
            return Ok(ConvertReport::of_set(&reports, &self.quant.mixes(), self.dry_run));
        }
        let report = self.run_one(&model, &options, host)?;
        Ok(ConvertReport::of(&report, self.quant.mixes().first(), self.dry_run))
    }

    pub(crate) fn is_piped(&self) -> bool {
        self.destination == Path::new("-")
    }

    /// Whether a set of mixes is asked for, be it of one.
    fn is_set(&self) -> bool {
        let name = self.destination.to_string_lossy();
        self.quant.mixes().len() > 1 || name.contains("{quant}") || name.contains("{QUANT}")
    }

    fn check(&self, sources: &[&Source]) -> Outcome<()> {
        let is_remote = |source: &&Source| matches!(source, Source::Path(path) if path.to_string_lossy().contains("://"));
        if self.stream && !sources.iter().any(is_remote) {
            let problem = "needs an hf:// source: a local file is always read in place";
            return Err(Failure::option("stream", problem));
        }
        let worker = ("worker", self.sharing.worker.is_some());
        let (finish, resume) = (("finish", self.sharing.finish), ("resume", self.sharing.resume));
        let shards = ("max_shard_size", self.max_shard_size.is_some());
        let base = ("base", self.base.is_some());
        exclude(worker, &[finish, ("dry_run", self.dry_run)])?;
        exclude(("append", self.append), &[worker, finish, resume, shards, base])?;
        exclude(("wrap", self.wrap), &[("no_envelope", self.no_envelope)])?;
        exclude(("keep_split", self.quant.keep_split), &[shards])?;
        self.quant.check()?;
        let opening = [
            ("config", self.config.is_some()),
            ("side_file", !self.side_files.side_file.is_empty()),
        ];
        if let (Source::Model(_), Some((option, _))) =
            (&self.source, opening.iter().find(|it| it.1))
        {
            return Err(Failure::option(
                option,
                "acts when a model is opened, and this one is open",
            ));
        }
        let quantizers =
            [("quant", !self.quant.mixes().is_empty()), ("lora", !self.lora.is_empty())];
        need(&[("allow_requantize", self.quant.allow_requantize)], &quantizers)?;
        if self.pre_tokenizer.as_deref() == Some("") {
            return Err(Failure::option("pre_tokenizer", "needs a name"));
        }
        if !self.is_piped() {
            return Ok(());
        }
        match [worker, finish, resume].into_iter().find(|option| option.1) {
            Some((option, _)) => Err(Failure::option(option, "needs a file or a folder to write")),
            None if self.format.is_none() => {
                Err(Failure::option("format", "is needed to write to standard output"))
            }
            None => Ok(()),
        }
    }

    fn options(&self, measure_error: bool, host: &dyn Host) -> Outcome<ConvertOptions> {
        let mut options = (self.output.options())
            .raw(self.raw)
            .no_mmproj(self.no_mmproj)
            .compress(self.compress)
            .append(self.append)
            .wrap(self.wrap)
            .envelope(!self.no_envelope)
            .verify(self.verify)
            .release(self.release)
            .measure_error(measure_error && !self.quant.mixes().is_empty())
            .resume(self.sharing.resume)
            .workers(self.resources.workers(host));
        options = self.editing.added_to(options)?;
        options = options.prune_layers(self.quant.prune_layers.iter().flat_map(Layers::numbers));
        for (key, value) in &self.quant.override_kv {
            options = options.override_kv(key, value.clone());
        }
        options = self.quant.tensor_type_file.iter().fold(options, ConvertOptions::protect);
        options = self.quant.quantization()?.into_iter().fold(options, ConvertOptions::quant);
        options = self.allow_loss.iter().fold(options, ConvertOptions::allow_loss);
        options = self.pre_tokenizer.iter().fold(options, ConvertOptions::pre_tokenizer);
        options = self.tokenizer.iter().fold(options, ConvertOptions::tokenizer);
        options = self.mmproj.iter().fold(options, ConvertOptions::mmproj);
        options = self.mmproj_type.into_iter().fold(options, ConvertOptions::mmproj_type);
        options = self.format.into_iter().fold(options, ConvertOptions::format);
        options = self.dtype.into_iter().fold(options, ConvertOptions::dtype);
        options = self.embed_dtype.into_iter().fold(options, ConvertOptions::embed_dtype);
        options = self.max_shard_size.into_iter().fold(options, ConvertOptions::max_shard_size);
        Ok(self.align.into_iter().fold(options, ConvertOptions::align))
    }

    fn run_one(&self, model: &Model, options: &ConvertOptions, host: &dyn Host) -> Outcome<Report> {
        if let Some(format) = self.format.filter(|_| self.is_piped() && !self.dry_run) {
            let report = weighbridge::write(model, format, host.standard_output()?, options)?;
            host.notes(report.notes());
            return Ok(report);
        }
        let run = |plan: Plan| match self.sharing.worker {
            Some((worker, workers)) => plan.write_shards(worker, workers),
            None if self.sharing.finish => plan.finish(),
            None => plan.run(),
        };
        let plan = Plan::new(model, &self.destination, options)?;
        run_plan(plan, (!self.dry_run).then_some(&self.destination), run, host)
    }

    fn run_set(
        &self,
        model: &Model,
        options: &ConvertOptions,
        host: &dyn Host,
    ) -> Outcome<Vec<Report>> {
        let plan = SetPlan::new(model, &self.destination, &self.quant.mixes(), options)?;
        let told = distinct_notes(plan.reports());
        host.notes(&told);
        if self.dry_run {
            return Ok(plan.reports().cloned().collect());
        }
        host.before_writing(&self.destination)?;
        let reports = match self.sharing.worker {
            Some((worker, workers)) => plan.write_shards(worker, workers),
            None if self.sharing.finish => plan.finish(),
            None => plan.run(),
        }?;
        let mut notes = distinct_notes(reports.iter());
        notes.retain(|note| !told.contains(note));
        host.notes(&notes);
        Ok(reports)
    }
}

/// Tells the plan's notes, has `run` carry it out, and tells the rest. Without a `destination` it
/// is a dry run.
pub(crate) fn run_plan(
    plan: Plan,
    destination: Option<&Path>,
    run: impl FnOnce(Plan) -> weighbridge::Result<Report>,
    host: &dyn Host,
) -> Outcome<Report> {
    host.notes(plan.report().notes());
    let Some(destination) = destination else { return Ok(plan.report().clone()) };
    let told = plan.report().notes().len();
    host.before_writing(destination)?;
    let report = run(plan)?;
    host.notes(&report.notes()[told..]);
    Ok(report)
}
