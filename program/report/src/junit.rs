//! Checks as JUnit XML: a suite for each group, and a test case for each check.

use std::io;

use quick_xml::{
    Writer,
    events::{BytesDecl, BytesText, Event},
};
use twill_benches::Busy;

use crate::{
    Check, Outcome, Validation, Verdict,
    show::{grouped, visible},
};

type Xml = Writer<Vec<u8>>;

struct TestCase {
    name: String,
    seconds: f64,
    /// The JUnit element for its result, unless it passed.
    ending: Option<&'static str>,
    message: String,
}

impl Validation {
    /// The checks as JUnit XML. An incomplete run gets an error of its own, so that no CI server
    /// reports it as a pass.
    pub fn to_junit(&self) -> String {
        let cases = self.checks.iter().map(|check| (&*check.group, self.case(check)));
        let suites = grouped(cases.chain(self.unfinished().map(|case| ("run", case))));
        let mut xml = Writer::new_with_indent(Vec::new(), ' ', 2);
        write(&mut xml, &suites).expect("writing to a Vec cannot fail");
        String::from_utf8_lossy(&xml.into_inner()).into_owned() + "\n"
    }

    fn case(&self, check: &Check) -> TestCase {
        let (ending, mut message) = match check.outcome {
            Outcome::Pass => (None, check.detail.clone()),
            Outcome::Fail => (Some("failure"), check.detail.clone()),
            Outcome::Skipped => (Some("skipped"), check.detail.clone()),
        };
        if !check.blamed.is_empty() {
            message += &format!(" (points at {})", self.hosts(&check.blamed));
        }
        let is_involved = |host| check.nodes.iter().any(|&node| self.host(node) == host);
        let busy = self.busy.iter().filter(|it| check.nodes.is_empty() || is_involved(&it.host));
        if check.outcome == Outcome::Fail
            && let Some(warning) = Busy::warning(&busy.cloned().collect::<Vec<_>>())
        {
            message += &format!("; {warning}");
        }
        let name = format!("{} on {}", check.name, self.hosts(&check.nodes));
        TestCase { name, seconds: check.seconds.max(0.0), ending, message }
    }

    fn unfinished(&self) -> Option<TestCase> {
        let message = match &self.obstacle {
            Some(obstacle) => obstacle,
            None if self.interrupted => "it was interrupted",
            None if self.verdict == Verdict::CouldNotRun => "no check ran",
            None => return None,
        };
        let (name, message) = ("runs to its end".into(), message.into());
        Some(TestCase { name, seconds: 0.0, ending: Some("error"), message })
    }
}

fn write(xml: &mut Xml, suites: &[(&str, Vec<TestCase>)]) -> io::Result<()> {
    xml.write_event(Event::Decl(BytesDecl::new("1.0", Some("UTF-8"), None)))?;
    let all = suites.iter().flat_map(|(_, cases)| cases);
    totalled(xml, "testsuites", "twill validate", all, |xml| {
        suites.iter().try_for_each(|(group, cases)| {
            totalled(xml, "testsuite", group, cases.iter(), |xml| {
                cases.iter().try_for_each(|case| write_case(xml, group, case))
            })
        })
    })
}

fn totalled<'a>(
    xml: &mut Xml,
    element: &str,
    name: &str,
    cases: impl Iterator<Item = &'a TestCase> + Clone,
    content: impl FnOnce(&mut Xml) -> io::Result<()>,
) -> io::Result<()> {
    let ending = |how| cases.clone().filter(|case| case.ending == Some(how)).count().to_string();
    let attributes = [
        ("name", visible(name)),
        ("tests", cases.clone().count().to_string()),
        ("failures", ending("failure")),
        ("errors", ending("error")),
        ("skipped", ending("skipped")),
        ("time", format!("{:.3}", cases.clone().fold(0.0, |sum, case| sum + case.seconds))),
    ];
    let attributes = attributes.iter().map(|(name, value)| (*name, value.as_str()));
    xml.create_element(element).with_attributes(attributes).write_inner_content(content).map(drop)
}

fn write_case(xml: &mut Xml, group: &str, case: &TestCase) -> io::Result<()> {
    let (message, time) = (visible(&case.message), format!("{:.3}", case.seconds));
    let [name, class] = [&case.name, group].map(visible);
    let attributes = [("name", &*name), ("classname", &class), ("time", &time)];
    let element = xml.create_element("testcase").with_attributes(attributes);
    if case.ending.is_none() && message.is_empty() {
        return element.write_empty().map(drop);
    }
    element.write_inner_content(|xml| {
        let inner = xml.create_element(case.ending.unwrap_or("system-out"));
        let inner = inner.with_attributes(case.ending.map(|_| ("message", &*message)));
        inner.write_text_content(BytesText::new(&message)).map(drop)
    })?;
    Ok(())
}
