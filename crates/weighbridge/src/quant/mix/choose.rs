//! Choosing each tensor's type: the caller's word first, then the mix's rules.
//!
//! Rules count the tensors of a role as they pass, so tensors must be offered in output order.

use std::collections::HashMap;

use super::Quantization;
use super::recipes::{Family, Rule, When};
use super::role::{self, Role};
use crate::model::{Class, Metadata, Tensor, Type, Value};

/// Architectures and the depth at which llama.cpp calls them 70B.
const SEVENTY_B: [(&str, u64); 5] =
    [("llama", 80), ("qwen2", 80), ("deci", 80), ("olmo", 80), ("jais2", 68)];

/// What the rules need to know of a model that llama.cpp runs.
pub(super) struct Architecture {
    pub(super) name: String,
    pub(super) layers: u64,
    experts: u64,
    /// Query heads for each key head, in the first layer.
    head_sharing: u64,
}

impl Architecture {
    /// `None` if the keys are not llama.cpp's, and so the tensor names mean nothing to a mix.
    pub(super) fn of(metadata: &Metadata) -> Option<Self> {
        let name = metadata.string("general.architecture")?;
        let number = |key: &str| match metadata.get(&format!("{name}.{key}"))? {
            Value::Array(per_layer) => per_layer.get(0)?.as_u64(),
            value => value.as_u64(),
        };
        let heads = number("attention.head_count").unwrap_or(0);
        let key_heads = number("attention.head_count_kv").unwrap_or(heads);
        let layers = number("block_count").or((name == "clip").then_some(0))?;
        // llama-quantize counts each further pass through a looped layer as a layer.
        let of_loop = |key: &str| number(key).filter(|_| name == "inkling2_loop").unwrap_or(0);
        let looped = of_loop("loop.end").saturating_sub(of_loop("loop.start"));
        let repeats = looped.saturating_mul(of_loop("loop.count").saturating_sub(1));
        Some(Self {
            name: name.to_owned(),
            layers: layers.saturating_add(repeats),
            experts: number("expert_count").unwrap_or(0),
            head_sharing: heads.checked_div(key_heads).unwrap_or(0),
        })
    }

    fn is_seventy_b(&self) -> bool {
        // The first LLaMA's 65B is as deep, and shares no heads.
        SEVENTY_B.contains(&(&self.name, self.layers))
            && (self.name != "llama" || self.head_sharing != 1)
    }
}

/// A tensor's place among those of its role.
#[derive(Clone, Copy)]
struct Place {
    index: u64,
    count: u64,
}

pub(super) struct Chooser<'a> {
    options: &'a Quantization,
    architecture: Option<&'a Architecture>,
    weighted: bool,
    /// The embedding serves as the head too.
    tied: bool,
    /// Some layer's matrix is named `weight`, so those with other names are bare parameters.
    names_weights: bool,
    value_tensors: u64,
    seen: HashMap<Role, u64>,
}

impl<'a> Chooser<'a> {
    pub(super) fn new<'n>(
        options: &'a Quantization,
        architecture: Option<&'a Architecture>,
        weighted: bool,
        names: impl Iterator<Item = &'n str>,
    ) -> Self {
        let mut names_weights = false;
        let names = names
            .inspect(|name| names_weights |= name.ends_with("weight") && !name.contains("norm"));
        let roles: Vec<_> = names.map(Role::of).collect();
        let tied = !roles.contains(&Role::Head);
        let value_tensors = roles.iter().filter(|&&role| role == Role::Value).count() as u64;
        Self {
            options,
            architecture,
            weighted,
            tied,
            names_weights,
            value_tensors,
            seen: HashMap::new(),
        }
    }

    /// The type that `tensor` should get if its rows allow. `None` if it is to stay as it is.
    pub(super) fn wanted(&mut self, tensor: &Tensor) -> Option<Type> {
        let options = self.options;
        let recipe = options.mix.recipe();
        let (_, base) = recipe.base.filter(|_| self.may_change(tensor))?;
        let role = Role::of(&tensor.name);
        if let Some(dtype) = self.asked(tensor) {
            return Some(dtype);
        }
        Some(match self.architecture {
            Some(_) if options.pure || recipe.family == Family::Uniform => base,
            Some(model) if role == Role::Head || (role == Role::Embedding && self.tied) => {
                options.output_tensor_type.unwrap_or_else(|| self.head_type(model, tensor, base))
            }
            Some(model) if role::needs_eight_bits(&model.name, &tensor.name) => Type::Q8_0,
            Some(model) => self.body_type(model, tensor, role, base),
            None => base,
        })
    }

    /// The type that the caller has named for `tensor`.
    pub(super) fn asked(&self, tensor: &Tensor) -> Option<Type> {
        let options = self.options;
        let asked = match Role::of(&tensor.name) {
            Role::Head => options.output_tensor_type,
            Role::Embedding if tensor.name() == role::PER_LAYER_EMBEDDING => {
                options.type_by_pattern(&tensor.name).or(options.token_embedding_type)
            }
            Role::Embedding => options.token_embedding_type,
            _ => None,
        };
        asked.or_else(|| options.type_by_pattern(&tensor.name))
    }

    /// Whether `tensor` gives the logits.
    pub(super) fn is_head(&self, tensor: &Tensor) -> bool {
        tensor.name() == if self.tied { "token_embd.weight" } else { role::HEAD }
    }

    pub(super) fn may_change(&self, tensor: &Tensor) -> bool {
        let name = tensor.name();
        let is_matrix = tensor.shape.iter().rev().skip(1).any(|&axis| axis > 1);
        let is_real =
            matches!(tensor.dtype.class(), Class::Float | Class::Quantized | Class::Unknown);
        let by_name = match self.architecture {
            Some(model) => role::is_quantizable(&model.name, name),
            // A runtime decodes only its layers' weights, and uses other parameters as they are.
            None if self.names_weights && !name.ends_with("weight") => {
                self.options.type_by_pattern(name).is_some()
            }
            None => !name.contains("norm") && !name.ends_with("bias"),
        };
        is_matrix && is_real && by_name && !(self.options.leave_output_tensor && name == role::HEAD)
    }

    fn head_type(&self, model: &Architecture, tensor: &Tensor, base: Type) -> Type {
        if model.name == "falcon" || !super::divides(tensor, base) {
            return Type::Q8_0;
        }
        self.by_rule(model, Role::Head, Place { index: 0, count: 1 }).unwrap_or(Type::Q6_K)
    }

    fn body_type(&mut self, model: &Architecture, tensor: &Tensor, role: Role, base: Type) -> Type {
        let family = self.options.mix.recipe().family;
        if family == Family::ExpertsOnly {
            return if role::is_stack_of_experts(&tensor.name) { base } else { Type::Q8_0 };
        }
        let seen = self.seen.entry(role).or_default();
        let mut place = Place { index: *seen, count: model.layers };
        *seen += 1;
        if role == Role::Value {
            place.count = self.value_tensors;
        } else if model.experts > 1 && family == Family::Standard {
            // With shared experts, a layer has several matrices of one role.
            place.index = role::layer(&tensor.name).unwrap_or(place.index);
        }
        match self.by_rule(model, role, place).unwrap_or(base) {
            Type::Q3_K | Type::Q4_K
                if role == Role::Value && family == Family::Standard && model.is_seventy_b() =>
            {
                Type::Q5_K
            }
            dtype => dtype,
        }
    }

    fn by_rule(&self, model: &Architecture, role: Role, place: Place) -> Option<Type> {
        let recipe = self.options.mix.recipe();
        let fits = |Rule(of, conditions, _): &&Rule| {
            *of == role && conditions.iter().all(|&when| self.holds(when, model, place))
        };
        recipe.family.rules().iter().chain(recipe.rules).find(fits).map(|rule| rule.2)
    }

    fn holds(&self, when: When, model: &Architecture, Place { index, count }: Place) -> bool {
        let middle = count / 8..count.saturating_mul(7) / 8;
        match when {
            When::First(few) => index < few,
            When::FirstPart(parts) => index < count / parts,
            When::Middle => middle.contains(&index),
            When::Spread => !middle.contains(&index) || (index - middle.start) % 3 == 2,
            When::SharedHeads => model.head_sharing >= 4,
            When::EightExperts => model.experts == 8,
            When::FourExpertsOrMore => model.experts >= 4,
            When::Falcon => model.name == "falcon",
            When::NotFalcon => model.name != "falcon",
            When::Weighted => self.weighted,
            When::Unweighted => !self.weighted,
        }
    }
}
