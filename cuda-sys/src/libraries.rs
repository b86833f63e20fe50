//! The handle that opens each library on first use.

use std::{fmt, sync::Arc};

use once_cell::sync::{Lazy, OnceCell};

use crate::{
    LoadError, Resolver,
    cublas::Cublas,
    cublas_lt::CublasLt,
    driver::Driver,
    loader::{self, Limit},
    runtime::Runtime,
    table::Source,
};

/// One of NVIDIA's libraries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Library {
    /// `libcuda`, which comes with the GPU's driver.
    Driver,
    /// `libcudart`, which comes with the CUDA toolkit.
    Runtime,
    /// `libcublas`, which comes with the CUDA toolkit.
    Cublas,
    /// `libcublasLt`, which comes with cuBLAS.
    CublasLt,
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Driver => "the CUDA driver",
            Self::Runtime => "the CUDA runtime",
            Self::Cublas => "cuBLAS",
            Self::CublasLt => "cuBLASLt",
        })
    }
}

/// A cheap handle to the function tables. Clones share them.
///
/// Each library is loaded by the first call that asks for it. That call blocks while files are
/// searched and mapped, as do others that ask meanwhile; later ones return at once. A failure is
/// not remembered, so the next call searches again.
#[derive(Clone)]
pub struct Libraries(Arc<Tables>);

struct Tables {
    /// `None` for the libraries installed on this machine.
    resolver: Option<Arc<dyn Resolver>>,
    driver: OnceCell<Box<Driver>>,
    runtime: OnceCell<Box<Runtime>>,
    cublas: OnceCell<Box<Cublas>>,
    cublas_lt: OnceCell<Box<CublasLt>>,
}

impl Libraries {
    /// The libraries installed on this machine. Loads nothing yet, and every call gives a handle
    /// to the same tables.
    pub fn system() -> Self {
        static SYSTEM: Lazy<Libraries> = Lazy::new(|| Libraries::new(None));
        SYSTEM.clone()
    }

    /// Tables of their own, whose functions come from `resolver`. Calls nothing yet. The resolver
    /// is dropped with the last clone of the handle.
    ///
    /// # Safety
    ///
    /// Safe code is built on these tables. Every address that the resolver returns must be that of
    /// an `extern "C"` function which has the symbol's signature, keeps the promises of NVIDIA's
    /// manual, and can be called from any thread for as long as the resolver lives. Its instance
    /// token must be usable likewise.
    pub unsafe fn from_resolver(resolver: Arc<dyn Resolver>) -> Self {
        Self::new(Some(resolver))
    }

    fn new(resolver: Option<Arc<dyn Resolver>>) -> Self {
        Self(Arc::new(Tables {
            resolver,
            driver: OnceCell::new(),
            runtime: OnceCell::new(),
            cublas: OnceCell::new(),
            cublas_lt: OnceCell::new(),
        }))
    }

    /// The driver's functions. The first call blocks to load it, and does not call `cuInit`.
    ///
    /// # Errors
    ///
    /// If no driver is found, or only the toolkit's stub.
    #[inline]
    pub fn driver(&self) -> Result<&Driver, LoadError> {
        self.table(&self.0.driver, Library::Driver, Driver::new)
    }

    /// The runtime's functions. The first call blocks to load it, and the driver if there is one.
    ///
    /// # Errors
    ///
    /// If no libcudart that suits the driver is found.
    #[inline]
    pub fn runtime(&self) -> Result<&Runtime, LoadError> {
        self.table(&self.0.runtime, Library::Runtime, Runtime::new)
    }

    /// cuBLAS's functions. The first call blocks to load it, and the driver if there is one.
    ///
    /// # Errors
    ///
    /// If no cuBLAS is found that suits the driver and, once that has been initialized, the GPUs.
    #[inline]
    pub fn cublas(&self) -> Result<&Cublas, LoadError> {
        self.table(&self.0.cublas, Library::Cublas, Cublas::new)
    }

    /// The functions of the cuBLASLt that cuBLAS uses. The first call blocks to load both.
    ///
    /// # Errors
    ///
    /// As for [`cublas`](Self::cublas).
    #[inline]
    pub fn cublas_lt(&self) -> Result<&CublasLt, LoadError> {
        self.table(&self.0.cublas_lt, Library::CublasLt, CublasLt::new)
    }

    #[inline]
    fn table<'a, T>(
        &self,
        cell: &'a OnceCell<Box<T>>,
        library: Library,
        new: fn(Source) -> T,
    ) -> Result<&'a T, LoadError> {
        let table = cell.get_or_try_init(|| self.open(library).map(|source| Box::new(new(source))));
        table.map(|table| &**table)
    }

    fn open(&self, library: Library) -> Result<Source, LoadError> {
        let source = match &self.0.resolver {
            Some(resolver) => resolver.open(library).map(|()| Source {
                resolver: Arc::clone(resolver),
                path: None,
            }),
            None if library == Library::Driver => loader::load(library, Limit::default()),
            None if library == Library::CublasLt => (self.cublas())
                .map_err(|error| error.to_string())
                .and_then(loader::cublas_lt_of),
            // The other libraries need no driver in order to load.
            None => loader::load(library, Limit::of(library, self.driver().ok())),
        };
        source.map_err(|reason| LoadError::new(library, reason))
    }
}

/// Handles are equal if they share their tables.
impl PartialEq for Libraries {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Libraries {}

impl fmt::Debug for Libraries {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Libraries")
            .field("system", &self.0.resolver.is_none())
            .field("driver", &self.0.driver.get())
            .field("runtime", &self.0.runtime.get())
            .field("cublas", &self.0.cublas.get())
            .field("cublas_lt", &self.0.cublas_lt.get())
            .finish()
    }
}
