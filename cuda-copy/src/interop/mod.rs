//! Sharing memory with other libraries, and with other devices.
//!
//! | Way | Starts | Ends |
//! |---|---|---|
//! | adopt: we keep their owner | behind their stream | the owner is dropped when our work has passed |
//! | borrow: they keep their memory | behind their stream | their stream waits for our work |
//! | lend: they use ours | their stream waits for our work | their stream's position is stamped |
//!
//! Each hand-over is made of ordinary operations on their stream.
//!
//! | Rule | Because |
//! |---|---|
//! | A borrow gives slices inside a closure, never a buffer, and a graph of ours refuses them. | Nothing can then be kept or forgotten past its end. |
//! | Each borrowed address has a ledger. At the end, also in a panic, their stream waits for all of those, or failing that the host does. | They may free the memory at once. |
//! | A loan owns its buffer, and starts and ends with an empty operation. One whose end cannot be recorded loses the buffer. | Forgetting it can then only leak. |
//! | A loan that is dropped during a capture of its stream ends later. | No event could be recorded there. |
//! | A loan is counted on the allocation's guard, and a replay that conflicts with it fails. | Their work has no guard to wait for. |

mod adopt;
mod borrow;
#[cfg(feature = "cudarc")]
pub mod cudarc;
pub mod cudart;
pub mod dlpack;
mod loan;
mod peers;
mod vector;

pub use borrow::Lender;
pub use loan::{Lendable, Loan};
