//! Reports in every format, and inspections of mock machines.

mod compare;
mod doctor;
mod formats;
mod machine;
mod outputs;
mod profile;
mod stored;
mod synthetic;

/// Asserts that `text` has each of `parts`, however its columns are padded.
#[track_caller]
fn has(text: &str, parts: &[&str]) {
    let squeezed = text.split(' ').filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ");
    for part in parts {
        assert!(squeezed.contains(part), "no {part:?} in:\n{text}");
    }
}
