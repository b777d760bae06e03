//! Named horizontal bars, each split into the parts of a profile's time.

use maud::{Markup, html};

use crate::{profile::PARTS, show::visible};

/// The style sheet's colour for each of the [`PARTS`].
pub const PART_CLASSES: [&str; 4] = ["pale", "c0", "c1", "c2"];

pub struct Bar {
    pub name: String,
    pub parts: [f64; 4],
    /// What is written after it.
    pub value: String,
}

pub fn plot(title: &str, bars: &[Bar]) -> Markup {
    let longest = bars.iter().map(|bar| bar.parts.iter().sum()).fold(0.0, f64::max);
    html! {
        @if longest > 0.0 {
            figure {
                h3 { (title) }
                div.bars {
                    @for bar in bars {
                        span { (visible(&bar.name)) }
                        div {
                            @for (part, class) in bar.parts.iter().zip(PART_CLASSES) {
                                i class=(class) style=(format!("width:{:.1}%", 88.0 * (part / longest))) {}
                            }
                            span { (bar.value) }
                        }
                    }
                }
                figcaption {
                    @for at in (0..PARTS.len()).filter(|&at| bars.iter().any(|it| it.parts[at] > 0.0)) {
                        span { i class=(PART_CLASSES[at]) {} (PARTS[at]) }
                    }
                }
            }
        }
    }
}
