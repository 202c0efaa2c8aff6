//! A flag acts or is refused, and no output replaces a file that a flag names.

use std::fs::File;

use crate::command::Shell;

#[test]
fn a_flag_that_could_not_act_is_refused() {
    let shell = Shell::new();
    for (line, message) in [
        ("convert a.gguf b.gguf --pure", "--pure needs --quant"),
        ("convert a.gguf b.gguf --allow-requantize", "needs --quant or --lora"),
        ("convert a.gguf b.gguf --quant q8_0 --include-weights w", "needs --imatrix"),
        ("convert a.gguf b.gguf --worker 1/2 --dry-run", "--worker cannot be used with --dry-run"),
        ("convert a.gguf b.gguf --quant q8_0 --override-kv k=float:1e39", "of 32 bits"),
        ("convert a.gguf b.gguf --store a.gguf", "--store needs a folder"),
        ("man --store .", "--store has no use"),
        ("cat a.gguf w --force", "--force needs --output"),
        ("cat a.gguf w --part data -o b.npy", "--part gives raw bytes"),
        ("cat a.gguf w -o b.gguf", "no gguf file"),
        ("export-gguf --from-gguf a.gguf --out b.gguf --ptqtp=3 --ptqtp-planes 2", "different"),
    ] {
        let errors = shell.run(2, line).errors;
        assert!(errors.contains(message) && !shell.path("b.gguf").exists(), "{line}: {errors}");
    }
}

#[test]
fn a_file_of_rules_is_an_input_with_a_limit() {
    let shell = Shell::new();
    let line = "convert a.gguf rules --format gguf --force --quant q8_0 --tensor-type-file rules";
    shell.write("rules", "w=q4_0");
    assert!(shell.run(2, line).errors.contains("output.is_input"));
    assert_eq!(shell.read("rules"), b"w=q4_0");
    shell.write("rules", "w=q4_0\nnonsense");
    assert!(shell.run(2, line).errors.contains("rules: 'nonsense' is not PATTERN=TYPE"));
    File::create(shell.path("rules")).unwrap().set_len(1 << 30).unwrap();
    assert!(shell.run(2, line).errors.contains("limit"));
}

#[test]
#[cfg(unix)]
fn a_file_on_standard_input_is_not_replaced() {
    let shell = Shell::new();
    shell.run(0, "cat a.gguf w -o w.npy");
    shell.write("a.bin", shell.read("a.gguf"));
    for (input, line) in [
        ("a.gguf", "convert - a.gguf --quant q8_0 --force"),
        ("a.gguf", "meta - --set k=v -o a.gguf --force"),
        ("a.gguf", "export-gguf --from-gguf - --out a.gguf --force"),
        ("a.bin", "cat - w -o a.bin --force"),
        ("w.npy", "cat - --slice 0 -o w.npy --force"),
    ] {
        let before = shell.read(input);
        let done = shell.command(line).stdin(File::open(shell.path(input)).unwrap()).output();
        let errors = String::from_utf8(done.unwrap().stderr).unwrap();
        assert!(errors.contains("output.is_input"), "{line}: {errors}");
        assert_eq!(shell.read(input), before, "{line}");
    }
}

#[test]
#[cfg(unix)]
fn cat_keeps_the_mode_of_what_it_replaces() {
    use std::os::unix::fs::PermissionsExt;
    let shell = Shell::new();
    for name in ["w.bin", "w.npy"] {
        let old = File::create(shell.path(name)).unwrap();
        old.set_permissions(std::fs::Permissions::from_mode(0o600)).unwrap();
        shell.run(0, &format!("cat a.gguf step -o {name} --force"));
        assert!(shell.read(name).ends_with(&[7, 0, 0, 0]));
        assert_eq!(shell.path(name).metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
}

#[test]
fn damage_passes_only_with_no_digests() {
    let shell = Shell::new();
    shell.run(0, "convert a.safetensors a.zt");
    let mut bytes = shell.read("a.zt");
    let last = bytes.windows(4).position(|value| value == 63_f32.to_le_bytes()).unwrap();
    bytes[last] = 1;
    shell.write("a.zt", bytes);
    for line in [
        "cat a.zt w",
        "cat a.zt w --as f16 -o w.bin",
        "cat a.zt w --as f16 -o w.npy",
        "stats a.zt",
        "diff a.zt a.zt",
        "convert a.zt b.gguf",
        "meta a.zt --set k=v -o c.gguf",
    ] {
        assert!(shell.run(2, line).errors.contains("digest"), "{line}");
        shell.run(0, &format!("{line} --no-digests"));
    }
}

#[test]
fn a_lone_mix_reports_the_error_that_a_set_does() {
    let shell = Shell::new();
    let lone = shell.json(0, "convert a.gguf b.gguf --quant q4_0");
    let set = &shell.json(0, "convert a.gguf {quant}.gguf --quant q8_0,q4_0")["mixes"][1];
    assert!(lone["relative_error"].as_f64() > Some(0.0));
    for field in ["quant", "relative_error", "tensors"] {
        assert_eq!(lone[field], set[field]);
    }
}
