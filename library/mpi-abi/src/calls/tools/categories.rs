//! Categories (MPI 4.1 section 15.3.9). They never change, and none is inside another.

use std::ffi::c_char;

use twill::raw::settings::{self, Description};

use super::{
    Result, call, find, item, non_null, put, put_required, put_text, variables::VARIABLES,
};
use crate::abi::ABI;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Category {
    Settings,
    Shm,
    Verbs,
    Tcp,
    Queues,
    Counters,
}

const CATEGORIES: [(Category, &str, &str); 6] = [
    (Category::Settings, "settings", "Settings of the job, of collectives and of debugging."),
    (Category::Shm, "shm", "Settings of the shared-memory transport."),
    (Category::Verbs, "verbs", "Settings of the InfiniBand and RoCE transport."),
    (Category::Tcp, "tcp", "Settings of the TCP transport."),
    (Category::Queues, "queues", "Posted receives and unexpected messages."),
    (Category::Counters, "counters", "What this process has sent, and how."),
];

impl Category {
    pub(super) fn of(setting: &Description) -> Self {
        match setting.name.split('_').nth(1) {
            Some("SHM") => Self::Shm,
            Some("VERBS") => Self::Verbs,
            Some("TCP") => Self::Tcp,
            _ => Self::Settings,
        }
    }

    fn at(index: i32) -> Result<Self> {
        Ok(item(&CATEGORIES, index)?.0)
    }

    /// The indices of those of `all` that are in it.
    fn members(self, all: impl Iterator<Item = Self>) -> Vec<i32> {
        (0..).zip(all).filter(|it| it.1 == self).map(|it| it.0).collect()
    }

    fn cvars(self) -> Vec<i32> {
        self.members(settings::ALL.iter().map(Self::of))
    }

    fn pvars(self) -> Vec<i32> {
        self.members(VARIABLES.iter().map(|it| it.category()))
    }
}

pub unsafe fn get_num(count: *mut i32) -> i32 {
    call(|_| put_required(count, CATEGORIES.len() as i32))
}

pub unsafe fn changed(update_number: *mut i32) -> i32 {
    call(|_| put_required(update_number, 0))
}

pub unsafe fn get_index(name: *mut c_char, index: *mut i32) -> i32 {
    call(|_| find(&CATEGORIES, name, |it, name| it.1 == name, index))
}

pub unsafe fn get_info(
    index: i32,
    name: *mut c_char,
    name_len: *mut i32,
    description: *mut c_char,
    description_len: *mut i32,
    cvars: *mut i32,
    pvars: *mut i32,
    categories: *mut i32,
) -> i32 {
    call(|_| {
        let &(category, own_name, meaning) = item(&CATEGORIES, index)?;
        put_text(name, name_len, own_name);
        put_text(description, description_len, meaning);
        put(cvars, category.cvars().len() as i32);
        put(pvars, category.pvars().len() as i32);
        put(categories, 0);
        Ok(())
    })
}

pub unsafe fn get_num_events(index: i32, count: *mut i32) -> i32 {
    call(|_| Category::at(index).and_then(|_| put_required(count, 0)))
}

/// Stores the first `len` of a category's `members`.
unsafe fn list(index: i32, members: fn(Category) -> Vec<i32>, len: i32, indices: *mut i32) -> i32 {
    call(|_| {
        let members = members(Category::at(index)?);
        let len = usize::try_from(len).map_err(|_| ABI.T_ERR_INVALID)?.min(members.len());
        if len > 0 {
            non_null(indices)?.copy_from_nonoverlapping(members.as_ptr(), len);
        }
        Ok(())
    })
}

pub unsafe fn get_cvars(index: i32, len: i32, indices: *mut i32) -> i32 {
    list(index, Category::cvars, len, indices)
}

pub unsafe fn get_pvars(index: i32, len: i32, indices: *mut i32) -> i32 {
    list(index, Category::pvars, len, indices)
}

pub unsafe fn get_categories(index: i32, len: i32, indices: *mut i32) -> i32 {
    list(index, |_| Vec::new(), len, indices)
}

pub use get_categories as get_events;
