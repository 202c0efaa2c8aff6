//! `convert` with several mixes.

use crate::command::Shell;

#[test]
fn a_set_has_a_row_and_an_entry_for_each_mix() {
    let shell = Shell::new();
    let line = "convert a.gguf {QUANT}/b-{quant}.gguf --quant q8_0,q4_0";
    let plan = shell.json(0, &format!("{line} --dry-run"));
    assert!(plan["mixes"][0]["relative_error"].is_null() && !shell.path("Q8_0").exists());

    let text = shell.run(0, line).text;
    assert!(text.contains("Q4_0/b-q4_0.gguf") && text.contains("wrote 2 files"), "{text}");
    assert_eq!(plan["files"][1]["bytes"], shell.read("Q4_0/b-q4_0.gguf").len());
    assert!(shell.run(2, line).errors.contains("--force"));

    let report = shell.json(0, &format!("{line} --force --verify"));
    let mix = &report["mixes"][1];
    let diff = shell.json(1, "diff a.gguf Q4_0/b-q4_0.gguf");
    let [ours, diffs] = [&mix["tensors"][0], &diff["changed"][0]]
        .map(|row| row["relative_error"].as_f64().unwrap());
    assert!(mix["quant"] == "q4_0" && (ours / diffs - 1.0).abs() < 1e-4, "{mix}");
}

#[test]
fn several_mixes_need_a_place_for_their_names() {
    let shell = Shell::new();
    for line in ["b.gguf --quant q8_0,q4_0", "- --format gguf --quant q8_0 --quant q4_0"] {
        assert!(shell.run(2, &format!("convert a.gguf {line}")).errors.contains("{quant}"));
    }
    assert!(shell.run(2, "convert a.gguf b-{quant}.gguf").errors.contains("--quant MIX"));
}
