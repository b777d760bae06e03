//! Hints: keys with text values.

use crate::{Result, error::fail};

/// Keys with text values, in the order in which the keys were first set.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Info(Vec<(String, String)>);

impl Info {
    /// The longest key, in bytes.
    pub const MAX_KEY: usize = 255;
    /// The longest value, in bytes.
    pub const MAX_VALUE: usize = 1024;

    /// No hints.
    pub const fn new() -> Self {
        Self(Vec::new())
    }

    /// Fails unless `key` could be set.
    pub fn check_key(key: &str) -> Result<()> {
        if !(1..=Self::MAX_KEY).contains(&key.len()) {
            let (len, most) = (key.len(), Self::MAX_KEY);
            fail!(InfoKey, "the info key \"{key:.40}\" has {len} bytes; it must have 1 to {most}");
        }
        Ok(())
    }

    /// Gives `key` this value, in place of any that it had.
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        Self::check_key(key)?;
        if value.len() > Self::MAX_VALUE {
            let (len, most) = (value.len(), Self::MAX_VALUE);
            fail!(InfoValue, "the value of \"{key}\" has {len} bytes; the limit is {most}");
        }
        self.put(key, value);
        Ok(())
    }

    /// The value of `key`.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.iter().find_map(|(name, value)| (name == key).then_some(value))
    }

    /// Takes `key` out, and gives the value that it had.
    pub fn remove(&mut self, key: &str) -> Option<String> {
        self.position(key).map(|at| self.0.remove(at).1)
    }

    /// Sets every key of `other`, and keeps the rest.
    pub fn update(&mut self, other: &Self) {
        other.iter().for_each(|(key, value)| self.put(key, value));
    }

    /// The keys with their values.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }

    fn position(&self, key: &str) -> Option<usize> {
        self.iter().position(|(name, _)| name == key)
    }

    fn put(&mut self, key: &str, value: &str) {
        match self.position(key) {
            Some(at) => value.clone_into(&mut self.0[at].1),
            None => self.0.push((key.to_owned(), value.to_owned())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorClass;

    #[test]
    fn a_key_that_is_set_again_keeps_its_place() {
        let mut info = Info::new();
        for (key, value) in [("a", "1"), ("b", "2"), ("c", "3"), ("a", "4")] {
            info.set(key, value).unwrap();
        }
        assert_eq!(info.remove("b").as_deref(), Some("2"));
        assert_eq!(info.iter().collect::<Vec<_>>(), [("a", "4"), ("c", "3")]);
    }

    #[test]
    fn text_past_the_limits_is_refused() {
        let class = |key: usize, value: usize| {
            Info::new().set(&"k".repeat(key), &"v".repeat(value)).map_err(|error| error.class())
        };
        assert_eq!(class(255, 1024), Ok(()));
        assert_eq!(class(0, 1), Err(ErrorClass::InfoKey));
        assert_eq!(class(256, 1), Err(ErrorClass::InfoKey));
        assert_eq!(class(1, 1025), Err(ErrorClass::InfoValue));
    }
}
