//! Splits a command line, and the files that continue it, into programs and their options.

use std::{
    borrow::Cow,
    ffi::{OsStr, OsString},
    mem,
    os::unix::ffi::OsStrExt,
    path::Path,
    slice,
};

use anyhow::{Context, Result, ensure};

use super::{
    flags::{self, Flag, Takes},
    text,
};

const NO_PROGRAM: &str = "no program to run; try twill run -n 2 PROGRAM, or --help";

/// An option, from the command line, a file or a variable.
#[derive(PartialEq)]
pub struct Given {
    pub flag: Flag,
    /// How and where the user wrote it, for messages.
    pub source: String,
    /// The first of two values.
    pub name: OsString,
    pub value: OsString,
}

impl Given {
    pub fn text(&self) -> Cow<'_, str> {
        self.value.to_string_lossy()
    }
}

/// One program, with the options before it.
#[derive(Default)]
pub struct Section {
    pub options: Vec<Given>,
    pub program: OsString,
    pub arguments: Vec<OsString>,
}

pub enum Syntax {
    Sections(Vec<Section>),
    /// [`Flag::Help`] or [`Flag::Version`].
    Request(Flag),
}

#[derive(Default)]
struct Parser {
    sections: Vec<Section>,
    /// Those of the next program.
    options: Vec<Given>,
    request: Option<Flag>,
    has_read_file: bool,
}

pub fn parse(words: &[OsString]) -> Result<Syntax> {
    let mut parser = Parser::default();
    let ends_with_program = parser.take(words, None)?;
    if let Some(flag) = parser.request {
        return Ok(Syntax::Request(flag));
    }
    ensure!(ends_with_program || parser.has_read_file, NO_PROGRAM);
    // Options for the whole job may follow the file that has the programs.
    parser.sections.last_mut().context(NO_PROGRAM)?.options.extend(parser.options);
    Ok(Syntax::Sections(parser.sections))
}

impl Parser {
    /// Takes the command line, or the line of a file at `place`. Returns whether it ends with a
    /// program.
    fn take(&mut self, words: &[OsString], place: Option<&str>) -> Result<bool> {
        let mut words = words.iter();
        while let Some(word) = words.next().filter(|_| self.request.is_none()) {
            if word != "--" && word.as_bytes().starts_with(b"-") {
                let (flag, takes, joined) = flags::recognise(word)?;
                let spelling = word.display().to_string();
                let (name, value) = values(takes, joined, &mut words).context(spelling.clone())?;
                match flag {
                    Flag::Help | Flag::Version => self.request = Some(flag),
                    Flag::ConfigFile => {
                        ensure!(place.is_none(), "{spelling}: one such file cannot name another");
                        self.take_file(value.as_ref()).context(spelling)?;
                    }
                    _ => {
                        let source =
                            place.map_or(spelling.clone(), |it| format!("{it}: {spelling}"));
                        self.options.push(Given { flag, source, name, value });
                    }
                }
                continue;
            }
            let program = if word == "--" { words.next() } else { Some(word) };
            let program = program.filter(|&word| word != ":").context("a program is missing")?;
            let is_last = !words.as_slice().iter().any(|word| word == ":");
            let arguments = words.by_ref().take_while(|&word| word != ":").cloned().collect();
            let options = mem::take(&mut self.options);
            self.sections.push(Section { options, program: program.clone(), arguments });
            if is_last {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Each line is a program with its options, or options for the next line's.
    fn take_file(&mut self, path: &Path) -> Result<()> {
        let (text, mut joined, before) = (text::read(path)?, String::new(), self.sections.len());
        for (number, line) in text::lines(&text).chain([(0, "")]) {
            let line = line.trim();
            if line.starts_with('#') {
                continue;
            }
            let continued = line.strip_suffix('\\');
            joined.extend([continued.unwrap_or(line), " "]);
            if continued.is_some() {
                continue;
            }
            let place = format!("{}: line {number}", path.display());
            let words = shlex::split(&mem::take(&mut joined).replace('\u{a0}', " "));
            let words = words.with_context(|| format!("{place}: a quote is not closed"))?;
            let words = words.strip_prefix(&[":".into()]).unwrap_or(&words);
            let words: Vec<_> = words.iter().map(OsString::from).collect();
            self.take(&words, Some(&place)).context(place.clone())?;
        }
        let is_left = |given: &&Given| given.flag == Flag::Count && self.sections.len() > before;
        if let Some(given) = self.options.iter().find(is_left) {
            anyhow::bail!("{}: a program is missing", given.source);
        }
        self.has_read_file = true;
        Ok(())
    }
}

/// The name, if the flag takes one, and the value.
fn values<'a>(
    takes: Takes,
    mut joined: Option<&'a OsStr>,
    words: &mut slice::Iter<'a, OsString>,
) -> Result<(OsString, OsString)> {
    let mut word = || {
        let word = joined.take().or_else(|| words.next().map(AsRef::as_ref));
        word.context("a value is missing")
    };
    let none = OsStr::new("");
    let (name, value) = match takes {
        Takes::Nothing => (none, none.into()),
        Takes::Fixed(value) => (none, value.into()),
        Takes::One => (none, word()?.into()),
        Takes::Between(before, after) => {
            (none, [before.as_ref(), word()?, after.as_ref()].join(none))
        }
        Takes::Two => (word()?, word()?.into()),
        Takes::Variable => {
            let (name, value) = assignment(word()?)?;
            (name, value.map_or_else(word, Ok)?.into())
        }
    };
    ensure!(joined.is_none(), "this option takes no value");
    Ok((name.into(), value))
}

/// Reads `NAME=VALUE` or `NAME`.
pub fn assignment(word: &OsStr) -> Result<(&OsStr, Option<&OsStr>)> {
    let mut parts = word.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
    let name = parts.next().filter(|name| !name.is_empty());
    Ok((name.with_context(|| format!("{word:?} names no variable"))?, parts.next()))
}
