//! The stripes of a Lustre file, through its layout attribute. The formats are those of Lustre's
//! `lov_user_md_v1` and `lov_comp_md_v1`.

use std::fs::File;

use rustix::fs::{XattrFlags, fgetxattr, fsetxattr};

pub(super) const MAGIC: u32 = 0x0bd0_0bd0;
/// `O_LOV_DELAY_CREATE`: a new file gets no layout until one is set, or it is first written.
pub(super) const DELAY_CREATE: i32 = libc::O_NOCTTY | libc::O_ASYNC;

const ATTRIBUTE: &str = "lustre.lov";
const PLAIN: u32 = 0x0bd1_0bd0;
const IN_POOL: u32 = 0x0bd3_0bd0;
const COMPOSITE: u32 = 0x0bd6_0bd0;
/// The most stripes. Larger counts have special meanings.
const MOST_STRIPES: usize = 2000;

/// `None` leaves the choice to the file system.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Stripes {
    pub size: Option<usize>,
    pub count: Option<usize>,
}

impl Stripes {
    pub fn of(file: &File) -> Self {
        let mut layout = vec![0; 64 << 10];
        let len = fgetxattr(file, ATTRIBUTE, &mut layout[..]).unwrap_or(0);
        Self::decode(&layout[..len]).unwrap_or_default()
    }

    /// It does nothing if the file has a layout already, or Lustre refuses these values.
    pub fn request(self, file: &File) {
        if let Err(error) = fsetxattr(file, ATTRIBUTE, &self.encode(), XattrFlags::empty()) {
            tracing::debug!(?self, %error, "the stripes were not set");
        }
    }

    fn encode(self) -> [u8; 32] {
        let mut layout = [0; 32];
        layout[..4].copy_from_slice(&PLAIN.to_le_bytes());
        layout[24..28].copy_from_slice(&(self.size.unwrap_or(0) as u32).to_le_bytes());
        let count = self.count.unwrap_or(0).min(MOST_STRIPES) as u16;
        layout[28..30].copy_from_slice(&count.to_le_bytes());
        // Any server may hold the first stripe.
        layout[30..].fill(0xff);
        layout
    }

    fn decode(mut layout: &[u8]) -> Option<Self> {
        let field = |layout: &[u8], at: usize, len: usize| {
            let bytes = layout.get(at..at + len)?;
            Some(bytes.iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte)))
        };
        if field(layout, 0, 4)? == COMPOSITE as usize {
            // The last component holds most of a large file.
            let last = 32 + 48 * field(layout, 14, 2)?.checked_sub(1)?;
            layout = layout.get(field(layout, last + 24, 4)?..)?;
        }
        [PLAIN, IN_POOL].contains(&(field(layout, 0, 4)? as u32)).then(|| Self {
            size: field(layout, 24, 4).filter(|&it| it > 0),
            count: field(layout, 28, 2).filter(|it| (1..=MOST_STRIPES).contains(it)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_composite_layout_gives_its_last_component_and_a_cut_one_nothing() {
        let stripes = |count| Stripes { size: Some(4 << 20), count: Some(count) };
        let mut layout = vec![0; 32 + 2 * 48];
        layout[..4].copy_from_slice(&COMPOSITE.to_le_bytes());
        (layout[14], layout[32 + 24], layout[32 + 48 + 24]) = (2, 128, 160);
        layout.extend([stripes(1).encode(), stripes(300).encode()].concat());
        assert_eq!(Stripes::decode(&layout), Some(stripes(300)));
        assert!((0..164).all(|len| Stripes::decode(&layout[..len]).is_none()));
    }
}
