//! Values of every layout and scheme, and what stands in for them when they cannot be trusted.

use weighbridge::{ConvertOptions, Format, Type, Workers};

use super::build::{self, F32, I8, NO_BUFFER, Raw, U8, bytes};
use super::kinds::{KINDS, Maker, Random, assert_values};
use super::matrix::verdict;
use super::{open, written};

#[test]
fn tensors_of_several_pieces_read_alike_whole_in_ranges_and_repacked() {
    let placed = KINDS.iter().find(|kind| kind.0.starts_with("Column-major")).unwrap();
    for (seed, kind) in (0..).zip(KINDS.iter().chain([placed; 6])) {
        let random = &mut Random::new(seed);
        let sample = kind.1(&mut Maker { random, name: "t", rows: 134, columns: 512 });
        assert_values(&sample.tensor, sample.values.as_deref(), kind.0);
        for format in [Format::GGUF, Format::ZT, Format::HURRAY] {
            if let ("repacked", Some(back)) = verdict(&sample.tensor, format) {
                assert_values(&back, sample.values.as_deref(), &format!("{} to {format}", kind.0));
            }
        }
        let Some(values) = sample.values else { continue };
        for _ in 0..5 {
            let start = random.below(values.len());
            let mut range = vec![0.0; random.below(values.len() - start + 1)];
            sample.tensor.read_f32(start as u64, &mut range).unwrap();
            assert!(
                range.iter().zip(&values[start..]).all(|(a, b)| a == b || b.is_nan()),
                "{}",
                kind.0
            );
        }
    }
}

/// The rule by which both decoding and `verify` refuse the tensor.
fn index_fault(raw: Raw) -> String {
    let model = open(build::stream(&[raw])).unwrap();
    let error = model.tensors()[0].read_f32(0, &mut [0.0]).unwrap_err();
    let found = weighbridge::verify(&model, &Workers::new()).unwrap();
    assert_eq!(found.faults[0].rule(), error.rule());
    error.rule().unwrap().to_owned()
}

#[test]
fn indices_are_checked_before_the_first_value_is_given() {
    let three = || Raw::dense(U8, &[2, 3], vec![1, 2, 3]);
    let csr = |columns: [u64; 3], pointers: [u64; 3]| {
        index_fault(three().laid_out(7, bytes(&[3_u64, 0]), [bytes(&columns), bytes(&pointers)]))
    };
    assert_eq!(csr([0, 1, 3], [0, 1, 3]), "index.range");
    assert_eq!(csr([0, 2, 1], [0, 1, 3]), "index.order");
    assert_eq!(csr([0, 2, 2], [0, 1, 3]), "index.order");
    for pointers in [[1, 1, 3], [0, 2, 1], [0, 1, 2], [0, 1, u64::MAX]] {
        assert_eq!(csr([0, 1, 2], pointers), "index.pointers");
    }
    let coo = |sorted: u64, cells: [u64; 6]| {
        index_fault(three().laid_out(6, bytes(&[3, sorted]), [bytes(&cells)]))
    };
    assert_eq!(coo(0, [0, 0, 1, 1, 2, 0]), "index.range");
    assert_eq!(coo(0, [1, 1, 0, 0, 1, 1]), "index.duplicate");
    assert_eq!(coo(1, [0, 0, 1, 1, 1, 0]), "index.order");

    let payload = [bytes(&[1_u32, 2, 0, 0, 1]), vec![0; 12]].concat();
    let pages = Raw::dense(U8, &[2, 1, 1], vec![1, 2]).laid_out(
        10,
        payload,
        [bytes(&[0_u32, 2]), bytes(&[0_u32, 2])],
    );
    assert_eq!(index_fault(pages), "index.range");
}

#[test]
fn a_huge_sparse_tensor_is_read_without_its_zeros() {
    let raw = Raw::dense(U8, &[1 << 30, 1 << 30], vec![9]).laid_out(
        6,
        bytes(&[1_u64, 1]),
        [bytes(&[5_u64, 1])],
    );
    let (model, mut values) = (open(build::stream(&[raw])).unwrap(), [1.0; 3]);
    model.tensors()[0].read_f32(5 << 30, &mut values).unwrap();
    assert_eq!(values, [0.0, 9.0, 0.0]);
}

#[test]
fn dtype_makes_integers_dense_and_leaves_them_exact() {
    let raw = Raw::dense(0x16, &[3], bytes(&[i64::MAX - 1])).laid_out(
        6,
        bytes(&[1_u64, 1]),
        [bytes(&[1_u64])],
    );
    let (model, mut file) = (open(build::stream(&[raw])).unwrap(), Vec::new());
    weighbridge::write(
        &model,
        Format::SAFETENSORS,
        &mut file,
        &ConvertOptions::new().dtype(Type::F16),
    )
    .unwrap();
    assert_eq!(*open(file).unwrap().tensors()[0].view().unwrap(), bytes(&[0, i64::MAX - 1, 0]));
}

#[test]
fn scales_and_zero_points_may_share_a_buffer() {
    let shared = [bytes(&[2.0_f32, 0.5]), bytes(&[1, -1])].concat();
    let raw =
        Raw::dense(I8, &[2], vec![4, 4]).quantized(2, 0, &[0, 1, 1, F32.into()], vec![shared]);
    let model = open(build::stream(&[raw])).unwrap();
    let rewritten = open(written(&model, Format::HURRAY, false).unwrap()).unwrap();
    for model in [model, rewritten] {
        assert_eq!(model.tensors()[0].to_f32().unwrap(), [6.0, 2.5]);
    }
}

#[test]
fn a_short_last_block_is_read_only_where_it_cannot_be_padded() {
    let read = |data: Vec<u8>| {
        let scales = vec![bytes(&[1.0_f32, 10.0, 100.0, 1000.0])];
        let raw = Raw::dense(I8, &[2, 3], data).quantized(
            3,
            1,
            &[1, 2, 1, NO_BUFFER, F32.into()],
            scales,
        );
        open(build::stream(&[raw])).unwrap().tensors()[0].to_f32()
    };
    assert_eq!(read(vec![1; 6]).unwrap(), [1.0, 1.0, 10.0, 100.0, 100.0, 1000.0]);
    assert_eq!(read(vec![1; 8]).unwrap_err().rule(), Some("quantization.ambiguous"));
}

#[test]
fn quantized_pages_have_a_scale_for_each_slot() {
    let payload = [bytes(&[2_u32, 2, 0, 0, 1]), vec![0; 12]].concat();
    let raw = Raw::dense(I8, &[3, 1, 1], vec![1, 2, 3, 4]).laid_out(
        10,
        payload,
        [bytes(&[1_u32, 0]), bytes(&[0_u32, 2])],
    );
    let raw = raw.quantized(
        3,
        1,
        &[0, 2, 3, NO_BUFFER, F32.into()],
        vec![bytes(&[1.0_f32, 10.0, 100.0, 1000.0])],
    );
    assert_eq!(
        open(build::stream(&[raw])).unwrap().tensors()[0].to_f32().unwrap(),
        [300.0, 4000.0, 1.0]
    );
}

#[test]
fn an_integer_correction_that_overflows_is_an_error() {
    let member = |is_base| Raw::dense(I8, &[1], vec![100]).shard(&[1], &[0]).role(is_base);
    let model =
        open(build::stream(&[Raw::head(I8, &[1], 2, 2, 2), member(true), member(false)])).unwrap();
    assert_eq!(model.tensors()[0].to_f32().unwrap_err().rule(), Some("composite.overflow"));
}

#[test]
fn verify_finds_forbidden_scales_exponents_and_padding() {
    let fault = |file| {
        let found = weighbridge::verify(&open(file).unwrap(), &Workers::new()).unwrap();
        found.faults.first().map(|fault| fault.rule().unwrap().to_owned())
    };
    let scaled = |scale: f32| {
        Raw::dense(I8, &[1], vec![1]).quantized(
            2,
            1,
            &[0, 1, NO_BUFFER, F32.into()],
            vec![bytes(&[scale])],
        )
    };
    let mut file = build::file("t", &[scaled(1.0)], &[]);
    assert_eq!(fault(file.clone()), None);
    file[4100] = 1;
    assert_eq!(fault(file).unwrap(), "hurray.padding");
    assert_eq!(fault(build::stream(&[scaled(0.0)])).unwrap(), "quantization.values");
    assert_eq!(
        fault(build::stream(&[Raw::dense(0x42, &[1], vec![0xff])])).unwrap(),
        "hurray.exponent"
    );
}
