//! A configuration goes to all ranks, and a report comes back from each. It needs the feature `serde`.

use std::collections::BTreeMap;

pub(crate) fn main() -> twill::Result<()> {
    let universe = twill::init()?;
    let world = universe.world();
    let read = || BTreeMap::from([("mesh".to_owned(), vec![64, 64])]);
    let settings = world.bcast_object((world.rank() == 0).then(read), 0)?;
    let report = format!("rank {} has the mesh {:?}", world.rank(), settings["mesh"]);
    if let Some(reports) = world.gather_objects(&report, 0)? {
        assert!(reports.iter().all(|it| it.ends_with("[64, 64]")));
    }
    universe.finalize()
}
