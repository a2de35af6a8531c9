package main

import (
	"fmt"
	"slices"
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
	Keys       string // "", "uniform" or "zipf", of keyCount, or "few", of 100
	Codec      string // if set, the values are about 1 KB of JSON instead of 100 bytes
	Inflating  bool   // the values are 1 MiB of zeros, and each record batch has 95
}

var singleData = dataset{Name: "single", Partitions: 1, Messages: 3_000_000, Keys: "uniform"}

// A workload is what a contender is run against.
type workload struct {
	Data           dataset
	Processors     int
	Workers, Chunk int  // if not 1 and chunkSize
	Copy           bool // the sink is PostgreSQL's COPY, behind copyRoundTrip
	Sink           time.Duration
	Stragglers     bool   // 1 % of calls take 500 ms
	Blocked        bool   // no call returns
	Stuck          string // "fails" or "hangs": what a call with a message of partition 0 does
	RoundTrip      time.Duration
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
		speedy  = []string{"ordered", "ordered-reuse", "franz-poll", "franz-pools"}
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
		{"slow", "Sink takes 20 ms; 1 partition", slow(singleData, nil), append([]string{"ordered-skip", "repeatable", "parallel-consumer"}, allInGo...)},
		{"stragglers", "The same, but 1 % of batches take 500 ms", slow(singleData, func(w *workload) { w.Stragglers, w.Duration = true, 5*time.Second }),
			[]string{"ordered", "ordered-skip", "franz-wait-all", "franz-wait-all-x8", "franz-wait-all-x32", "parallel-consumer"}},
		{"distant", "Sink takes 20 ms; 20 ms round trip to the broker", slow(singleData, func(w *workload) { w.RoundTrip = 20 * time.Millisecond }),
			[]string{"ordered", "ordered-skip", "repeatable", "clamped", "franz-wait-all"}},
		{"by-key", "Sink takes 20 ms; 10,000 uniform keys in order", slow(singleData, nil), []string{"ordered-key", "ordered-key-skip", "parallel-consumer-key"}},
		{"by-key-zipf", "Sink takes 20 ms; 10,000 Zipf keys in order", slow(dataset{Name: "zipf", Partitions: 1, Messages: 500_000, Keys: "zipf"}, nil), []string{"ordered-key"}},
		{"by-partition", "Sink takes 20 ms; 16 partitions in order", slow(dataset{Name: "sixteen", Partitions: 16, Messages: 800_000}, nil), []string{"ordered-partition", "sarama"}},
		{"fast", "No-op sink; 6 partitions; uncompressed", fast(plain), speedy},
		{"others", "No-op sink; 6 partitions; the other modes and peers", fast(plain), allInGo},
	}
	far, near := fast(dataset{Name: "far", Partitions: 48, Messages: 14_400_000}), fast(plain)
	far.RoundTrip, far.Warm, far.Duration = 60*time.Millisecond, 500*time.Millisecond, 3*time.Second
	near.Chunk = 500
	rows = append(rows,
		row{"far", "No-op sink; 48 partitions; 60 ms round trip", far, []string{"ordered-window", "ordered", "franz-default", "franz-poll"}},
		row{"bare", "No-op sink; 6 partitions; batches of 500", near, []string{"ordered-reuse", "ordered", bareLoop}})
	for _, n := range []int{300, 3000} {
		data := dataset{Name: fmt.Sprint("wide-", n), Partitions: n, Messages: 9_000_000}
		rows = append(rows, row{data.Name, fmt.Sprintf("No-op sink; %d partitions", n), fast(data), []string{"ordered", "franz-poll"}})
	}
	for _, n := range []int{64, 640, 6400} {
		keyed := workload{Data: dataset{Name: "hundred", Partitions: 1, Messages: 1_000_000, Keys: "few"}, Processors: n, Chunk: 1, Duration: 2 * time.Second}
		rows = append(rows, row{fmt.Sprint("keys-", n), fmt.Sprintf("No-op sink; 100 keys in order; batches of 1; Processors %d", n), keyed, []string{"ordered-key"}})
	}
	for _, chunk := range []int{200, 2000, 20_000} {
		copying := workload{Data: plain, Processors: processors, Chunk: chunk, Copy: true, Warm: time.Second, Duration: 4 * time.Second}
		rows = append(rows, row{fmt.Sprint("copy-", chunk), fmt.Sprintf("COPY; batches of %d", chunk), copying, []string{"ordered-reuse", "kafka-go-x6", "sarama", "franz-wait-all", "franz-wait-all-x8"}})
	}
	for _, how := range []string{"fails", "hangs"} {
		stuck := slow(dataset{Name: "twelve", Partitions: 12, Messages: 4_800_000}, func(w *workload) {
			w.Processors, w.Stuck, w.Duration = 24, how, 8*time.Second
		})
		rows = append(rows, row{"stuck-" + how, "One partition of 12 " + how, stuck, []string{"ordered", "parallel-consumer", "sarama", "franz-poll", "franz-wait-all"}})
	}
	for _, codec := range []string{"lz4", "snappy", "zstd"} {
		data := dataset{Name: codec, Partitions: 6, Messages: 1_500_000, Codec: codec}
		rows = append(rows, row{"fast-" + codec, "No-op sink; 1 KB of JSON; " + codec, fast(data), slices.Concat(speedy, peers[:2], []string{decompression})})
	}
	for n := 1; n <= 256; n *= 2 {
		contenders := []string{"ordered", "franz-wait-all"}
		if n == 1 {
			contenders = append(contenders, "clamped")
		}
		rows = append(rows, row{fmt.Sprint("scale-", n), fmt.Sprintf("Sink takes 100 ms; Processors %d", n),
			slow(singleData, func(w *workload) { w.Processors, w.Sink = n, 100*time.Millisecond }), contenders})
	}
	inflating := blocked(dataset{Name: "inflating", Partitions: 6, Messages: 6 * 2 * 95, Codec: "zstd", Inflating: true})
	inflating.Workers = 3
	idle := func(partitions int) row {
		empty := workload{Data: dataset{Name: fmt.Sprint("idle-", partitions), Partitions: partitions}, Processors: processors, Warm: 5 * time.Second, Duration: 15 * time.Second}
		return row{empty.Data.Name, fmt.Sprintf("Idle topic; %d partitions", partitions), empty, []string{"ordered"}}
	}
	return append(rows,
		row{"blocked", "Blocked sink; a backlog of 1.5 million", blocked(dataset{Name: "tenth", Partitions: 6, Messages: plain.Messages / 10}), []string{"ordered"}},
		row{"blocked-x10", "Blocked sink; a backlog of 15 million", blocked(plain), []string{"ordered"}},
		row{"blocked-inflating", "Blocked sink; 3 workers; record batches that inflate to 95 MiB", inflating, []string{"ordered"}},
		idle(6), idle(3000),
	)
}
