//! The files that reports go to.

use std::{fs, path::Path};

use twill_report::{Outputs, Validation};

fn outputs(json: &Path, html: &Path) -> Outputs {
    Outputs { json: Some(json.into()), html: Some(html.into()), junit: None }
}

#[test]
fn what_cannot_be_written_is_refused_beforehand_and_no_file_changes() {
    let directory = tempfile::tempdir().unwrap();
    let [old, new, lost, alias] =
        ["old", "new", "no/such", "./new"].map(|it| directory.path().join(it));
    fs::write(&old, "earlier").unwrap();
    for (json, html, cause) in [
        (&*old, &*lost, "no/such: No such file"),
        (&new, directory.path(), "Is a directory"),
        (&new, &alias, "named twice"),
        ("-".as_ref(), "-".as_ref(), "named twice"),
    ] {
        let error = outputs(json, html).prepare().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    outputs(&old, &new).prepare().unwrap();
    assert_eq!(fs::read_to_string(&old).unwrap(), "earlier");
    assert!(!new.exists());
}

#[test]
fn a_full_disk_under_one_report_does_not_cost_the_others() {
    let page = tempfile::NamedTempFile::new().unwrap();
    let files = outputs("/dev/full".as_ref(), page.path()).prepare().unwrap();
    let error = files.write(&Validation::default()).unwrap_err().to_string();
    assert!(error.contains("/dev/full: No space"), "{error}");
    assert!(fs::read_to_string(page).unwrap().contains("COULD NOT RUN"));
}
