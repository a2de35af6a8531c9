// Package sim runs the real consumer against kfake on a fake clock and an
// in-memory network, through schedules that rapid generates.
//
// A seed fixes the configuration, the schedule and the sink's faults. It does
// not fix how Go schedules the goroutines that wake at one instant, so a failure
// that depends on that can take several runs of its seed to return.
//
// Its tests are left out of race builds, because the race detector's runtime sometimes
// aborts under testing/synctest. The black-box suite runs the same code with the detector.
package sim
