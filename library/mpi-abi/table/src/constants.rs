//! Reads `constants.txt`.

use crate::{c_name, rows};

/// A constant, in both ABIs.
pub struct Constant {
    pub(crate) name: &'static str,
    /// Its C type, or `error` for an error class.
    pub(crate) kind: &'static str,
    /// Its value in the standard ABI, as a C literal.
    pub standard: &'static str,
    /// Its value in the MPICH ABI, unless that is a symbol.
    pub mpich: Option<&'static str>,
    pub(crate) meaning: String,
}

impl Constant {
    /// Its name in C.
    pub fn c_name(&self) -> String {
        c_name(self.name)
    }
}

/// The types that marked a structure's bounds until MPI 3. MPICH and Fortran programs still have
/// them, and the standard ABI has no values for them.
pub(crate) const MARKERS: [(&str, u32); 2] = [("LB", 0x4c00_0010), ("UB", 0x4c00_0011)];

/// Every constant.
pub fn constants() -> Vec<Constant> {
    let parse = |(kind, row): (_, &'static str)| {
        let words: Vec<_> = row.split_whitespace().collect();
        let [name, standard, mpich, ref meaning @ ..] = words[..] else {
            panic!("constants.txt: a row needs a name and two values: {row}")
        };
        let mpich = (mpich != "symbol").then_some(mpich);
        Constant { name, kind, standard, mpich, meaning: meaning.join(" ") }
    };
    rows(include_str!("../constants.txt")).map(parse).collect()
}
