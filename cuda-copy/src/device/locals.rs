//! A device's one value of each type. Every product looks some up, so finding one takes no lock.

use std::any::{Any, TypeId};
use std::sync::{Arc, OnceLock};

/// A list that only grows.
#[derive(Default)]
pub(super) struct Locals(OnceLock<Box<Local>>);

struct Local {
    of: TypeId,
    /// An `Arc` of that type.
    value: Box<dyn Any + Send + Sync>,
    rest: Locals,
}

impl Locals {
    #[inline]
    pub(super) fn get<T: Default + Send + Sync + 'static>(&self) -> &Arc<T> {
        let mut list = self;
        loop {
            match list.0.get() {
                Some(first) if first.of == TypeId::of::<T>() => {
                    return first.value.downcast_ref().expect("it has that type");
                }
                Some(first) => list = &first.rest,
                None => list.offer::<T>(),
            }
        }
    }

    /// Another thread may come first, and so may the making of the value, which is user code.
    #[cold]
    fn offer<T: Default + Send + Sync + 'static>(&self) {
        let mut offered = Box::new(Local {
            of: TypeId::of::<T>(),
            value: Box::new(Arc::<T>::default()),
            rest: Self::default(),
        });
        let mut list = self;
        while let Err(refused) = list.0.set(offered) {
            let first = list.0.get().expect("it is taken");
            if first.of == refused.of {
                return;
            }
            (list, offered) = (&first.rest, refused);
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::sync::LazyLock;

    use super::*;

    #[test]
    fn making_a_value_may_add_others_and_even_its_own_type() {
        static LOCALS: LazyLock<Locals> = LazyLock::new(Locals::default);
        thread_local!(static MADE: std::cell::Cell<u8> = const { std::cell::Cell::new(0) });

        struct Nested(u8);

        impl Default for Nested {
            fn default() -> Self {
                let earlier = MADE.replace(MADE.get() + 1);
                if earlier == 0 {
                    LOCALS.get::<u8>();
                    LOCALS.get::<Self>();
                }
                Self(earlier)
            }
        }

        let found = LOCALS.get::<Nested>();
        assert!(Arc::ptr_eq(found, LOCALS.get()));
        assert_eq!((found.0, MADE.get(), **LOCALS.get::<u8>()), (1, 2, 0));
    }
}
