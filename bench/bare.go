package main

import (
	"context"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"slices"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"
	"golang.org/x/sync/errgroup"
)

// bareLoop is the contender that is the limit of any client: it reads responses into reused
// buffers on two connections, and checks their CRCs. It has no group, and makes no message.
const bareLoop = "bare loop"

func (j job) readBare() (out outcome, err error) {
	var (
		connections errgroup.Group
		messages    atomic.Int64
	)
	cpuBefore, _ := usage()
	began := time.Now()
	for half := range int32(2) {
		connections.Go(func() error { return j.readHalf(half, began.Add(j.Duration), &messages) })
	}
	err = connections.Wait()
	cpu, _ := usage()
	return outcome{Rate: float64(messages.Load()) / time.Since(began).Seconds(), CPU: (cpu - cpuBefore) / float64(messages.Load()), PeakRSS: peakRSS()}, err
}

// readHalf reads every second partition, until a time or their end.
func (j job) readHalf(first int32, until time.Time, messages *atomic.Int64) error {
	conn, err := j.dial(context.Background(), "tcp", j.Brokers[0])
	if err != nil {
		return err
	}
	defer conn.Close()
	request := kmsg.NewPtrFetchRequest()
	request.Version, request.MaxBytes = 11, 10<<20 // which names its topics, and has no tags
	request.Topics = []kmsg.FetchRequestTopic{{Topic: j.Topic}}
	for id := first; int(id) < j.Data.Partitions; id += 2 {
		p := kmsg.NewFetchRequestTopicPartition()
		p.Partition, p.PartitionMaxBytes = id, 2*request.MaxBytes/int32(j.Data.Partitions)
		request.Topics[0].Partitions = append(request.Topics[0].Partitions, p)
	}
	frame := make([]byte, 4)
	for read := 1; read > 0 && time.Now().Before(until); messages.Add(int64(read)) {
		if _, err := conn.Write(kmsg.NewRequestFormatter().AppendRequest(nil, request, 0)); err != nil {
			return err
		}
		if _, err := io.ReadFull(conn, frame[:4]); err != nil {
			return err
		}
		size := int(binary.BigEndian.Uint32(frame))
		frame = slices.Grow(frame[:0], size)[:size]
		response := kmsg.FetchResponse{Version: request.Version}
		_, err := io.ReadFull(conn, frame)
		if err := errors.Join(err, response.ReadFrom(frame[4:])); err != nil {
			return err
		}
		read = 0
		for i, p := range response.Topics[0].Partitions {
			n, err := checkBatches(p.RecordBatches)
			if err != nil {
				return err
			}
			request.Topics[0].Partitions[i].FetchOffset += int64(n)
			read += n
		}
	}
	return nil
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// checkBatches returns the number of records in the whole batches of data.
func checkBatches(data []byte) (records int, err error) {
	for {
		var b kmsg.RecordBatch
		if b.ReadFrom(data) != nil { // the last may be cut off
			return records, nil
		}
		if crc32.Checksum(data[21:12+b.Length], castagnoli) != uint32(b.CRC) {
			return 0, errors.New("a record batch has a wrong CRC")
		}
		records += int(b.NumRecords)
		data = data[12+b.Length:]
	}
}
