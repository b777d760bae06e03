//! Stacked columns as SVG, each with a tooltip.

use std::ops::Range;

use maud::{Markup, html};

use super::plot::linear_ticks;
use crate::show::{units::Unit, visible};

/// The area of the columns, in the picture's units. The axes' labels are around it.
const WIDTH: f64 = 450.0;
const HEIGHT: f64 = 210.0;
/// Narrower columns touch each other, since gaps would make a pattern.
const NARROWEST_WITH_GAP: f64 = 6.0;
const WIDEST: f64 = 70.0;

pub struct Chart {
    pub title: &'static str,
    pub unit: Unit,
    /// The vertical axis reaches at least this far, so that noise does not fill the picture.
    pub least_top: f64,
    /// The horizontal axis runs from 0 to this.
    pub extent: f64,
    pub ticks: Vec<(f64, String)>,
    pub axis: &'static str,
    /// The class and the name of each part of a column, from the bottom up.
    pub parts: Vec<(String, String)>,
    pub columns: Vec<Column>,
    /// What the columns' marks are.
    pub mark: &'static str,
    pub note: Option<String>,
}

#[derive(Default)]
pub struct Column {
    pub span: Range<f64>,
    pub parts: Vec<f64>,
    pub tooltip: String,
    /// A height that gets a line.
    pub mark: Option<f64>,
    /// What is written above it.
    pub label: Option<String>,
}

impl Chart {
    pub fn draw(&self) -> Markup {
        let height = |it: &Column| it.parts.iter().sum::<f64>().max(it.mark.unwrap_or(0.0));
        let tallest = self.columns.iter().map(height).fold(0.0, f64::max);
        if !(1e-6..1e19).contains(&tallest.max(self.least_top)) || self.columns.is_empty() {
            return html! {};
        }
        // A column may pass the last tick a little, or 20.01 s would get an axis of 25 s.
        let levels = linear_ticks(0.98 * tallest.max(self.least_top));
        let top = levels[levels.len() - 1];
        let x = |at: f64| tenths(WIDTH * at / self.extent);
        let y = |value: f64| tenths(HEIGHT * (1.0 - value / top));
        html! {
            figure.columns {
                h3 { (self.title) }
                svg role="img" aria-label=(self.title) viewBox={ "-56 -20 " (WIDTH + 76.0) " " (HEIGHT + 60.0) } {
                    @for &level in &levels {
                        line x1="0" x2=(WIDTH) y1=(y(level)) y2=(y(level)) {}
                        text.row x="-8" y=(y(level)) { (self.unit.round(level)) }
                    }
                    @for column in &self.columns {
                        (self.column(column, x(column.span.start)..x(column.span.end), y))
                    }
                    @for (at, name) in &self.ticks { text x=(x(*at)) y=(HEIGHT + 13.0) { (name) } }
                    text x=(WIDTH / 2.0) y=(HEIGHT + 31.0) { (self.axis) }
                }
                figcaption {
                    @for (at, (class, name)) in self.parts.iter().enumerate() {
                        @if self.parts.len() > 1 && self.columns.iter().any(|it| it.parts[at] > 0.0) {
                            span { i class=(class) {} (visible(name)) }
                        }
                    }
                    @if self.columns.iter().any(|it| it.mark.is_some()) { span { i.mark {} (self.mark) } }
                }
                @if let Some(note) = &self.note { p.note { (note) } }
            }
        }
    }

    fn column(&self, column: &Column, place: Range<f64>, y: impl Fn(f64) -> f64) -> Markup {
        let (room, middle) = (place.end - place.start, tenths(place.start.midpoint(place.end)));
        let width = if room < NARROWEST_WITH_GAP { room } else { (0.84 * room).min(WIDEST) };
        let (left, width) = (tenths(place.start + (room - width) / 2.0), tenths(width));
        let ends = column.parts.iter().scan(0.0, |sum, part| {
            *sum += part;
            Some((y(*sum - part), y(*sum)))
        });
        html! {
            g {
                title { (visible(&column.tooltip)) }
                @for ((bottom, top), (class, _)) in ends.zip(&self.parts).filter(|it| it.0.1 < it.0.0) {
                    rect class=(class) x=(left) y=(top) width=(width) height=(tenths(bottom - top)) {}
                }
                @if let Some(mark) = column.mark {
                    rect.mark x=(left) y=(tenths(y(mark) - 1.5)) width=(width) height="3" {}
                }
                @if let Some(label) = &column.label {
                    text.label x=(middle) y=(tenths(y(column.parts.iter().sum()) - 9.0)) { (label) }
                }
            }
        }
    }
}

pub fn tenths(value: f64) -> f64 {
    (value * 10.0).round() / 10.0
}

/// Round ranks of a world of `size`, for an axis.
pub fn rank_ticks(size: u32) -> impl Iterator<Item = u32> {
    let step = if size <= 16 { 1 } else { linear_ticks(size.into())[1] as usize };
    (0..size).step_by(step)
}
