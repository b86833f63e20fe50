//! Which of our product kernels have run on a simulator, and how.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use cuda_copy_kernels::gemm::{
    Ends, IMAGES, Image, Indexed, Kind, Listing, Panels, Phase, Routed, Scaling, Sort, Table,
    Tables, Uniform,
};
use cuda_sim::{Launch, Sim};

use crate::Env;

/// The kernels that the planner weighs against cuBLAS: the uniform one and the panel one.
pub fn rivals_of_cublas() -> impl Iterator<Item = &'static Image> {
    (IMAGES.iter()).filter(|it| matches!(it.kind, Kind::Uniform(_) | Kind::Panels(..)))
}

/// A kind of launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Route {
    /// The uniform kernel.
    Uniform,
    /// The mixed kernel.
    Mixed,
    /// The repacking kernel.
    Repack,
    /// The panel kernel, over evenly spaced products.
    EvenPanels,
    /// The same over a table of addresses.
    ListedPanels,
    /// The same over a table of products of many shapes.
    MixedPanels,
    /// The launch that follows one of those three, and adds up the slices of its sums.
    Slices,
    /// The sort of routed rows, in one launch.
    Sort,
    /// The same in several.
    LongSort,
    /// The routed kernel.
    Routed,
    /// The launch that raises the ends of indexed sums.
    Ends,
    /// The one that follows it where they are many.
    LongEnds,
    /// The indexed kernel.
    Indexed,
    /// The kernel that writes pointer tables for two levels.
    Tables,
}

impl Route {
    /// Every route.
    pub const ALL: [Self; 14] = [
        Self::Uniform,
        Self::Mixed,
        Self::Repack,
        Self::EvenPanels,
        Self::ListedPanels,
        Self::MixedPanels,
        Self::Slices,
        Self::Sort,
        Self::LongSort,
        Self::Routed,
        Self::Ends,
        Self::LongEnds,
        Self::Indexed,
        Self::Tables,
    ];

    /// `None` for a launch that only loads its kernel.
    fn of(kind: Kind, launch: &Launch<'_, '_>) -> Option<Self> {
        match kind {
            Kind::Uniform(_) => (launch.arg::<Uniform>(0).mnk[0] > 0).then_some(Self::Uniform),
            Kind::Mixed(_) => (launch.arg::<Scaling>(0).c_bytes > 0).then_some(Self::Mixed),
            Kind::Repack => {
                let table = launch.arg::<Table>(0);
                (table.address | table.words[0] != 0).then_some(Self::Repack)
            }
            Kind::Panels(..) => match launch.arg::<Panels>(0) {
                Panels { slices: 0, .. } => None,
                Panels { collects: 1, .. } => Some(Self::Slices),
                it if it.listing == Listing::Even as u32 => Some(Self::EvenPanels),
                it if it.listing == Listing::Products as u32 => Some(Self::MixedPanels),
                _ => Some(Self::ListedPanels),
            },
            Kind::Tables => (launch.arg::<Tables>(0).address != 0).then_some(Self::Tables),
            Kind::Sort => match launch.arg::<Sort>(0) {
                Sort { rows: 0, .. } => None,
                it if it.phase == Phase::All as u32 => Some(Self::Sort),
                _ => Some(Self::LongSort),
            },
            Kind::Routed(..) => (launch.arg::<Routed>(0).bands > 0).then_some(Self::Routed),
            Kind::Ends => match launch.arg::<Ends>(0) {
                Ends { count: 0, .. } => None,
                Ends { carries: 0, .. } => Some(Self::Ends),
                _ => Some(Self::LongEnds),
            },
            Kind::Indexed(..) => (launch.arg::<Indexed>(0).counts[2] > 0).then_some(Self::Indexed),
        }
    }
}

/// The routes that launches have taken. A launch counts once it has run.
#[derive(Clone, Debug, Default)]
pub struct Routes(Arc<Mutex<BTreeSet<Route>>>);

impl Routes {
    /// Those of `env` from now on, or `None` on a GPU.
    pub fn of(env: &Env) -> Option<Self> {
        let routes = Self::default();
        routes.watch(env.sim()?);
        Some(routes)
    }

    /// Adds those of `sim` from now on.
    pub fn watch(&self, sim: &Sim) {
        let kinds = BTreeMap::from_iter(IMAGES.iter().map(|it| (it.entry, it.kind)));
        for (entry, kind) in kinds {
            let seen = self.0.clone();
            sim.watch_kernel(entry, move |launch| {
                seen.lock().unwrap().extend(Route::of(kind, launch));
            });
        }
    }

    /// Those since the last call, each once and in the order of [`Route::ALL`].
    pub fn take(&self) -> Vec<Route> {
        Vec::from_iter(std::mem::take(&mut *self.0.lock().unwrap()))
    }
}
