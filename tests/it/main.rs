//! The integration tests, as one binary: linking is what takes time.

mod attribute;
mod chains;
mod contraction;
mod damage;
mod debugging;
mod folds;
mod lengths;
mod lowbit;
mod manual;
mod passes;
mod planning;
mod random;
mod runtime;
mod scatter;
mod schedules;
mod slow;
mod snapshots;
mod state;
mod subject;
mod training;
mod trial;
mod values;
