//! The page of `diff --html`: a heat map of the error, by layer and kind of tensor.
//!
//! It has no script and fetches nothing. Every name reaches it through [`text`]. Its size grows
//! with the number of tensors, and not with layers times kinds.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write as _;

use weighbridge::{Diff, TensorChange, escape};

use super::report::{ChangedTensor, DiffReport, joint_error};
use super::scale::{Scale, percent};
use crate::layers::InLayer;
use crate::units;

const STYLE: &str = include_str!("page.css");
/// A longer stack goes on in another map.
const LAYERS_IN_A_MAP: usize = 128;
/// With more, a cell has no room for its figure.
const LAYERS_WITH_FIGURES: usize = 36;
const WORST_LISTED: usize = 10;
const LONGEST_LIST: usize = 50;

/// The changed tensors of one kind in each layer, worst first. There are none where all are equal.
type Row<'a> = BTreeMap<u64, Vec<&'a TensorChange>>;
/// The row of each kind.
type Map<'a> = BTreeMap<String, Row<'a>>;

pub(super) fn render(
    titles: &[String; 2],
    pattern: Option<&str>,
    tolerance: Option<f64>,
    diff: &Diff,
    report: &DiffReport,
) -> String {
    let [before, after] = titles.each_ref().map(|title| text(title));
    let mut page = format!(
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <meta http-equiv=\"Content-Security-Policy\" \
         content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <title>{before} and {after}</title>\n<style>\n{STYLE}</style>\n\
         <h1>{before} <span>compared with</span> {after}</h1>\n"
    );
    if report.relative_error.is_some() {
        let (error, scope) = (percent(report.relative_error), report.scope_of_error());
        let _ = writeln!(page, "<p class=\"lead\"><b>{error}</b> relative error, {scope}</p>");
    }
    let _ = writeln!(page, "<p>{}</p>", report.verdict());
    let limits = [
        pattern.map(|pattern| format!("only tensors that match {pattern}")),
        tolerance.map(|tolerance| format!("the tolerance is {}", percent(Some(tolerance)))),
    ];
    for note in limits.iter().flatten().chain(&diff.notes) {
        let _ = writeln!(page, "<p class=\"faint\">{}</p>", text(note));
    }
    if !diff.changed.is_empty() {
        page += &changes(diff);
    }
    let removed = report.removed.iter().map(|row| format!("{}  {}", row.name, row.described()));
    let added = report.added.iter().map(|row| format!("{}  {}", row.name, row.described()));
    let keys = report.keys.iter().map(|change| match &change.tensor {
        Some(tensor) => format!("{} of {tensor}", change.key),
        None => change.key.clone(),
    });
    page += &list(&format!("Only in {before}"), removed);
    page += &list(&format!("Only in {after}"), added);
    page += &list("Keys that differ", keys);
    page += &list("Other files that differ", report.side_files.iter().cloned());
    page + "</html>\n"
}

fn changes(diff: &Diff) -> String {
    let scale = Scale::of(&diff.changed);
    let mut html = scale.legend();
    for ((stack, _), map) in maps(diff) {
        html += &heat_map(stack, &map, &scale);
    }
    let outside = diff.changed.iter().filter(|change| InLayer::of(change.before.name()).is_none());
    html += &tensors("Outside the layers", &Vec::from_iter(outside), LONGEST_LIST, &scale);
    let worst = Vec::from_iter(diff.changed.iter().take(WORST_LISTED));
    html + &tensors("Largest errors", &worst, WORST_LISTED, &scale)
}

/// By stack, and by run of layers in it.
fn maps(diff: &Diff) -> BTreeMap<(&str, u64), Map<'_>> {
    let changed = diff.changed.iter().map(|change| (change.before.name(), Some(change)));
    let mut maps = BTreeMap::<_, Map>::new();
    for (name, change) in changed.chain(diff.equal_names.iter().map(|name| (&**name, None))) {
        let Some(InLayer { stack, layer, kind }) = InLayer::of(name) else { continue };
        let map = maps.entry((stack, layer / LAYERS_IN_A_MAP as u64)).or_default();
        map.entry(kind).or_default().entry(layer).or_default().extend(change);
    }
    maps
}

fn heat_map(stack: &str, map: &Map, scale: &Scale) -> String {
    let layers = Vec::from_iter(BTreeSet::from_iter(map.values().flat_map(Row::keys).copied()));
    let (equal, changed): (Vec<_>, Vec<_>) =
        map.iter().partition(|(_, row)| row.values().all(Vec::is_empty));
    let mut html = format!("<h2>Layers of <code>{}</code></h2>\n", text(stack));
    if changed.is_empty() {
        return html + "<p class=\"faint\">All are equal.</p>\n";
    }
    let has_figures = layers.len() <= LAYERS_WITH_FIGURES;
    let class = if has_figures { "map" } else { "map narrow" };
    let _ = writeln!(html, "<div class=\"scroll\"><table class=\"{class}\">");
    html += &bars(map, &layers);
    for (kind, row) in changed {
        let _ = write!(html, "<tr><th>{}</th>", text(kind.strip_suffix(".weight").unwrap_or(kind)));
        let mut next = 0;
        for (layer, changes) in row {
            let column = layers.partition_point(|other| other < layer);
            html += &(gap(column - next) + &cell(*layer, changes, scale, has_figures));
            next = column + 1;
        }
        let all = || row.values().flatten().copied();
        let types = BTreeSet::from_iter(all().map(|change| change.after.storage()));
        let (error, types) = (percent(joint_error(all())), Vec::from_iter(types).join(", "));
        let (gap, types) = (gap(layers.len() - next), text(&types));
        let _ = writeln!(
            html,
            "{gap}<td class=\"sum\">{error}</td><td class=\"sum faint\">{types}</td></tr>"
        );
    }
    let label = |(column, layer): (usize, &u64)| match has_figures || column % 5 == 0 {
        true => format!("<th>{layer}</th>"),
        false => "<th></th>".to_owned(),
    };
    let labels = String::from_iter(layers.iter().enumerate().map(label));
    let _ = writeln!(html, "</tbody><tfoot><tr><th>layer</th>{labels}</tr></tfoot></table></div>");
    if !equal.is_empty() {
        let kinds = text(&Vec::from_iter(equal.iter().map(|(kind, _)| &***kind)).join(", "));
        let _ = writeln!(html, "<p class=\"faint\">Equal in every layer: <code>{kinds}</code></p>");
    }
    html
}

/// The head of a map: a bar for each whole layer, from zero to the largest.
fn bars(map: &Map, layers: &[u64]) -> String {
    let of_layer = |layer| map.values().filter_map(move |row| row.get(layer)).flatten().copied();
    let errors = Vec::from_iter(layers.iter().map(|layer| joint_error(of_layer(layer))));
    let most = errors.iter().flatten().copied().filter(|error| error.is_finite()).reduce(f64::max);
    let mut html = format!("<thead><tr><th>whole layer, up to {}</th>", percent(most));
    for (layer, error) in layers.iter().zip(errors) {
        let _ = match error {
            Some(error) => write!(
                html,
                "<td title=\"layer {layer}: {}\"><div class=\"bar{}\" style=\"height:{:.0}px\">\
                 </div></td>",
                percent(Some(error)),
                if error.is_finite() { "" } else { " broken" },
                52.0 * (error / most.unwrap_or(0.0).max(f64::MIN_POSITIVE)).min(1.0),
            ),
            None => write!(html, "<td></td>"),
        };
    }
    html + "<th class=\"sum\">all layers</th><th class=\"sum\">new type</th></tr></thead><tbody>\n"
}

fn gap(columns: usize) -> String {
    if columns == 0 { String::new() } else { format!("<td colspan=\"{columns}\"></td>") }
}

fn cell(layer: u64, changes: &[&TensorChange], scale: &Scale, has_figure: bool) -> String {
    let Some(worst) = changes.first().map(|worst| ChangedTensor::of(worst)) else {
        return format!("<td class=\"equal\" title=\"layer {layer}: equal\"></td>");
    };
    // One that cannot be measured must not hide among the others.
    let is_measured = changes.iter().all(|change| change.size.is_some());
    let error = joint_error(changes.iter().copied()).filter(|_| is_measured);
    let [from, to] = worst.sides();
    let mut tip =
        text(&format!("{}: {}, {from} to {to}", worst.name, percent(worst.relative_error)));
    if changes.len() > 1 {
        tip = format!("{} tensors: {}&#10;the worst is {tip}", changes.len(), percent(error));
    }
    let figure = match error.map(|error| 100.0 * error).filter(|_| has_figure) {
        Some(percent @ 0.0995..9.95) => format!("{percent:.1}"),
        Some(percent @ 0.0095..0.0995) => format!("{percent:.2}").split_off(1),
        Some(percent @ 9.95..999.5) => format!("{percent:.0}"),
        _ => String::new(),
    };
    format!("<td class=\"{}\" title=\"{tip}\">{figure}</td>", scale.class(error))
}

fn tensors(heading: &str, changes: &[&TensorChange], most: usize, scale: &Scale) -> String {
    if changes.is_empty() {
        return String::new();
    }
    let mut html = format!(
        "<h2>{heading}</h2>\n<div class=\"scroll\"><table class=\"list\"><tr><th>tensor</th>\
         <th>from</th><th>to</th><th>largest difference</th><th>relative error</th></tr>\n"
    );
    for change in changes.iter().take(most).map(|change| ChangedTensor::of(change)) {
        let [from, to] = change.sides().map(|side| text(&side));
        let (name, error) = (text(&change.name), change.relative_error);
        let _ = writeln!(
            html,
            "<tr><td>{name}</td><td>{from}</td><td>{to}</td><td>{}</td>\
             <td>{}<i class=\"{}\"></i></td></tr>",
            change.max_error.map_or("-".into(), units::figure),
            percent(error),
            scale.class(error),
        );
    }
    html + "</table></div>\n" + &rest(changes.len(), most)
}

/// `heading` is markup already, and `items` are not.
fn list(heading: &str, items: impl ExactSizeIterator<Item = String>) -> String {
    let count = items.len();
    let items = items.take(LONGEST_LIST).map(|item| format!("<li>{}</li>\n", text(&item)));
    match String::from_iter(items) {
        none if none.is_empty() => none,
        items => format!("<h2>{heading}</h2>\n<ul>\n{items}</ul>\n{}", rest(count, LONGEST_LIST)),
    }
}

fn rest(count: usize, shown: usize) -> String {
    match count.saturating_sub(shown) {
        0 => String::new(),
        more => format!("<p class=\"faint\">and {more} more</p>\n"),
    }
}

/// `raw` as it may stand in an element or a quoted attribute. Control characters are spelt out.
fn text(raw: &str) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;"), ('\'', "&#39;")];
    entities.iter().fold(escape(raw).into_owned(), |text, (c, entity)| text.replace(*c, entity))
}
