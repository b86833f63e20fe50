//! Quoting names and shapes in errors, where a file may make them megabytes long.

use std::fmt;

const MOST_CHARACTERS: usize = 300;
const MOST_DIMENSIONS: usize = 16;

#[derive(Clone, Copy)]
pub(super) struct Brief<T>(pub(super) T);

impl fmt::Display for Brief<&str> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.char_indices().nth(MOST_CHARACTERS) {
            Some((end, _)) => write!(f, "{}...", &self.0[..end]),
            None => f.write_str(self.0),
        }
    }
}

impl fmt::Display for Brief<&[usize]> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.split_at_checked(MOST_DIMENSIONS) {
            Some((first, rest @ [_, ..])) => write!(f, "{first:?} and {} more", rest.len()),
            _ => write!(f, "{:?}", self.0),
        }
    }
}
