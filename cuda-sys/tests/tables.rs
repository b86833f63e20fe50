//! Function tables over a resolver, and the generated types.

use std::{
    ffi::{CStr, c_int, c_uint, c_void},
    ptr::{self, NonNull},
    sync::{Arc, Mutex},
    thread,
};

use cuda_sys::{
    Libraries, Library, LoadError, MissingSymbol, Resolver, cublas, current_instance,
    driver::{self, CUresult},
    runtime,
};

/// A driver and a runtime of one version, with no cuBLAS. The runtime claims every symbol.
#[derive(Default)]
struct Mock {
    version: c_int,
    lookups: Mutex<Vec<String>>,
    /// Called from inside `cuInit`.
    inner: Option<Libraries>,
}

impl Mock {
    fn install(self) -> (Arc<Self>, Libraries) {
        let mock = Arc::new(self);
        // SAFETY: the functions that the tests call have the right signatures.
        (mock.clone(), unsafe { Libraries::from_resolver(mock) })
    }

    fn of_version(version: c_int) -> Libraries {
        let mock = Self {
            version,
            ..Self::default()
        };
        mock.install().1
    }

    fn with_current<T>(f: impl FnOnce(&Self) -> T) -> T {
        // SAFETY: during a call the token is the mock, which its tables keep alive.
        f(unsafe { &*current_instance().cast() })
    }
}

unsafe extern "C" fn get_version(version: *mut c_int) -> c_uint {
    // SAFETY: the caller passes a place for the answer.
    unsafe { *version = Mock::with_current(|mock| mock.version) };
    0
}

/// Returns the inner driver's version plus its own, read after the inner call.
extern "C" fn init(_: c_uint) -> c_uint {
    let inner = Mock::with_current(|mock| mock.inner.as_ref().map_or(0, version));
    (inner + Mock::with_current(|mock| mock.version)).cast_unsigned()
}

impl Resolver for Mock {
    fn open(&self, library: Library) -> Result<(), String> {
        match library {
            Library::Cublas => Err("the mock has none".into()),
            _ => Ok(()),
        }
    }

    fn resolve(&self, library: Library, symbol: &CStr) -> Option<NonNull<c_void>> {
        let symbol = symbol.to_str().unwrap();
        self.lookups.lock().unwrap().push(symbol.into());
        NonNull::new(match (library, symbol) {
            (Library::Runtime, _) | (_, "cuDriverGetVersion") => get_version as *mut c_void,
            (_, "cuInit") => init as *mut c_void,
            _ => ptr::null_mut(),
        })
    }

    fn instance(&self) -> *const c_void {
        ptr::from_ref(self).cast()
    }
}

fn version(libraries: &Libraries) -> c_int {
    let mut version = 0;
    // SAFETY: the call only writes the integer.
    unsafe { libraries.driver().unwrap().cuDriverGetVersion(&mut version) }.unwrap();
    version
}

#[test]
fn a_symbol_is_looked_up_once_on_first_use() {
    let (mock, libraries) = Mock::default().install();
    let driver = libraries.driver().unwrap();
    assert!(mock.lookups.lock().unwrap().is_empty());
    for _ in 0..3 {
        version(&libraries);
        assert!(!driver.has(c"cuMemcpyBatchAsync_v2"));
    }
    let lookups = mock.lookups.lock().unwrap();
    assert_eq!(*lookups, ["cuDriverGetVersion", "cuMemcpyBatchAsync_v2"]);
}

#[test]
fn each_table_reaches_its_own_instance_on_any_thread() {
    let (old, new) = (Mock::of_version(12000), Mock::of_version(13000));
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_eq!((version(&old), version(&new)), (12000, 13000)));
        }
    });
}

#[test]
fn the_instance_is_restored_after_each_call() {
    let outer = Mock {
        version: 100,
        inner: Some(Mock::of_version(20)),
        ..Mock::default()
    };
    let (_, libraries) = outer.install();
    // SAFETY: the call takes no pointer.
    let status = unsafe { libraries.driver().unwrap().cuInit(0) };
    assert_eq!(status, Ok(CUresult(120)));
    assert!(current_instance().is_null());
}

#[test]
fn names_that_changed_arguments_need_libcudart_13() {
    let changed = [
        c"cudaChooseDevice",
        c"cudaGetDeviceProperties",
        c"cudaGraphAddDependencies",
        c"cudaGraphAddNode",
        c"cudaGraphGetEdges",
        c"cudaGraphNodeGetDependencies",
        c"cudaGraphNodeGetDependentNodes",
        c"cudaGraphRemoveDependencies",
        c"cudaMemAdvise",
        c"cudaMemPrefetchAsync",
        c"cudaMemcpy3DBatchAsync",
        c"cudaMemcpyBatchAsync",
        c"cudaSignalExternalSemaphoresAsync",
        c"cudaStreamGetCaptureInfo",
        c"cudaStreamUpdateCaptureDependencies",
        c"cudaWaitExternalSemaphoresAsync",
    ];
    for (version, callable) in [(12080, false), (13010, true), (14000, false)] {
        let libraries = Mock::of_version(version);
        let runtime = libraries.runtime().unwrap();
        for name in changed {
            assert_eq!(runtime.has(name), callable, "{name:?} in {version}");
        }
        assert!(runtime.has(c"cudaMemcpyAsync") && runtime.has(c"cudaNotYetInvented"));
    }
}

#[test]
fn a_resolver_s_refusal_is_a_load_error() {
    let error = Mock::of_version(13000).cublas().unwrap_err();
    assert_eq!(error.to_string(), "cannot load cuBLAS: the mock has none");
}

#[test]
fn the_resolver_is_dropped_with_the_last_handle() {
    let (mock, libraries) = Mock::default().install();
    let mock = Arc::downgrade(&{ mock });
    let clone = libraries.clone();
    drop(libraries);
    assert_eq!(clone.driver().unwrap().path(), None);
    assert!(mock.upgrade().is_some());
    drop(clone);
    assert!(mock.upgrade().is_none());
}

#[test]
fn known_codes_have_names_and_unknown_ones_keep_their_number() {
    assert_eq!(CUresult(100).name(), Some("CUDA_ERROR_NO_DEVICE"));
    assert_eq!(
        runtime::cudaError_t(2).name(),
        Some("cudaErrorMemoryAllocation")
    );
    assert_eq!(
        cublas::cublasStatus_t(0).name(),
        Some("CUBLAS_STATUS_SUCCESS")
    );
    assert_eq!(CUresult(4242).name(), None);
    assert!(format!("{:?}", CUresult(4242)).contains("4242"));
}

// The three headers share their types, and handles and errors can cross threads.
const _: fn(driver::CUstream) -> (runtime::cudaStream_t, cublas::cudaStream_t) = |s| (s, s);
const _: fn(runtime::cudaDataType_t) -> cublas::cudaDataType_t = |ty| ty;
const _: () = {
    const fn send_and_sync<T: Send + Sync>() {}
    send_and_sync::<(Libraries, LoadError, MissingSymbol)>();
};
