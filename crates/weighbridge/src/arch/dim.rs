//! The lengths of axes, from a config.

use super::config::Config;
use crate::error::Result;
use crate::model::limits::{self, Limit};

/// For sizes that size memory too. The weights are no check on them, since a broadcast or
/// compressed tensor can have any shape.
fn within(limit: Limit, size: u64) -> Result<u64> {
    limit.check(size).map(|()| size).map_err(|error| error.in_file(super::config::FILE))
}

/// The length of an axis, in the config's terms.
#[derive(Clone, Copy)]
pub(super) enum Dim {
    Vocabulary,
    Positions,
    TokenTypes,
    Hidden,
    Heads,
    HeadSize,
    /// The part of a head that the rope turns.
    Rotary,
    Query,
    KeyValue,
    QueryKeyValue,
    FeedForward,
    GateAndUp,
    Experts,
    ExpertFeedForward,
    Constant(u64),
    Setting(&'static str),
    Sum(&'static [Dim]),
    Product(&'static [Dim]),
    /// One that differs from layer to layer.
    ByLayer(fn(&Config, u64) -> Result<u64>),
}

impl Config {
    pub(super) fn dim(&self, dim: Dim) -> Result<u64> {
        self.dim_in_layer(dim, 0)
    }

    pub(super) fn dim_in_layer(&self, dim: Dim, layer: u64) -> Result<u64> {
        let fold = |dims: &[Dim], start, step: fn(u64, u64) -> u64| {
            dims.iter().try_fold(start, |all, &dim| {
                self.dim_in_layer(dim, layer).map(|len| step(all, len))
            })
        };
        let settings = &self.settings;
        // Each size is below 2^32, so a product of two fits.
        Ok(match dim {
            Dim::Vocabulary => settings.size("vocab_size")?,
            Dim::Positions => settings.size("max_position_embeddings")?,
            Dim::TokenTypes => settings.size("type_vocab_size")?,
            Dim::Hidden => settings.size("hidden_size")?,
            Dim::Heads => settings.size("num_attention_heads")?,
            Dim::HeadSize => {
                let share = self.dim(Dim::Hidden)? / self.dim(Dim::Heads)?;
                within(limits::HEAD, settings.size_or("head_dim", share.max(1))?)?
            }
            Dim::Rotary if self.family.rope.may_be_partial() => {
                (self.dim(Dim::HeadSize)? as f64 * self.rotary_share()?.clamp(0.0, 1.0)) as u64
            }
            Dim::Rotary => self.dim(Dim::HeadSize)?,
            Dim::Query => self.dim(Dim::Heads)? * self.dim(Dim::HeadSize)?,
            Dim::KeyValue => self.key_value_heads()? * self.dim(Dim::HeadSize)?,
            Dim::QueryKeyValue => {
                self.dim(Dim::Query)?.saturating_add(self.dim(Dim::KeyValue)?.saturating_mul(2))
            }
            Dim::FeedForward => {
                settings.size_or("intermediate_size", 4 * self.dim(Dim::Hidden)?)?
            }
            Dim::GateAndUp => 2 * self.dim(Dim::FeedForward)?,
            Dim::Experts => within(limits::EXPERTS, settings.size("num_local_experts")?)?,
            Dim::ExpertFeedForward => {
                settings.size_or("moe_intermediate_size", self.dim(Dim::FeedForward)?)?
            }
            Dim::Constant(len) => len,
            Dim::Setting(name) => settings.size(name)?,
            Dim::Sum(terms) => fold(terms, 0, u64::saturating_add)?,
            Dim::Product(factors) => fold(factors, 1, u64::saturating_mul)?,
            Dim::ByLayer(len) => len(self, layer)?,
        })
    }
}
