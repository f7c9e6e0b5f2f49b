use std::thread::sleep;
use std::time::Duration;

use burst_client::{HISTOGRAM_BOUNDS, Histogram, Request, Status};
use burst_server::Function;

use crate::Running;

const WORK: Duration = Duration::from_millis(40);

fn at_least(histogram: &Histogram, time: Duration) -> u64 {
    let bucket = HISTOGRAM_BOUNDS.partition_point(|&bound| u128::from(bound) < time.as_nanos());
    histogram.counts[bucket..].iter().sum()
}

#[test]
fn requests_failures_and_times_are_kept_by_model_beyond_their_burst() {
    let running = Running::new();
    let slow = Function::bytes(|request| {
        sleep(WORK);
        if request == b"bad" { Err("refused") } else { Ok(request) }
    });
    running.server.add_model("slow", slow);
    let burst = running.connect().open("slow").unwrap().burst().unwrap();
    burst.run_bytes(b"bad").unwrap_err();

    // More than a kernel tick apart, so that each is timed.
    let pending = [(); 3].map(|()| {
        sleep(Duration::from_millis(11));
        burst.submit(Request::new().input(&b"good"[..])).unwrap()
    });
    for mut call in pending {
        call.wait().unwrap();
    }
    drop(burst);
    while running.server.report().bursts > 0 {
        sleep(Duration::from_millis(1));
    }

    let [metrics] = &running.server.report().metrics[..] else { panic!("not one model") };
    assert_eq!((&*metrics.name, metrics.requests), ("slow", 4));
    assert_eq!(metrics.failures, [(Status::GeneralFailure, 1)].into());
    assert_eq!(at_least(&metrics.compute, WORK), 4);
    assert!(u128::from(metrics.compute.sum_ns) >= 4 * WORK.as_nanos());
    assert_eq!(at_least(&metrics.queue, Duration::ZERO), 4);
    assert!(metrics.queue.sum_ns > 0);
}
