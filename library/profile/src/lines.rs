//! Finds the source lines of call sites. One process does it for the whole job.

use std::collections::HashMap;

use addr2line::Loader;

use crate::{Location, Profile};

/// `profile`, with what the objects' symbols and debug information say about its sites.
pub fn with_lines(mut profile: Profile) -> Profile {
    let mut loaders = HashMap::new();
    for Location { object, address, caller, file, line } in
        profile.sites.iter_mut().map(|it| &mut it.location)
    {
        let Some((object, address)) = object.clone().zip(*address) else { continue };
        let loader = loaders.entry(object).or_insert_with_key(|it| Loader::new(it).ok());
        if let Some(loader) = loader {
            if let Ok(Some(found)) = loader.find_location(address) {
                (*file, *line) = (found.file.map(Into::into), found.line);
            }
            *caller = caller.take().or_else(|| loader.find_symbol(address).map(Into::into));
        }
        *caller = caller.take().map(|name| {
            let name = addr2line::demangle_auto(name.into(), None);
            // Its parameters would fill the line.
            name.split('(').next().filter(|it| !it.is_empty()).unwrap_or(&name).to_owned()
        });
    }
    profile
}
