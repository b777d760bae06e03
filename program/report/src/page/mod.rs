//! Reports as one page, which has no script and loads nothing.

pub mod bars;
mod columns;
mod heat;
mod matrix;
pub mod plot;
mod profile;
mod runs;

use maud::{DOCTYPE, Markup, PreEscaped, html};
pub use profile::profile;
pub use runs::bench;

use crate::show::{table::Tone, visible};

/// The most rows of a list that grows with the nodes.
pub const MAX_ROWS: usize = 500;

/// The page's header.
pub struct Banner<'a> {
    /// The command and the date.
    pub origin: String,
    pub headline: &'a str,
    pub tone: Tone,
    pub lines: Vec<String>,
}

pub fn page(banner: &Banner<'_>, sections: &[Markup]) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy"
                    content="default-src 'none'; style-src 'unsafe-inline'";
                title { (visible(banner.headline)) " · " (banner.origin) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                header class=[banner.tone.class()] {
                    p.note { (banner.origin) }
                    h1 { (visible(banner.headline)) }
                    @for line in &banner.lines { p { (visible(line)) } }
                }
                @for content in sections.iter().filter(|content| !content.0.is_empty()) {
                    section { (content) }
                }
            }
        }
    };
    page.into_string() + "\n"
}

/// A heading, plots side by side, and what follows them. With no content it is empty.
pub fn section(title: &str, plots: &[Markup], rest: Markup) -> Markup {
    let has_plots = plots.iter().any(|plot| !plot.0.is_empty());
    html! {
        @if has_plots || !rest.0.is_empty() { h2 { (visible(title)) } }
        @if has_plots { div.plots { @for plot in plots { (plot) } } }
        (rest)
    }
}
