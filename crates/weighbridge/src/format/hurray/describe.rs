//! From descriptors and their buffers to tensors, with composites put together.

use super::descriptor::Descriptor;
use super::schemes::Scheme;
use super::sections::{self, MEMBER, SHARD};
use crate::error::{Error, Result, require};
use crate::io::Source;
use crate::model::{Layout, MOST_COMPOSITE_LEVELS, Name, Order, Part, Tensor, Type, element_count};

const BUFFERS_RULE: &str = "hurray.buffers";

/// A descriptor with its name, and where each of its buffers starts in `source`.
pub(super) struct Located {
    pub(super) name: Name,
    pub(super) descriptor: Descriptor,
    pub(super) source: Source,
    pub(super) offsets: Vec<u64>,
}

/// The next tensor with all its members, checked. `next` gives descriptors in stored order.
pub(super) fn next_tensor(
    next: &mut dyn FnMut() -> Result<Option<Located>>,
) -> Result<Option<Tensor>> {
    let Some(tensor) = assemble(next, 0)? else { return Ok(None) };
    tensor.validate()?;
    Ok(Some(tensor))
}

fn assemble(
    next: &mut dyn FnMut() -> Result<Option<Located>>,
    depth: usize,
) -> Result<Option<Tensor>> {
    let Some(located) = next()? else { return Ok(None) };
    let (name, count) = (located.name.clone(), located.descriptor.member_count());
    let build = || {
        let mut tensor = located.into_tensor()?;
        let fits = count == 0 || depth < MOST_COMPOSITE_LEVELS;
        require(fits, "composite.depth", "composites are nested too deep")?;
        for found in 0..count {
            let member = assemble(next, depth + 1)?.ok_or_else(|| {
                Error::malformed(
                    "hurray.torn",
                    format!("only {found} of its {count} members follow it"),
                )
            })?;
            adopt(&mut tensor, member)?;
        }
        Ok(Some(tensor))
    };
    build().map_err(|error: Error| error.in_tensor(&name))
}

/// Moves what the member's sections say of its place into the head's layout.
fn adopt(head: &mut Tensor, mut member: Tensor) -> Result<()> {
    let is_overlay = matches!(head.layout, Layout::Overlay { .. });
    let role = is_overlay.then(|| sections::member(head.members.is_empty()));
    let has_role = sections::leftover(&member, MEMBER) == role.as_ref().map(|role| &role[..]);
    require(
        has_role,
        "hurray.member",
        "an overlay has a base and then corrections; no other has roles",
    )?;
    member.leftovers.remove(MEMBER);
    if let Layout::Partition { origins } | Layout::Overlay { origins, .. } = &mut head.layout {
        let words: Option<Vec<u64>> =
            sections::leftover(&member, SHARD).map(bytemuck::pod_collect_to_vec);
        let words = words.filter(|words| words[..words.len() / 2] == head.shape);
        let words =
            words.ok_or_else(|| Error::malformed("hurray.shard", "a member is no shard of it"))?;
        origins.push(words[head.shape.len()..].to_vec());
        member.leftovers.remove(SHARD);
        let private = sections::leftover(&member, sections::PRIVATE_TYPE);
        let is_typed = private == sections::leftover(head, sections::PRIVATE_TYPE);
        require(is_typed, "composite.type", "a member's type is not the composite's")?;
    }
    head.members.push(member);
    Ok(())
}

impl Located {
    fn into_tensor(self) -> Result<Tensor> {
        let Self { name, descriptor, source, offsets } = self;
        let Descriptor { dtype, shape, payload, buffer_lens, scheme, leftovers } = descriptor;
        let buffer = |number: usize, dtype| {
            Part::extent(dtype, &source, offsets[number], buffer_lens[number])
        };

        let mut parameter_buffers = scheme.as_ref().map_or(Vec::new(), |s| s.buffers.clone());
        parameter_buffers.sort_unstable();
        parameter_buffers.dedup();
        let own = buffer_lens.len().saturating_sub(parameter_buffers.len());
        let private_roles =
            || (0..own.max(1)).map(|number| format!("buffer.{number}").into()).collect();
        let roles: Vec<_> = payload.layout.roles().unwrap_or_else(private_roles);
        let follow = (own as u32..buffer_lens.len() as u32).eq(parameter_buffers);
        require(
            roles.len() == own && follow,
            BUFFERS_RULE,
            "its buffers are not its layout's and then its scheme's",
        )?;

        let index_type =
            if let Layout::Opaque { .. } = payload.layout { Type::U8 } else { payload.index_type };
        let parts = roles.into_iter().enumerate().map(|(number, role)| {
            buffer(number, if number == 0 { dtype } else { index_type }).with_role(role)
        });
        let mut tensor = Tensor::laid_out(name, shape, dtype, payload.layout, parts.collect());
        tensor.leftovers = leftovers;
        match &scheme {
            Some(Scheme { buffers, scale_type, .. })
                if buffers.len() == 2 && buffers[0] == buffers[1] =>
            {
                // One buffer holds the scales and then as many `i32` zero points.
                let (start, len) = (offsets[own], buffer_lens[own]);
                let width = scale_type.byte_len(1).unwrap_or(0);
                let cut = len / (width + 4) * width;
                tensor
                    .parts
                    .push(Part::extent(*scale_type, &source, start, cut).with_role(Part::SCALES));
                tensor.parts.push(
                    Part::extent(Type::I32, &source, start + cut, len - cut).with_role(Part::ZEROS),
                );
                tensor.leftovers.remove(sections::HANDLES);
            }
            Some(Scheme { buffers, scale_type, .. }) => {
                let kinds = [(Part::SCALES, *scale_type), (Part::ZEROS, Type::I32)];
                let parts = buffers.iter().zip(kinds);
                tensor.parts.extend(
                    parts.map(|(&n, (role, dtype))| buffer(n as usize, dtype).with_role(role)),
                );
            }
            None => {}
        }
        tensor.quantization = scheme.map(|scheme| scheme.quantization);
        check_count(&tensor, payload.count)?;
        if fills_its_buffer(&tensor) {
            tensor.layout = Layout::RowMajor;
        }
        Ok(tensor)
    }
}

fn check_count(tensor: &Tensor, stated: u64) -> Result<()> {
    let found = match &tensor.layout {
        Layout::Paged { .. } => tensor.part(Part::POINTERS)?.count().wrapping_sub(1),
        layout if layout.is_sparse() => tensor.listed_count()?,
        _ => stated,
    };
    require(found == stated, BUFFERS_RULE, "its index buffers do not have the size that it states")
}

fn fills_its_buffer(tensor: &Tensor) -> bool {
    let len = element_count(&tensor.shape).and_then(|count| tensor.dtype.padded_byte_len(count));
    matches!(tensor.layout, Layout::Placed { order: Order::RowMajor, offset: 0 })
        && len == Some(tensor.parts[0].len)
}
