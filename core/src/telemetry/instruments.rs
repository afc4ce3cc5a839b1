//! Declaring a metric in a line.

use std::sync::LazyLock;

use opentelemetry::{
    global,
    metrics::{AsyncInstrument, Counter, Gauge, Histogram, Meter},
};

/// Steps of 1, 2.5 and 5 from a millisecond, which a GPU's token can take, to beyond `--queue-timeout`.
const SECONDS: [f64; 18] = [
    0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 25.0, 50.0, 100.0, 250.0,
    500.0,
];

/// A metric's name, its unit in UCUM, and what it means.
pub struct Metric(pub &'static str, pub &'static str, pub &'static str);

static METER: LazyLock<Meter> = LazyLock::new(|| global::meter("weft"));

impl Metric {
    pub fn counter(self) -> Counter<u64> {
        METER.u64_counter(self.0).with_unit(self.1).with_description(self.2).build()
    }

    pub fn gauge(self) -> Gauge<u64> {
        METER.u64_gauge(self.0).with_unit(self.1).with_description(self.2).build()
    }

    /// A histogram of seconds.
    pub fn durations(self) -> Histogram<f64> {
        let histogram = METER.f64_histogram(self.0).with_unit(self.1).with_description(self.2);
        histogram.with_boundaries(SECONDS.into()).build()
    }

    /// A level that is read at each collection. A series that `read` leaves out is gone, as for a removed model.
    pub fn observe_level(self, read: impl Fn(&dyn AsyncInstrument<u64>) + Send + Sync + 'static) {
        let gauge = METER.u64_observable_gauge(self.0).with_unit(self.1).with_description(self.2);
        gauge.with_callback(read).build();
    }

    /// A running total that is read at each collection.
    pub fn observe_total(self, read: impl Fn(&dyn AsyncInstrument<f64>) + Send + Sync + 'static) {
        let counter = METER.f64_observable_counter(self.0).with_unit(self.1).with_description(self.2);
        counter.with_callback(read).build();
    }
}
