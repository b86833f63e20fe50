//! The list of tests, and the kinds that say where and how each one runs.

use std::time::Duration;

use super::Env;
use super::settings::Backend;

/// Where and how a test runs. It shows in brackets before the test's name, where a filter can
/// match it: `--skip '[held]'`.
///
/// Tests start in the order of these variants: the slow ones first, so that the rest fill in
/// around them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// Like [`Kind::Both`], but slow.
    Long,
    /// Like [`Kind::Alone`], for a test that holds a stream. First uses of the driver wait for a
    /// held stream, so on a GPU the test runs twice: with its holds switched off, then on.
    Held,
    /// Like [`Kind::Both`], but with pools of its own on a GPU: for a test that reads their
    /// statistics, changes the device's settings or kills the context.
    Alone,
    /// On a GPU, and on the simulator under its late and its random schedule.
    Both,
    /// On the simulator only, once.
    Sim,
    /// On a GPU only.
    Gpu,
    /// On a GPU only, with pools of its own, and many GiB of memory.
    Huge,
}

impl Kind {
    pub(super) fn label(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub(super) fn runs_on(self, backend: Backend) -> bool {
        match self {
            Self::Sim => backend == Backend::Sim,
            Self::Gpu | Self::Huge => backend == Backend::Gpu,
            Self::Long | Self::Held | Self::Alone | Self::Both => true,
        }
    }

    /// Whether the test gets a platform of its own on a GPU, and so new pools and settings. A new
    /// process would take seconds, and a worker runs only one test at a time anyway.
    pub(super) fn needs_own_platform(self) -> bool {
        matches!(self, Self::Held | Self::Alone | Self::Huge)
    }

    /// How long a test may take before it counts as hung.
    pub(super) fn time_limit(self, backend: Backend) -> Duration {
        Duration::from_secs(match (backend, self) {
            (Backend::Gpu, Self::Long | Self::Huge) => 180,
            (Backend::Gpu, _) => 45,
            (Backend::Sim, Self::Long) => 600,
            (Backend::Sim, _) => 180,
        })
    }
}

/// One test, as [`register!`](crate::register) records it.
#[derive(Debug)]
pub struct Test {
    /// The function's path, starting with the name of its crate.
    pub path: &'static str,
    /// Where and how it runs.
    pub kind: Kind,
    /// The function.
    pub body: fn(&Env) -> anyhow::Result<()>,
}

inventory::collect!(Test);

impl Test {
    /// Every registered test, in the order in which they start.
    pub(super) fn all() -> Vec<&'static Self> {
        let mut tests: Vec<_> = inventory::iter::<Self>().collect();
        tests.sort_by_key(|test| (test.kind, test.path));
        tests
    }

    pub(super) fn name(&self) -> &'static str {
        self.path
            .split_once("::")
            .map_or(self.path, |(_, rest)| rest)
    }
}

/// Adds a file's tests to the suite, each under the lowercase name of its [`Kind`].
///
/// ```
/// use cuda_copy_tests::{Env, register};
///
/// fn the_simulator_is_there(env: &Env) -> anyhow::Result<()> {
///     assert!(env.sim().is_some());
///     Ok(())
/// }
///
/// register! { sim: [the_simulator_is_there] }
/// ```
#[macro_export]
macro_rules! register {
    (@long) => { $crate::Kind::Long };
    (@held) => { $crate::Kind::Held };
    (@alone) => { $crate::Kind::Alone };
    (@both) => { $crate::Kind::Both };
    (@sim) => { $crate::Kind::Sim };
    (@gpu) => { $crate::Kind::Gpu };
    (@huge) => { $crate::Kind::Huge };
    ($($kind:ident: [$($test:expr),* $(,)?]),* $(,)?) => {
        $($($crate::inventory::submit! {
            $crate::Test {
                path: concat!(module_path!(), "::", stringify!($test)),
                kind: $crate::register!(@$kind),
                body: $test,
            }
        })*)*
    };
}
