//! `convert` as a process: pipes, existing files, signals.

use crate::command::Shell;

#[test]
fn a_dry_run_gives_the_size_and_force_replaces() {
    let shell = Shell::new();
    let plan = shell.json(0, "convert a.safetensors b.gguf --dtype f16 --dry-run");
    assert!(!shell.path("b.gguf").exists());
    assert!(
        shell
            .run(0, "convert a.safetensors b.gguf --dtype f16 --verify")
            .text
            .contains("wrote b.gguf")
    );
    assert_eq!(plan["bytes"], shell.read("b.gguf").len());
    assert!(shell.run(2, "convert a.gguf b.gguf").errors.contains("--force"));
    let quiet = shell.run(0, "convert a.gguf b.gguf --force --quiet");
    assert_eq!(
        (shell.read("b.gguf"), quiet.text + &quiet.errors),
        (shell.read("a.gguf"), String::new())
    );
}

#[test]
fn every_kind_of_output_passes_its_own_read_back() {
    let shell = Shell::new();
    for output in [
        "b.safetensors",
        "b.zt",
        "b.hrry",
        "c.gguf --max-shard-size 100",
        "d/ --max-shard-size 100",
        "e.zt --base b.zt",
        "b.zt --append",
    ] {
        shell.run(0, &format!("convert a.gguf {output} --verify"));
    }
}

#[test]
fn pipes_work_both_ways_given_a_format() {
    let shell = Shell::new();
    assert_eq!(
        shell.pipe(0, "convert - - --format gguf", &shell.read("a.gguf")).bytes,
        shell.read("a.gguf")
    );
    assert!(shell.run(2, "convert a.gguf -").errors.contains("--format"));
    assert!(shell.run(2, "convert a.gguf b.unknown").errors.contains("--format"));
}

#[test]
fn an_unknown_architecture_is_named_with_the_ways_on() {
    let shell = Shell::new();
    shell.run(0, "convert a.safetensors m/");
    shell.write(
        "m/config.json",
        r#"{"architectures": ["NovelForCausalLM"], "model_type": "novel"}"#,
    );
    let errors = shell.run(2, "convert m b.gguf").errors;
    assert!(
        ["Novel", "llama", "convert_hf_to_gguf.py"].iter().all(|word| errors.contains(word)),
        "{errors}"
    );
    shell.run(0, "convert m b.gguf --raw");
    assert!(shell.run(0, "convert a.safetensors c.gguf").errors.contains("convert the folder"));
}
