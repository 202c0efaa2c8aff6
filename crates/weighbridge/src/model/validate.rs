//! Checks that a tensor's description agrees with itself. No data is read.
//!
//! A tensor that passes can be addressed without overflow and without leaving its parts. What its
//! index parts contain is checked by `ops`, before they are used.

use std::collections::HashSet;

use super::{Layout, Order, Part, Quantization, Tensor, Type, element_count};
use crate::error::{Error, Result, require};

/// Composites may hold composites to this depth.
pub(crate) const MOST_COMPOSITE_LEVELS: usize = 8;

impl Part {
    /// How many whole elements it has room for. 0 unless its type has a width.
    pub(crate) fn count(&self) -> u64 {
        let count = self.dtype.bits().map_or(0, |bits| u128::from(self.len) * 8 / u128::from(bits));
        count.try_into().unwrap_or(u64::MAX)
    }

    pub(super) fn expect_count(&self, count: u64) -> Result<()> {
        if self.dtype.padded_byte_len(count) == Some(self.len) {
            return Ok(());
        }
        let Self { role, len, dtype, .. } = self;
        let message = format!("part '{role}' has {len} bytes, which are not {count} of {dtype}");
        Err(Error::malformed("tensor.length", message))
    }

    /// Checks that its words hold exactly `count` codes.
    pub(super) fn expect_codes(&self, count: u64, bits: u8) -> Result<()> {
        let per_word = u64::from(self.dtype.bits().unwrap_or(0) / u32::from(bits));
        let is_whole = per_word > 0 && count.is_multiple_of(per_word);
        require(is_whole, "tensor.length", "its codes do not fill whole words")?;
        self.expect_count(count / per_word)
    }
}

impl Tensor {
    /// Checks the parts' roles, types and sizes, and the members, against the shape, the layout
    /// and the quantization. Whatever builds a tensor from a file's words must call this.
    pub(crate) fn validate(&self) -> Result<()> {
        self.validate_at(0)
    }

    /// How many elements a sparse tensor lists.
    pub(crate) fn listed_count(&self) -> Result<u64> {
        match &self.layout {
            Layout::CooByEntry { .. } | Layout::CooByAxis => {
                Ok(self.index_count(Part::COORDS)? / self.shape.len().max(1) as u64)
            }
            Layout::Csf { axes } => {
                self.index_count(&Layout::level_roles(axes.len().saturating_sub(1))[1])
            }
            _ => self.index_count(Part::INDICES),
        }
    }

    fn validate_at(&self, depth: usize) -> Result<()> {
        let check = || {
            let fits = element_count(&self.shape).is_some();
            require(fits, "tensor.overflow", "its shape is too large")?;
            self.validate_roles()?;
            if self.layout.is_composite() {
                return self.validate_members(depth);
            }
            require(self.members.is_empty(), "composite.members", "its layout has no members")?;
            if let Some(quantization) = self.quantization {
                quantization.validate(self)?;
            }
            self.validate_layout()
        };
        check().map_err(|error| error.in_tensor(&self.name))
    }

    fn validate_roles(&self) -> Result<()> {
        let Some(mut roles) = self.layout.roles() else {
            let distinct: HashSet<_> = self.parts.iter().map(Part::role).collect();
            let are_distinct = distinct.len() == self.parts.len();
            return require(are_distinct, "tensor.parts", "two of its parts have one role");
        };
        let parameters = self.quantization.map_or(&[][..], Quantization::roles);
        roles.extend(parameters.iter().map(|&role| role.into()));
        if self.parts.len() != roles.len() || roles.iter().any(|role| self.part(role).is_err()) {
            let present: Vec<_> = self.parts.iter().map(Part::role).collect();
            let message = format!("its parts are {present:?}, not {roles:?}");
            return Err(Error::malformed("tensor.parts", message));
        }
        let agrees = roles.is_empty() || self.part(&roles[0])?.dtype == self.dtype;
        require(agrees, "tensor.type", "its type is not that of its data")
    }

    fn validate_layout(&self) -> Result<()> {
        match (&self.layout, self.quantization) {
            (Layout::Opaque { .. }, _) => Ok(()),
            (Layout::RowMajor, Some(Quantization::Group { bits, .. })) => {
                self.part(Part::DATA)?.expect_codes(self.elements(), bits)
            }
            // Nothing is known of such a type, so any size may be right.
            (Layout::RowMajor, _) if self.dtype.block().is_none() => Ok(()),
            (Layout::RowMajor, _) => {
                let row = self.row_len();
                let whole_rows = !self.dtype.is_quantized() || self.dtype.byte_len(row).is_some();
                require(whole_rows, "tensor.blocks", "its rows are not whole blocks")?;
                self.part(Part::DATA)?.expect_count(self.elements())
            }
            (Layout::BitPlanes, _) => self.validate_planes(),
            _ if self.dtype.bits().is_none() => {
                require(false, "tensor.type", "a block type needs row-major data")
            }
            (Layout::Placed { order, offset }, _) => self.validate_placed(order, *offset),
            (Layout::Paged { page_size, pages }, _) => self.validate_paged(*page_size, *pages),
            _ => self.validate_sparse(),
        }
    }

    fn validate_planes(&self) -> Result<()> {
        let scale = self.part(Part::SCALES)?;
        let is_typed = self.dtype == Type::TRIT && scale.dtype == Type::F32;
        require(is_typed, "tensor.type", "bit planes are of type trit, with an f32 scale")?;
        scale.expect_count(1)?;
        let rows = self.elements() / self.row_len().max(1);
        let padded = self.row_len().div_ceil(64).checked_mul(rows).and_then(|n| n.checked_mul(64));
        require(padded.is_some(), "tensor.overflow", "its shape is too large")?;
        self.part(Part::DATA)?.expect_count(padded.unwrap_or(0))
    }

    fn validate_placed(&self, order: &Order, offset: u64) -> Result<()> {
        let (reach, len) = (order.reach(&self.shape)?, self.part(Part::DATA)?.len);
        let width = i128::from(self.dtype.bits().unwrap_or(0));
        let bit = |position: i64| i128::from(offset) * 8 + i128::from(position) * width;
        if bit(reach.start) >= 0 && bit(reach.end) <= i128::from(len) * 8 {
            return Ok(());
        }
        let (first, end) = (bit(reach.start).div_euclid(8), (bit(reach.end) + 7).div_euclid(8));
        let (dtype, shape) = (self.dtype, &self.shape);
        let message = format!("{dtype} {shape:?} needs bytes {first}..{end} of a buffer of {len}");
        Err(Error::malformed("layout.bounds", message))
    }

    fn validate_paged(&self, page_size: u32, pages: u64) -> Result<()> {
        let &[tokens, heads, head_len] = self.shape.as_slice() else {
            return require(false, "layout.rank", "pages need rank 3");
        };
        require(page_size > 0, "layout.parameters", "its pages are empty")?;
        let pool = element_count(&[pages, page_size.into(), heads, head_len]);
        let fits =
            pool.is_some_and(|count| self.part(Part::DATA).is_ok_and(|p| p.count() >= count));
        require(fits, "layout.bounds", "its pool is smaller than its pages")?;
        let room = self.index_count(Part::INDICES)?.saturating_mul(page_size.into());
        require(tokens <= room, "layout.bounds", "it has more tokens than its pages in use hold")?;
        require(self.index_count(Part::POINTERS)? > 0, "tensor.length", "it has no pointers")
    }

    fn validate_sparse(&self) -> Result<()> {
        let (rank, listed) = (self.shape.len(), self.listed_count()?);
        let pointers = |role: &str, parents: u64| {
            self.index_count(role)?;
            self.part(role)?.expect_count(parents.saturating_add(1))
        };
        match &self.layout {
            Layout::Csr | Layout::Csc => {
                require(rank == 2, "layout.rank", "CSR and CSC need rank 2")?;
                pointers(Part::POINTERS, self.shape[usize::from(self.layout == Layout::Csc)])?;
            }
            Layout::Csf { axes } => {
                require(
                    rank >= 3 && axes.len() == rank,
                    "layout.rank",
                    "CSF needs rank 3 or more",
                )?;
                let is_permutation = (0..rank as u32).all(|axis| axes.contains(&axis));
                require(is_permutation, "layout.parameters", "its levels are not its axes")?;
                let mut parents = 1;
                for [pointer_role, index_role] in (0..rank).map(Layout::level_roles) {
                    pointers(&pointer_role, parents)?;
                    parents = self.index_count(&index_role)?;
                }
            }
            _ => {
                require(rank > 0, "layout.rank", "COO needs rank 1 or more")?;
                self.part(Part::COORDS)?.expect_count(listed * rank as u64)?;
            }
        }
        self.part(Part::VALUES)?.expect_count(listed)
    }

    fn index_count(&self, role: &str) -> Result<u64> {
        let part = self.part(role)?;
        let is_index = matches!(part.dtype, Type::U32 | Type::U64);
        require(is_index, "tensor.type", "its indices are neither u32 nor u64")?;
        part.expect_count(part.count())?;
        Ok(part.count())
    }

    fn validate_members(&self, depth: usize) -> Result<()> {
        let problem = format!("composites are nested more than {MOST_COMPOSITE_LEVELS} deep");
        require(depth < MOST_COMPOSITE_LEVELS, "composite.depth", &problem)?;
        require(self.quantization.is_none(), "composite.head", "a composite has no quantization")?;
        self.members.iter().try_for_each(|member| member.validate_at(depth + 1))?;
        if self.layout == Layout::Group {
            return Ok(());
        }
        let origins = self.layout.origins();
        require(origins.len() == self.members.len(), "composite.box", "a member has no origin")?;
        for (member, origin) in self.members.iter().zip(origins) {
            let is_typed = member.dtype == self.dtype || member.quantization.is_some();
            require(is_typed, "composite.type", "a member's type is not the composite's")?;
            let is_inside = box_fits(origin, &member.shape, &self.shape);
            require(is_inside, "composite.box", "a member lies outside the composite")?;
        }
        if let Layout::Overlay { .. } = self.layout {
            let spans = self.members.first().is_some_and(|base| base.shape == self.shape);
            return require(spans, "composite.base", "its first member does not span it");
        }
        require(!self.members_overlap(), "composite.cover", "two of its members overlap")?;
        let covered: u128 = self.members.iter().map(|member| u128::from(member.elements())).sum();
        require(covered == self.elements().into(), "composite.cover", "its members leave a gap")
    }

    /// Sweeps along the axis that is cut most often, so that few pairs are compared.
    fn members_overlap(&self) -> bool {
        let boxes = self.layout.origins().iter().zip(&self.members);
        let mut boxes: Vec<_> = boxes.filter(|(_, member)| member.elements() > 0).collect();
        let cuts = |&axis: &usize| boxes.iter().map(|b| b.0[axis]).collect::<HashSet<_>>().len();
        let Some(sweep) = (0..self.shape.len()).max_by_key(cuts) else {
            return boxes.len() > 1;
        };
        boxes.sort_by_key(|(origin, _)| origin[sweep]);
        boxes.iter().enumerate().any(|(index, (a, first))| {
            let end = |axis: usize| a[axis] + first.shape[axis];
            let mut near = boxes[index + 1..].iter().take_while(|(b, _)| b[sweep] < end(sweep));
            near.any(|(b, second)| {
                (0..a.len())
                    .all(|axis| b[axis] < end(axis) && a[axis] < b[axis] + second.shape[axis])
            })
        })
    }
}

/// Whether a box of `shape` at `origin` lies within `parent`.
pub(crate) fn box_fits(origin: &[u64], shape: &[u64], parent: &[u64]) -> bool {
    let fits =
        |axis: usize| origin[axis].checked_add(shape[axis]).is_some_and(|e| e <= parent[axis]);
    origin.len() == parent.len() && shape.len() == parent.len() && (0..parent.len()).all(fits)
}
