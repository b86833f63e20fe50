//! Assertions on data, errors and held work.

use std::fmt::Debug;

use anyhow::{Result, bail, ensure};
use bytemuck::{bytes_of, cast_slice};
use cuda_copy::{Error, ErrorKind, Pod};

use crate::Env;

/// Compares bit for bit, and fails with only the first difference.
pub fn compare<T: Pod + Debug>(found: &[T], expected: &[T]) -> Result<()> {
    let (len, wanted) = (found.len(), expected.len());
    ensure!(len == wanted, "there are {len} elements, not {wanted}");
    if cast_slice::<T, u8>(found) != cast_slice::<T, u8>(expected) {
        let equal = |&(a, b): &(&T, &T)| bytes_of(a) == bytes_of(b);
        let at = found.iter().zip(expected).take_while(equal).count();
        bail!(
            "element {at} of {len} is {:?}, not {:?}",
            found[at],
            expected[at]
        );
    }
    Ok(())
}

/// Asserts what [`compare`] checks.
#[track_caller]
pub fn same<T: Pod + Debug>(found: &[T], expected: &[T]) {
    if let Err(difference) = compare(found, expected) {
        panic!("{difference}");
    }
}

/// Asserts that a call failed in this way, and that its message has each of `phrases`.
#[track_caller]
pub fn refused<T>(
    outcome: Result<T, impl Into<Error>>,
    kind: ErrorKind,
    phrases: &[&str],
) -> Error {
    let Err(error) = outcome else {
        panic!("the call succeeded, but should have failed with {kind:?} {phrases:?}");
    };
    let error = error.into();
    assert_eq!(error.kind(), kind, "{error}");
    for phrase in phrases {
        assert!(
            error.to_string().contains(phrase),
            "{phrase:?} is not in: {error}"
        );
    }
    error
}

/// Asserts that a call was [`refused`] as bad input.
#[track_caller]
pub fn invalid<T>(outcome: Result<T, impl Into<Error>>, phrases: &[&str]) {
    refused(outcome, ErrorKind::InvalidInput, phrases);
}

/// Asserts that work is unfinished, unless holds are switched off. It asks many times, since work
/// that nothing holds may be unfinished at first too.
#[track_caller]
pub fn pending(env: &Env, ready: impl Fn() -> cuda_copy::Result<bool>) {
    for _ in 0..if env.is_holding() { 100 } else { 0 } {
        assert!(
            !ready().expect("the query works"),
            "finished despite the hold"
        );
    }
}
