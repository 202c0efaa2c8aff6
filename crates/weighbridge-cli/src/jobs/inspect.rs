//! `stats` and `id`, each with its report.

use clap::Args;
use serde::Serialize;
use weighbridge::{DigestAlgorithm, Part, Tensor};

use super::host::{Digests, Host, PATTERN_HELP, Resources, SOURCE_HELP, Source, name_filter};
use crate::failure::Outcome;

/// Show each tensor's range, mean, deviation, zeros, non-finite values and histogram
#[derive(Args)]
pub struct Stats {
    /// The model to summarise.
    #[arg(value_name = "SRC", help = SOURCE_HELP)]
    pub source: Source,

    /// Which of its tensors.
    #[arg(help = PATTERN_HELP)]
    pub pattern: Option<String>,

    /// Whether the input's digests are checked.
    #[command(flatten)]
    pub digests: Digests,

    /// How much of the machine it may use.
    #[command(flatten)]
    pub resources: Resources,
}

/// The figures of each tensor that [`Stats`] chose.
#[derive(Serialize)]
pub struct StatsReport {
    pub(crate) tensors: Vec<TensorStats>,
}

#[derive(Serialize)]
pub(crate) struct TensorStats {
    pub(crate) name: String,
    #[serde(rename = "type")]
    dtype: String,
    #[serde(skip)]
    pub(crate) storage: String,
    shape: Vec<u64>,
    pub(crate) min: Option<f64>,
    pub(crate) max: Option<f64>,
    pub(crate) mean: Option<f64>,
    pub(crate) deviation: Option<f64>,
    pub(crate) zeros: u64,
    pub(crate) nans: u64,
    pub(crate) infinities: u64,
    pub(crate) histogram: Vec<u64>,
}

impl Stats {
    /// Runs it.
    pub fn run(&self, host: &dyn Host) -> Outcome<StatsReport> {
        let stored = self.source.open(&self.digests.opening(host), host)?;
        let model = stored.with_training_state()?.decoded()?;
        let is_wanted = name_filter(self.pattern.as_deref());
        let tensors = model.tensors().iter().filter(|tensor| is_wanted(tensor.name()));
        let workers = self.resources.workers(host);
        let parts = Vec::from_iter(tensors.clone().flat_map(Tensor::parts));
        let stats = model
            .with_checks(&parts, &workers, || weighbridge::stats(tensors.clone(), &workers))?;
        let rows = tensors.zip(stats).map(|(tensor, stats)| TensorStats {
            name: tensor.name().to_owned(),
            dtype: tensor.dtype().to_string(),
            storage: tensor.storage(),
            shape: tensor.shape().to_vec(),
            min: stats.min,
            max: stats.max,
            mean: stats.mean,
            deviation: stats.deviation,
            zeros: stats.zeros,
            nans: stats.nans,
            infinities: stats.infinities,
            histogram: stats.histogram,
        });
        Ok(StatsReport { tensors: rows.collect() })
    }
}

/// Print a digest of the tensors that is the same in every format. It leaves keys and side files
/// out, and trusts the digests that a file states, which verify checks
#[derive(Args)]
pub struct Id {
    /// The model to identify.
    #[arg(value_name = "SRC", help = SOURCE_HELP)]
    pub source: Source,

    /// Hash the tensors' bytes with xxh3, which is fast, or sha256, which cannot be forged
    /// [default: as a .zt states, else xxh3]
    #[arg(long, value_name = "ALGORITHM")]
    pub parts: Option<DigestAlgorithm>,

    /// Hash the whole with this
    #[arg(long, default_value_t = DigestAlgorithm::SHA256)]
    pub algorithm: DigestAlgorithm,

    /// How much of the machine it may use.
    #[command(flatten)]
    pub resources: Resources,
}

/// A model's identity, and how its parts were hashed.
#[derive(Serialize)]
pub struct IdReport {
    pub(crate) id: String,
    parts: String,
}

impl Id {
    /// Runs it.
    pub fn run(&self, host: &dyn Host) -> Outcome<IdReport> {
        let model = self.source.open(&host.opening(), host)?;
        let id =
            weighbridge::id_by(&model, self.parts, self.algorithm, &self.resources.workers(host))?;
        // A zip archive's CRC-32 is too weak to stand for a part.
        let stated = model.tensors().iter().flat_map(Tensor::parts).filter_map(Part::digest);
        let stated = stated.filter_map(|digest| Some(digest.to_string().split_once(':')?.0.into()));
        let mut names = self.parts.iter().map(ToString::to_string).chain(stated);
        let parts = names.find(|name| name != "crc32").unwrap_or(DigestAlgorithm::XXH3.to_string());
        Ok(IdReport { id: id.to_string(), parts })
    }
}
