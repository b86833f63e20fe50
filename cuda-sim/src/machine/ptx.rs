//! Reads the entry points of PTX text, and the sizes of their parameters. Bodies are not checked.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use cuda_copy_kernels::gemm::IMAGES;

/// The size of each parameter of each entry point.
pub type Entries = BTreeMap<String, Vec<usize>>;

#[derive(Clone)]
pub struct Ptx {
    /// The ISA version, as major and minor.
    pub version: (u32, u32),
    pub entries: Entries,
}

/// Fails with a line for the JIT's error log.
pub fn parse(text: &[u8]) -> Result<Ptx, String> {
    // The product kernels take megabytes, and a sweep loads them on thousands of machines.
    static OF_IMAGES: [OnceLock<Result<Ptx, String>>; IMAGES.len()] =
        [const { OnceLock::new() }; IMAGES.len()];
    match IMAGES.iter().position(|it| it.ptx.as_bytes() == text) {
        Some(at) => OF_IMAGES[at].get_or_init(|| read(IMAGES[at].ptx)).clone(),
        None => read(&String::from_utf8_lossy(text)),
    }
}

fn read(text: &str) -> Result<Ptx, String> {
    let text = without_comments(text);
    let version = text.trim_start().strip_prefix(".version").and_then(|rest| {
        let (major, minor) = rest.split_whitespace().next()?.split_once('.')?;
        Some((major.parse().ok()?, minor.parse().ok()?))
    });
    let version = version.ok_or("the text does not start with a .version directive")?;
    if !text.contains(".target") {
        return Err("the text has no .target directive".to_owned());
    }
    if text.matches('{').count() != text.matches('}').count() {
        return Err("the braces do not match".to_owned());
    }
    let entries = text
        .split(".entry")
        .skip(1)
        .map(entry)
        .collect::<Result<_, _>>()?;
    Ok(Ptx { version, entries })
}

fn without_comments(mut text: &str) -> String {
    let mut kept = String::with_capacity(text.len());
    while let Some((before, after)) = text.split_once('/') {
        kept.push_str(before);
        kept.push(' ');
        let skip_to = |end| after[1..].split_once(end).map_or("", |(_, rest)| rest);
        text = match after.as_bytes().first() {
            Some(b'/') => skip_to("\n"),
            Some(b'*') => skip_to("*/"),
            _ => after,
        };
    }
    kept + text
}

/// Reads what follows `.entry`.
fn entry(text: &str) -> Result<(String, Vec<usize>), String> {
    let text = text.trim_start();
    let end = text
        .find(|c: char| c.is_whitespace() || "({;".contains(c))
        .unwrap_or(text.len());
    let (name, rest) = text.split_at(end);
    let list = rest
        .trim_start()
        .strip_prefix('(')
        .and_then(|rest| rest.split(')').next());
    let params = list
        .unwrap_or("")
        .split(',')
        .map(str::trim)
        .filter(|param| !param.is_empty());
    let sizes = params.map(|param| {
        param_size(param).ok_or_else(|| format!("{name} has a malformed parameter: {param}"))
    });
    Ok((name.to_owned(), sizes.collect::<Result<_, _>>()?))
}

/// The size of a parameter such as `.param .u64 p` or `.param .align 8 .b8 p[24]`.
fn param_size(param: &str) -> Option<usize> {
    let mut words = param
        .strip_prefix(".param")?
        .split(|c: char| c == '.' || c.is_whitespace());
    let bits: usize =
        words.find_map(|word| word.strip_prefix(['b', 'u', 's', 'f'])?.parse().ok())?;
    let count = match param.split_once('[') {
        Some((_, rest)) => rest.strip_suffix(']')?.trim().parse().ok()?,
        None => 1,
    };
    (bits / 8).checked_mul(count)
}
