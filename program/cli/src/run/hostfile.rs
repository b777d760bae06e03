//! Host files, in the forms that Open MPI, MPICH and schedulers write.

use std::{collections::HashMap, path::Path};

use anyhow::{Context, Result, anyhow, bail, ensure};
use twill_launcher::{HostOptions, Slots, remote::Login};

use super::{
    placement::{binding, count},
    text,
};

#[derive(Debug, Default)]
pub struct HostFile {
    /// One for each line.
    pub entries: Vec<Slots>,
    /// By the host's name in lower case.
    pub options: HashMap<String, HostOptions>,
    pub logins: HashMap<String, Login>,
    /// Whether a line names an address for MPICH to use.
    pub has_interfaces: bool,
}

pub fn read(path: &Path) -> Result<HostFile> {
    parse(&text::read(path)?).with_context(|| path.display().to_string())
}

fn parse(text: &str) -> Result<HostFile> {
    let mut file = HostFile::default();
    text::for_each_entry(text, |line| file.take(line))?;
    ensure!(!file.entries.is_empty(), "no host is named");
    Ok(file)
}

impl HostFile {
    pub fn append(&mut self, other: Self) {
        self.entries.extend(other.entries);
        self.options.extend(other.options);
        self.logins.extend(other.logins);
    }

    fn take(&mut self, line: &str) -> Result<()> {
        let mut words = line.split_whitespace();
        let mut slots =
            Slots::parse(words.next().unwrap_or_default()).map_err(|why| anyhow!(why))?;
        let (name, mut login) = (slots.host.to_lowercase(), Login::default());
        let (mut stated, mut most) = ((slots.count > 1).then_some(slots.count), None);
        let once = |earlier: &mut Option<u32>, text| {
            ensure!(earlier.replace(count(text)?).is_none(), "the slots are given twice");
            Ok(())
        };
        for word in words {
            let (key, value) = word.split_once('=').unwrap_or(("", word));
            match &*key.to_lowercase().replace('-', "_") {
                "slots" | "cpu" | "count" => once(&mut stated, value)?,
                "" if word.bytes().all(|byte| byte.is_ascii_digit()) => once(&mut stated, word)?,
                "max_slots" | "slots_max" | "max_cpu" | "cpu_max" | "max_count" | "count_max" => {
                    once(&mut most, value)?
                }
                "port" => {
                    let port = value.parse().ok().filter(|&port| port != 0);
                    login.port = Some(port.with_context(|| format!("{value:?} is not a port"))?);
                }
                "user" | "username" | "user_name" => login.user = Some(user(value)?),
                "binding" => {
                    self.options.entry(name.clone()).or_default().binding = Some(binding(value)?)
                }
                "ifhn" => self.has_interfaces = true,
                _ => bail!(
                    "unexpected {word:?}; write HOST, HOST:4 or HOST slots=4, and then any of \
                     max_slots=, port=, user= and binding="
                ),
            }
        }
        slots.count = stated.or(most).unwrap_or(1);
        if let Some(most) = most {
            ensure!(slots.count <= most, "max_slots is less than the slots");
            let limit = &mut self.options.entry(name.clone()).or_default().max_slots;
            *limit = Some(limit.unwrap_or(0).saturating_add(most));
        }
        if login != Login::default() {
            let earlier = self.logins.insert(name, login.clone());
            ensure!(
                earlier.is_none_or(|it| it == login),
                "an earlier line has another port or user"
            );
        }
        self.entries.push(slots);
        Ok(())
    }
}

/// It goes to a remote shell, which must not take it for an option or for code.
fn user(text: &str) -> Result<String> {
    let is_plain =
        text.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.@".contains(letter));
    ensure!(
        is_plain && !text.is_empty() && !text.starts_with('-'),
        "{text:?} is not a user's name"
    );
    Ok(text.into())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use twill_fuzz::{cases, mutate, mutate_text};
    use twill_launcher::MAX_PROCESSES;

    use super::*;

    #[test]
    fn files_are_read_as_people_write_them() {
        let text =
            "\u{feff}# rack 1\r\na\r\n\r\n b:4 # fat\r\nc\tslots = 2 max_slots=8\nA\n[::1]:3\nd 2";
        let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.as_bytes(), &utf16] {
            let file = tempfile::NamedTempFile::new().unwrap();
            fs::write(&file, bytes).unwrap();
            assert_eq!(
                Slots::merged(read(file.path()).unwrap().entries),
                Slots::parse_list("a:2,b:4,c:2,[::1]:3,d:2").unwrap()
            );
        }
    }

    #[test]
    fn a_host_may_have_a_login_of_its_own() {
        let file = parse("A slots=2 port=2222 username=ada\nb:2 ifhn=10.0.0.2\n").unwrap();
        let login = Login { user: Some("ada".into()), port: Some(2222) };
        assert_eq!(file.logins, [("a".into(), login)].into());
        assert!(parse("a port=1\na port=2").is_err());
    }

    #[test]
    fn a_bad_line_is_named() {
        for line in ["b:x", "b:0", "b slots=", "b c", "b:2 slots=3", "-b", "b;c", "b:2:3", "n[1-4]"]
            .into_iter()
            .chain(["b port=0", "b user=-oX", "b user=a;b", "b:3 max_slots=2", "b binding=moon"])
        {
            let error = parse(&format!("a\n\n{line}\n")).unwrap_err().to_string();
            assert!(error.starts_with(&format!("line 3 ({line:?})")), "{error}");
        }
        assert!(parse("# none\n").is_err());
    }

    /// A name goes to a remote shell, which must not take it for an option or for code.
    fn check(hosts: &[Slots]) {
        for Slots { host, count } in hosts {
            let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.@:%".contains(&byte);
            assert!(
                !host.is_empty() && !host.starts_with('-') && host.bytes().all(is_plain),
                "{host:?}"
            );
            assert!(*count > 0 && u64::from(*count) <= 9 * u64::from(MAX_PROCESSES), "{count}");
        }
    }

    #[test]
    fn a_host_file_or_list_is_refused_or_gives_plain_names() {
        let good = "\u{feff}# rack\r\na\n b:4 # fat\nc\tslots = 2 max_slots=8\nme@A\n[fe80::1%eth0]:3\nd 2";
        let file = tempfile::NamedTempFile::new().unwrap();
        cases(500, |rng| {
            let list = mutate_text(rng, "a,b.example:4,[::1]:2,me@c");
            Slots::parse_list(&String::from_utf8_lossy(&list))
                .iter()
                .for_each(|hosts| check(hosts));
            let mut bytes = mutate_text(rng, good);
            if rng.u8(..4) == 0 {
                bytes = good.encode_utf16().flat_map(u16::to_le_bytes).collect();
                mutate(rng, &mut bytes);
            }
            fs::write(&file, bytes).unwrap();
            read(file.path()).inspect(|file| check(&file.entries)).is_err()
        });
    }
}
