//! Random models along random chains of formats.

use std::collections::BTreeSet;

use weighbridge::{Array, Format, Model, Value};

use super::kinds::{KINDS, Kind, Maker, Random, Sample, assert_values};
use super::matrix::{documented, small, verdict};
use super::{model_of, open, stored, written};

const FORMATS: [Format; 4] = [Format::SAFETENSORS, Format::GGUF, Format::ZT, Format::HURRAY];
const CHAINS: u64 = 100;

fn random_value(random: &mut Random) -> Value {
    let number = random.below(200) as u8;
    match random.below(12) {
        0 => number.into(),
        1 => (-i16::from(number)).into(),
        2 => (u64::MAX - u64::from(number)).into(),
        3 => (f32::from(number) / 7.0).into(),
        4 => f64::NAN.into(),
        5 => (number > 99).into(),
        6 => format!("é\n{number}").into(),
        7 => Value::String(vec![0xff, number]),
        8 => Value::Bytes(vec![number; 3]),
        9 => Array::from_iter((0..number % 3).map(i32::from)).into(),
        10 => Array::from_iter([Array::from_iter(["a", ""]), Array::from_iter([1.5_f32])]).into(),
        _ => Value::Map(vec![("k".into(), Value::List(vec![Value::Null, number.into()]))]),
    }
}

fn random_model(random: &mut Random) -> (Model, Vec<(&'static Kind, Sample)>) {
    let samples = Vec::from_iter((0..1 + random.below(3)).map(|number| {
        // Channels over an odd number of rows would make groups that the table has no row for.
        let (kind, rows) = (&KINDS[random.below(KINDS.len())], 2 + 2 * random.below(2));
        let name = format!("{}.{number}", random.below(10));
        (kind, kind.1(&mut Maker { random, name: &name, rows, columns: 256 }))
    }));
    let mut model = model_of(samples.iter().map(|(_, sample)| sample.tensor.clone()));
    for _ in 0..random.below(5) {
        model.metadata_mut().set(&format!("key.{}", random.below(100)), random_value(random));
    }
    (model, samples)
}

#[test]
fn each_step_keeps_every_value_and_key_or_refuses_as_the_matrix_says() {
    let (mut repacked, mut refused) = (0, 0);
    for seed in 0..CHAINS {
        let random = &mut Random::new(seed);
        let (mut model, samples) = random_model(random);
        let keys = model.metadata().clone();
        // A repacked tensor is of another kind. A small twin, repacked alike, stands for that row.
        let mut twins = vec![None; samples.len()];
        for format in (0..6).map(|_| FORMATS[random.below(4)]) {
            let context = format!("chain {seed} to {format}");
            let words =
                Vec::from_iter(samples.iter().zip(&twins).map(|((kind, _), twin)| match twin {
                    Some(twin) => verdict(twin, format).0.to_owned(),
                    None => documented(kind, format),
                }));
            let unfit = samples.iter().zip(&words).filter(|(_, word)| *word == "wrapped");
            let unfit = BTreeSet::from_iter(unfit.map(|((_, sample), _)| sample.tensor.name()));
            let next = match written(&model, format, false) {
                Ok(bytes) => open(bytes).unwrap(),
                Err(error) => {
                    let named =
                        error.causes().iter().chain([&error]).filter_map(|error| error.tensor());
                    assert_eq!(BTreeSet::from_iter(named), unfit, "{context}: {error}");
                    refused += 1;
                    continue;
                }
            };
            assert_eq!((unfit.len(), next.tensors().len()), (0, samples.len()), "{context}");
            assert_eq!(next.metadata(), &keys, "{context}");
            for (((kind, sample), twin), word) in samples.iter().zip(&mut twins).zip(&words) {
                let [before, after] =
                    [&model, &next].map(|model| model.tensor(sample.tensor.name()).unwrap());
                assert_values(after, sample.values.as_deref(), &context);
                assert_eq!(after.shape(), before.shape(), "{context}");
                assert_eq!(
                    stored(after) == stored(before),
                    word == "copied",
                    "{context}: {}",
                    kind.0
                );
                if word == "repacked" {
                    *twin =
                        verdict(&twin.take().unwrap_or_else(|| small(kind, 0).tensor), format).1;
                    repacked += 1;
                }
            }
            model = next;
        }
    }
    assert!(repacked > 30 && refused > 30, "{repacked} repacked, {refused} refused");
}

#[test]
fn with_wrap_no_step_refuses_and_the_first_model_comes_back() {
    for seed in 0..CHAINS {
        let random = &mut Random::new(CHAINS + seed);
        let ((made, samples), home) = (random_model(random), FORMATS[random.below(4)]);
        let first = written(&made, home, true).unwrap();
        let mut model = open(first.clone()).unwrap();
        for format in (0..1 + random.below(4)).map(|_| FORMATS[random.below(4)]) {
            let context = format!("chain {seed} from {home} to {format}");
            model = open(written(&model, format, true).expect(&context)).expect(&context);
            assert_eq!(
                (model.metadata(), model.tensors().len()),
                (made.metadata(), samples.len()),
                "{context}"
            );
            for (_, Sample { tensor, .. }) in &samples {
                assert!(
                    stored(model.tensor(tensor.name()).unwrap()) == stored(tensor),
                    "{context}"
                );
            }
        }
        // Written from the same model, since an envelope may record how a model came to be.
        let [expected, last] = [&open(first).unwrap(), &model]
            .map(|model| open(written(model, home, true).unwrap()).unwrap());
        let whole = |model: &Model| {
            let tensors = model.tensors().iter().map(|t| format!("{} {}", t.name(), stored(t)));
            // The first model was built in memory, so no file promises the order of its keys.
            let keys = BTreeSet::from_iter(model.metadata().iter().map(|pair| format!("{pair:?}")));
            let mut lines = Vec::from_iter(tensors.chain(keys));
            // Order means nothing in these two.
            if [Format::SAFETENSORS, Format::ZT].contains(&home) {
                lines.sort();
            }
            lines
        };
        assert!(whole(&last) == whole(&expected), "chain {seed} back to {home}");
    }
}
