use super::*;
use crate::codec::tests::{Random, awkward_rows};
use crate::model::Type;

const METHODS: [(usize, bool); 5] = [(1, false), (2, false), (3, false), (2, true), (3, true)];

fn solve(method: Method, path: SimdPath, values: &[f32]) -> (Vec<Vec<u8>>, Loss) {
    let scales = method.fit(path, values).unwrap();
    let mut planes = vec![vec![0xaa; scales.len() * PLANE_BYTES]; method.planes];
    let packed = planes.iter_mut().enumerate();
    let loss = packed.map(|(plane, out)| method.pack(path, values, &scales, plane, out)).last();
    (planes, loss.unwrap())
}

fn decode(planes: &[Vec<u8>]) -> Vec<f32> {
    let mut sum = vec![0.0; planes[0].len() / PLANE_BYTES * GROUP];
    for plane in planes {
        let mut values = sum.clone();
        crate::codec::decode(Type::TQ2_0, plane, &mut values).unwrap();
        sum.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
    }
    sum
}

#[test]
fn bytes_depend_on_neither_the_path_nor_the_neighbours() {
    let mut values = awkward_rows();
    values.iter_mut().for_each(|value| *value = value.clamp(-1e3, 1e3));
    for (planes, is_tied) in METHODS {
        let method = Method { planes, is_tied };
        let expected = solve(method, SimdPath::Scalar, &values);
        for path in SimdPath::available().skip(1) {
            assert!(solve(method, path, &values) == expected, "{method:?} on {path}");
            let (part, _) = solve(method, path, &values[87 * GROUP..92 * GROUP]);
            assert_eq!(part[0], expected.0[0][87 * PLANE_BYTES..92 * PLANE_BYTES]);
        }
        assert!(decode(&expected.0).iter().all(|value| value.is_finite()));
    }
}

#[test]
fn each_plane_cuts_the_error_that_is_reported() {
    let values = Random(3).values(40 * GROUP);
    for ((planes, is_tied), bound) in METHODS.into_iter().zip([0.45, 0.19, 0.08, 0.19, 0.08]) {
        let (planes, loss) = solve(Method { planes, is_tied }, SimdPath::Scalar, &values);
        let errors = decode(&planes).into_iter().zip(&values).map(|(a, b)| f64::from(a - b));
        let squared_error: f64 = errors.map(|error| error * error).sum();
        assert!((loss.squared_error / squared_error - 1.0).abs() < 1e-9);
        assert!((loss.squared_error / loss.squared_weights).sqrt() < bound);
    }
}

#[test]
fn ternary_weights_survive_and_those_out_of_range_are_refused() {
    let mut values = Vec::from_iter((0..GROUP).map(|i| (i % 3) as f32 * 0.5 - 0.5));
    let (planes, _) = solve(Method { planes: 1, is_tied: false }, SimdPath::Scalar, &values);
    assert_eq!(decode(&planes), values);
    let bad = [
        (f32::NAN, "non_finite"),
        (f32::INFINITY, "non_finite"),
        (1e7, "overflow"),
        (1e30, "overflow"),
    ];
    for (value, rule) in bad {
        values[4] = value;
        for (planes, is_tied) in METHODS {
            let error = Method { planes, is_tied }.fit(SimdPath::Scalar, &values).unwrap_err();
            assert_eq!(error.rule(), Some(format!("codec.{rule}").as_str()));
        }
    }
}
