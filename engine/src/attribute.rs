//! Values that libraries hang on a communicator, datatype or window, and that follow its life.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A key for attributes, which says what becomes of them when their owner is duplicated or freed.
pub trait Keyval: Clone + PartialEq {
    /// What the attributes hang on.
    type Owner;
    /// What they hold.
    type Value: Clone;
    /// How a callback fails.
    type Error;

    /// What a duplicate of `owner` gets for `value`, if anything.
    fn copy(
        &self,
        owner: &Self::Owner,
        value: &Self::Value,
    ) -> Result<Option<Self::Value>, Self::Error>;

    /// Called before `value` is replaced or removed. If it fails, the value stays.
    fn delete(&self, owner: &Self::Owner, value: &Self::Value) -> Result<(), Self::Error>;
}

/// The attributes of one owner, oldest first. No lock is held during a callback, so a callback
/// may get, set and delete attributes itself.
pub struct Attributes<K: Keyval>(Mutex<Vec<(K, K::Value)>>);

impl<K: Keyval> Default for Attributes<K> {
    fn default() -> Self {
        Self::new()
    }
}

impl<K: Keyval> Attributes<K> {
    /// No attributes.
    pub const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    /// The value under `key`.
    pub fn get(&self, key: &K) -> Option<K::Value> {
        self.lock().iter().find(|(other, _)| other == key).map(|(_, value)| value.clone())
    }

    /// Deletes any value under `key`, and stores this one.
    pub fn set(&self, owner: &K::Owner, key: K, value: K::Value) -> Result<(), K::Error> {
        self.delete(owner, &key)?;
        let mut list = self.lock();
        list.retain(|(other, _)| *other != key);
        list.push((key, value));
        Ok(())
    }

    /// Deletes any value under `key`.
    pub fn delete(&self, owner: &K::Owner, key: &K) -> Result<(), K::Error> {
        if let Some(value) = self.get(key) {
            key.delete(owner, &value)?;
            self.lock().retain(|(other, _)| other != key);
        }
        Ok(())
    }

    /// Deletes every value, newest first, as when the owner is freed.
    pub fn clear(&self, owner: &K::Owner) -> Result<(), K::Error> {
        let newest = || self.lock().last().map(|(key, _)| key.clone());
        while let Some(key) = newest() {
            self.delete(owner, &key)?;
        }
        Ok(())
    }

    /// Gives `duplicate`, the attributes of a new duplicate of `owner`, their copies. After a
    /// failure it holds the copies made so far, for the caller to clear.
    pub fn copy_to(&self, owner: &K::Owner, duplicate: &Self) -> Result<(), K::Error> {
        let originals = self.lock().clone();
        for (key, value) in originals {
            if let Some(copy) = key.copy(owner, &value)? {
                duplicate.lock().push((key, copy));
            }
        }
        Ok(())
    }

    fn lock(&self) -> MutexGuard<'_, Vec<(K, K::Value)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    /// Odd keys are copied, a negative value cannot be deleted, and the owner logs deletions.
    impl Keyval for u8 {
        type Owner = RefCell<Vec<i32>>;
        type Value = i32;
        type Error = ();

        fn copy(&self, _: &Self::Owner, value: &i32) -> Result<Option<i32>, ()> {
            Ok((self % 2 == 1).then_some(value + 100))
        }

        fn delete(&self, log: &Self::Owner, &value: &i32) -> Result<(), ()> {
            (value >= 0).then(|| log.borrow_mut().push(value)).ok_or(())
        }
    }

    #[test]
    fn values_are_deleted_when_replaced_and_newest_first_when_cleared() {
        let (log, attributes, copies) = (RefCell::default(), Attributes::new(), Attributes::new());
        for (key, value) in [(1u8, 10), (2, 20), (1, 11)] {
            attributes.set(&log, key, value).unwrap();
        }
        attributes.copy_to(&log, &copies).unwrap();
        assert_eq!((copies.get(&1), copies.get(&2)), (Some(111), None));
        attributes.clear(&log).unwrap();
        assert_eq!(log.take(), [10, 11, 20]);
    }

    #[test]
    fn a_value_whose_deletion_fails_stays() {
        let (log, attributes) = (RefCell::default(), Attributes::new());
        attributes.set(&log, 1u8, -1).unwrap();
        assert_eq!(attributes.set(&log, 1, 5), Err(()));
        assert_eq!(attributes.get(&1), Some(-1));
    }
}
