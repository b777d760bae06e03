//! Any `serde` value as a message, in CBOR (RFC 8949). That describes itself, so every type works, and a
//! wrong one is an error.

use serde::{Serialize, de::DeserializeOwned};

use super::{Communicator, Threading};
use crate::{Error, ErrorClass, Result, Status, error::fail};

fn encode<V: Serialize + ?Sized>(value: &V) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match ciborium::into_writer(value, &mut bytes) {
        Ok(()) => Ok(bytes),
        Err(cause) => fail!(Type, "cannot serialize a {}: {cause}", std::any::type_name::<V>()),
    }
}

/// No value is encoded as nothing. So a member that could not encode its own sends that, and no other waits.
fn or_nothing(encoded: &Result<Vec<u8>>) -> &[u8] {
    encoded.as_deref().unwrap_or_default()
}

fn decode<V: DeserializeOwned>(bytes: &[u8], rank: u32) -> Result<V> {
    let mut rest = bytes;
    let cause = match ciborium::from_reader(&mut rest) {
        Ok(value) if rest.is_empty() => return Ok(value),
        Ok(_) => format!("{} bytes follow it", rest.len()),
        Err(cause) => cause.to_string(),
    };
    let cause =
        if bytes.is_empty() { "it is empty, or could not be serialized".into() } else { cause };
    let name = std::any::type_name::<V>();
    Err(Error::new(
        ErrorClass::Type,
        format_args!("the object from rank {rank} is no {name}: {cause}"),
    ))
}

fn decode_all<V: DeserializeOwned>((bytes, counts): (Vec<u8>, Vec<usize>)) -> Result<Vec<V>> {
    let mut rest = &bytes[..];
    let next =
        |(count, rank)| decode(rest.split_off(..count).expect("the counts are theirs"), rank);
    counts.into_iter().zip(0..).map(next).collect()
}

/// Values of any type that `serde` handles, with the feature `serde`. They may nest 256 deep.
///
/// ```
/// # fn main() -> twill::Result<()> {
/// # let universe = twill::init()?;
/// # let world = universe.world();
/// let names = world.allgather_objects(&format!("rank {}", world.rank()))?;
/// assert_eq!(names[0], "rank 0");
/// # drop(world); universe.finalize() }
/// ```
impl<T: Threading> Communicator<'_, T> {
    /// Sends `value`.
    pub fn send_object<V: Serialize + ?Sized>(&self, value: &V, to: u32, tag: i32) -> Result<()> {
        self.send(&encode(value)?, to, tag)
    }

    /// Receives what [`Self::send_object`] has sent.
    pub fn recv_object<V: DeserializeOwned>(&self, source: u32, tag: i32) -> Result<(V, Status)> {
        let (bytes, status) = self.recv_vec(source, tag)?;
        Ok((decode(&bytes, status.source)?, status))
    }

    /// Gives all ranks the root's `value`. The others give `None`.
    pub fn bcast_object<V: Serialize + DeserializeOwned>(
        &self,
        value: Option<V>,
        root: u32,
    ) -> Result<V> {
        let own = value.filter(|_| root == self.rank());
        let encoded = own.as_ref().map_or(Ok(Vec::new()), encode);
        let mut bytes = or_nothing(&encoded).to_vec();
        self.bcast_vec(&mut bytes, root)?;
        encoded.and_then(|_| own.map_or_else(|| decode(&bytes, root), Ok))
    }

    /// Every rank's `value`, at the root.
    pub fn gather_objects<V: Serialize + DeserializeOwned>(
        &self,
        value: &V,
        root: u32,
    ) -> Result<Option<Vec<V>>> {
        let encoded = encode(value);
        let all = self.gather_with_counts(or_nothing(&encoded), Some(root))?;
        encoded.and_then(|_| (root == self.rank()).then(|| decode_all(all)).transpose())
    }

    /// Every rank's `value`.
    pub fn allgather_objects<V: Serialize + DeserializeOwned>(&self, value: &V) -> Result<Vec<V>> {
        let encoded = encode(value);
        let all = self.gather_with_counts(or_nothing(&encoded), None)?;
        encoded.and_then(|_| decode_all(all))
    }

    /// This rank's one of the root's `values`. The others need give none.
    pub fn scatter_objects<V: Serialize + DeserializeOwned>(
        &self,
        values: &[V],
        root: u32,
    ) -> Result<V> {
        let encoded =
            if self.is_root(root)? { self.encode_each(values) } else { Ok(Default::default()) };
        let nothing = (Vec::new(), vec![0; self.size() as usize]);
        let (bytes, counts) = encoded.as_ref().unwrap_or(&nothing);
        let own = self.scatter_vec(bytes, counts, root)?;
        encoded.and_then(|_| decode(&own, root))
    }

    /// Sends each rank its one of `values`, and gives the one from each.
    pub fn alltoall_objects<V: Serialize + DeserializeOwned>(
        &self,
        values: &[V],
    ) -> Result<Vec<V>> {
        let (encoded, nothing) =
            (self.encode_each(values), (Vec::new(), vec![0; self.raw.targets().size() as usize]));
        let (bytes, counts) = encoded.as_ref().unwrap_or(&nothing);
        let all = self.alltoall_vec(bytes, counts)?;
        encoded.and_then(|_| decode_all(all))
    }

    /// The encodings of a value for each peer, and their lengths.
    fn encode_each<V: Serialize>(&self, values: &[V]) -> Result<(Vec<u8>, Vec<usize>)> {
        let (given, ranks) = (values.len(), self.raw.targets().size());
        if given != ranks as usize {
            fail!(Count, "{given} values were given for {ranks} ranks");
        }
        let each = values.iter().map(encode).collect::<Result<Vec<_>>>()?;
        Ok((each.concat(), each.iter().map(Vec::len).collect()))
    }
}
