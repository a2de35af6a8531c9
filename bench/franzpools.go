package main

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"
	"golang.org/x/sync/errgroup"
)

// franzPools has both of franz-go's opt-in pools.
type franzPools struct{ records, bytes sync.Pool }

func (p *franzPools) GetRecords(n int) []kgo.Record {
	if kept, ok := p.records.Get().(*[]kgo.Record); ok && cap(*kept) >= n {
		return (*kept)[:n]
	}
	return make([]kgo.Record, n, n+n/8)
}

func (p *franzPools) GetDecompressBytes([]byte, kgo.CompressionCodecType) []byte {
	if kept, ok := p.bytes.Get().(*[]byte); ok {
		return *kept
	}
	return make([]byte, 0, 2*recordBatchBytes)
}

func (p *franzPools) PutRecords(records []kgo.Record) { p.records.Put(&records) }
func (p *franzPools) PutDecompressBytes(data []byte)  { p.bytes.Put(&data) }

// decompression is the contender that does nothing else: on every core, it expands the
// record batches of one response again and again, into buffers that it reuses.
const decompression = "decompression alone"

func (j job) decompress() (out outcome, err error) {
	batches, err := j.firstBatches()
	if err != nil {
		return out, err
	}
	var (
		cores    errgroup.Group
		messages atomic.Int64
	)
	cpuBefore, _ := usage()
	began := time.Now()
	for range runtime.GOMAXPROCS(0) {
		cores.Go(func() error {
			pools := &franzPools{}
			for decompressor, i := kgo.DefaultDecompressor(pools), 0; time.Since(began) < j.Duration; i++ {
				b := &batches[i%len(batches)]
				data, err := decompressor.Decompress(b.Records, kgo.CompressionCodecType(b.Attributes&7))
				if err != nil {
					return err
				}
				pools.PutDecompressBytes(data)
				messages.Add(int64(b.NumRecords))
			}
			return nil
		})
	}
	err = cores.Wait()
	cpu, _ := usage()
	return outcome{Rate: float64(messages.Load()) / time.Since(began).Seconds(), CPU: (cpu - cpuBefore) / float64(messages.Load())}, err
}

func (j job) firstBatches() (batches []kmsg.RecordBatch, err error) {
	client, err := kgo.NewClient(kgo.SeedBrokers(j.Brokers...), kgo.MaxVersions(kversion.V3_0_0())) // which fetches by name
	if err != nil {
		return nil, err
	}
	defer client.Close()
	request, partition := kmsg.NewPtrFetchRequest(), kmsg.NewFetchRequestTopicPartition()
	partition.PartitionMaxBytes = 8 << 20
	request.Topics = []kmsg.FetchRequestTopic{{Topic: j.Topic, Partitions: []kmsg.FetchRequestTopicPartition{partition}}}
	response, err := request.RequestWith(context.Background(), client)
	if err != nil {
		return nil, err
	}
	for data := response.Topics[0].Partitions[0].RecordBatches; ; {
		var b kmsg.RecordBatch
		if b.ReadFrom(data) != nil { // the last is cut off
			break
		}
		batches, data = append(batches, b), data[12+b.Length:]
	}
	if batches == nil {
		return nil, errors.New("the first broker has no record batch of partition 0")
	}
	return batches, nil
}
