//! `.trit` from the command line: upgrading, verifying and converting.

use crate::command::Shell;

/// A version 0 file whose one tensor, `w`, is `[[1, -1, 0], [0, 1, 1]]` times 0.5.
fn version_0() -> Vec<u8> {
    let config = br#"{"hidden_size":3}"#;
    let words = |words: &[u32]| Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()));
    let record = [&b"\x01\0w\x01\x02"[..], &words(&[2, 3, 0.5_f32.to_bits(), 0, 0, 2, 0])].concat();
    [&b"TRIT"[..], &words(&[0, 17]), config, &words(&[1]), &record, &[0b1001, 0b0101]].concat()
}

#[test]
fn the_command_that_a_refusal_prints_upgrades_the_file() {
    let shell = Shell::new();
    shell.write("old.trit", version_0());
    let refusal = shell.run(2, "ls old.trit").errors;
    let line = refusal.split("`weigh ").nth(1).and_then(|rest| rest.split('`').next()).unwrap();
    shell.run(1, "verify old.trit");
    shell.run(0, line);

    let upgraded = shell.read("NEW.trit");
    assert_eq!(upgraded.len(), 160);
    assert!(!shell.path("config.json").exists());
    assert_eq!(upgraded[12..20], 0x4a4a_bd58_b2e9_f860_u64.to_le_bytes());
    assert!(shell.run(2, line).errors.contains("--force"));
    shell.run(2, "upgrade --input old.trit --output old.trit --force");
    assert_eq!(shell.read("old.trit"), version_0());
}

#[test]
fn verify_names_the_hash_and_each_fault() {
    let shell = Shell::new();
    shell.write("old.trit", version_0());
    shell.run(0, "upgrade --input old.trit --output a.trit");
    assert!(shell.run(0, "verify a.trit").text.contains("matches upstream"));
    let mut bytes = shell.read("a.trit");
    assert_eq!(shell.run(0, "convert a.trit - --format trit").bytes, bytes);

    bytes[128] |= 0b10;
    shell.write("bad.trit", bytes);
    let found = shell.run(1, "verify bad.trit --json").text;
    assert!(found.contains("trit.planes_overlap") && found.contains("trit.hash"), "{found}");
    assert!(shell.run(2, "convert bad.trit out.zt").errors.contains("bad.trit: tensor 'w'"));
}

#[test]
fn embed_dtype_reaches_the_file() {
    let shell = Shell::new();
    assert!(shell.run(2, "convert a.safetensors a.trit").errors.contains("'step'"));
    let mut model = weighbridge::Model::new();
    model
        .push(weighbridge::Tensor::new("e", weighbridge::Type::F32, &[1, 1], [1; 4]).unwrap())
        .unwrap();
    shell.save(&model, "e.safetensors");
    let notes = shell.run(0, "convert e.safetensors e.trit --embed-dtype bf16").errors;
    assert!(notes.contains("'e' is rounded from f32 to bf16"), "{notes}");
    assert!(shell.run(0, "ls e.trit").text.contains("bf16"));
    shell.run(2, "convert e.safetensors f.trit --embed-dtype f16");
}
