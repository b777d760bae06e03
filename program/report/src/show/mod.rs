//! Formatting helpers for tables and pages.

pub mod hosts;
pub mod table;
pub mod units;

pub use twill_benches::table::count;
pub use twill_diagnosis::visible;

/// The values of each key, with keys in the order of their first appearance.
pub fn grouped<K: Ord + Clone, V>(items: impl IntoIterator<Item = (K, V)>) -> Vec<(K, Vec<V>)> {
    let (mut places, mut groups) = (std::collections::BTreeMap::new(), Vec::new());
    for (key, value) in items {
        let place = *places.entry(key.clone()).or_insert(groups.len());
        if place == groups.len() {
            groups.push((key, Vec::new()));
        }
        groups[place].1.push(value);
    }
    groups
}

/// The least, the median and the greatest of the finite values, if there are any.
pub fn min_median_max(values: impl IntoIterator<Item = f64>) -> Option<[f64; 3]> {
    let mut values: Vec<_> = values.into_iter().filter(|value| value.is_finite()).collect();
    values.sort_unstable_by(f64::total_cmp);
    let last = values.len().checked_sub(1)?;
    Some([values[0], values[last / 2].midpoint(values[last.div_ceil(2)]), values[last]])
}
