//! What a file's name says of its place in a checkpoint.
//!
//! | Written by | Single file | Shard | Index |
//! |---|---|---|---|
//! | all, with no variant | `x.safetensors` | `x-00001-of-00002.safetensors` | `x.safetensors.index.json` |
//! | transformers and diffusers | `x.fp16.safetensors` | `x.fp16-00001-of-00002.safetensors` | `x.safetensors.index.fp16.json` |
//! | earlier diffusers | `x.fp16.safetensors` | `x-00001-of-00002.fp16.safetensors` | `x.safetensors.fp16.index.json` |
//!
//! The files of one checkpoint share a *label*: `x` in the first row, and `x.fp16` in the others.

use std::collections::BTreeSet;

const EXTENSION: &str = ".safetensors";
const SEPARATORS: [char; 3] = ['-', '_', '.'];

pub(super) enum Role {
    Single,
    Shard(Series, u16),
    Index,
}

/// The label and the role of the file called `name`, if it can be a checkpoint's.
pub(super) fn parse(name: &str) -> Option<(String, Role)> {
    // macOS keeps a file's attributes in `._NAME`.
    if name.starts_with('.') {
        return None;
    }
    if let Some((name, extension)) = name.rsplit_once('.')
        && extension.eq_ignore_ascii_case("json")
    {
        let (stem, rest) = name.rsplit_once(EXTENSION)?;
        let variant = (rest.strip_prefix(".index")).or(rest.strip_suffix(".index"))?;
        let is_index = variant.is_empty() || variant.starts_with('.');
        return is_index.then(|| (format!("{stem}{variant}"), Role::Index));
    }
    let stem = name.strip_suffix(EXTENSION)?;
    Some(match Series::of(stem) {
        Some((series, number)) => (series.label(), Role::Shard(series, number)),
        None => (stem.to_owned(), Role::Single),
    })
}

/// Sorts files by name, but those of a series by number.
pub(super) fn order(name: &str) -> (&str, u16, &str) {
    match name.strip_suffix(EXTENSION).and_then(Series::of) {
        Some((series, number)) => (&name[..series.start.len()], number, name),
        None => (name, 0, name),
    }
}

/// The labels that this one could be a variant of, longest first. `v1.5` is no variant of `v1`.
pub(super) fn plainer(label: &str) -> impl Iterator<Item = &str> {
    let dots = label.rmatch_indices('.').map(|(at, _)| at);
    dots.filter(|at| label[at + 1..].starts_with(char::is_alphabetic))
        .map(|at| &label[..at])
}

/// Whether the label ends in a variant that is in common use: a precision, such as `fp16`, or a choice of
/// averaged weights.
pub(super) fn is_usual_variant(label: &str) -> bool {
    label.rsplit_once('.').is_some_and(|(_, variant)| {
        let is_precision = |kind: &&str| {
            let bits = variant.strip_prefix(kind);
            bits.is_some_and(|it| it.starts_with(|it: char| it.is_ascii_digit()))
        };
        matches!(variant, "ema" | "non_ema") || ["fp", "bf", "nf", "int"].iter().any(is_precision)
    })
}

/// What the names of numbered shards have in common: `{start}{number}-of-{count}{variant}.safetensors`.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Series {
    start: String,
    count: u16,
    count_digits: usize,
    variant: String,
}

impl Series {
    /// The series and the number of a shard, from its name without the extension.
    fn of(stem: &str) -> Option<(Self, u16)> {
        let is_digit = |it: char| it.is_ascii_digit();
        let (before, after) = stem.rsplit_once("-of-")?;
        let (start, variant) = (
            before.trim_end_matches(is_digit),
            after.trim_start_matches(is_digit),
        );
        let count_digits = after.len() - variant.len();
        let number = before[start.len()..].parse().ok()?;
        let count = after[..count_digits].parse().ok()?;
        let stands_apart = (start.is_empty() || start.ends_with(SEPARATORS))
            && (variant.is_empty() || variant.starts_with('.'));
        let (start, variant) = (start.to_owned(), variant.to_owned());
        stands_apart.then_some((
            Self {
                start,
                count,
                count_digits,
                variant,
            },
            number,
        ))
    }

    fn label(&self) -> String {
        let stem = self.start.strip_suffix(SEPARATORS).unwrap_or_default();
        // Some publishers number the whole name: `model.safetensors-00001-of-00002.safetensors`.
        format!(
            "{}{}",
            stem.strip_suffix(EXTENSION).unwrap_or(stem),
            self.variant
        )
    }

    /// The name of the first shard that is not among `numbers`, spelt like the shard called `example`.
    ///
    /// A series counts from 1 to its count, or from 0 to its count or to one less.
    pub(super) fn missing(&self, numbers: &BTreeSet<u16>, example: &str) -> Option<String> {
        let Self {
            start,
            count,
            count_digits,
            variant,
        } = self;
        let last = count.saturating_sub(numbers.contains(&0).into());
        let number = (1..=last.max(*numbers.last()?)).find(|it| !numbers.contains(it))?;
        let (spelt, _) = example.strip_prefix(start)?.split_once('-')?;
        let digits = if spelt.starts_with('0') {
            spelt.len()
        } else {
            0
        };
        Some(format!(
            "{start}{number:0digits$}-of-{count:0count_digits$}{variant}{EXTENSION}"
        ))
    }
}
