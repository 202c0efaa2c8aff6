//! Answering the habits that other tools teach with the command that does the job here.
//!
//! Nothing is run on a guess. Every habit in a line is mended at once, and the result is offered
//! only if it parses.

mod line;

use std::ffi::OsString;
use std::path::{Path, is_separator};

use weighbridge::{Format, Mix, OpenOptions, Overview, Type};

use self::line::{Line, quoted};
use crate::commands::Cli;
use crate::secrets::Secrets;

/// Other tools' commands, and ours.
const COMMANDS: [(&str, &str); 6] = [
    ("quantize", "convert"),
    ("split", "convert"),
    ("inspect", "info"),
    ("show", "info"),
    ("list", "ls"),
    ("compare", "diff"),
];
/// The flags of which one says how to quantize.
const QUANTIZERS: [&str; 3] = ["--quant", "--size", "--bpw"];

/// The hint for `arguments`, which have failed, if they show a habit.
pub(crate) fn hint(arguments: &[OsString]) -> Option<String> {
    let typed = Line::read(arguments, &Cli::described())?;
    let (mut line, mut reasons) = (typed.clone(), Vec::new());
    if let Some((theirs, ours)) = COMMANDS.iter().find(|pair| pair.0 == typed.command) {
        line.command = (*ours).into();
        reasons.push(format!("{ours} is the command to {theirs} a model"));
    }
    if line.command == "convert" && !line.has(&["-h", "--help"]) {
        let mends = [converter_flags, trailing_mix, adapter_as_base];
        reasons.extend(mends.iter().filter_map(|mend| mend(&mut line)).map(String::from));
        complete(&mut line, &typed);
        reasons.extend(mix_into_folder(&mut line).map(String::from));
    }
    reasons.extend(bare_repositories(&mut line).map(String::from));
    let command = offered(&line, arguments).filter(|_| !reasons.is_empty())?;
    Some(format!("hint: {}. Run:\n  {command}", reasons.join("; ")))
}

/// A note for `arguments`, which have quantized an adapter alone. Few mean that.
pub(crate) fn note(arguments: &[OsString]) -> Option<String> {
    arguments.iter().find(|word| word.to_string_lossy().starts_with("--base"))?;
    let mut line = Line::read(arguments, &Cli::described())?;
    (line.command == "convert" && line.has(&QUANTIZERS)).then_some(())?;
    is_adapter(line.operands.first()?).then(|| adapter_as_base(&mut line))??;
    line.flags.extend((!line.has(&["--force"])).then(|| ("--force".into(), None)));
    let command = offered(&line, arguments)?;
    Some(format!("the output is the adapter alone. To merge it into its base, run: {command}"))
}

fn offered(line: &Line, arguments: &[OsString]) -> Option<String> {
    let (words, secrets) = (line.words(), Secrets::among(arguments));
    let parses = Cli::parse_words(&words).map_or_else(|usage| !usage.use_stderr(), |_| true);
    let words = words.iter().map(|word| quoted(&secrets.removed_from(word)));
    parses.then(|| Vec::from_iter(words).join(" "))
}

/// The flags of `convert_hf_to_gguf.py` and `llama-gguf-split`.
fn converter_flags(line: &mut Line) -> Option<&'static str> {
    let before = line.clone();
    if let Some(destination) = line.take(&["-o", "--output", "--outfile"]) {
        line.operands.insert(line.operands.len().min(1), destination);
    }
    let is_only_a_mix = |name: &str| name.parse::<Type>().is_err() && name.parse::<Mix>().is_ok();
    let flag =
        if line.value("--dtype").is_some_and(is_only_a_mix) { "--dtype" } else { "--outtype" };
    if let Some(name) = line.take(&[flag]).map(|name| name.to_lowercase()) {
        match name.parse::<Type>() {
            Ok(dtype) if dtype.is_float() => line.set("--dtype", dtype.to_string()),
            _ if name == "auto" => {}
            _ => line.set("--quant", name),
        }
    }
    if let Some(size) = line.take(&["--split-max-size"]) {
        line.set("--max-shard-size", size);
    }
    line.flags.retain(|flag| !["--split", "--merge"].contains(&&*flag.0));
    if line.take(&["--remote"]).is_some() {
        line.flags.push(("--stream".into(), None));
    }
    (*line != before).then_some("the output follows the input, and some flags have other names")
}

/// `llama-quantize IN [OUT] MIX [THREADS]`.
fn trailing_mix(line: &mut Line) -> Option<&'static str> {
    let is_number = |word: &String| word.parse::<u16>().is_ok();
    let position = line.operands.iter().rposition(|word| !is_number(word))?;
    let mix = line.operands[position].parse::<Mix>().ok()?;
    // With a format, any name will do for the output.
    let is_output = position == 1 && line.has(&["--format"]);
    (position > 0 && !is_output && line.operands.len() <= position + 2).then_some(())?;
    let threads = line.operands.split_off(position).into_iter().nth(1);
    line.set("--quant", mix.to_string());
    threads.into_iter().for_each(|threads| line.set("--threads", threads));
    Some("the quant type goes after --quant")
}

/// `ADAPTER OUT --base MODEL`, or `MODEL OUT --base ADAPTER`, where a whole model is wanted.
fn adapter_as_base(line: &mut Line) -> Option<&'static str> {
    let (base, [source, destination]) = (line.value("--base")?, &line.operands[..]) else {
        return None;
    };
    let adapter = match (Opened::at(source)?, Opened::at(base)?) {
        (Opened { is_adapter: false, .. }, Opened { is_adapter: true, .. }) => {
            line.take(&["--base"])?
        }
        (Opened { is_adapter: true, is_gguf }, Opened { is_adapter: false, .. }) => {
            // From PEFT to GGUF and back, --base is right.
            let is_to_gguf = Format::from_extension(destination) == Some(Format::GGUF);
            (is_gguf == is_to_gguf || line.has(&QUANTIZERS)).then_some(())?;
            let base = line.take(&["--base"])?;
            std::mem::replace(&mut line.operands[0], base)
        }
        _ => return None,
    };
    line.set("--lora", adapter);
    Some("an adapter is merged into its base with --lora")
}

struct Opened {
    is_adapter: bool,
    is_gguf: bool,
}

impl Opened {
    /// Only what is on a disk is opened again. Anything else is taken for a whole model.
    fn at(source: &str) -> Option<Self> {
        if !Path::new(source).is_dir() && !Path::new(source).is_file() {
            return Some(Self { is_adapter: false, is_gguf: false });
        }
        let model = OpenOptions::new().open(source).ok()?;
        let overview = Overview::of(&model);
        let is_adapter = overview.adapter.is_some() && overview.layers.is_none();
        Some(Self { is_adapter, is_gguf: model.format() == Some(Format::GGUF) })
    }
}

fn is_adapter(source: &str) -> bool {
    Opened::at(source).is_some_and(|opened| opened.is_adapter)
}

/// Adds what other tools leave to a default: the mix, the size of a shard and the output's name.
fn complete(line: &mut Line, typed: &Line) {
    if line == typed {
        return;
    }
    if typed.command == "quantize" && !line.has(&QUANTIZERS) {
        line.set("--quant", Mix::Q4_K_M.to_string());
    }
    if typed.command == "split" && !typed.has(&["--merge", "--split-max-size", "--max-shard-size"])
    {
        line.set("--max-shard-size", "4G");
    }
    if line.operands.is_empty() {
        line.operands.push("MODEL".into());
    }
    let is_gguf = Format::from_extension(&line.operands[0]) == Some(Format::GGUF);
    let is_split = typed.command == "split";
    let ending = if is_split && !is_gguf { "/" } else { ".gguf" };
    if line.operands.len() == 1 {
        let name = if is_split { format!("{}-split", stem(line)) } else { file_stem(line) };
        line.operands.push(name + ending);
    }
    // `llama-gguf-split` takes a name without its extension.
    let (has_format, destination) = (line.has(&["--format"]), &mut line.operands[1]);
    let is_bare = !is_folder(destination) && Format::from_extension(&*destination).is_none();
    if is_bare && !has_format && destination != "-" {
        *destination += ending;
    }
}

fn mix_into_folder(line: &mut Line) -> Option<&'static str> {
    let is_llama_cpps = |mix: &str| ["q", "iq", "tq"].iter().any(|it| mix.starts_with(it));
    let mixes = line.value("--quant").map(str::to_lowercase);
    let needs_gguf = mixes.map_or(line.has(&QUANTIZERS), |it| it.split(',').all(is_llama_cpps));
    (needs_gguf && !line.has(&["--wrap", "--format"])).then_some(())?;
    let folder = line.operands.get(1).filter(|it| is_folder(it))?.trim_end_matches(is_separator);
    line.operands[1] = format!("{folder}/{}.gguf", file_stem(line));
    Some("llama.cpp's types need a .gguf file, not a Hugging Face folder")
}

fn is_folder(path: &str) -> bool {
    path.ends_with(is_separator) || Path::new(path).is_dir()
}

/// The source's name, without its folders and extension.
fn stem(line: &Line) -> String {
    let source = Path::new(line.operands[0].split('?').next().unwrap_or_default());
    let name = Format::from_extension(source).map_or(source.file_name(), |_| source.file_stem());
    name.filter(|name| *name != "-").map_or("model".into(), |name| name.to_string_lossy().into())
}

/// A name for the output, such as `model-q4_k_m`.
fn file_stem(line: &Line) -> String {
    let flags = line.flags.iter().filter(|flag| QUANTIZERS.contains(&&*flag.0));
    let kind = match Vec::from_iter(flags.filter_map(|flag| flag.1.as_deref())).join(",") {
        none if none.is_empty() => line.value("--dtype").unwrap_or("converted").to_owned(),
        several if several.contains(',') => "{quant}".to_owned(),
        one => one.to_lowercase(),
    };
    format!("{}-{kind}", stem(line))
}

/// `OWNER/NAME` wherever a model is read.
fn bare_repositories(line: &mut Line) -> Option<&'static str> {
    let models = match &*line.command {
        "info" | "id" | "verify" | "merge" => usize::MAX,
        "diff" => 2,
        "convert" | "ls" | "stats" | "cat" | "meta" => 1,
        _ => 0,
    };
    let flags = line.flags.iter_mut().filter(|flag| ["--lora", "--base"].contains(&&*flag.0));
    let words = line.operands.iter_mut().take(models).chain(flags.filter_map(|it| it.1.as_mut()));
    let bare = Vec::from_iter(words.filter(|word| is_bare_repository(word)));
    let reason = (!bare.is_empty()).then_some("a model on the Hugging Face Hub starts with hf://");
    bare.into_iter().for_each(|word| word.insert_str(0, "hf://"));
    reason
}

/// Where the owner is a folder here, or the name is a file's, a slip of the hand is likelier.
fn is_bare_repository(word: &str) -> bool {
    let is_name = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    word.split_once('/').is_some_and(|(owner, name)| {
        is_name(owner)
            && is_name(name)
            && Format::from_extension(name).is_none()
            && !Path::new(owner).exists()
    })
}
