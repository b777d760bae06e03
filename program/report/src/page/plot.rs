//! Curves and histograms as SVG. Names are in the legend beside it, so the picture has only numbers.

use std::ops::Range;

use maud::{Markup, PreEscaped, html};
use plotters::{
    coord::ranged1d::{DefaultFormatting, KeyPointHint},
    prelude::*,
};

use crate::show::{units::Unit, visible};

/// Distinguishable with any kind of colour vision. A page's style sheet has them as `c0` to `c7`.
const COLOURS: [RGBColor; 8] = [
    RGBColor(0x00, 0x72, 0xb2),
    RGBColor(0xd5, 0x5e, 0x00),
    RGBColor(0x00, 0x9e, 0x73),
    RGBColor(0xcc, 0x79, 0xa7),
    RGBColor(0xe6, 0x9f, 0x00),
    RGBColor(0x56, 0xb4, 0xe9),
    RGBColor(0x33, 0x33, 0x33),
    RGBColor(0x99, 0x99, 0x33),
];
const SIZE: (u32, u32) = (520, 290);

/// A name, and points as x and y.
pub type Line = (String, Vec<(f64, f64)>);

#[derive(Clone, Copy, PartialEq)]
enum Style {
    Curve,
    Bars,
}

/// Values by message size. The size 0 is left out, since the axis is logarithmic.
pub fn curves(title: &str, unit: Unit, lines: Vec<Line>) -> Markup {
    plots(title, [Unit::Size, unit], Style::Curve, lines)
}

/// Percentages of samples by time.
pub fn histograms(title: &str, lines: Vec<Line>) -> Markup {
    plots(title, [Unit::Time, Unit::Percent], Style::Bars, lines)
}

fn plots(title: &str, units: [Unit; 2], style: Style, mut lines: Vec<Line>) -> Markup {
    let fits = |value: &f64| (1e-6..1e19).contains(value);
    let is_drawn =
        |(x, y): &(f64, f64)| fits(x) && (fits(y) || *y == 0.0 && units[1] == Unit::Percent);
    lines.iter_mut().for_each(|(_, points)| points.retain(is_drawn));
    lines.retain(|(_, points)| !points.is_empty());
    html! {
        @for lines in lines.chunks(COLOURS.len()) {
            figure {
                h3 { (visible(title)) }
                div role="img" aria-label=(visible(title)) {
                    @match draw(units, style, lines) {
                        Ok(svg) => (PreEscaped(svg)),
                        Err(error) => { "This could not be drawn: " (error) }
                    }
                }
                figcaption {
                    @for (index, (name, _)) in lines.iter().enumerate() {
                        span { i class={ "c" (index) } {} (visible(name)) }
                    }
                }
            }
        }
    }
}

fn draw(
    units: [Unit; 2],
    style: Style,
    lines: &[Line],
) -> Result<String, Box<dyn std::error::Error>> {
    let points = || lines.iter().flat_map(|(_, points)| points);
    let x = Axis::new(units[0], points().map(|point| point.0));
    let y = Axis::new(units[1], points().map(|point| point.1));
    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
        let mut chart = ChartBuilder::on(&area)
            .margin_top(10)
            .margin_right(26)
            .x_label_area_size(26)
            .y_label_area_size(if units[1] == Unit::Bandwidth { 92 } else { 72 })
            .build_cartesian_2d(x, y)?;
        chart
            .configure_mesh()
            .light_line_style(TRANSPARENT)
            .bold_line_style(RGBColor(0xe6, 0xe9, 0xed))
            .axis_style(RGBColor(0xb4, 0xbb, 0xc4))
            .label_style(("sans-serif", 15).into_font().color(&RGBColor(0x57, 0x60, 0x6a)))
            .x_label_formatter(&|value| units[0].round(*value))
            .y_label_formatter(&|value| units[1].round(*value))
            .draw()?;
        for ((_, points), colour) in lines.iter().zip(COLOURS) {
            let points = points.iter().copied();
            if style == Style::Curve {
                chart.draw_series(LineSeries::new(points.clone(), colour.stroke_width(2)))?;
                chart.draw_series(points.map(|point| Circle::new(point, 3, colour.filled())))?;
            } else {
                let fill = colour.mix(0.7).filled();
                let bar = |(x, y)| Rectangle::new([(x / 1.02, 0.0), (x * 1.02, y)], fill);
                chart.draw_series(points.map(bar))?;
            }
        }
        area.present()?;
    }
    Ok(svg)
}

/// Each of `digits` times each power of ten.
fn round(digits: &'static [f64]) -> impl Iterator<Item = f64> {
    (-7..20).flat_map(move |power| digits.iter().map(move |it| it * 10_f64.powi(power)))
}

/// From 2 to 7 round values, from 0 to at least `most`, which is positive.
pub fn linear_ticks(most: f64) -> Vec<f64> {
    let step = round(&[1.0, 2.0, 5.0]).find(|step| most / step <= 6.0).unwrap_or(most);
    (0..=(most / step).ceil() as u32).map(|index| f64::from(index) * step).collect()
}

/// An axis whose ticks are round in the unit that it is shown in. Sizes and times are logarithmic.
struct Axis {
    span: Range<f64>,
    ticks: Vec<f64>,
    is_logarithmic: bool,
}

impl Axis {
    const MAX_TICKS: usize = 7;

    /// There is at least one value, and on a logarithmic axis all are positive.
    fn new(unit: Unit, values: impl Iterator<Item = f64>) -> Self {
        let (least, most) = values.fold((f64::MAX, 0.0), |(a, b), it| (it.min(a), it.max(b)));
        if !matches!(unit, Unit::Size | Unit::Time) {
            let ticks = linear_ticks(if most > 0.0 { most } else { 100.0 });
            return Self { span: 0.0..ticks[ticks.len() - 1], ticks, is_logarithmic: false };
        }
        let tick_sets: Vec<Vec<f64>> = match unit {
            Unit::Size => [1, 2, 4, 5, 10]
                .map(|step| (0..64).step_by(step).map(|power| 2_f64.powi(power)).collect())
                .into(),
            _ => vec![
                round(&[1.0, 1.2, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0, 6.0, 8.0]).collect(),
                round(&[1.0, 2.0, 3.0, 5.0]).collect(),
                round(&[1.0, 3.0]).collect(),
                round(&[1.0]).collect(),
            ],
        };
        let span = least / 1.25..most * 1.25;
        let mut ticks = Vec::new();
        for tick_set in tick_sets {
            ticks = tick_set.into_iter().filter(|mark| span.contains(mark)).collect();
            if ticks.len() <= Self::MAX_TICKS {
                break;
            }
        }
        if ticks.is_empty() {
            ticks.push(least);
        }
        Self { span, ticks, is_logarithmic: true }
    }
}

impl Ranged for Axis {
    type FormatOption = DefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, (first, last): (i32, i32)) -> i32 {
        let [value, start, end] = [*value, self.span.start, self.span.end]
            .map(|value| if self.is_logarithmic { value.ln() } else { value });
        first + (f64::from(last - first) * (value - start) / (end - start)).round() as i32
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        if hint.weight().allow_light_points() { Vec::new() } else { self.ticks.clone() }
    }

    fn range(&self) -> Range<f64> {
        self.span.clone()
    }
}
