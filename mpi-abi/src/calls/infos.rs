//! Info objects.

use std::env;

use twill::Info;

use crate::{
    abi::ABI,
    argument::{Address, HandleCell, Out, TextOut, strings},
    fault::{Result, fail},
    objects::Hints,
};

pub fn create(info: HandleCell) -> Result {
    info.set(Hints::create(Info::new())?)
}

pub fn create_env(argc: usize, argv: Address, info: HandleCell) -> Result {
    // SAFETY: `argv` is null or has `argc` strings.
    let mut words = unsafe { strings(argv.start.cast(), argc) };
    if words.is_empty() {
        words.extend(env::args_os());
    }
    info.set(Hints::create(Hints::environment(words))?)
}

pub fn dup(info: &Hints, copy: HandleCell) -> Result {
    copy.set(Hints::create(info.lock().clone())?)
}

pub fn free(info: HandleCell) -> Result {
    Hints::free(info.get(), info.name)?;
    info.set(ABI.INFO_NULL)
}

pub fn set(info: &Hints, key: String, value: String) -> Result {
    Ok(info.lock().set(&key, &value)?)
}

pub fn delete(info: &Hints, key: String) -> Result {
    Info::check_key(&key)?;
    if info.lock().remove(&key).is_none() {
        fail!(ERR_INFO_NOKEY, "the info object has no key \"{key}\"");
    }
    Ok(())
}

fn look_up(info: &Hints, key: &str, flag: Out, found: impl FnOnce(&str) -> Result) -> Result {
    Info::check_key(key)?;
    flag.set(info.lock().get(key).map(found).transpose()?.is_some())
}

pub fn get(info: &Hints, key: String, most: usize, value: TextOut, flag: Out) -> Result {
    look_up(info, &key, flag, |text| value.set(text, most + 1).map(drop))
}

pub fn get_string(info: &Hints, key: String, room: Out, value: TextOut, flag: Out) -> Result {
    look_up(info, &key, flag, |text| value.set_within(text, room))
}

pub fn get_valuelen(info: &Hints, key: String, len: Out, flag: Out) -> Result {
    look_up(info, &key, flag, |text| len.set(text.len()))
}

pub fn get_nkeys(info: &Hints, count: Out) -> Result {
    count.set(info.lock().iter().len())
}

pub fn get_nthkey(info: &Hints, n: usize, key: TextOut) -> Result {
    let info = info.lock();
    let Some((text, _)) = info.iter().nth(n) else {
        fail!(ERR_ARG, "n is {n}, but the info object has {} keys", info.iter().len());
    };
    key.set(text, ABI.MAX_INFO_KEY as usize).map(drop)
}
