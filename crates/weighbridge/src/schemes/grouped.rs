//! GPTQ and AWQ: integer codes, with a scale and a zero for each output and group of inputs.
//!
//! The value is `scale * (code - zero)`, which `f32` holds exactly. Everything is stored with the
//! outputs last, and packed into 32-bit words from the lowest bit up. GPTQ packs its codes along
//! the inputs and its zeros along the outputs. AWQ packs both along the outputs, even ones first.

use super::blocks::no_group;
use super::settings::Settings;
use super::{Joined, NEEDS_CONFIG, Stored, misfit, missing};
use crate::decode::{Values, from_rows};
use crate::error::{Error, Result};
use crate::io::Scratch;
use crate::model::{Fill, Part, Tensor, Type};
use crate::ops::transpose;

/// A row's scales and zeros are held at once.
pub(super) const MOST_GROUPS: u64 = 1 << 18;
/// Where in an AWQ word each of its eight outputs lies.
const AWQ_NIBBLES: [u64; 8] = [0, 4, 1, 5, 2, 6, 3, 7];
/// Models whose layers of these names are transformers' `Conv1D`, which has the outputs last.
const CONV1D_MODELS: [&str; 7] =
    ["gpt2", "openai-gpt", "imagegpt", "decision_transformer", "jais", "btlm", "crystalcoder"];
const CONV1D_LAYERS: [&str; 5] = ["c_attn", "q_attn", "c_proj", "c_fc", "c_fc2"];

/// How GPTQ's zeros are stored.
#[derive(Clone, Copy, PartialEq)]
enum Zeros {
    /// The format `gptq_v2`.
    Plain,
    /// The format `gptq`: each less one, wrapped to its width.
    LessOne,
    /// That format from GPTQModel, which subtracts from whole words, so that a zero of 0 borrows
    /// from the next.
    Borrowing,
}

#[derive(Clone, Copy, PartialEq)]
enum Scheme {
    Gptq(Zeros),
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
        let form = form_of_zeros(stored.settings, zeros.data()?, bits)?;
        let inputs = code_rows.saturating_mul(32) / bits;
        holds(code_rows, inputs, bits).then_some((Scheme::Gptq(form), inputs))
    } else {
        (bits == 4 && code_columns == zero_words && !stored.settings.is("gptq"))
            .then_some((Scheme::Awq, code_rows))
    }
    .ok_or_else(misfit)?;

    let groups = match listed {
        Some(listed) if listed.shape == [inputs] => Groups::Listed(listed.data()?.clone()),
        Some(_) => return Err(misfit()),
        None if stored.settings.all("desc_act").any(|flag| flag == true) && group_count > 1 => {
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
            Scheme::Gptq(_) => transpose(codes)?.data()?.clone(),
            Scheme::Awq => transposed_bytes(codes)?,
        },
        zeros: match scheme {
            Scheme::Gptq(Zeros::Borrowing) => {
                let (words, ones) = (zeros.data()?.clone(), u32::MAX / ((1 << bits) - 1));
                let sums = Part::computed(words.dtype, words.len, Added { words, ones });
                transposed_bytes(&zeros.with_data(sums))?
            }
            _ => transposed_bytes(zeros)?,
        },
        scales: Values::of(&transpose(scales)?)?,
    };
    let decode = move |output, input, out: &mut [f32]| weight.decode(output, input, out);
    let weight = from_rows(&format!("{stem}weight").into(), vec![outputs, inputs], decode)?;
    Ok(Some(Joined {
        weight: if is_conv1d(stored.settings, stem)? { transpose(&weight)? } else { weight },
        companions: companions.iter().map(|tensor| tensor.name.clone()).collect(),
        code_bits: Some(bits as u32),
    }))
}

fn undecided(question: &str) -> Error {
    Error::refused("decoded.settings", format!("nothing shows {question}"))
}

/// `stem` is a layer's name and a dot, with or without a last word.
pub(super) fn is_conv1d(settings: &Settings, stem: &str) -> Result<bool> {
    let is_named_so = stem.rsplit('.').nth(1).is_some_and(|layer| CONV1D_LAYERS.contains(&layer));
    match &settings.model_type {
        Some(model) => Ok(is_named_so && CONV1D_MODELS.contains(&model.as_str())),
        None if is_named_so => {
            Err(undecided("whether this layer is a Conv1D").with_hint(NEEDS_CONFIG))
        }
        None => Ok(false),
    }
}

/// Shapes do not tell GPTQ's formats apart. Without settings, only a symmetric weight does: its
/// zeros are all the middle code.
fn form_of_zeros(settings: &Settings, zeros: &Part, bits: u64) -> Result<Zeros> {
    let start_with_all = |zero: u64| -> Result<bool> {
        let mut bytes = vec![0; zeros.len.min(3 << 10) as usize];
        zeros.read_at(0, &mut bytes)?;
        let agrees = |bit: u64| {
            u64::from(bytes[bit as usize / 8] >> (bit % 8) & 1) == zero >> (bit % bits) & 1
        };
        Ok((0..8 * bytes.len() as u64).all(agrees))
    };
    let middle = 1 << (bits - 1);
    let says = |format| settings.says("checkpoint_format format", format);
    let is_gptqmodel =
        settings.all("meta").any(|meta| meta["quantizer"].to_string().contains("gptqmodel"));
    match (says("gptq"), says("gptq_v2")) {
        _ if settings.is("auto-round") => match settings.all("packing_format").next() {
            Some(packing) if packing == "auto_round:auto_gptq" => Ok(Zeros::LessOne),
            Some(_) => Ok(Zeros::Plain),
            None => Err(undecided("how this version of AutoRound offsets its zeros")),
        },
        (true, true) => Err(undecided("which of the two formats that the settings name is right")),
        (_, true) => Ok(Zeros::Plain),
        _ if is_gptqmodel && bits != 3 => Ok(Zeros::Borrowing),
        _ if !is_gptqmodel && settings.method.is_some() => Ok(Zeros::LessOne),
        _ if start_with_all(middle - 1)? => Ok(Zeros::LessOne),
        _ if is_gptqmodel => Err(undecided("how this version of GPTQModel offsets 3-bit zeros")),
        _ if start_with_all(middle)? => Ok(Zeros::Plain),
        _ => Err(undecided("whether its format is gptq or gptq_v2").with_hint(NEEDS_CONFIG)),
    }
}

/// Each of `words` plus `ones`.
struct Added {
    words: Part,
    ones: u32,
}

impl Fill for Added {
    fn granule(&self) -> usize {
        4
    }

    fn fill(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.words.read_at(offset, out)?;
        for word in out.as_chunks_mut().0 {
            *word = u32::from_le_bytes(*word).wrapping_add(self.ones).to_le_bytes();
        }
        Ok(())
    }
}

fn group_size(settings: &Settings, inputs: u64, groups: u64) -> Option<u64> {
    let stated = settings.all("group_size q_group_size").filter_map(|size| size.as_u64());
    let even = inputs.is_multiple_of(groups).then_some(inputs / groups);
    stated.chain(even).find(|&size| size > 0 && inputs.div_ceil(size) == groups)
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
            Scheme::Gptq(form) => {
                let (mask, zero_offset) = (self.mask(), u8::from(form == Zeros::LessOne));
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
                    return Err(no_group(stray as i32, self.group_count));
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
            Scheme::Gptq(_) => output * self.bits,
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
