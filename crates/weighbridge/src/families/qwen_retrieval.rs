//! Qwen3's forms for retrieval: rerankers, and embedding models that project their output.

use super::classifier::{POOLING_KEY, RANK_POOLING};
use super::shared::*;
use crate::arch::{join, slice};
use crate::error::Error;
use crate::model::{Settings, SideFile};

const IS_RERANKER: &str = "is_reranker";
const HAS_OWN_CODE: &str = "has_own_code";
/// A reranker's score is the chance that it answers with the first of these.
const ANSWERS: [&str; 2] = ["yes", "no"];
/// The prompt of the publisher's model card, with llama.cpp's two placeholders.
const PROMPT: &str = "<|im_start|>system\nJudge whether the Document meets the requirements based \
    on the Query and the Instruct provided. Note that the answer can only be \"yes\" or \"no\".\
    <|im_end|>\n<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant \
    passages that answer the query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n\
    <|im_start|>assistant\n<think>\n\n</think>\n\n";

const ANSWER_ROWS: Rule = rule("lm_head", "cls.output", &[Vocabulary, Hidden])
    .with(&[code(&[&[TWO, Hidden]], |head, context| {
        Ok(vec![rows_of_tokens(context.model, &head[0], &ANSWERS)?])
    })]);
/// They come before the embeddings' rule, which an adapter is to follow.
pub(super) const RERANKER: &[Rule] = &[
    ANSWER_ROWS.when(|config, _| Ok((is_reranker(config) && !is_tied(config)).into())),
    ANSWER_ROWS
        .named("embed_tokens")
        .when(|config, _| Ok((is_reranker(config) && is_tied(config)).into())),
];

/// voyage-4-nano's, which its own code applies.
pub(super) const OUTPUT_PROJECTION: Rule = rule("linear", "dense_2", &[Any, Hidden])
    .with(&[code(&[&[Any, Hidden]], |matrix, context| {
        context.keys.set_size("embedding_length_out", matrix[0].shape()[0])?;
        Ok(matrix)
    })])
    .when(|config, _| {
        Ok(if config.settings.is_on(HAS_OWN_CODE) { Need::Optional } else { Need::Never })
    });

fn is_reranker(config: &Config) -> bool {
    config.settings.is_on(IS_RERANKER)
}

fn is_tied(config: &Config) -> bool {
    config.settings.is_on("tie_word_embeddings")
}

/// A reranker has a language model's config and weights, so only its name tells.
pub(super) fn find_retrieval_form(model: &Model, config: &mut Config) -> Result<()> {
    let outer = Settings::read(model, SideFile::CONFIG)?;
    let card = model.side_file("README.md").and_then(|file| file.text().ok()).unwrap_or_default();
    let title = card.lines().find_map(|line| line.strip_prefix("# "));
    let label = crate::normalize::label(model).unwrap_or_default();
    let names = ["qwen3-reranker", "qwen3-vl-reranker"];
    let is_titled = |title: &str| names.iter().any(|it| title.to_lowercase().starts_with(it));
    let is_named = |name: &str| names.iter().any(|it| name.to_lowercase().contains(it));
    if !config.is_headless()
        && (title.is_some_and(is_titled)
            || is_named(&label)
            || outer.text("_name_or_path").is_some_and(is_named))
    {
        config.settings.set(IS_RERANKER, true);
    }
    if outer.get("auto_map").is_some() {
        config.settings.set(HAS_OWN_CODE, true);
        if outer.is_on("use_bidirectional_attention") {
            config.settings.set("is_causal", false);
        }
    }
    Ok(())
}

pub(super) fn write_reranker(
    config: &Config,
    keys: &mut KeyWriter,
    losses: &mut Losses,
) -> Result<()> {
    if is_reranker(config) {
        keys.set(POOLING_KEY, RANK_POOLING);
        keys.set("classifier.output_labels", Array::from_iter(ANSWERS));
        keys.metadata.set("tokenizer.chat_template.rerank", PROMPT);
        keys.metadata.set("tokenizer.chat_templates", Array::from_iter(["rerank"]));
        losses.notes.push("its name says that it is a reranker, so llama.cpp will run it as one");
    }
    Ok(())
}

/// This brings in the rules of either form, which have no way back.
pub(super) fn read_retrieval_form(
    model: &Model,
    keys: KeyReader,
    config: &mut Config,
) -> Result<()> {
    if model.get("dense_2.weight").is_some() {
        config.settings.set(HAS_OWN_CODE, true);
    }
    if keys.count(POOLING_KEY)? == Some(RANK_POOLING.into()) {
        config.settings.set(IS_RERANKER, true);
    }
    Ok(())
}

/// The rows that a `matrix` with one for each token has for these.
pub(super) fn rows_of_tokens(model: &Model, matrix: &Tensor, tokens: &[&str]) -> Result<Tensor> {
    let row = |token: &&str| match crate::tokenizer::id_of(model, token)? {
        Some(id) => slice(matrix, 0, id..id + 1),
        None => Err(Error::malformed("arch.missing", format!("the tokenizer lacks '{token}'"))),
    };
    let rows = tokens.iter().map(row).collect::<Result<Vec<_>>>()?;
    join(rows, 0, &[tokens.len() as u64, matrix.row_len()])
}
