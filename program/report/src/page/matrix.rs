//! Who sent to whom in a profile: one matrix of bytes, and one of transports.

use std::collections::BTreeMap;

use maud::{Markup, html};
use twill_profile::{Cell, Profile};

use super::columns::{rank_ticks, tenths};
use crate::{
    profile::{bin_name, clip},
    show::{grouped, units::Unit, visible},
};

/// The side of the grid, in the picture's units.
const SIDE: f64 = 384.0;
const WIDEST_CELL: f64 = 96.0;
/// With more rows, a cell is too small to show its figure.
const MAX_ROWS_WITH_FIGURES: u32 = 6;
/// With more cells they have no tooltips, to keep the page small.
const MAX_CELLS_WITH_TOOLTIPS: usize = 1024;
/// Where each shade after the darkest begins, in times fewer bytes than the fullest cell has.
const STEPS: [f64; 4] = [2.0, 8.0, 64.0, 1024.0];

/// The traffic from one bin to another, by each transport.
struct Square<'a> {
    row: u32,
    column: u32,
    cells: Vec<&'a Cell>,
}

impl Square<'_> {
    fn bytes(&self) -> f64 {
        self.cells.iter().map(|cell| cell.bytes as f64).sum()
    }

    /// The slowest of its transports, so that one pair on TCP shows among thousands.
    fn transport(&self) -> &str {
        let names = self.cells.iter().map(|cell| &*cell.transport);
        names.max_by_key(|name| transport_class(name).0).unwrap_or_default()
    }

    fn tooltip(&self, profile: &Profile) -> String {
        let traffic = self.cells.iter().map(|it| {
            let (bytes, messages) = (Unit::Volume.show(it.bytes as f64), it.messages);
            format!("{bytes} in {messages} messages by {}", clip(&it.transport))
        });
        let [from, to] = [self.cells[0].from, self.cells[0].to].map(|it| bin_name(profile, it));
        format!("{from} to {to}: {}", traffic.collect::<Vec<_>>().join(", "))
    }
}

/// A transport's place from the fastest to the slowest, and its colour.
fn transport_class(name: &str) -> (u8, &'static str) {
    match name {
        "shm" => (1, "c5"),
        "verbs" => (2, "c2"),
        "tcp" => (3, "c1"),
        _ => (0, "pale"),
    }
}

pub fn maps(profile: &Profile) -> [Markup; 2] {
    let bin = profile.peers.bin.max(1);
    let mut places = BTreeMap::<_, Vec<_>>::new();
    for cell in &profile.peers.cells {
        places.entry((cell.from / bin, cell.to / bin)).or_default().push(cell);
    }
    let squares = places.into_iter().map(|((row, column), cells)| Square { row, column, cells });
    let squares: Vec<_> = squares.collect();
    let most = squares.iter().map(Square::bytes).fold(0.0, f64::max);
    let shade = |it: &Square<'_>| STEPS.partition_point(|step| it.bytes() * step < most);
    let mut shades = grouped(squares.iter().map(|it| (shade(it), it)));
    shades.sort_by_key(|(shade, _)| *shade);
    let shades = shades.into_iter().map(|(shade, squares)| {
        let bytes = || squares.iter().map(|it| it.bytes());
        let ends = [bytes().fold(most, f64::min), bytes().fold(0.0, f64::max)];
        let [least, most] = ends.map(|it| Unit::Volume.show(it));
        let name = if least == most { most } else { format!("{least} to {most}") };
        Layer { class: format!("b{shade}"), name, is_dark: shade < 2, squares }
    });
    let transports = grouped(squares.iter().map(|it| (it.transport(), it)));
    let transports = transports.into_iter().map(|(name, squares)| Layer {
        class: transport_class(name).1.into(),
        name: clip(name),
        is_dark: false,
        squares,
    });
    let binned = |what: &str| match bin {
        1 => String::new(),
        _ => format!("A cell is {what} {bin} × {bin} ranks."),
    };
    let bytes = |it: &Square<'_>| Unit::Volume.show(it.bytes());
    let transport = |it: &Square<'_>| it.transport().chars().take(8).collect();
    [
        map(profile, "Bytes sent", shades.collect(), bytes, binned("the sum of")),
        map(profile, "Transport", transports.collect(), transport, binned("the slowest among")),
    ]
}

/// The squares of one colour, in the order of their rows and columns.
struct Layer<'a> {
    class: String,
    name: String,
    is_dark: bool,
    squares: Vec<&'a Square<'a>>,
}

fn map(
    profile: &Profile,
    title: &str,
    layers: Vec<Layer<'_>>,
    figure: impl Fn(&Square<'_>) -> String,
    note: String,
) -> Markup {
    let count: usize = layers.iter().map(|layer| layer.squares.len()).sum();
    if count == 0 {
        return html! {};
    }
    let bin = profile.peers.bin.max(1);
    let rows = profile.size.div_ceil(bin).max(1);
    let step = (SIDE / f64::from(rows)).min(WIDEST_CELL);
    let side = step * f64::from(rows);
    let fill = if step < 12.0 { 1.0 } else { (100.0 - 150.0 / step).round() / 100.0 };
    let middle = |at: u32| tenths((f64::from(at) + 0.5) * step);
    let place = |rank: u32| tenths((f64::from(rank) + 0.5) / f64::from(bin) * step);
    html! {
        figure.heat {
            h3 { (title) }
            svg role="img" aria-label=(title) viewBox={ "-66 -40 " (SIDE + 86.0) " " (tenths(side + 44.0)) } {
                rect.empty width=(side) height=(side) {}
                g transform={ "scale(" (step) ")" } {
                    @for Layer { class, squares, .. } in &layers {
                        @if count <= MAX_CELLS_WITH_TOOLTIPS {
                            @for it in squares {
                                rect class=(class) x=(it.column) y=(it.row) width=(fill) height=(fill) {
                                    title { (visible(&it.tooltip(profile))) }
                                }
                            }
                        } @else {
                            path class=(class) d={
                                @for run in squares.chunk_by(|a, b| a.row == b.row && b.column - a.column == 1) {
                                    "M" (run[0].column) " " (run[0].row) "h" (run.len()) "v1h-" (run.len()) "z"
                                }
                            } {}
                        }
                    }
                }
                @for layer in layers.iter().filter(|_| rows <= MAX_ROWS_WITH_FIGURES) {
                    @for it in &layer.squares {
                        text.figure.dark[layer.is_dark] x=(middle(it.column)) y=(middle(it.row)) {
                            (visible(&figure(it)))
                        }
                    }
                }
                @for rank in rank_ticks(profile.size) {
                    text.row x="-6" y=(place(rank)) { (rank) }
                    text.column x=(place(rank)) y="-10" { (rank) }
                }
                text.column x=(side / 2.0) y="-30" { "to rank" }
                text.column transform="rotate(-90)" x=(-side / 2.0) y="-58" { "from rank" }
            }
            figcaption { @for it in &layers { span { i class=(it.class) {} (visible(&it.name)) } } }
            @if !note.is_empty() { p.note { (note) } }
        }
    }
}
