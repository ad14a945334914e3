//! Times the work on a stream between marks.

use std::sync::Arc;

use cudarc::driver::result::event;
use cudarc::driver::sys::{CUevent, CUevent_flags, CUresult};

use super::locate;
use super::stream::{Entered, Stream};
use crate::{Error, Result};

pub struct Stopwatch<'a> {
    entered: Entered<'a>,
    /// They are made beforehand, so that a mark delays the next launch as little as it can.
    events: Vec<CUevent>,
    marked: Result<usize>,
}

impl<'a> Stopwatch<'a> {
    pub fn new(stream: &'a Arc<Stream>, marks: usize) -> Result<Self> {
        let mut stopwatch = Self {
            entered: stream.enter_to("profile a call")?,
            events: Vec::new(),
            marked: Ok(0),
        };
        for _ in 0..marks {
            stopwatch
                .events
                .push(event::create(CUevent_flags::CU_EVENT_DEFAULT)?);
        }
        Ok(stopwatch)
    }

    pub fn mark(&mut self) {
        if let Ok(count) = self.marked
            && let Some(&event) = self.events.get(count)
        {
            // SAFETY: the event and the stream are live, and of the current context.
            let recorded = unsafe { event::record(event, self.entered.stream.cuda.cu_stream()) };
            self.marked = recorded.map(|()| count + 1).map_err(Error::from);
        }
    }

    /// Waits for the stream, and gives the microseconds from each mark to the next.
    pub fn laps(&self) -> Result<Vec<f64>> {
        // CUDA 13's bindings lack this form, and drivers before 12.8 lack the next.
        type Elapsed = unsafe extern "C" fn(*mut f32, CUevent, CUevent) -> CUresult;
        let marked = self.marked.clone()?;
        self.entered.stream.synchronize()?;
        // SAFETY: that is the function's type.
        let elapsed = unsafe { locate::open_driver()?.get::<Elapsed>("cuEventElapsedTime") };
        let elapsed = elapsed.map_err(|error| Error::Setup(error.to_string()))?;
        let lap = |pair: &[CUevent]| {
            let mut milliseconds = 0.0;
            // SAFETY: both events are live and complete, and the pointer is to a live number.
            unsafe { elapsed(&mut milliseconds, pair[0], pair[1]) }.result()?;
            Ok(1e3 * f64::from(milliseconds))
        };
        self.events[..marked].windows(2).map(lap).collect()
    }
}

impl Drop for Stopwatch<'_> {
    fn drop(&mut self) {
        for &event in &self.events {
            // SAFETY: it is live, and is not used again.
            _ = unsafe { event::destroy(event) };
        }
    }
}
