package main

import (
	"fmt"
	"time"
)

const (
	chunkSize  = 200
	processors = 16
)

// A dataset is a topic's contents.
type dataset struct {
	Name       string
	Partitions int
	Messages   int
	Keys       string // "", "uniform" or "zipf", of keyCount
	Codec      string // if set, the values are about 1 KB of JSON instead of 100 bytes
}

var singleData = dataset{Name: "single", Partitions: 1, Messages: 3_000_000, Keys: "uniform"}

// A workload is what a contender is run against.
type workload struct {
	Data       dataset
	Processors int
	Sink       time.Duration
	Stragglers bool   // 1 % of calls take 500 ms
	Blocked    bool   // no call returns
	Stuck      string // "fails" or "hangs": what a call with a message of partition 0 does
	RoundTrip  time.Duration
	// The rate is taken from Warm after the first call to Duration after it, or to
	// the end of the topic.
	Warm, Duration time.Duration
}

// due is the number of messages that can be delivered.
func (w workload) due() int {
	if w.Stuck != "" {
		return w.Data.Messages - w.Data.Messages/w.Data.Partitions
	}
	return w.Data.Messages
}

// A row is a workload and who runs it.
type row struct {
	Name, Title string
	workload
	Contenders []string
}

func matrix() []row {
	var (
		plain   = dataset{Name: "plain", Partitions: 6, Messages: 15_000_000}
		peers   = []string{"kafka-go", "sarama", "franz-poll", "franz-wait-all"}
		allInGo = append([]string{"ordered", "default", "clamped"}, peers...)
	)
	slow := func(data dataset, change func(*workload)) workload {
		w := workload{Data: data, Processors: processors, Sink: 20 * time.Millisecond, Warm: 500 * time.Millisecond, Duration: 2 * time.Second}
		if change != nil {
			change(&w)
		}
		return w
	}
	fast := func(data dataset) workload {
		return workload{Data: data, Processors: processors, Duration: 2 * time.Second}
	}
	blocked := func(data dataset) workload {
		return workload{Data: data, Processors: processors, Blocked: true, Duration: 3 * time.Second}
	}
	rows := []row{
		{"slow", "Sink takes 20 ms; 1 partition", slow(singleData, nil), append([]string{"ordered-skip", "parallel-consumer"}, allInGo...)},
		{"stragglers", "The same, but 1 % of batches take 500 ms", slow(singleData, func(w *workload) { w.Stragglers, w.Duration = true, 5*time.Second }),
			[]string{"ordered", "ordered-skip", "franz-wait-all", "franz-wait-all-x8", "franz-wait-all-x32", "parallel-consumer"}},
		{"distant", "Sink takes 20 ms; 20 ms round trip to the broker", slow(singleData, func(w *workload) { w.RoundTrip = 20 * time.Millisecond }),
			[]string{"ordered", "ordered-skip", "clamped", "franz-wait-all"}},
		{"by-key", "Sink takes 20 ms; 10,000 uniform keys in order", slow(singleData, nil), []string{"ordered-key", "ordered-key-skip", "parallel-consumer-key"}},
		{"by-key-zipf", "Sink takes 20 ms; 10,000 Zipf keys in order", slow(dataset{Name: "zipf", Partitions: 1, Messages: 500_000, Keys: "zipf"}, nil), []string{"ordered-key"}},
		{"by-partition", "Sink takes 20 ms; 16 partitions in order", slow(dataset{Name: "sixteen", Partitions: 16, Messages: 800_000}, nil), []string{"ordered-partition", "sarama"}},
		{"fast", "No-op sink; 6 partitions; uncompressed", fast(plain), allInGo},
		{"fast-wide", "No-op sink; 256 partitions", fast(dataset{Name: "wide", Partitions: 256, Messages: 8_192_000}), append([]string{"ordered"}, peers[:3]...)},
	}
	for _, how := range []string{"fails", "hangs"} {
		stuck := slow(dataset{Name: "twelve", Partitions: 12, Messages: 4_800_000}, func(w *workload) {
			w.Processors, w.Stuck, w.Duration = 24, how, 8*time.Second
		})
		rows = append(rows, row{"stuck-" + how, "One partition of 12 " + how, stuck, []string{"ordered", "parallel-consumer", "sarama", "franz-poll", "franz-wait-all"}})
	}
	for _, codec := range []string{"lz4", "snappy", "zstd"} {
		data := dataset{Name: codec, Partitions: 6, Messages: 1_500_000, Codec: codec}
		rows = append(rows, row{"fast-" + codec, "No-op sink; 1 KB of JSON; " + codec, fast(data), append([]string{"ordered"}, peers[:3]...)})
	}
	for n := 1; n <= 256; n *= 2 {
		contenders := []string{"ordered", "franz-wait-all"}
		if n == 1 {
			contenders = append(contenders, "clamped")
		}
		rows = append(rows, row{fmt.Sprint("scale-", n), fmt.Sprintf("Sink takes 100 ms; Processors %d", n),
			slow(singleData, func(w *workload) { w.Processors, w.Sink = n, 100*time.Millisecond }), contenders})
	}
	return append(rows,
		row{"blocked", "Blocked sink; a backlog of 1.5 million", blocked(dataset{Name: "tenth", Partitions: 6, Messages: plain.Messages / 10}), []string{"ordered"}},
		row{"blocked-x10", "Blocked sink; a backlog of 15 million", blocked(plain), []string{"ordered"}},
		row{"idle", "Idle topic", workload{Data: dataset{Name: "empty", Partitions: 6}, Processors: processors, Warm: 2 * time.Second, Duration: 7 * time.Second}, []string{"ordered"}},
	)
}
