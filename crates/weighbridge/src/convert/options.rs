//! What a caller can ask of a conversion.

use std::path::PathBuf;

use super::Merge;
use crate::arch;
use crate::exec::Workers;
use crate::lora::Lora;
use crate::model::{Format, Model, Type, Value};
use crate::quant::mix::Quantization;
use crate::quant::{EmbedType, Ptqtp, Transcode};

/// Options for [`convert`](super::convert), [`write`](super::write) and [`Plan`](super::Plan). By
/// default no value changes and nothing is replaced.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ConvertOptions {
    pub(super) format: Option<Format>,
    pub(super) dtype: Option<Type>,
    pub(super) embed_dtype: Option<EmbedType>,
    pub(super) quant: Option<Quantization>,
    pub(super) loras: Vec<Lora>,
    pub(super) merge: Option<Merge>,
    pub(super) excluded: Vec<String>,
    pub(super) renames: Vec<(String, String)>,
    pub(super) pruned: Vec<u64>,
    pub(super) chat_template: Option<String>,
    pub(super) overrides: Vec<(String, Value)>,
    pub(super) ptqtp: Option<Ptqtp>,
    pub(super) transcode: Transcode,
    pub(super) raw: bool,
    pub(super) allow_loss: Vec<String>,
    pub(super) pre_tokenizer: Option<String>,
    pub(super) tokenizer: Option<PathBuf>,
    pub(super) mmproj: Option<PathBuf>,
    pub(super) no_mmproj: bool,
    pub(super) mmproj_type: Option<Type>,
    pub(super) max_shard_size: Option<u64>,
    pub(super) align: Option<u64>,
    pub(super) compress: bool,
    pub(super) wrap: bool,
    pub(super) no_envelope: bool,
    pub(super) protected: Vec<PathBuf>,
    pub(super) measure_error: bool,
    pub(super) base: Option<Model>,
    pub(super) append: bool,
    pub(super) verify: bool,
    pub(super) release: bool,
    pub(super) in_place: bool,
    pub(super) force: bool,
    pub(super) resume: bool,
    pub(super) skip_sync: bool,
    pub(super) workers: Workers,
}

impl ConvertOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Writes this format, whatever the destination's extension.
    pub fn format(mut self, format: Format) -> Self {
        self.format = Some(format);
        self
    }

    /// Casts every float tensor, and decodes every quantized one, to this float type. Integers are
    /// left alone.
    pub fn dtype(mut self, dtype: Type) -> Self {
        self.dtype = Some(dtype);
        self
    }

    /// Quantizes with a [`Mix`](crate::Mix), or a [`Quantization`] made from one. It comes after
    /// [`dtype`](Self::dtype).
    pub fn quant(mut self, quant: impl Into<Quantization>) -> Self {
        self.quant = Some(quant.into());
        self
    }

    /// How a `.trit` file stores its dense matrices. Any other format refuses this option.
    pub fn embed_dtype(mut self, embed_dtype: EmbedType) -> Self {
        self.embed_dtype = Some(embed_dtype);
        self
    }

    /// Merges an adapter, before any other change. Call it once for each. Without
    /// [`dtype`](Self::dtype) or [`quant`](Self::quant), a merged tensor keeps its type.
    pub fn lora(mut self, adapter: Lora) -> Self {
        self.loras.push(adapter);
        self
    }

    /// Merges the model with others, before any adapter. Without [`dtype`](Self::dtype), a merged
    /// tensor is rounded to the type that it has in the model; one that is quantized there becomes
    /// `f16` in a GGUF and otherwise `bf16`.
    pub fn merge(mut self, merge: Merge) -> Self {
        self.merge = Some(merge);
        self
    }

    /// Leaves out the source's tensors whose names contain `pattern`, or match it if it has `*` or
    /// `?`. Call it once for each. A pattern that matches nothing is refused.
    pub fn exclude(mut self, pattern: impl Into<String>) -> Self {
        self.excluded.push(pattern.into());
        self
    }

    /// Replaces each match of `regex` in the source's tensor names by `text`, in which `$1` is the
    /// first group. Renames act in turn, after [`exclude`](Self::exclude). One that matches nothing
    /// is refused.
    pub fn rename(mut self, regex: impl Into<String>, text: impl Into<String>) -> Self {
        self.renames.push((regex.into(), text.into()));
        self
    }

    /// Leaves these layers out, renumbers the rest, and updates the config or the keys. It is
    /// refused where a layer would then compute something else.
    pub fn prune_layers(mut self, layers: impl IntoIterator<Item = u64>) -> Self {
        self.pruned.extend(layers);
        self
    }

    /// Replaces the model's chat templates. `text` is Jinja, or JSON with a `chat_template`.
    pub fn chat_template(mut self, text: impl Into<String>) -> Self {
        self.chat_template = Some(text.into());
        self
    }

    /// Sets a key of the output, or of a GGUF before it becomes a checkpoint.
    pub fn override_kv(mut self, key: impl Into<String>, value: impl Into<Value>) -> Self {
        self.overrides.push((key.into(), value.into()));
        self
    }

    /// Replaces weight matrices by ternary planes. It excludes [`quant`](Self::quant) and
    /// [`transcode`](Self::transcode).
    pub fn ptqtp(mut self, ptqtp: Ptqtp) -> Self {
        self.ptqtp = Some(ptqtp);
        self
    }

    /// Gives every weight matrix of a GGUF one type, as Fucina's exporter does. Norms, and rows that
    /// are no whole blocks, keep theirs; a quantized matrix is refused. `None` is the default.
    pub fn transcode(mut self, dtype: Option<Type>) -> Self {
        self.transcode.all = dtype;
        self
    }

    /// Overrides [`transcode`](Self::transcode) for `*_exps.weight`, which may be quantized already.
    /// `None` keeps their types.
    pub fn transcode_experts(mut self, dtype: Option<Type>) -> Self {
        self.transcode.experts = Some(dtype);
        self
    }

    /// Keeps the model's own tensor names instead of mapping it to its architecture.
    pub fn raw(mut self, raw: bool) -> Self {
        self.raw = raw;
        self
    }

    /// Carries a tensor that the format cannot hold as `u8`, with its description in the envelope,
    /// so that opening the output gives it back exactly. Other programs see only bytes.
    pub fn wrap(mut self, wrap: bool) -> Self {
        self.wrap = wrap;
        self
    }

    /// Whether what the format cannot say natively, such as wire types and side files, is kept in
    /// the key `weighbridge.envelope`. It is on by default; without it, the notes list the losses.
    pub fn envelope(mut self, envelope: bool) -> Self {
        self.no_envelope = !envelope;
        self
    }

    /// Converts in spite of a loss that would be refused, by the name that the refusal gives it.
    /// Call it once for each. A name that no loss has is refused.
    pub fn allow_loss(mut self, setting: impl Into<String>) -> Self {
        self.allow_loss.push(setting.into());
        self
    }

    /// Gives llama.cpp's name for the pre-tokenizer, instead of telling it from its structure.
    pub fn pre_tokenizer(mut self, name: impl Into<String>) -> Self {
        self.pre_tokenizer = Some(name.into());
        self
    }

    /// Takes the tokenizer's files from this folder, in place of any that the model has.
    pub fn tokenizer(mut self, folder: impl Into<PathBuf>) -> Self {
        self.tokenizer = Some(folder.into());
        self
    }

    /// Writes a multimodal model's projector to this file, instead of to `mmproj-NAME.gguf` beside
    /// the output. A model that has none is then refused.
    pub fn mmproj(mut self, file: impl Into<PathBuf>) -> Self {
        self.mmproj = Some(file.into());
        self
    }

    /// Leaves a multimodal model's projector out.
    pub fn no_mmproj(mut self, no_mmproj: bool) -> Self {
        self.no_mmproj = no_mmproj;
        self
    }

    /// The type of the projector's matrices: `f32`, `f16`, `bf16` or `q8_0`. By default they are
    /// `f16`, or `bf16` where that would overflow.
    pub fn mmproj_type(mut self, dtype: Type) -> Self {
        self.mmproj_type = Some(dtype);
        self
    }

    /// Splits the weights into files of at most `bytes`. A larger tensor gets a file to itself.
    pub fn max_shard_size(mut self, bytes: u64) -> Self {
        self.max_shard_size = Some(bytes);
        self
    }

    /// Starts each tensor at a multiple of `bytes`.
    pub fn align(mut self, bytes: u64) -> Self {
        self.align = Some(bytes);
        self
    }

    /// Compresses each part of a `.zt` with seekable zstd.
    pub fn compress(mut self, compress: bool) -> Self {
        self.compress = compress;
        self
    }

    /// Writes a `.zt` overlay, which stores only the parts that `base`, an opened `.zt`, lacks.
    /// For a PEFT adapter on its way to GGUF, `base` is instead the model that it adapts.
    pub fn base(mut self, base: &Model) -> Self {
        self.base = Some(base.clone());
        self
    }

    /// Adds the model to the existing `.zt` at the destination, as a new generation. Tensors, keys
    /// and side files replace those of their names, and the rest stay.
    pub fn append(mut self, append: bool) -> Self {
        self.append = append;
        self
    }

    /// Replaces an existing destination, unless it is one of the inputs.
    pub fn force(mut self, force: bool) -> Self {
        self.force = force;
        self
    }

    /// Keeps the shards that an earlier attempt at the same plan finished, and refuses those of
    /// another plan. Shards that this attempt finishes outlast its failure.
    pub fn resume(mut self, resume: bool) -> Self {
        self.resume = resume;
        self
    }

    /// Lets the destination be the one file that the model was read from. It is replaced only once
    /// the new file is whole, and not if another program has replaced it meanwhile. Of a split GGUF,
    /// only the keys can change, and only the first part is replaced.
    pub fn in_place(mut self, in_place: bool) -> Self {
        self.in_place = in_place;
        self
    }

    /// Reads the output back before publishing it: it must pass [`verify`](fn@crate::verify) and
    /// hold the planned tensors, which are computed again for this.
    pub fn verify(mut self, verify: bool) -> Self {
        self.verify = verify;
        self
    }

    /// Also writes `SHA256SUMS`, a `README.md` with the table of files and, if Ollama can load the
    /// output, a `Modelfile`. They are published with the outputs, which are hashed as they are
    /// written.
    pub fn release(mut self, release: bool) -> Self {
        self.release = release;
        self
    }

    /// Whether to wait until the output is on the disk. It is on by default; without it, a power
    /// cut soon afterwards can damage the output.
    pub fn sync(mut self, sync: bool) -> Self {
        self.skip_sync = !sync;
        self
    }

    /// Sets threads, memory and the progress listener.
    pub fn workers(mut self, workers: Workers) -> Self {
        self.workers = workers;
        self
    }

    /// Has a mix's [`relative_error`](super::Report::relative_error) measured, which takes a little
    /// time. A [`SetPlan`](super::SetPlan) always measures it.
    pub fn measure_error(mut self, measure_error: bool) -> Self {
        self.measure_error = measure_error;
        self
    }

    /// Names one more file that the caller has read for this job, and that no output may replace.
    pub fn protect(mut self, file: impl Into<PathBuf>) -> Self {
        self.protected.push(file.into());
        self
    }

    pub(super) fn for_mapping(&self) -> arch::Options {
        arch::Options {
            allow_loss: self.allow_loss.clone(),
            pre_tokenizer: self.pre_tokenizer.clone(),
            ..arch::Options::default()
        }
    }

    pub(super) fn allows(&self, loss: &str) -> bool {
        self.allow_loss.iter().any(|allowed| allowed == loss)
    }
}
