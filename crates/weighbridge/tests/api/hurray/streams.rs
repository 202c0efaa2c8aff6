//! Reading forward, reading one tensor, alignment and groups.

use weighbridge::{ConvertOptions, Format, OpenOptions, Result, StreamReader, Tensor, Type};

use super::build::{self, Raw, U8};
use super::kinds::KINDS;
use super::matrix::small;
use super::{model_of, open, stored, written};

fn byte(value: u8) -> Raw {
    Raw::dense(U8, &[1], vec![value])
}

#[test]
fn reading_forward_gives_what_the_index_gives() {
    for (kind, format) in
        KINDS.iter().flat_map(|kind| [(kind, Format::HURRAY), (kind, Format::HURRAY_STREAM)])
    {
        let last = Tensor::new("z", Type::U8, &[8], *b"HRRYHRRY").unwrap();
        let Ok(file) = written(&model_of([small(kind, 0).tensor, last]), format, false) else {
            continue;
        };
        let mut reader = StreamReader::new(file.as_slice());
        let forward = Vec::from_iter(reader.by_ref().map(Result::unwrap));
        let model = open(file.clone()).unwrap();
        assert!(forward.iter().map(stored).eq(model.tensors().iter().map(stored)), "{}", kind.0);
        if format == Format::HURRAY {
            assert_eq!(reader.names()[forward[1].name().parse::<usize>().unwrap()], "z");
        }
        let cut = StreamReader::new(&file[..file.len() - 1]).last().unwrap();
        assert!(cut.is_err(), "{}", kind.0);
    }
}

#[test]
fn a_file_that_only_its_index_explains_says_so() {
    // The data lies a page later than the first place where it could.
    let mut file = build::file("t", &[byte(7)], &[]);
    file.splice(4096..4096, [0; 4096]);
    let len = file.len();
    (file[len - 59], file[len - 39]) = (0x20, 0x20);
    assert_eq!(open(file.clone()).unwrap().tensors()[0].to_f32().unwrap(), [7.0]);
    let error = StreamReader::new(file.as_slice()).last().unwrap().unwrap_err();
    assert_eq!(error.rule(), Some("hurray.forward"));
}

#[test]
fn one_tensor_opens_as_it_does_in_its_model() {
    let (folder, options) = (tempfile::tempdir().unwrap(), OpenOptions::new());
    let path = folder.path().join("m.hrry");
    for kind in KINDS {
        let tensor = small(kind, 0).tensor;
        std::fs::write(&path, written(&model_of([tensor.clone()]), Format::HURRAY, true).unwrap())
            .unwrap();
        assert!(stored(&options.open_tensor(&path, "t").unwrap()) == stored(&tensor), "{}", kind.0);
        assert_eq!(options.open_tensor(&path, "t.1").unwrap_err().rule(), Some("tensor.missing"));
    }

    // The first descriptor is not read on the way to the second.
    let mut file = build::file("t", &[byte(1), byte(2)], &[]);
    file[64] = 0;
    std::fs::write(&path, file).unwrap();
    assert_eq!(*options.open_tensor(&path, "t.1").unwrap().view().unwrap(), [2]);
    assert_eq!(
        options.open_tensor(&path, "t").unwrap_err().rule(),
        Some("hurray.descriptor_magic")
    );
}

#[test]
fn alignment_runs_from_4_kib_to_2_mib() {
    let model = open(build::stream(&[byte(9)])).unwrap();
    let write = |alignment| {
        let mut file = Vec::new();
        weighbridge::write(
            &model,
            Format::HURRAY,
            &mut file,
            &ConvertOptions::new().align(alignment),
        )
        .map(|_| file)
    };
    for alignment in [4096, 2 << 20] {
        assert_eq!(write(alignment).unwrap()[alignment as usize], 9);
    }
    for alignment in [0, 2048, 12288, 4 << 20] {
        assert_eq!(write(alignment).unwrap_err().rule(), Some("hurray.alignment"));
    }
}

#[test]
fn groups_are_listed_as_their_members_and_come_back_while_those_are_unchanged() {
    let group = |members| Raw::head(U8, &[1], 3, 0, members);
    let stream = build::stream(&[byte(0), group(2), byte(1), group(1), byte(2), group(0)]);
    let mut model = open(stream.clone()).unwrap();
    assert!(model.tensors().iter().map(Tensor::name).eq(["0", "2", "4"]));
    let travelled = open(written(&model, Format::SAFETENSORS, false).unwrap()).unwrap();
    assert_eq!(written(&travelled, Format::HURRAY_STREAM, false).unwrap(), stream);

    model.push(Tensor::new("9", Type::U8, &[1], [3]).unwrap()).unwrap();
    let mut ungrouped = Vec::new();
    let report =
        weighbridge::write(&model, Format::HURRAY_STREAM, &mut ungrouped, &ConvertOptions::new())
            .unwrap();
    assert_eq!(ungrouped, build::stream(&[0, 1, 2, 3].map(byte)));
    assert_eq!(report.notes(), ["the tensors have changed, so they are no longer grouped"]);
}
