//! Calls: an untyped core, and the typed [`Call`] over it.
//!
//! A warm call builds its [`key`], finds its plan and launches it. All else is in [`cold`].

mod bound;
mod cold;
pub mod glue;
mod history;
mod hosted;
mod key;
mod lengths;
mod listing;
mod planning;
mod profile;
mod raw;
mod recipe;
mod saved;
mod typed;

pub use bound::Summary;
pub use listing::listing;
pub use raw::{Argument, GradientStep, Options, RawCall, Saving};
pub use recipe::Recipe;
pub use saved::Saved;
pub use typed::{Call, Destination, Outputs, Together, Tune, together};
