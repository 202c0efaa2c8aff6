//! `weigh convert`: the flags. `summary` prints the outcome.

mod jobs;
mod lora;
mod quant;
mod set;
pub(super) mod summary;

use std::path::{Path, PathBuf};
use std::time::Instant;

use clap::Args;
use weighbridge::{ConvertOptions, EmbedType, Format, Plan, Report, SetPlan, Type};

use crate::args::{self, OutputArgs, SOURCE_HELP, WorkerArgs};
use crate::console::{Console, binary_stdout};
use crate::failure::{Answer, Failure, Outcome};
use crate::units;

/// Convert a model to another format, casting or quantizing it on the way
#[derive(Args)]
pub(crate) struct Convert {
    #[arg(value_name = "SRC", help = SOURCE_HELP)]
    source: PathBuf,

    /// A file, whose extension names the format; a folder, ending in /; either at s3://; or - with --format
    #[arg(value_name = "DST")]
    destination: PathBuf,

    /// Write this format, whatever DST's extension
    #[arg(long)]
    format: Option<Format>,

    /// Cast every float tensor, and decode every quantized one, to this type
    #[arg(long, value_name = "TYPE")]
    dtype: Option<Type>,

    /// How a .trit file stores dense matrices; keep gives bf16 where the source is [default: f32]
    #[arg(long, value_name = "f32|bf16|keep")]
    embed_dtype: Option<EmbedType>,

    /// Merge this adapter: a PEFT folder, a GGUF adapter or a Fucina checkpoint; may be repeated
    #[arg(long, value_name = "PATH[:SCALE]")]
    lora: Vec<PathBuf>,

    /// Keep the model's own tensor names instead of mapping its architecture
    #[arg(long)]
    raw: bool,

    /// Convert although GGUF cannot express this setting of the model
    #[arg(long, value_name = "SETTING", value_delimiter = ',')]
    allow_loss: Vec<String>,

    /// llama.cpp's name for the pre-tokenizer, where its structure is not recognised
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pre_tokenizer: Option<String>,

    /// Take the tokenizer's files from this folder
    #[arg(long, value_name = "FOLDER")]
    tokenizer: Option<PathBuf>,

    /// Carry tensors that the format cannot hold as bytes, to come back exactly
    #[arg(long, conflicts_with = "no_envelope")]
    wrap: bool,

    /// Leave out what the format cannot say natively, instead of keeping it in one extra key
    #[arg(long)]
    no_envelope: bool,

    /// Split the output into files of at most this size
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    max_shard_size: Option<u64>,

    /// Start each tensor at a multiple of this many bytes
    #[arg(long, value_name = "N", value_parser = units::parse_size)]
    align: Option<u64>,

    /// Compress a .zt with seekable zstd
    #[arg(long)]
    compress: bool,

    /// Write a .zt overlay that stores only what this .zt lacks; or the model that a PEFT
    /// adapter adapts, to write a GGUF adapter
    #[arg(long, value_name = "BASE", conflicts_with = "append")]
    base: Option<PathBuf>,

    /// Add to the existing .zt at DST, as a new generation
    #[arg(long, conflicts_with = "max_shard_size")]
    append: bool,

    /// Read an hf:// source in place, without filling the cache
    #[arg(long)]
    stream: bool,

    /// Print the plan and its size, and write nothing
    #[arg(long)]
    dry_run: bool,

    /// Read the output back and compare it with the plan before publishing it
    #[arg(long)]
    verify: bool,

    #[command(flatten)]
    output: OutputArgs,

    #[command(flatten)]
    quant: quant::QuantArgs,

    #[command(flatten)]
    jobs: jobs::JobArgs,

    #[command(flatten)]
    workers: WorkerArgs,
}

impl Convert {
    pub(crate) fn streams(&self) -> bool {
        self.stream || self.dry_run
    }

    pub(crate) fn run(self, console: &Console) -> Outcome {
        let started = Instant::now();
        let options =
            given(self.options(console), self.quant.quantization()?, ConvertOptions::quant);
        let is_piped = self.destination == Path::new("-");
        if is_piped && (self.format.is_none() || (self.output.json && !self.dry_run)) {
            return Err(Failure::usage("writing to standard output needs --format, and no --json"));
        }
        if self.jobs.is_given() && (is_piped || set::is_asked(&self.destination, &self.quant.quant))
        {
            return Err(Failure::usage(
                "--worker, --finish and --resume need one file or folder as DST",
            ));
        }
        let model = args::open(&self.source, console)?;
        let base = self.base.as_deref().map(|base| args::open(base, console)).transpose()?;
        let mut options = given(options, base.as_ref(), ConvertOptions::base);
        for argument in &self.lora {
            let adapter = lora::open(argument, console)?;
            options = options.lora(adapter.allow_requantize(self.quant.allow_requantize));
        }
        let mixes = &self.quant.quant;
        if set::is_asked(&self.destination, mixes) {
            let (dry_run, json, is_weighted) =
                (self.dry_run, self.output.json, self.quant.imatrix.is_some());
            let plan = SetPlan::new(&model, &self.destination, mixes, &options)?;
            return set::Set { mixes, is_weighted, dry_run, json, started }.run(plan, console);
        }
        let report = match self.format {
            Some(format) if is_piped && !self.dry_run => {
                let report = weighbridge::write(&model, format, binary_stdout()?, &options)?;
                console.notes(report.notes());
                report
            }
            _ => {
                let plan = Plan::new(&model, &self.destination, &options)?;
                run_plan(plan, self.dry_run, |plan| self.jobs.run(plan), console)?
            }
        };
        match (self.output.json, self.dry_run) {
            (true, _) => console.json(&summary::json(&report, self.dry_run)),
            (false, true) => console.print(&summary::plan(&report)),
            (false, false) => {
                let took = started.elapsed();
                let whole = || summary::closing(&report, took);
                console.summary(&self.jobs.closing(&report, took).unwrap_or_else(whole), is_piped)
            }
        }?;
        Ok(Answer::Yes)
    }

    fn options(&self, console: &Console) -> ConvertOptions {
        let mut options = self
            .output
            .options()
            .raw(self.raw)
            .compress(self.compress)
            .append(self.append)
            .wrap(self.wrap)
            .envelope(!self.no_envelope)
            .verify(self.verify)
            .resume(self.jobs.resume)
            .workers(self.workers.workers(console));
        options = self.allow_loss.iter().fold(options, ConvertOptions::allow_loss);
        options = given(options, self.pre_tokenizer.as_ref(), ConvertOptions::pre_tokenizer);
        options = given(options, self.tokenizer.as_ref(), ConvertOptions::tokenizer);
        options = given(options, self.format, ConvertOptions::format);
        options = given(options, self.dtype, ConvertOptions::dtype);
        options = given(options, self.embed_dtype, ConvertOptions::embed_dtype);
        options = given(options, self.max_shard_size, ConvertOptions::max_shard_size);
        options = given(options, self.align, ConvertOptions::align);
        options
    }
}

/// Prints the plan's notes and, unless it is a dry run, has `run` carry it out and prints the rest.
pub(super) fn run_plan(
    plan: Plan,
    dry_run: bool,
    run: impl FnOnce(Plan) -> weighbridge::Result<Report>,
    console: &Console,
) -> Outcome<Report> {
    console.notes(plan.report().notes());
    if dry_run {
        return Ok(plan.report().clone());
    }
    let told = plan.report().notes().len();
    console.stop_cleanly_on_interrupt()?;
    let report = run(plan)?;
    console.notes(&report.notes()[told..]);
    Ok(report)
}

/// Sets an option if its flag was given.
fn given<O, T>(options: O, flag: Option<T>, set: impl FnOnce(O, T) -> O) -> O {
    match flag {
        Some(value) => set(options, value),
        None => options,
    }
}
