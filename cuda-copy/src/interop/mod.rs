//! Sharing memory with other libraries, and with other devices.
//!
//! | Way | Starts | Ends |
//! |---|---|---|
//! | adopt: we keep their owner | behind their stream | the owner is dropped when our work has passed |
//! | borrow: they keep their memory | behind their stream | their stream waits for our work |
//! | lend: they use ours | their stream waits for our work | their stream's position is stamped |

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
