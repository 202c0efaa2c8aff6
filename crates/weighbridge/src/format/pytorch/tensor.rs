//! Understanding the calls by which PyTorch would rebuild a tensor.

use super::pickle::{Item, Kind, Object, Pickle};
use super::storage::{Reference, Storages, element_len, element_type, natural};
use crate::error::{Error, Result};
use crate::format::raw;
use crate::model::{Layout, Order, Part, Tensor, Type, element_count};

/// A parameter of a tensor with attributes takes three.
const MOST_WRAPPERS: usize = 8;

const PLAIN: [&str; 2] = ["torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2"];
const TYPED: &str = "torch._utils._rebuild_tensor_v3";
const PARAMETER: [&str; 2] =
    ["torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state"];
const WITH_CLASS: [&str; 2] =
    ["torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2"];
/// A tensor of a TPU or a like device is saved as a copy on the CPU.
const FROM_DEVICE: &str = "torch._utils._rebuild_device_tensor_from_cpu_tensor";
/// Any other class could give the elements another meaning.
const CLASSES: [&str; 3] =
    ["torch.Tensor", "torch.nn.parameter.Parameter", "torch.nn.parameter.Buffer"];

pub(super) fn is_rebuilder(callable: &str) -> bool {
    [[TYPED, FROM_DEVICE], PLAIN, PARAMETER, WITH_CLASS].as_flattened().contains(&callable)
}

pub(super) enum Rebuilt {
    /// With its whole storage.
    Tensor(Box<Tensor>, Part),
    /// With the name of the callable, class or type that is not understood.
    Unknown(String),
}

pub(super) struct Rebuilder<'a> {
    pub(super) pickle: &'a Pickle,
    pub(super) storages: &'a Storages,
    pub(super) is_big_endian: bool,
}

/// Offset and strides count elements.
struct View {
    dtype: Type,
    offset: u64,
    shape: Vec<u64>,
    strides: Vec<u64>,
}

fn bad_arguments() -> Error {
    Error::malformed("pytorch.tensor", "its storage, offset, shape or strides make no sense")
}

impl Rebuilder<'_> {
    /// What the call `object` makes.
    pub(super) fn rebuild(&self, name: &str, object: &Object) -> Result<Rebuilt> {
        let pickle = self.pickle;
        let (mut call, mut cast) = (self.untouched_call(object), None);
        for _ in 0..MOST_WRAPPERS {
            call = match call {
                Err(unknown) => return Ok(Rebuilt::Unknown(unknown)),
                Ok((callable, &[inner, ..])) if PARAMETER.contains(&callable) => {
                    self.untouched_call(pickle.object(inner).ok_or_else(bad_arguments)?)
                }
                Ok((FROM_DEVICE, &[inner, dtype, ..])) => {
                    cast = Some(pickle.global(dtype).ok_or_else(bad_arguments)?);
                    self.untouched_call(pickle.object(inner).ok_or_else(bad_arguments)?)
                }
                Ok((callable, &[inner, class, arguments, _])) if WITH_CLASS.contains(&callable) => {
                    let class = pickle.global(class).ok_or_else(bad_arguments)?;
                    let inner = pickle.global(inner).zip(pickle.sequence(arguments));
                    let inner = inner.ok_or_else(bad_arguments)?;
                    if CLASSES.contains(&class) { Ok(inner) } else { Err(class.to_owned()) }
                }
                Ok((callable, arguments)) if callable == TYPED || PLAIN.contains(&callable) => {
                    return Ok(match (self.strided(name, arguments, callable == TYPED)?, cast) {
                        (Rebuilt::Tensor(tensor, _), Some(cast))
                            if element_type(cast) != Some(tensor.dtype) =>
                        {
                            Rebuilt::Unknown(format!("a cast to {cast}"))
                        }
                        (rebuilt, _) => rebuilt,
                    });
                }
                Ok((callable, _)) => Err(callable.to_owned()),
            };
        }
        Err(bad_arguments())
    }

    /// Setting a tensor's state or items afterwards would change its values.
    fn untouched_call(&self, object: &Object) -> Result<(&str, &[Item]), String> {
        let Kind::Call { .. } = object.kind else { return Err("no tensor".into()) };
        let named = || self.pickle.maker(object).unwrap_or("a computed callable").to_owned();
        match self.pickle.call(object) {
            Some(call) if object.state.is_none() && object.items.is_empty() => Ok(call),
            Some((name, _)) if is_rebuilder(name) => Err("a tensor that is then changed".into()),
            _ => Err(named()),
        }
    }

    fn strided(&self, name: &str, arguments: &[Item], is_typed: bool) -> Result<Rebuilt> {
        let pickle = self.pickle;
        let &[storage, offset, shape, strides, ref rest @ ..] = arguments else {
            return Err(bad_arguments());
        };
        let storage = pickle.object(storage).ok_or_else(bad_arguments)?;
        let reference = match Reference::of(pickle, &storage.kind) {
            Some(reference) if !reference.is_quantized => reference,
            None if matches!(storage.kind, Kind::Call { .. }) => {
                let callable = self.untouched_call(storage).map(|call| call.0.to_owned());
                return Ok(Rebuilt::Unknown(callable.unwrap_or_else(|name| name)));
            }
            _ => return Err(bad_arguments()),
        };
        // `rest` starts with `requires_grad` and the backward hooks.
        let mut dtype = reference.dtype;
        if is_typed {
            let stated = rest.get(2).and_then(|&item| pickle.global(item));
            let stated = stated.ok_or_else(bad_arguments)?;
            let Some(known) = element_type(stated) else {
                return Ok(Rebuilt::Unknown(stated.to_owned()));
            };
            dtype = known;
        }
        let view = natural(offset).zip(pickle.axes(shape)).zip(pickle.axes(strides));
        let view = view.map(|((offset, shape), strides)| View { dtype, offset, shape, strides });
        let view = view.ok_or_else(bad_arguments)?;
        let storage = reference.find(self.storages)?;
        let mut data = view.reach(storage, reference.range)?;
        if self.is_big_endian {
            data = raw::from_big_endian(data);
        }
        let flags = self.sign_flags(rest.get(2 + usize::from(is_typed)).copied());
        let data =
            flags.and_then(|(negate, conjugate)| raw::with_signs_flipped(data, negate, conjugate));
        match data {
            Some(data) => view.into_tensor(name, data, storage),
            None => Ok(Rebuilt::Unknown("a tensor with flags that change its values".into())),
        }
    }

    /// PyTorch negates and conjugates lazily, and saves that as flags. `None` for unknown flags.
    fn sign_flags(&self, flags: Option<Item>) -> Option<(bool, bool)> {
        let Some(flags) = flags.filter(|&flags| flags != Item::None) else {
            return Some((false, false));
        };
        let flags =
            self.pickle.object(flags).filter(|o| o.kind == Kind::Dict && o.items.len() <= 4)?;
        flags.items.chunks_exact(2).try_fold((false, false), |(negate, conjugate), pair| {
            match (self.pickle.text(pair[0])?, pair[1]) {
                ("neg", Item::Bool(true)) => Some((true, conjugate)),
                ("conj", Item::Bool(true)) => Some((negate, true)),
                _ => None,
            }
        })
    }
}

impl View {
    /// The bytes from its first element to its last, within `range` of `storage`.
    fn reach(&self, storage: &Part, range: (u64, u64)) -> Result<Part> {
        if self.shape.len() != self.strides.len() || element_count(&self.shape).is_none() {
            return Err(bad_arguments());
        }
        if self.shape.contains(&0) {
            return Ok(raw::window(storage, self.dtype, 0, 0));
        }
        let width = element_len(self.dtype);
        let bytes = || {
            let mut axes = self.shape.iter().zip(&self.strides);
            let span = axes.try_fold(1_u64, |span, (len, &stride)| {
                span.checked_add((len - 1).checked_mul(stride)?)
            })?;
            let (start, len) = (self.offset.checked_mul(width)?, span.checked_mul(width)?);
            (start.checked_add(len)? <= range.1).then_some((start, len))
        };
        let (start, len) = bytes().ok_or_else(|| {
            let message = format!("it reaches beyond the {} bytes of its storage", range.1);
            Error::malformed("pytorch.bounds", message)
        })?;
        Ok(raw::window(storage, self.dtype, range.0 + start, len))
    }

    fn into_tensor(self, name: &str, data: Part, storage: &Part) -> Result<Rebuilt> {
        let Self { dtype, mut shape, strides, .. } = self;
        let mut axes = shape.iter().zip(&strides).rev().filter(|(len, _)| **len > 1);
        let packed = axes.try_fold(1, |next, (len, &stride)| (stride == next).then(|| next * len));
        let is_row_major = data.len == 0 || packed.is_some();
        if dtype == Type::F4_E2M1 {
            match shape.last_mut().filter(|_| is_row_major) {
                Some(last) => *last = last.checked_mul(2).ok_or_else(bad_arguments)?,
                None => return Ok(Rebuilt::Unknown("a view of torch.float4_e2m1fn_x2".into())),
            }
        }
        // Each stride came from an `i64`.
        let order = Order::Strided { strides: strides.iter().map(|&s| s as i64).collect() };
        let layout =
            if is_row_major { Layout::RowMajor } else { Layout::Placed { order, offset: 0 } };
        let tensor = Tensor::laid_out(name, shape, dtype, layout, vec![data]);
        tensor.validate()?;
        Ok(Rebuilt::Tensor(Box::new(tensor), storage.clone()))
    }
}
