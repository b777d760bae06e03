//! Hints: keys with text values (MPI 4.1 chapter 10).

use crate::{Result, error::fail};

/// Keys with text values, in the order in which the keys were first set.
///
/// The methods whose names end in `_bytes` keep any bytes. The others show those that are not
/// UTF-8 as U+FFFD.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Info(Vec<(Text, Text)>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Text {
    shown: String,
    /// The bytes, if they are not those of `shown`.
    exact: Option<Box<[u8]>>,
}

impl Text {
    fn new(bytes: &[u8]) -> Self {
        let shown = String::from_utf8_lossy(bytes).into_owned();
        Self { exact: (shown.as_bytes() != bytes).then(|| bytes.into()), shown }
    }

    fn bytes(&self) -> &[u8] {
        self.exact.as_deref().unwrap_or(self.shown.as_bytes())
    }
}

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
        Self::check_key_bytes(key.as_bytes())
    }

    /// As [`Self::check_key`], for any bytes.
    pub fn check_key_bytes(key: &[u8]) -> Result<()> {
        let (len, most) = (key.len(), Self::MAX_KEY);
        if !(1..=most).contains(&len) {
            let key = String::from_utf8_lossy(&key[..len.min(40)]);
            fail!(InfoKey, "the info key \"{key}\" has {len} bytes; it must have 1 to {most}");
        }
        Ok(())
    }

    /// Gives `key` this value, in place of any that it had.
    #[doc(alias = "MPI_Info_set")]
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        self.set_bytes(key.as_bytes(), value.as_bytes())
    }

    /// As [`Self::set`], for any bytes.
    pub fn set_bytes(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        Self::check_key_bytes(key)?;
        if value.len() > Self::MAX_VALUE {
            let (key, len, most) = (String::from_utf8_lossy(key), value.len(), Self::MAX_VALUE);
            fail!(InfoValue, "the value of \"{key}\" has {len} bytes; the limit is {most}");
        }
        self.put(key, value);
        Ok(())
    }

    /// The value of `key`.
    #[doc(alias = "MPI_Info_get_string")]
    pub fn get(&self, key: &str) -> Option<&str> {
        self.position(key.as_bytes()).map(|at| self.0[at].1.shown.as_str())
    }

    /// As [`Self::get`], for any bytes.
    pub fn get_bytes(&self, key: &[u8]) -> Option<&[u8]> {
        self.position(key).map(|at| self.0[at].1.bytes())
    }

    /// Takes `key` out, and gives the value that it had.
    #[doc(alias = "MPI_Info_delete")]
    pub fn remove(&mut self, key: &str) -> Option<String> {
        self.position(key.as_bytes()).map(|at| self.0.remove(at).1.shown)
    }

    /// As [`Self::remove`], for any bytes.
    pub fn remove_bytes(&mut self, key: &[u8]) -> Option<Vec<u8>> {
        self.position(key).map(|at| self.0.remove(at).1.bytes().into())
    }

    /// Sets every key of `other`, and keeps the rest.
    pub fn update(&mut self, other: &Self) {
        other.iter_bytes().for_each(|(key, value)| self.put(key, value));
    }

    /// The keys with their values.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (key.shown.as_str(), value.shown.as_str()))
    }

    /// As [`Self::iter`], for any bytes.
    pub fn iter_bytes(&self) -> impl ExactSizeIterator<Item = (&[u8], &[u8])> {
        self.0.iter().map(|(key, value)| (key.bytes(), value.bytes()))
    }

    fn position(&self, key: &[u8]) -> Option<usize> {
        self.iter_bytes().position(|(name, _)| name == key)
    }

    fn put(&mut self, key: &[u8], value: &[u8]) {
        match self.position(key) {
            Some(at) => self.0[at].1 = Text::new(value),
            None => self.0.push((Text::new(key), Text::new(value))),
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
    fn bytes_that_are_not_utf8_are_kept_and_tell_keys_apart() {
        let (mut info, mut copy) = (Info::new(), Info::new());
        info.set_bytes(b"\xfe", b"one").unwrap();
        info.set_bytes(b"\xff", &[0xe9; Info::MAX_VALUE]).unwrap();
        info.set_bytes(b"wdir", b"caf\xe9").unwrap();
        copy.update(&info);
        assert_eq!(copy.get_bytes(b"\xfe"), Some(&b"one"[..]));
        assert_eq!(copy.remove_bytes(b"\xff"), Some(vec![0xe9; Info::MAX_VALUE]));
        assert_eq!(copy.get("wdir"), Some("caf\u{fffd}"));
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
