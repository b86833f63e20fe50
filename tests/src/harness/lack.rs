//! What a machine can be made to do without, on either back end.

use cuda_sim::Sim;
use cuda_sys::{Libraries, Library};

use crate::routes::rivals_of_cublas;
use crate::stand_in::StandIn;

#[derive(Clone, Copy)]
pub(super) enum Lack {
    /// The [rivals of cuBLAS](rivals_of_cublas).
    Kernels,
    Cublas,
}

impl Lack {
    pub fn on_sim(self, sim: &Sim) -> Libraries {
        match self {
            Self::Kernels => rivals_of_cublas().for_each(|it| sim.refuse_kernel(it.entry)),
            Self::Cublas => sim.uninstall(Library::Cublas),
        }
        sim.libraries()
    }

    pub fn on_gpu(self) -> Libraries {
        match self {
            Self::Kernels => StandIn::default().refusing_kernels().libraries(),
            Self::Cublas => StandIn::default().without(Library::Cublas).libraries(),
        }
    }
}
