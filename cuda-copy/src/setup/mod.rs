//! Starting up: paying first-use costs early, and reporting on the machine.

mod doctor;
mod warm_up;

pub use self::doctor::{Diagnosis, diagnose};
