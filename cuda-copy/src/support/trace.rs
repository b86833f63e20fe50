//! Events for the `tracing` feature. Without it they are not compiled.

/// Emits an event at a level, with `tracing`'s syntax for the rest.
#[cfg(feature = "tracing")]
macro_rules! event {
    ($level:ident, $($rest:tt)*) => {
        tracing::event!(tracing::Level::$level, $($rest)*)
    };
}

#[cfg(not(feature = "tracing"))]
macro_rules! event {
    ($($anything:tt)*) => {};
}

pub(crate) use event;
