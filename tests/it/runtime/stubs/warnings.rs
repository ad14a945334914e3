//! A slow plan warns once, whether it is new or from the disk cache.

use std::fmt::Debug;
use std::sync::{Arc, Mutex};

use opforge::{Device, Tensor, op};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber, field::Field};

use super::{Child, Machine, answer, assert_says};

#[op]
fn peak(x: [f32; [L]]) -> [f32; []] {
    || max(0..8, |i| sum(0..L - i, |t| x[[i + t]] * x[[t]]))
}

/// Keeps the fields of each warning.
#[derive(Default)]
struct Warnings(Mutex<String>);

impl Subscriber for Warnings {
    fn enabled(&self, metadata: &Metadata) -> bool {
        *metadata.level() == Level::WARN
    }

    fn event(&self, event: &Event) {
        event.record(&mut |field: &Field, value: &dyn Debug| {
            *self.0.lock().unwrap() += &format!("{field}={value:?} ").replace('\n', " ");
        });
    }

    fn new_span(&self, _: &Attributes) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn a_slow_plan_warns_once_in_each_process() {
    let child = Child::doing(|_| {
        let warnings = Arc::new(Warnings::default());
        let _listening = tracing::subscriber::set_default(Arc::clone(&warnings));
        for length in [64, 1 << 20, 1 << 20, 64] {
            peak(&Tensor::<f32>::zeros(&Device::cuda(0)?, &[length])?)?;
        }
        let heard = warnings.0.lock().unwrap();
        Ok(heard.clone())
    });
    let machine = Machine::with_a_gpu(90, 8);
    let cache = machine.0.path().join("cache");
    for is_cached in [false, true] {
        assert_eq!(cache.exists(), is_cached);
        let mut command = machine.command(&child);
        command.env_remove("OPFORGE_CACHE_MB");
        command.env("OPFORGE_CACHE_DIR", &cache);
        let heard = answer(command);
        assert_says(&heard, &["op=\"peak\"", "too little parallelism"]);
        assert_eq!(heard.matches("Slow: ").count(), 1, "{heard}");
    }
}
