//! The pieces that several reports have. Their field names are those of `--json` and of Python.

use std::collections::HashMap;

use serde::{Serialize, Serializer};
use serde_json::{Value as Json, json};
use weighbridge::{Model, Tensor, Value};

#[derive(Serialize)]
pub(crate) struct TensorRow {
    pub(crate) name: String,
    #[serde(rename = "type")]
    pub(crate) dtype: String,
    /// The type with the layout and the scheme, if it has either.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) storage: Option<String>,
    pub(crate) shape: Vec<u64>,
    pub(crate) bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) alias_of: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) relative_error: Option<f64>,
}

impl TensorRow {
    pub(crate) fn of(tensor: &Tensor) -> Self {
        let dtype = tensor.dtype().to_string();
        Self {
            name: tensor.name().to_owned(),
            storage: Some(tensor.storage()).filter(|storage| *storage != dtype),
            dtype,
            shape: tensor.shape().to_vec(),
            bytes: tensor.byte_len(),
            alias_of: None,
            relative_error: None,
        }
    }

    pub(crate) fn storage(&self) -> &str {
        self.storage.as_ref().unwrap_or(&self.dtype)
    }

    /// Such as `q4_k [256, 512]`.
    pub(crate) fn described(&self) -> String {
        format!("{} {:?}", self.storage(), self.shape)
    }
}

/// What a set of tensors adds up to.
#[derive(Default, Serialize)]
pub(crate) struct Totals {
    #[serde(rename = "tensor_count")]
    pub(crate) tensors: usize,
    pub(crate) weights: u64,
    #[serde(rename = "tensor_bytes")]
    pub(crate) bytes: u64,
    /// Of what is stored, scales and all.
    pub(crate) bits_per_weight: f64,
}

impl Totals {
    fn add(&mut self, tensor: &Tensor, weights: u64) {
        self.tensors += 1;
        self.weights = self.weights.saturating_add(weights);
        self.bytes = self.bytes.saturating_add(tensor.byte_len());
        // Scales alone hold no weights.
        if self.weights > 0 {
            self.bits_per_weight = 8.0 * self.bytes as f64 / self.weights as f64;
        }
    }
}

#[derive(Serialize)]
pub(crate) struct Sizes {
    #[serde(flatten)]
    pub(crate) all: Totals,
    /// Largest first.
    pub(crate) types: Vec<TypeTotals>,
}

#[derive(Serialize)]
pub(crate) struct TypeTotals {
    #[serde(rename = "type")]
    pub(crate) dtype: String,
    #[serde(flatten)]
    pub(crate) totals: Totals,
}

impl Sizes {
    /// Of a conversion's output, in which the scales of packed matrices have a row of their own.
    pub(crate) fn of(tensors: &[Tensor]) -> Self {
        Self::of_rows(tensors.iter().map(|tensor| {
            let is_scale = tensor.weights() == 0 && tensor.elements() > 0;
            let row = if is_scale { "scales".into() } else { tensor.storage() };
            (row, tensor, tensor.weights())
        }))
    }

    /// A quantized checkpoint stores a matrix as several tensors, and several weights in an element.
    /// So those tensors share a row, with the number of weights that they decode to.
    pub(crate) fn of_stored(model: &Model) -> Self {
        let has_blocks = model.tensors().iter().any(|tensor| tensor.dtype().is_quantized());
        let Some(Ok(decoded)) = (!has_blocks).then(|| model.decoded()) else {
            return Self::of(model.tensors());
        };
        let is_in = |other: &Model, own: &Tensor| {
            other
                .get(own.name())
                .is_some_and(|it| (it.dtype(), it.shape()) == (own.dtype(), own.shape()))
        };
        let joined = decoded.tensors().iter().filter(|tensor| !is_in(model, tensor));
        let mut weights = joined.map(Tensor::elements).fold(0, u64::saturating_add);
        Self::of_rows(model.tensors().iter().map(|tensor| match is_in(&decoded, tensor) {
            true => (tensor.storage(), tensor, tensor.elements()),
            false => ("quantized".into(), tensor, std::mem::take(&mut weights)),
        }))
    }

    /// Each tensor comes with its row's name and the weights that it adds.
    fn of_rows<'a>(tensors: impl Iterator<Item = (String, &'a Tensor, u64)>) -> Self {
        let (mut all, mut by_type) = (Totals::default(), HashMap::<_, Totals>::new());
        for (row, tensor, weights) in tensors {
            all.add(tensor, weights);
            by_type.entry(row).or_default().add(tensor, weights);
        }
        let types = by_type.into_iter().map(|(dtype, totals)| TypeTotals { dtype, totals });
        let mut types = Vec::from_iter(types);
        types.sort_by(|a, b| {
            b.totals.bytes.cmp(&a.totals.bytes).then_with(|| a.dtype.cmp(&b.dtype))
        });
        Self { all, types }
    }
}

/// A value with its type, and its key if that is wanted.
#[derive(Serialize)]
pub(crate) struct ValueRow<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<&'a str>,
    r#type: String,
    value: AsJson<&'a Value>,
}

impl<'a> ValueRow<'a> {
    pub(crate) fn new(key: Option<&'a str>, value: &'a Value) -> Self {
        Self { key, r#type: value.type_name(), value: AsJson(value) }
    }
}

/// A value as JSON, written element by element. Bytes, and strings that are not UTF-8, become
/// `{"bytes": [...]}`. A map becomes a list of pairs.
struct AsJson<V>(V);

impl<V: std::borrow::Borrow<Value>> Serialize for AsJson<V> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let value = self.0.borrow();
        match (value, value.as_str(), value.as_i64()) {
            (_, Some(text), _) => out.serialize_str(text),
            (_, _, Some(number)) => out.serialize_i64(number),
            // By way of its shortest digits, so that 1e-5 does not become 9.999999747378752e-6.
            (Value::F32(number), ..) => {
                float_json(number.to_string().parse().unwrap_or(f64::NAN)).serialize(out)
            }
            (Value::F64(number), ..) => float_json(*number).serialize(out),
            (Value::Bool(flag), ..) => out.serialize_bool(*flag),
            (Value::String(bytes) | Value::Bytes(bytes), ..) => out.collect_map([("bytes", bytes)]),
            (Value::Array(array), ..) => out.collect_seq(array.iter().map(AsJson)),
            (Value::List(items), ..) => out.collect_seq(items.iter().map(AsJson)),
            (Value::Map(pairs), ..) => {
                out.collect_seq(pairs.iter().map(|(key, value)| [AsJson(key), AsJson(value)]))
            }
            _ => value.as_u64().serialize(out),
        }
    }
}

/// JSON has no number for `"NaN"`, `"inf"` and `"-inf"`.
pub(crate) fn float_json(number: f64) -> Json {
    if number.is_finite() { json!(number) } else { json!(number.to_string()) }
}
