//! GPTQ and AWQ: integer codes, with a scale and a zero for each output and group of inputs.
//!
//! The value is `scale * (code - zero)`, which `f32` holds exactly. Everything is stored with the
//! outputs last, and packed into 32-bit words from the lowest bit up. GPTQ packs its codes along
//! the inputs and its zeros along the outputs. AWQ packs both along the outputs, even ones first.

use super::settings::Settings;
use super::{Joined, Stored, foreign, misfit, missing};
use crate::decode::{Values, from_rows};
use crate::error::{Error, Result};
use crate::io::Scratch;
use crate::model::{Model, Part, Tensor, Type};
use crate::ops::transpose;

/// A row's scales and zeros are held at once.
const MOST_GROUPS: u64 = 1 << 18;
/// Where in an AWQ word each of its eight outputs lies.
const AWQ_NIBBLES: [u64; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

#[derive(Clone, Copy, PartialEq)]
enum Scheme {
    /// The first GPTQ format stores each zero less one, wrapped to its width.
    Gptq {
        zero_offset: u8,
    },
    Awq,
}

enum Groups {
    OfSize(u64),
    /// An `i32` for each input.
    Listed(Part),
}

/// Each stored tensor is transposed, so that what one output needs is one row of each.
struct Weight {
    scheme: Scheme,
    bits: u64,
    inputs: u64,
    group_count: u64,
    groups: Groups,
    codes: Part,
    zeros: Part,
    scales: Values,
}

pub(super) fn join(stored: &Stored<'_>, codes: &Tensor) -> Result<Option<Joined>> {
    let Some(stem) = codes.name.strip_suffix("qweight") else { return Ok(None) };
    let label = "GPTQ or AWQ";
    let find = |end| {
        let name = format!("{stem}{end}");
        stored.model.get(&name).ok_or_else(|| missing(label, &name))
    };
    check_layout(stored.settings)?;
    let (zeros, scales, listed) = (find("qzeros")?, find("scales")?, find("g_idx").ok());
    let companions: Vec<_> = [zeros, scales].into_iter().chain(listed).collect();
    let misfit = || misfit(label, &[&[codes], companions.as_slice()].concat());

    let (&[code_rows, code_columns], &[group_count, zero_words], &[scale_rows, outputs @ (1..)]) =
        (&codes.shape[..], &zeros.shape[..], &scales.shape[..])
    else {
        return Err(misfit());
    };
    let is_words = |tensor: &Tensor| matches!(tensor.dtype, Type::I32 | Type::U32);
    let holds = |words: u64, count: u64, bits: u64| {
        u128::from(words) * 32 == u128::from(count) * u128::from(bits)
    };
    let bits = [2, 3, 4, 8].into_iter().find(|&bits| holds(zero_words, outputs, bits));
    let well_formed = [codes, zeros].into_iter().chain(listed).all(is_words)
        && scales.dtype.is_float()
        && scale_rows == group_count
        && (1..=MOST_GROUPS).contains(&group_count);
    let bits = bits.filter(|_| well_formed).ok_or_else(misfit)?;
    let (scheme, inputs) = if code_columns == outputs && !stored.settings.is("awq") {
        let zero_offset = u8::from(gptq_format(stored.settings) != "gptq_v2");
        let inputs = code_rows.saturating_mul(32) / bits;
        holds(code_rows, inputs, bits).then_some((Scheme::Gptq { zero_offset }, inputs))
    } else {
        (bits == 4 && code_columns == zero_words && !stored.settings.is("gptq"))
            .then_some((Scheme::Awq, code_rows))
    }
    .ok_or_else(misfit)?;

    let groups = match listed {
        Some(listed) if listed.shape == [inputs] => Groups::Listed(listed.data()?.clone()),
        Some(_) => return Err(misfit()),
        None if stored.settings.get(&["desc_act"]) == true && group_count > 1 => {
            return Err(missing("GPTQ", &format!("{stem}g_idx")));
        }
        None => {
            Groups::OfSize(group_size(stored.settings, inputs, group_count).ok_or_else(misfit)?)
        }
    };
    let weight = Weight {
        scheme,
        bits,
        inputs,
        group_count,
        groups,
        codes: match scheme {
            Scheme::Gptq { .. } => transpose(codes)?.data()?.clone(),
            Scheme::Awq => transposed_bytes(codes)?,
        },
        zeros: transposed_bytes(zeros)?,
        scales: Values::of(&transpose(scales)?)?,
    };
    let decode = move |output, input, out: &mut [f32]| weight.decode(output, input, out);
    Ok(Some(Joined {
        weight: from_rows(&format!("{stem}weight"), vec![outputs, inputs], decode)?,
        companions: companions.iter().map(|tensor| tensor.name.clone()).collect(),
    }))
}

/// Shapes do not tell GPTQ's two formats apart.
pub(super) fn note_assumptions(model: &mut Model, settings: &Settings) {
    let is_gptq = |codes: &Tensor| {
        let scales = model.get(&format!("{}scales", codes.name.strip_suffix("qweight")?))?;
        Some(scales.row_len() == codes.row_len())
    };
    if settings.method.is_none() && model.tensors().iter().find_map(is_gptq) == Some(true) {
        model
            .notes
            .push("without config.json, GPTQ zeros are read in the usual format, not gptq_v2");
    }
}

fn gptq_format(settings: &Settings) -> String {
    settings.get(&["checkpoint_format", "format"]).as_str().unwrap_or("gptq").to_lowercase()
}

/// Refuses the layouts that kernels have made of the same tensors.
fn check_layout(settings: &Settings) -> Result<()> {
    let text = |keys| settings.get(keys).as_str().map(str::to_lowercase);
    let layout = if settings.is("awq") {
        let backend = text(&["backend"]).filter(|backend| backend == "llm-awq");
        let version = text(&["version", "format"]).filter(|version| version != "gemm");
        backend.or(version).map(|layout| format!("AWQ {layout}"))
    } else if settings.get(&["is_marlin_format"]) == true {
        Some("GPTQ marlin".to_owned())
    } else {
        let format = Some(gptq_format(settings)).filter(|name| name != "gptq" && name != "gptq_v2");
        format.map(|format| format!("GPTQ {format}"))
    };
    layout.map_or(Ok(()), |layout| Err(foreign::refusal(&layout)))
}

fn group_size(settings: &Settings, inputs: u64, groups: u64) -> Option<u64> {
    let stated = settings.get(&["group_size", "q_group_size"]).as_u64();
    let even = inputs.is_multiple_of(groups).then_some(inputs / groups);
    stated.into_iter().chain(even).find(|&size| size > 0 && inputs.div_ceil(size) == groups)
}

/// The transpose of a matrix of words, taken byte by byte.
fn transposed_bytes(words: &Tensor) -> Result<Part> {
    let shape = vec![words.shape[0], words.shape[1].saturating_mul(4)];
    let bytes = Tensor::dense(words.name(), shape, words.data()?.clone().with_dtype(Type::U8));
    Ok(transpose(&bytes)?.data()?.clone())
}

impl Weight {
    fn decode(&self, output: u64, first_input: u64, out: &mut [f32]) -> Result<()> {
        let group_count = self.group_count as usize;
        let (mut scales, mut small) =
            (Scratch::for_floats(group_count), Scratch::new(group_count + out.len()));
        let (scales, (zeros, codes)) = (scales.floats(), small.bytes().split_at_mut(group_count));
        self.scales.read(output * self.group_count, scales)?;
        self.unpack_across(&self.zeros, self.group_count, output, 0, zeros)?;
        match self.scheme {
            Scheme::Awq => {
                self.unpack_across(&self.codes, self.inputs, output, first_input, codes)?
            }
            Scheme::Gptq { zero_offset } => {
                let mask = self.mask();
                zeros.iter_mut().for_each(|zero| *zero = zero.wrapping_add(zero_offset) & mask);
                self.unpack_along(output, first_input, codes)?;
            }
        }
        let value =
            |code: u8, group: usize| scales[group] * (f32::from(code) - f32::from(zeros[group]));
        match &self.groups {
            Groups::OfSize(size) => {
                let mut done = 0;
                while done < out.len() {
                    let input = first_input + done as u64;
                    let len = (size - input % size).min((out.len() - done) as u64) as usize;
                    let (group, pairs) =
                        (input / size, out[done..][..len].iter_mut().zip(&codes[done..]));
                    pairs.for_each(|(out, &code)| *out = value(code, group as usize));
                    done += len;
                }
            }
            Groups::Listed(listed) => {
                let mut groups = Scratch::new(4 * out.len());
                listed.read_at(4 * first_input, groups.bytes())?;
                let groups: &[u32] = bytemuck::cast_slice(groups.bytes());
                if let Some(&stray) =
                    groups.iter().max().filter(|&&group| group as usize >= group_count)
                {
                    let fault = format!("g_idx names group {}, of {group_count}", stray as i32);
                    return Err(Error::malformed("decoded.group", fault));
                }
                for ((out, &code), &group) in out.iter_mut().zip(&*codes).zip(groups) {
                    *out = value(code, group as usize);
                }
            }
        }
        Ok(())
    }

    fn mask(&self) -> u8 {
        u8::MAX >> (8 - self.bits)
    }

    /// The fields of `output`, from `first` on, where `bytes` was packed along the outputs and now
    /// has rows of `row_len`.
    fn unpack_across(
        &self,
        bytes: &Part,
        row_len: u64,
        output: u64,
        first: u64,
        out: &mut [u8],
    ) -> Result<()> {
        let bit = match self.scheme {
            Scheme::Gptq { .. } => output * self.bits,
            Scheme::Awq => output / 8 * 32 + AWQ_NIBBLES[(output % 8) as usize] * 4,
        };
        let (start, shift, mask) = (bit / 8 * row_len + first, bit % 8, self.mask());
        bytes.read_at(start, out)?;
        out.iter_mut().for_each(|field| *field = *field >> shift & mask);
        if shift + self.bits > 8 {
            let mut next = Scratch::new(out.len());
            bytes.read_at(start + row_len, next.bytes())?;
            let pairs = out.iter_mut().zip(next.bytes());
            pairs.for_each(|(field, next)| *field |= *next << (8 - shift) & mask);
        }
        Ok(())
    }

    /// The codes of `output` from input `first` on, where they follow one another bit by bit.
    fn unpack_along(&self, output: u64, first: u64, out: &mut [u8]) -> Result<()> {
        // Eight codes fill whole bytes, and a row has whole eights or, at 8 bits, needs none.
        let (bits, mask) = (self.bits as usize, self.mask());
        if bits == 8 {
            return self.codes.read_at(output * self.inputs + first, out);
        }
        let skip = (first % 8) as usize;
        let eights = (skip + out.len()).div_ceil(8);
        let mut scratch = Scratch::new(eights * 8 + eights * bits + 4);
        let (unpacked, packed) = scratch.bytes().split_at_mut(eights * 8);
        let start = (output * self.inputs + first) / 8 * self.bits;
        self.codes.read_at(start, &mut packed[..eights * bits])?;
        for (codes, word) in
            unpacked.as_chunks_mut::<8>().0.iter_mut().zip(packed.windows(4).step_by(bits))
        {
            let word = u32::from_le_bytes([word[0], word[1], word[2], word[3]]);
            *codes = std::array::from_fn(|index| (word >> (index * bits)) as u8 & mask);
        }
        out.copy_from_slice(&unpacked[skip..][..out.len()]);
        Ok(())
    }
}
