//! A table that is written once, and shown on a terminal or on a page.

use maud::{Markup, Render, html};
use unicode_width::UnicodeWidthStr;

use super::{units::Unit, visible};

/// The widest that a terminal's column is padded, so that one long cell does not spread all rows.
const WIDEST: usize = 60;

/// Rows under a title. With no rows it shows nothing at all.
pub struct Table {
    title: String,
    columns: Vec<String>,
    rows: Vec<Vec<Cell>>,
    left_out: usize,
}

/// Text that is safe to show.
#[derive(Clone)]
pub struct Cell {
    text: String,
    tone: Tone,
    is_number: bool,
}

/// A cell's colour.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tone {
    Plain,
    Good,
    Warning,
    Bad,
}

impl Tone {
    pub fn class(self) -> Option<&'static str> {
        match self {
            Self::Plain => None,
            Self::Good => Some("good"),
            Self::Warning => Some("doubtful"),
            Self::Bad => Some("bad"),
        }
    }
}

impl<T: AsRef<str>> From<T> for Cell {
    fn from(text: T) -> Self {
        Self { text: visible(text.as_ref()), tone: Tone::Plain, is_number: false }
    }
}

impl Cell {
    pub fn number(number: impl ToString) -> Self {
        Self { is_number: true, ..number.to_string().into() }
    }

    pub fn value(unit: Unit, value: impl Into<Option<f64>>) -> Self {
        Self::number(unit.show(value))
    }

    pub fn toned(self, tone: Tone) -> Self {
        Self { tone, ..self }
    }
}

/// A row of anything that makes a cell.
macro_rules! row {
    ($($cell:expr),* $(,)?) => { vec![$($crate::show::table::Cell::from($cell)),*] };
}
pub(crate) use row;

impl Table {
    pub fn new(
        title: &str,
        columns: &[impl AsRef<str>],
        rows: impl IntoIterator<Item = Vec<Cell>>,
    ) -> Self {
        let columns = columns.iter().map(|column| visible(column.as_ref())).collect();
        Self { title: visible(title), columns, rows: rows.into_iter().collect(), left_out: 0 }
    }

    /// A table of names and values, with no heading.
    pub fn list(title: &str, rows: impl IntoIterator<Item = Vec<Cell>>) -> Self {
        Self::new(title, &[""; 0], rows)
    }

    /// Keeps the first rows, and shows how many more there are.
    pub fn at_most(mut self, rows: usize) -> Self {
        self.left_out += self.rows.len().saturating_sub(rows);
        self.rows.truncate(rows);
        self
    }

    /// The first rows, and the rest under another title.
    pub fn split(mut self, rows: usize, title: &str) -> (Self, Self) {
        let rest = Self::new(title, &self.columns, self.rows.split_off(rows.min(self.rows.len())));
        let left_out = std::mem::take(&mut self.left_out);
        (self, Self { left_out, ..rest })
    }

    /// Transposes it, under another title.
    pub fn transposed(self, title: &str) -> Self {
        let rows = self.columns.iter().enumerate().map(|(column, name)| {
            let cells = self.cells(column).map(|cell| Cell { is_number: false, ..cell.clone() });
            [name.into()].into_iter().chain(cells).collect()
        });
        Self::list(title, rows)
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// The table on a page, collapsed under its title.
    pub fn collapsed(&self) -> Markup {
        html! { @if !self.is_empty() { details { summary { (self.title) } (self.grid()) } } }
    }

    fn cells(&self, column: usize) -> impl Iterator<Item = &Cell> {
        self.rows.iter().filter_map(move |row| row.get(column))
    }

    /// The columns that have anything in them.
    fn filled(&self) -> Vec<usize> {
        let count = self.rows.iter().map(Vec::len).max().unwrap_or(0);
        (0..count).filter(|&column| self.cells(column).any(|cell| !cell.text.is_empty())).collect()
    }

    fn heading(&self) -> Option<Vec<Cell>> {
        let cell = |(column, name): (usize, &String)| Cell {
            is_number: self.cells(column).any(|cell| cell.is_number),
            ..name.into()
        };
        (!self.columns.is_empty()).then(|| self.columns.iter().enumerate().map(cell).collect())
    }

    fn remark(&self) -> Option<String> {
        (self.left_out > 0).then(|| format!("and {} more, which the JSON has", self.left_out))
    }

    fn text(&self) -> String {
        let heading = self.heading();
        let rows = || heading.iter().chain(&self.rows);
        let width = |column: usize| {
            let widths = rows().filter_map(|row| Some(row.get(column)?.text.width()));
            (column, widths.filter(|&width| width <= WIDEST).max().unwrap_or(0))
        };
        let widths: Vec<_> = self.filled().into_iter().map(width).collect();
        let line = |row: &Vec<Cell>| {
            let cells = widths.iter().filter_map(|&(column, width)| {
                let Cell { text, is_number, .. } = row.get(column)?;
                let gap = " ".repeat(width.saturating_sub(text.width()));
                Some(if *is_number { format!("  {gap}{text}") } else { format!("  {text}{gap}") })
            });
            cells.collect::<String>().trim_end().to_owned() + "\n"
        };
        let remark = self.remark().map(|remark| format!("  {remark}\n")).unwrap_or_default();
        format!("{}\n{}{remark}", self.title, rows().map(line).collect::<String>())
    }

    fn grid(&self) -> Markup {
        let filled = self.filled();
        let shown = |row: &[Cell]| -> Vec<Cell> {
            filled.iter().map(|&column| row.get(column).cloned().unwrap_or("".into())).collect()
        };
        let class = |cell: &Cell| {
            let names = [cell.is_number.then_some("number"), cell.tone.class()];
            let names: Vec<_> = names.into_iter().flatten().collect();
            (!names.is_empty()).then(|| names.join(" "))
        };
        html! {
            div.scroll { table {
                @if let Some(heading) = self.heading() {
                    tr { @for cell in shown(&heading) { th class=[class(&cell)] { (cell.text) } } }
                }
                @for row in &self.rows {
                    tr { @for cell in shown(row) { td class=[class(&cell)] { (cell.text) } } }
                }
            } }
            @if let Some(remark) = self.remark() { p.note { (remark) } }
        }
    }
}

impl Render for Table {
    fn render(&self) -> Markup {
        html! { @if !self.is_empty() { div.table { h3 { (self.title) } (self.grid()) } } }
    }
}

/// The tables for a terminal, each with an empty line after it.
pub fn text(tables: impl IntoIterator<Item = Table>) -> String {
    tables.into_iter().filter(|table| !table.is_empty()).map(|table| table.text() + "\n").collect()
}
