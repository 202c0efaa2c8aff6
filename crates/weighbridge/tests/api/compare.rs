//! `diff`, `stats` and `verify`, against values worked out here.

use std::fs;

use weighbridge::{
    ChangeSize, Format, Stats, Tensor, Type, Value, Workers, diff, open, stats, verify,
};

use crate::support::*;

fn size_of_change(before: Tensor, after: Tensor) -> Option<ChangeSize> {
    let found = diff(&model_of([before]), &model_of([after]), &Workers::new()).unwrap();
    found.changed.first().map(|change| change.size.unwrap())
}

fn stats_of(tensor: &Tensor, threads: usize) -> Stats {
    stats([tensor], &Workers::new().threads(threads)).unwrap().remove(0)
}

#[track_caller]
fn assert_close(found: f64, expected: f64) {
    assert!((found - expected).abs() <= 1e-5 * expected.abs(), "{found} is not {expected}");
}

#[test]
fn changes_are_listed_worst_first() {
    let tensor = |name, dtype| random(name, dtype, &[8, 256]);
    let same = ["same", "fine", "coarse", "shape", "gone"].map(|name| tensor(name, Type::F32));
    let (mut before, mut after) = (
        model_of(same),
        model_of([
            tensor("new", Type::F32),
            tensor("fine", Type::Q8_0),
            tensor("coarse", Type::Q4_0),
            random("shape", Type::F32, &[256, 8]),
            tensor("same", Type::F64),
        ]),
    );
    before.metadata_mut().set("width", 1_u32);
    after.metadata_mut().set("width", 1_i32);
    let found = diff(&before, &after, &Workers::new()).unwrap();
    assert_eq!(
        Vec::from_iter(found.changed.iter().map(|change| change.before.name())),
        ["shape", "coarse", "fine"]
    );
    assert_eq!(
        (found.added[0].name(), found.removed[0].name(), found.equal, found.retyped),
        ("new", "gone", 1, 1)
    );
    assert_eq!(found.keys[0].after, Some(Value::I32(1)));
}

#[test]
fn errors_are_right_at_every_scale() {
    for scale in [1.0, 1e-30, 1e30] {
        let before = Vec::from_iter(noise(1, 5003).iter().map(|value| value * scale));
        let after = Vec::from_iter(
            before.iter().zip(noise(2, 5003)).map(|(value, noise)| value + 0.01 * noise * scale),
        );
        let errors = Vec::from_iter(
            before.iter().zip(&after).map(|(&a, &b)| (f64::from(a) - f64::from(b)).abs()),
        );
        let norm = before.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
        let size =
            size_of_change(floats("t", &[5003], &before), floats("t", &[5003], &after)).unwrap();
        assert_close(size.max_error, errors.iter().copied().fold(0.0, f64::max));
        assert_close(
            size.relative_error,
            errors.iter().map(|error| error * error).sum::<f64>().sqrt() / norm,
        );
        assert_eq!(size.values, errors.iter().filter(|&&error| error > 0.0).count() as u64);
    }
}

#[test]
fn no_difference_hides_in_rounding_or_in_nan() {
    let wide = |dtype, value: u64| Tensor::new("t", dtype, &[1], value.to_le_bytes()).unwrap();
    assert_eq!(
        size_of_change(wide(Type::I64, 1 << 60), wide(Type::U64, (1 << 60) + 1)).unwrap().max_error,
        1.0
    );
    assert!(size_of_change(wide(Type::I64, 1 << 60), wide(Type::U64, 1 << 60)).is_none());
    assert!(
        size_of_change(wide(Type::F64, 0.1_f64.to_bits()), floats("t", &[1], &[0.1])).is_some()
    );

    let with_first = |first| floats("t", &[8], &[first, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0]);
    assert_eq!(
        size_of_change(with_first(1.0), with_first(f32::NAN)).unwrap().max_error,
        f64::INFINITY
    );
    assert!(
        size_of_change(with_first(f32::NAN), with_first(f32::NAN).cast(Type::F16).unwrap())
            .is_none()
    );
}

#[test]
fn the_container_is_no_difference() {
    let mut model = model_of([random("b", Type::BF16, &[2, 4]), random("a", Type::F32, &[3])]);
    model.metadata_mut().set("layers", 30_u16);
    for format in [Format::SAFETENSORS, Format::GGUF, Format::ZT] {
        assert!(
            diff(&model, &open_bytes(bytes_of(&model, format)).unwrap(), &Workers::new())
                .unwrap()
                .is_empty()
        );
    }
}

#[test]
fn statistics_are_right_by_either_method_and_any_thread_count() {
    let mut values = Vec::from_iter(noise(3, (4 << 20) + 13).iter().map(|value| value + 50.0));
    values[..4].copy_from_slice(&[0.0, f32::NAN, f32::INFINITY, -0.0]);
    let counted = floats("t", &[values.len() as u64], &values).cast(Type::F16).unwrap();
    let summed = counted.cast(Type::F32).unwrap();
    let finite = Vec::from_iter(
        summed.to_f32().unwrap().into_iter().filter(|v| v.is_finite()).map(f64::from),
    );
    let mean = finite.iter().sum::<f64>() / finite.len() as f64;
    let variance =
        finite.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / finite.len() as f64;
    for tensor in [counted, summed] {
        let stats = stats_of(&tensor, 1);
        assert_eq!(
            (stats.min, stats.max, stats.zeros, stats.nans, stats.infinities),
            (Some(0.0), Some(51.0), 2, 1, 1)
        );
        assert_close(stats.mean.unwrap(), mean);
        assert_close(stats.deviation.unwrap(), variance.sqrt());
        assert_eq!((stats.histogram[0], stats.histogram[15]), (2, finite.len() as u64 - 2));
        assert_eq!(stats_of(&tensor, 3), stats);
    }
    assert_eq!(stats_of(&floats("none", &[0], &[]), 1).mean, None);
}

#[test]
fn without_digests_verify_says_so_and_warns_of_what_looks_damaged() {
    let mut holed = noise(4, 1 << 19);
    holed[100_000..400_000].fill(0.0);
    let model = model_of([
        floats("nan", &[2], &[f32::NAN, 1.0]),
        floats("blank", &[2, 2], &[0.0; 4]),
        floats("holed", &[512, 1024], &holed),
        floats("norm", &[4], &[0.0; 4]),
        floats("x.lora_B.weight", &[2, 2], &[0.0; 4]),
    ]);
    let found = verify(&model, &Workers::new()).unwrap();
    assert!(found.is_ok() && !found.content_checked);
    let starts =
        ["content is unchecked", "tensor 'nan': 1 values", "tensor 'blank'", "tensor 'holed'"];
    assert_eq!(found.warnings.len(), starts.len(), "{:?}", found.warnings);
    assert!(found.warnings.iter().zip(starts).all(|(warning, start)| warning.starts_with(start)));

    let flags = model_of([Tensor::new("flags", Type::BOOL, &[2], [1, 2]).unwrap()]);
    assert_eq!(verify(&flags, &Workers::new()).unwrap().faults[0].tensor(), Some("flags"));
}

#[test]
fn a_hub_blob_is_held_to_its_name() {
    use sha2::Digest;
    let mut bytes = bytes_of(&model_of([random("a", Type::F32, &[4])]), Format::SAFETENSORS);
    let name =
        String::from_iter(sha2::Sha256::digest(&bytes).iter().map(|byte| format!("{byte:02x}")));
    let home = tempfile::tempdir().unwrap();
    let blob = home.path().join("blobs").join(name);
    fs::create_dir(home.path().join("blobs")).unwrap();
    for is_whole in [true, false] {
        fs::write(&blob, &bytes).unwrap();
        let found = verify(&open(&blob).unwrap(), &Workers::new()).unwrap();
        assert_eq!((found.is_ok(), found.content_checked), (is_whole, true));
        let options = weighbridge::ConvertOptions::new().verify(true).force(true);
        let fault = weighbridge::convert(&open(&blob).unwrap(), home.path().join("m.zt"), &options);
        let names_blob = fault.err().map(|fault| fault.to_string().contains("blobs"));
        assert_eq!(names_blob, (!is_whole).then_some(true));
        *bytes.last_mut().unwrap() ^= 1;
    }
}

#[test]
fn activation_scales_count_between_quantized_checkpoints() {
    let checkpoint = |input_scale| {
        model_of([
            random("q_proj.weight", Type::F8_E4M3, &[4, 4]),
            floats("q_proj.weight_scale", &[1], &[0.5]),
            floats("q_proj.input_scale", &[1], &[input_scale]),
        ])
    };
    let found = diff(&checkpoint(2.0), &checkpoint(5.0), &Workers::new()).unwrap();
    assert_eq!(found.changed[0].before.name(), "q_proj.input_scale");
    let found =
        diff(&checkpoint(2.0), &checkpoint(2.0).decoded().unwrap(), &Workers::new()).unwrap();
    assert!(found.is_empty() && found.notes[0].contains("not compared"));
}
