//! The GGUFs that go with a model: adapters and importance matrices.

use super::formula::axis;
use super::{ARCHITECTURE, Findings};
use crate::model::{Model, Type};

/// Whether it fits its base takes the base to tell.
pub(super) fn check_adapter(model: &Model, found: &mut Findings) {
    const KIND: &str = "adapter.type";
    for key in [ARCHITECTURE, KIND].into_iter().filter(|key| model.metadata.get(key).is_none()) {
        found.missing_key(key);
    }
    if let Some(kind) = model.metadata.string(KIND).filter(|&kind| kind != "lora") {
        found.of_key("gguf.adapter", KIND, format!("llama.cpp needs 'lora' here, not '{kind}'"));
    }
    check_pairs(model, [".lora_a", ".lora_b"], found);
    for tensor in model.tensors() {
        let name = tensor.name();
        if ![".lora_a", ".lora_b", "_norm.weight"].iter().any(|end| name.ends_with(end)) {
            let message = "llama.cpp refuses an adapter's tensor that is no lora_a or lora_b";
            found.of_tensor("gguf.surplus_tensor", name, message);
        }
        // The embedding's first factor is stored transposed.
        let stem = name.strip_suffix(".lora_a").filter(|it| !it.ends_with("token_embd.weight"));
        let Some(second) = stem.and_then(|it| model.get(&format!("{it}.lora_b"))) else { continue };
        let (rank, other) = (axis(tensor, 1), axis(second, 0));
        if rank != other {
            let message = format!("its rank is {rank}, and that of its lora_b is {other}");
            found.of_tensor("gguf.shape", name, message);
        }
    }
}

pub(super) fn check_imatrix(model: &Model, found: &mut Findings) {
    let ends = [".in_sum2", ".counts"];
    check_pairs(model, ends, found);
    for tensor in model.tensors().iter().filter(|tensor| tensor.dtype != Type::F32) {
        if ends.iter().any(|end| tensor.name().ends_with(end)) {
            let message = format!("llama.cpp needs f32 here, not {}", tensor.dtype);
            found.of_tensor("gguf.imatrix", tensor.name(), message);
        }
    }
}

/// A tensor whose name has one of `ends` needs a partner with the other.
fn check_pairs(model: &Model, ends: [&str; 2], found: &mut Findings) {
    for name in model.tensors().iter().map(|tensor| tensor.name()) {
        for [own, other] in [ends, [ends[1], ends[0]]] {
            let partner = name.strip_suffix(own).map(|stem| format!("{stem}{other}"));
            if let Some(partner) = partner.filter(|partner| model.get(partner).is_none()) {
                let message = format!("llama.cpp needs it beside the {own}, and it is missing");
                found.of_tensor("gguf.missing_tensor", &partner, message);
            }
        }
    }
}
