//! The order of `--help`: commands and flags in groups, the common ones first, and examples.
//!
//! What a flag does is said where it is defined. Several commands share those definitions, so their
//! order is kept here.

use std::fmt::Write as _;

use clap::builder::Styles;
use clap::{Arg, Command};

/// The heading of the global flags.
pub(super) const EVERYWHERE: &str = "For every command";
pub(super) const EXIT_CODES: &str =
    "Exit codes: 0 for success, 1 if diff or verify finds something, 2 for any other failure.";

const COMMANDS: [(&str, &str); 4] = [
    ("Make a model", "convert merge calibrate meta"),
    ("Look at a model", "info ls diff verify stats cat id"),
    ("For Fucina and .trit files", "export-gguf upgrade"),
    ("About weigh", "architectures completions man"),
];

/// The flags of `convert` and `merge` that come first.
const COMMON: &str = "output method weights quant size dtype lora dry-run force json";

/// The rest of the flags of `convert` and `merge`. The other commands take the last two groups.
const GROUPS: [(&str, &str); 10] = [
    ("Quantizing", "calibration imatrix bpw group-size allow-requantize"),
    (
        "Choosing types by hand, as in llama-quantize",
        "tensor-type tensor-type-file output-tensor-type token-embedding-type \
         leave-output-tensor pure include-weights exclude-weights",
    ),
    ("Editing", "exclude rename prune-layers chat-template override-kv"),
    ("Vision and audio models", "mmproj no-mmproj mmproj-type"),
    ("Output", "release max-shard-size keep-split format verify allow-loss raw align no-sync"),
    ("Input", "stream config tokenizer pre-tokenizer base"),
    ("Other formats", "compress append embed-dtype wrap no-envelope"),
    ("Several machines, and resuming", "worker finish resume"),
    ("Input", "side-file no-digests"),
    ("Resources", "threads memory"),
];

/// A command, what an example of it does, and the example's arguments.
#[rustfmt::skip]
const EXAMPLES: &[(&str, &str, &str)] = &[
    ("convert", "Quantize a Hugging Face folder", "model/ model.gguf --quant q4_k_m"),
    ("convert", "Merge a LoRA adapter on the way",
     "model/ tuned.gguf --lora adapter/ --quant q8_0"),
    ("convert", "Get the best model that fits a size", "hf://OWNER/NAME model.gguf --size 4GB"),
    ("convert", "Write a set to publish",
     "model/ 'out/model-{quant}.gguf' --quant q8_0,q4_k_m --release"),
    ("convert", "Turn a GGUF into a Hugging Face folder", "model.gguf model/ --dtype bf16"),
    ("merge", "Average two checkpoints", "a/ b/ -o merged/"),
    ("merge", "Interpolate, and quantize",
     "a/ b/ -o m.gguf --method slerp --weights 0.7,0.3 --quant q4_k_m"),
    ("calibrate", "Gather statistics for convert --calibration", "model/ stats.gguf"),
    ("meta", "Show the keys", "model.gguf"),
    ("meta", "Change one", "model.gguf --set general.name=Mine --in-place"),
    ("info", "See what a model is, without downloading it", "hf://OWNER/NAME"),
    ("info", "Show several", "a.gguf b.gguf"),
    ("ls", "Show each kind of tensor once", "model.gguf --group"),
    ("ls", "Show one layer", "model.gguf 'blk.0.*'"),
    ("diff", "See what quantizing changed, on a web page", "model/ model.gguf --html diff.html"),
    ("diff", "Check that the attention tensors are close", "a.gguf b.gguf attn --tolerance 0.01"),
    ("verify", "Check that files are whole, and will load", "a.gguf b.gguf"),
    ("stats", "Look for outliers in the attention tensors", "model.gguf attn"),
    ("cat", "Save eight rows for NumPy",
     "model.gguf token_embd.weight --as f32 --slice 0:8 -o rows.npy"),
    ("id", "See whether two files hold the same tensors", "model.safetensors model.zt"),
    ("export-gguf", "Give every matrix one type",
     "--from-gguf in.gguf --out out.gguf --dtype q4_k"),
    ("upgrade", "Rewrite an old file", "--input old.trit --output new.trit"),
    ("architectures", "List them for a program", "--json"),
    ("completions", "Print the script for bash", "bash"),
    ("man", "Print it, to read with `man -l -`", ""),
];

pub(super) fn arranged(cli: Command) -> Command {
    let template = format!(
        "{{about}}\n\n{{usage-heading}} {{usage}}\n{}\n{}\n{{options}}{{after-help}}",
        listing(&cli),
        heading("Options"),
    );
    let firsts = ["convert", "info", "diff"].map(|name| EXAMPLES.iter().find(|it| it.0 == name));
    let closing = format!(
        "{}\n`weigh COMMAND --help` has each command's flags, and more examples.\n{EXIT_CODES}",
        examples(firsts.into_iter().flatten())
    );
    cli.max_term_width(100).help_template(template).after_help(closing).mut_subcommands(|command| {
        let own = examples(EXAMPLES.iter().filter(|it| it.0 == command.get_name()));
        grouped(command).after_help(own)
    })
}

fn heading(text: &str) -> String {
    let style = *Styles::default().get_header();
    format!("{style}{text}:{style:#}")
}

/// clap has no headings for commands.
fn listing(cli: &Command) -> String {
    let mut text = String::new();
    for (title, names) in COMMANDS {
        let _ = writeln!(text, "\n{}", heading(title));
        for command in names.split(' ').filter_map(|name| cli.find_subcommand(name)) {
            let about = command.get_about().map(ToString::to_string).unwrap_or_default();
            let sentence = about.split(". ").next().unwrap_or_default();
            let _ = writeln!(text, "  {:<15}{sentence}", command.get_name());
        }
    }
    text
}

fn examples<'a>(rows: impl Iterator<Item = &'a (&'a str, &'a str, &'a str)>) -> String {
    let rows = rows.map(|(name, what, rest)| {
        format!("  # {what}\n  {}\n", format!("weigh {name} {rest}").trim_end())
    });
    format!("{}\n{}", heading("Examples"), String::from_iter(rows))
}

/// clap shows headings in the order of their first flags, and a flag that is changed goes last.
fn grouped(mut command: Command) -> Command {
    let is_long = matches!(command.get_name(), "convert" | "merge");
    let common = is_long.then_some((None, COMMON));
    let groups = GROUPS[if is_long { 0 } else { GROUPS.len() - 2 }..].iter();
    let groups = common.into_iter().chain(groups.map(|&(title, flags)| (Some(title), flags)));
    let flags = groups.flat_map(|(title, flags)| flags.split(' ').map(move |flag| (title, flag)));
    let rest = |flag: &Arg| (is_long && !flag.is_positional()).then_some("Other");
    command = command.mut_args(|flag| {
        let title = rest(&flag);
        flag.help_heading(title)
    });
    for (position, (title, long)) in flags.enumerate() {
        let found = command.get_arguments().find(|flag| flag.get_long() == Some(long));
        if let Some(id) = found.map(|flag| flag.get_id().clone()) {
            command = command.mut_arg(id, |flag| flag.help_heading(title).display_order(position));
        }
    }
    command
}
