//! zTensor's variants, which no Hurray file can give.

use super::*;
use crate::model::{Layout, ScaleForm, Type, ZeroPoint};

fn part<T: bytemuck::Pod>(role: &'static str, dtype: Type, numbers: &[T]) -> Part {
    Part::inline(dtype, bytemuck::cast_slice(numbers).to_vec()).with_role(role)
}

fn tensor(shape: &[u64], layout: Layout, parts: Vec<Part>) -> Tensor {
    Tensor::laid_out("t", shape.into(), parts[0].dtype, layout, parts)
}

/// Checks the values before and after repacking for Hurray, and gives the new storage.
fn for_hurray(tensor: &Tensor, values: &[f32]) -> Result<String> {
    tensor.validate().unwrap();
    assert_eq!(tensor.to_f32().unwrap(), values);
    let is_held = |form: &Tensor| {
        let is_own =
            matches!(form.quantization, Some(Quantization::Group { .. } | Quantization::Mx { .. }));
        !is_own
            && form.layout != Layout::CooByAxis
            && form.parts.iter().all(|part| part.dtype != Type::U32)
    };
    let repacked = repack(tensor, is_held).unwrap()?;
    crate::decode::check_contents(&repacked).unwrap();
    assert_eq!(repacked.to_f32().unwrap(), values);
    Ok(repacked.storage())
}

#[test]
fn narrow_indices_are_widened() {
    let values = part(Part::VALUES, Type::I8, &[7_i8, -8]);
    let indices = |role, numbers: &[u32]| part(role, Type::U32, numbers);
    let csr =
        vec![values.clone(), indices(Part::INDICES, &[2, 0]), indices(Part::POINTERS, &[0, 1, 2])];
    let coo = vec![values, indices(Part::COORDS, &[0, 1, 2, 0])];
    let dense = [0.0, 0.0, 7.0, -8.0, 0.0, 0.0];
    assert_eq!(for_hurray(&tensor(&[2, 3], Layout::Csr, csr), &dense).unwrap(), "i8 CSR");
    assert_eq!(for_hurray(&tensor(&[2, 3], Layout::CooByAxis, coo), &dense).unwrap(), "i8 COO");
}

#[test]
fn groups_with_high_codes_first_packed_zeros_and_a_zero_scale_become_blocks() {
    let parts = vec![
        part(Part::DATA, Type::U16, &[0x1234_u16, 0x5678]),
        part(Part::SCALES, Type::F32, &[1.0_f32, 10.0, 0.0, -1.0]),
        part(Part::ZEROS, Type::U16, &[0x0129_u16]),
    ];
    let (scale, zero) = (ScaleForm::F32, ZeroPoint::Packed);
    let scheme = Quantization::Group { bits: 4, axis: 0, group: 2, msb_first: true, scale, zero };
    let grouped = Tensor { quantization: Some(scheme), ..tensor(&[4, 2], Layout::RowMajor, parts) };
    let values = [1.0, 10.0, 3.0, 30.0, 0.0, 3.0, 0.0, 1.0];
    assert_eq!(for_hurray(&grouped, &values).unwrap(), "u4 per-block");
}

#[test]
fn the_least_exponent_is_repacked_only_over_zeros() {
    let repacked = |code: i8| {
        let parts =
            vec![part(Part::DATA, Type::I8, &[code; 16]), part(Part::SCALES, Type::U8, &[0_u8])];
        let quantization = Some(Quantization::Mx { axis: 0, block: 16 });
        let mx = Tensor { quantization, ..tensor(&[16], Layout::RowMajor, parts) };
        for_hurray(&mx, &[f32::from(code) * f32::MIN_POSITIVE / 2.0; 16])
    };
    assert_eq!(repacked(0).unwrap(), "i8 MXFP");
    assert_eq!(repacked(1).unwrap_err().rule(), Some("repack.scale"));
}

#[test]
fn more_shuffled_entries_than_one_run_holds_are_merged() {
    let listed = |places: &[u32]| {
        let parts =
            vec![part(Part::VALUES, Type::U32, places), part(Part::COORDS, Type::U32, places)];
        tensor(&[1000], Layout::CooByAxis, parts).to_f32()
    };
    let mut places = Vec::from_iter((0..1000).map(|number| number * 377 % 1000));
    assert_eq!(listed(&places).unwrap(), Vec::from_iter((0..1000_u16).map(f32::from)));
    places[990] = places[3];
    assert_eq!(listed(&places).unwrap_err().rule(), Some("index.duplicate"));
}
