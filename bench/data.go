package main

import (
	"context"
	"fmt"
	"log"
	"math"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kqbatch/kqbatch/test/rig"
)

const (
	keyCount         = 10_000
	zipfS            = 1.1
	recordBatchBytes = 256 << 10
)

// hottestShare is the share of a Zipf dataset's messages that have its first key.
func hottestShare() float64 {
	sum := 0.0
	for k := 1.0; k <= keyCount; k++ {
		sum += math.Pow(k, -zipfS)
	}
	return 1 / sum
}

func (d dataset) topic() string { return fmt.Sprintf("kqbatch-bench-%s-%d", d.Name, d.Messages) }

// fill writes the dataset, the same number of messages to each partition, unless
// the brokers have it already.
func (d dataset) fill(ctx context.Context, brokers []string) error {
	codec := map[string]kgo.CompressionCodec{"lz4": kgo.Lz4Compression(), "snappy": kgo.SnappyCompression(), "zstd": kgo.ZstdCompression()}[d.Codec]
	batchBytes, linger := int32(recordBatchBytes), time.Second
	if d.Inflating {
		batchBytes, linger = 95<<20+1<<19, 10*time.Second
	}
	client, err := kgo.NewClient(kgo.SeedBrokers(brokers...), kgo.DefaultProduceTopic(d.topic()), kgo.RecordPartitioner(kgo.ManualPartitioner()),
		kgo.ProducerBatchCompression(codec), kgo.ProducerBatchMaxBytes(batchBytes), kgo.ProducerLinger(linger), kgo.MaxBufferedRecords(1<<20), kgo.MaxBufferedBytes(256<<20))
	if err != nil {
		return err
	}
	defer client.Close()
	admin := kadm.NewClient(client)
	if ends, _ := admin.ListEndOffsets(ctx, d.topic()); ends.Error() == nil && len(ends[d.topic()]) > 0 {
		if last := ends[d.topic()][int32(d.Partitions-1)]; last.Offset != int64(d.Messages/d.Partitions) {
			return fmt.Errorf("topic %s is half written; delete it", d.topic())
		}
		return nil
	}
	log.Printf("writing %s", d.topic())
	if err := rig.CreateTopic(ctx, admin, d.topic(), d.Partitions); err != nil {
		return err
	}
	var (
		dice    = rand.New(rand.NewPCG(1, 1))
		zipf    = rand.NewZipf(dice, zipfS, 1, keyCount-1)
		values  = d.values(dice)
		failure atomic.Pointer[error]
	)
	done := func(_ *kgo.Record, err error) {
		if err != nil {
			failure.Store(&err)
		}
	}
	for i := range d.Messages {
		r := &kgo.Record{Partition: int32(i / d.stretch() % d.Partitions), Value: values[dice.IntN(len(values))]}
		switch d.Keys {
		case "uniform":
			r.Key = fmt.Append(nil, dice.IntN(keyCount))
		case "few":
			r.Key = fmt.Append(nil, dice.IntN(100))
		case "zipf":
			r.Key = fmt.Append(nil, zipf.Uint64())
		}
		client.Produce(ctx, r, done)
	}
	if err := client.Flush(ctx); err != nil {
		return err
	}
	if err := failure.Load(); err != nil {
		return *err
	}
	return nil
}

// stretch is how many messages in a row go to one partition.
func (d dataset) stretch() int { return max(min(1000, d.Messages/d.Partitions), 1) }

// values is a pool so large that a record batch seldom has a value twice.
func (d dataset) values(dice *rand.Rand) [][]byte {
	if d.Inflating {
		return [][]byte{make([]byte, 1<<20)}
	}
	words := []string{"pending", "shipped", "returned", "express", "standard", "warehouse", "fragile", "gift"}
	values := make([][]byte, 50_000)
	for i := range values {
		if d.Codec == "" {
			values[i] = fmt.Appendf(nil, "%0100d", dice.Int64())
			continue
		}
		v := fmt.Appendf(nil, `{"order":"%016x","customer":%d,"items":[`, dice.Uint64(), dice.IntN(1e6))
		for len(v) < 950 {
			v = fmt.Appendf(v, `{"sku":"SKU-%06d","quantity":%d,"price":%.2f,"status":%q,"note":%q},`,
				dice.IntN(1e6), dice.IntN(10), dice.Float64()*500, words[dice.IntN(3)], words[dice.IntN(len(words))])
		}
		values[i] = append(v[:len(v)-1], "]}"...)
	}
	return values
}
