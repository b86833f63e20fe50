//! Lazily loaded bindings to the CUDA driver, the CUDA runtime and cuBLAS.

pub mod cublas;
pub mod driver;
pub mod runtime;

mod error;
mod generated;
mod libraries;
mod loader;
mod resolver;
mod table;

pub use error::{LoadError, MissingSymbol};
pub use libraries::{Libraries, Library};
pub use resolver::{Resolver, current_instance};
