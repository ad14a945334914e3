//! A Llama-family language model, all on declared ops. `README.md` beside this crate is its guide.

#![forbid(unsafe_code)]

mod config;
mod folder;
mod generate;
mod hub;
mod model;
mod ops;

pub use config::Config;
pub use folder::Folder;
pub use generate::{Generation, Sampling};
pub use model::{Model, Source, made_up};
