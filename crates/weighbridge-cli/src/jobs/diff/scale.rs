//! How the page shows an error: as a colour, and in percent.

use weighbridge::TensorChange;

use crate::units;

/// The classes `c0` to `c9` of the style sheet.
const SHADES: usize = 10;
/// The errors of one mix lie within about this factor, and even steps tell them apart best.
const WIDEST_LINEAR: f64 = 20.0;

pub(super) struct Scale {
    least: f64,
    most: f64,
}

impl Scale {
    /// It spans a factor of 2 at least, so that noise does not look like a pattern, and of 1000 at
    /// most, so that one tiny error does not leave all others the same colour.
    pub(super) fn of(changes: &[TensorChange]) -> Self {
        let errors = changes.iter().filter_map(|change| Some(change.size?.relative_error));
        let errors = errors.filter(|error| error.is_normal());
        let most = errors.clone().reduce(f64::max).unwrap_or(1.0);
        Self { least: errors.fold(most / 2.0, f64::min).max(most / 1000.0), most }
    }

    fn is_logarithmic(&self) -> bool {
        self.most > WIDEST_LINEAR * self.least
    }

    pub(super) fn class(&self, error: Option<f64>) -> String {
        let Some(error) = error.filter(|error| error.is_finite()) else { return "broken".into() };
        let share = match self.is_logarithmic() {
            true => (error / self.least).log(self.most / self.least),
            false => (error - self.least) / (self.most - self.least),
        };
        format!("c{}", ((share * SHADES as f64) as usize).min(SHADES - 1))
    }

    pub(super) fn legend(&self) -> String {
        let shades = (0..SHADES).map(|shade| format!("<i class=\"c{shade}\"></i>"));
        let ramp = String::from_iter(shades);
        let [least, most] = [self.least, self.most].map(|error| percent(Some(error)));
        let steps = if self.is_logarithmic() { ", on a log scale" } else { "" };
        format!(
            "<div class=\"legend\">Relative error in percent, ‖A − B‖ / ‖A‖{steps}: \
             {least} <span class=\"ramp\">{ramp}</span> {most} <i class=\"equal\"></i> equal \
             <i class=\"broken\"></i> infinite, or not comparable</div>\n"
        )
    }
}

pub(super) fn percent(error: Option<f64>) -> String {
    match error.map(|error| 100.0 * error) {
        None => "not comparable".into(),
        Some(f64::INFINITY) => "infinite".into(),
        Some(percent @ 0.1..1e4) => format!("{percent:.2}%"),
        Some(percent) => format!("{}%", units::figure(percent)),
    }
}
