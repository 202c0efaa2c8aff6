//! A descriptor's layout tag and payload, both ways.

use super::sections::{self, PAGE_USE, PRIVATE_LAYOUT};
use super::wire::{Fields, PRIVATE_TAGS, Put};
use crate::error::{Error, Result, require};
use crate::model::{Combine, Layout, MOST_TILE_LEVELS, Metadata, Order, Part, Tensor, Type, Value};

const ROW_MAJOR: u8 = 0x01;
const COLUMN_MAJOR: u8 = 0x02;
const STRIDED: u8 = 0x03;
const TILED: u8 = 0x04;
const MORTON: u8 = 0x05;
const COO: u8 = 0x06;
const CSR: u8 = 0x07;
const CSC: u8 = 0x08;
const CSF: u8 = 0x09;
const PAGED: u8 = 0x0a;
const COMPOSITE: u8 = 0x0b;
const HILBERT: u8 = 0x40;

/// The name of every private layout. Its own tag and payload are leftovers.
const PRIVATE: &str = "private";

pub(super) struct Payload {
    /// A dense layout is always placed here, and a composite has no origins yet.
    pub(super) layout: Layout,
    /// Listed elements, sequences or members.
    pub(super) count: u64,
    pub(super) index_type: Type,
}

fn fault(problem: impl Into<String>) -> Error {
    Error::malformed("hurray.layout", problem)
}

pub(super) fn parse(
    fields: &mut Fields,
    tag: u8,
    rank: usize,
    leftovers: &mut Metadata,
) -> Result<Payload> {
    let offset = fields.get::<u64>()?;
    let (mut count, mut index_type) = (0, Type::U64);
    let layout = match tag {
        ROW_MAJOR..=MORTON | HILBERT => {
            Layout::Placed { order: order(fields, tag, rank, 0)?, offset }
        }
        COO..=CSF => {
            count = fields.get()?;
            sparse(fields, tag, rank)?
        }
        PAGED => {
            let (page_size, pages, axis) = (fields.get()?, fields.get()?, fields.get::<u32>()?);
            count = fields.get::<u32>()?.into();
            let (page_use, width) = (fields.take(5)?, fields.get::<u8>()?);
            let is_known = axis == 0 && page_use[0] <= 2 && width <= 1;
            require(is_known, "hurray.layout", "its paged axis, role or index type is unknown")?;
            fields.reserved(6)?;
            leftovers.set(PAGE_USE, Value::Bytes(page_use.to_vec()));
            index_type = [Type::U32, Type::U64][usize::from(width)];
            Layout::Paged { page_size, pages }
        }
        COMPOSITE => {
            let layout = composite(fields.get()?, fields.get()?)?;
            fields.reserved(2)?;
            count = fields.get::<u32>()?.into();
            require(count != u64::from(u32::MAX), "hurray.layout", "its member count is open")?;
            layout
        }
        _ if PRIVATE_TAGS.contains(&tag) => {
            let payload = fields.rest();
            let len = fields.take(8)?.len() + 4 + fields.counted()?.len();
            leftovers.set(PRIVATE_LAYOUT, Value::Bytes([&[tag], &payload[..len]].concat()));
            Layout::Opaque { name: PRIVATE.into() }
        }
        _ => {
            return Err(Error::malformed(
                "hurray.layout_tag",
                format!("no layout has tag {tag:#04x}"),
            ));
        }
    };
    let is_dense = matches!(layout, Layout::Placed { .. });
    require(is_dense || offset == 0, "hurray.layout", "only a dense layout has a byte offset")?;
    require(
        rank > 0 || matches!(tag, ROW_MAJOR | COMPOSITE),
        "hurray.layout",
        "a scalar must be row-major",
    )?;
    Ok(Payload { layout, count, index_type })
}

fn order(fields: &mut Fields, tag: u8, rank: usize, depth: usize) -> Result<Order> {
    Ok(match tag {
        ROW_MAJOR => Order::RowMajor,
        COLUMN_MAJOR => Order::ColumnMajor,
        STRIDED => Order::Strided { strides: fields.list(rank)? },
        MORTON => Order::Morton { bits: fields.list(rank)? },
        HILBERT => {
            let (bits, stated_rank) = (fields.get()?, fields.get::<u32>()?);
            require(stated_rank as usize == rank, "hurray.layout", "its curve has another rank")?;
            Order::Hilbert { bits }
        }
        _ => {
            require(depth < MOST_TILE_LEVELS, "hurray.layout", "its tiles are nested too deep")?;
            let (tile, outer, inner) = (fields.list(rank)?, fields.get()?, fields.get()?);
            let are_known = matches!((outer, inner), (ROW_MAJOR..=STRIDED, ROW_MAJOR..=TILED));
            require(are_known, "hurray.layout", "its tiles have an unknown order")?;
            fields.reserved(2)?;
            let outer = order(fields, outer, rank, depth)?.into();
            Order::Tiled { tile, outer, inner: order(fields, inner, rank, depth + 1)?.into() }
        }
    })
}

fn sparse(fields: &mut Fields, tag: u8, rank: usize) -> Result<Layout> {
    let (layout, reserved) = match tag {
        COO => match fields.get::<u8>()? {
            flag @ (0 | 1) => (Layout::CooByEntry { sorted: flag == 1 }, 7),
            _ => return Err(fault("its sorted flag is neither 0 nor 1")),
        },
        CSR => (Layout::Csr, 8),
        CSC => (Layout::Csc, 8),
        _ => (Layout::Csf { axes: fields.list(rank)? }, 8),
    };
    fields.reserved(reserved)?;
    Ok(layout)
}

fn composite(rule: u8, combine: u8) -> Result<Layout> {
    let origins = Vec::new();
    Ok(match (rule, combine) {
        (1, 0) => Layout::Partition { origins },
        (2, 1) => Layout::Overlay { combine: Combine::Replace, origins },
        (2, 2) => Layout::Overlay { combine: Combine::Add, origins },
        (3, 0) => Layout::Group,
        _ => return Err(fault(format!("no composite has rule {rule} and operation {combine}"))),
    })
}

/// Appends the byte offset and the payload, and returns the tag.
pub(super) fn encode(tensor: &Tensor, bytes: &mut Vec<u8>) -> Result<u8> {
    let unfit = || {
        let message = format!("Hurray has no layout '{}' like this one", tensor.layout.name());
        Error::refused("hurray.layout", message)
    };
    let is_narrow = |part: &Part| part.dtype == Type::U32 && part.role() != Part::VALUES;
    if tensor.layout.is_sparse() && tensor.parts.iter().any(is_narrow) {
        return Err(unfit());
    }
    let (rank, members) = (tensor.shape.len() as u32, tensor.members.len() as u32);
    bytes.put(if let Layout::Placed { offset, .. } = tensor.layout { offset } else { 0 });
    let (tag, _) = match &tensor.layout {
        Layout::RowMajor => return Ok(ROW_MAJOR),
        Layout::Placed { order, .. } => return Ok(encode_order(order, rank, bytes)),
        Layout::CooByEntry { sorted } => {
            (COO, bytes.put(tensor.listed_count()?).put(u8::from(*sorted)).put_zeros(7))
        }
        Layout::Csr => (CSR, bytes.put(tensor.listed_count()?).put_zeros(8)),
        Layout::Csc => (CSC, bytes.put(tensor.listed_count()?).put_zeros(8)),
        Layout::Csf { axes } => (CSF, bytes.put(tensor.listed_count()?).put_all(axes).put_zeros(8)),
        Layout::Paged { page_size, pages } => {
            let (table, pointers) = (tensor.part(Part::INDICES)?, tensor.part(Part::POINTERS)?);
            let sequences = u32::try_from(pointers.count().saturating_sub(1)).ok();
            let sequences =
                sequences.filter(|_| table.dtype == pointers.dtype).ok_or_else(unfit)?;
            let page_use = sections::leftover(tensor, PAGE_USE).filter(|bytes| bytes.len() == 5);
            bytes.put(*page_size).put(*pages).put(0_u32).put(sequences);
            bytes.put_all(page_use.unwrap_or(&[2, 0xff, 0xff, 0xff, 0xff]));
            (PAGED, bytes.put(u8::from(table.dtype == Type::U64)).put_zeros(6))
        }
        Layout::Partition { .. } => (COMPOSITE, bytes.put(1_u32).put(members)),
        Layout::Overlay { combine, .. } => {
            let combine = if *combine == Combine::Replace { 1_u8 } else { 2 };
            (COMPOSITE, bytes.put_all(&[2, combine, 0, 0]).put(members))
        }
        Layout::Group => (COMPOSITE, bytes.put(3_u32).put(members)),
        Layout::Opaque { name } => match sections::leftover(tensor, PRIVATE_LAYOUT) {
            Some([tag, payload @ ..]) if name == PRIVATE && PRIVATE_TAGS.contains(tag) => {
                (*tag, bytes.put_all(payload))
            }
            _ => return Err(unfit()),
        },
        Layout::BitPlanes | Layout::CooByAxis => return Err(unfit()),
    };
    Ok(tag)
}

fn encode_order(order: &Order, rank: u32, bytes: &mut Vec<u8>) -> u8 {
    let (tag, _) = match order {
        Order::RowMajor => (ROW_MAJOR, bytes),
        Order::ColumnMajor => (COLUMN_MAJOR, bytes),
        Order::Strided { strides } => (STRIDED, bytes.put_all(strides)),
        Order::Morton { bits } => (MORTON, bytes.put_all(bits)),
        Order::Hilbert { bits } => (HILBERT, bytes.put(*bits).put(rank)),
        Order::Tiled { tile, outer, inner } => {
            let mut nested = Vec::new();
            let tags = [outer, inner].map(|order| encode_order(order, rank, &mut nested));
            (TILED, bytes.put_all(tile).put_all(&tags).put_zeros(2).put_all(&nested))
        }
    };
    tag
}
