//! Alpha and beta in device memory, which is the way round [early rounding](Fault::EarlyRounding).

use super::faults::{Fault, Faults};
use super::product::Product;
use super::workspace::{Item, Keeper};
use crate::{Fence, Operation, Queue, Result};

impl Queue {
    /// Has `submit` enqueue `products`, which all have the same scalars, as `operation`. If cuBLAS would round any of
    /// them early, those get a copy of the scalars that the operation names.
    #[inline(always)]
    pub(super) fn with_scalars(
        &self,
        operation: Operation<'_>,
        faults: Faults,
        products: &mut [Product],
        submit: impl FnOnce(Operation<'_>, &mut [Product]) -> Result<Fence>,
    ) -> Result<Fence> {
        let is_struck = |it: &Product| faults.threaten(&[Fault::EarlyRounding], it);
        let Some(first) = products.iter().find(|it| is_struck(it)) else {
            return submit(operation, products);
        };
        let values = [first.alpha[0], first.beta[0]].map(|it| it as f32);
        let item = Item::Scalars(values.map(f32::to_bits));
        // A graph holds a copy of its own.
        let keeper = (!self.stream().is_recording()).then(|| Keeper::of(self.stream()));
        let kept = keeper.and_then(|it| it.take_kept(item));
        let copy = kept.map_or_else(|| self.constant::<u8>(bytemuck::bytes_of(&values)), Ok)?;
        // Declared again after the copy, which it borrows.
        let mut operation = operation;
        let address = operation.read(&copy)?;
        for product in products.iter_mut().filter(|it| is_struck(it)) {
            product.scalars_at = Some(address);
        }
        // After a failure the copy may be lost, so it is not kept.
        let fence = submit(operation, products)?;
        if let Some(keeper) = keeper {
            keeper.keep(item, copy);
        }
        Ok(fence)
    }
}
